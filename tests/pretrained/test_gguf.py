"""A GGUF export has llama.cpp's layout and the run's vocabulary."""

import io
import json
import struct
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

from sketchax.cli import main
from sketchax.data import Subwords, Text
from sketchax.data.tokenizers.auto_tokenizer import QWEN2_PATTERN
from sketchax.errors import UserError
from sketchax.models import Transformer
from sketchax.pretrained import export_llama
from tests.support.exports import (
    GGUF,
    QWEN2_BIASES,
    SIZES,
    create_numpy_weights,
    create_sentencepiece_files,
    export_language_model,
    write_documents,
)
from tests.support.published_models import create_tiny_tokenizer_files


def read_gguf(path):
    """Returns the metadata and the tensors of a file, by GGUF's specification."""
    content = path.read_bytes()
    file = io.BytesIO(content)

    def read_struct(layout):
        return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))

    def read_value(code):
        if code == 8:
            return file.read(*read_struct("Q")).decode()
        if code == 9:
            element_code, count = read_struct("IQ")
            return [read_value(element_code) for _ in range(count)]
        return read_struct("BbHhIif?"[code])[0]

    magic, version, tensor_count, key_count = read_struct("4sIQQ")
    assert (magic, version) == (b"GGUF", 3)
    metadata = {read_value(8): read_value(*read_struct("I")) for _ in range(key_count)}
    entries = [
        (read_value(8), read_struct(f"{read_struct('I')[0]}Q")[::-1], *read_struct("IQ")) for _ in range(tensor_count)
    ]
    start = -(-file.tell() // 32) * 32
    tensors = {}
    for name, shape, code, offset in entries:
        assert offset % 32 == 0
        dtype = {0: np.float32, 30: jnp.bfloat16}[code]
        tensors[name] = np.frombuffer(content, dtype, np.prod(shape), start + offset).reshape(shape)
    return metadata, tensors


def test_gguf_has_the_trained_vocabulary_and_llama_cpps_layout(tmp_path):
    documents = write_documents(tmp_path)
    data = Text(documents, tokenizer=Subwords(270))
    fields = {"width": 12, "biases": QWEN2_BIASES, "weight_dtype": "bfloat16", "rotary_scaling": (8, 1, 4, 32)}
    _, weights, _ = export_language_model(tmp_path / "out", data, GGUF, **fields)
    metadata, tensors = read_gguf(tmp_path / "out/model.gguf")
    vocabulary = {key.rpartition(".")[2]: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    assert (vocabulary["model"], vocabulary["pre"], vocabulary["add_bos_token"]) == ("gpt2", "gpt-2", True)
    assert (vocabulary["bos_token_id"], vocabulary["eos_token_id"]) == (data.tokenizer.bos, data.tokenizer.eos)
    ids = {text: index for index, text in enumerate(vocabulary["tokens"])}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [tuple(pair.split()) for pair in vocabulary["merges"]]))
    library.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert library.encode("The cat sat, é").ids == data.tokenizer.encode("The cat sat, é").tolist()

    attention = weights["blocks"]["attention"]
    adjacent_pairs = [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]
    np.testing.assert_array_equal(tensors["blk.0.attn_q.weight"], attention["query"][0].T[adjacent_pairs])
    np.testing.assert_array_equal(tensors["blk.0.attn_k.bias"], attention["key_bias"][0][adjacent_pairs])
    np.testing.assert_array_equal(tensors["blk.0.attn_v.weight"], attention["value"][0].T)
    np.testing.assert_array_equal(tensors["output.weight"], weights["output"])
    np.testing.assert_allclose(tensors["rope_freqs.weight"], [1, 8, 8])
    assert all((tensor.dtype == np.float32) == (tensor.ndim == 1) for tensor in tensors.values())


def test_gguf_identifies_a_pre_tokenizer_by_its_definition(tmp_path):
    sentencepiece_files = create_sentencepiece_files()
    model = Transformer(**SIZES, vocab_size=320, qk_norm=True)
    weights = create_numpy_weights(model)

    def export_metadata(name, files):
        export_llama(model, weights, tmp_path / name, files, bos=1, eos=2, max_positions=8, stop_ids=[9], options=GGUF)
        return read_gguf(tmp_path / name / "model.gguf")[0]

    def build_files(pattern):
        library = tokenizers.Tokenizer.from_str(create_tiny_tokenizer_files()["tokenizer.json"])
        split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        library.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, byte_level])
        return create_tiny_tokenizer_files("T") | {"tokenizer.json": library.to_str()}

    metadata = export_metadata("qwen", build_files(QWEN2_PATTERN))
    assert (metadata["general.architecture"], metadata["tokenizer.ggml.pre"]) == ("qwen3", "qwen2")
    assert (metadata["tokenizer.chat_template"], metadata["tokenizer.ggml.eot_token_id"]) == ("T", 9)
    metadata = export_metadata("sentencepiece", sentencepiece_files)
    assert (metadata["tokenizer.ggml.model"], metadata["tokenizer.ggml.add_space_prefix"]) == ("llama", True)
    with pytest.raises(UserError, match="supports SentencePiece BPE"):
        export_metadata("other", build_files(r"\s+"))
    definition = json.loads(create_tiny_tokenizer_files()["tokenizer.json"]) | {"normalizer": {"type": "Lowercase"}}
    with pytest.raises(UserError, match="Lowercase normalizer"):
        export_metadata("lowercase", {"tokenizer.json": json.dumps(definition)})


def test_the_command_exports_a_stored_run_as_gguf_in_bfloat16(tmp_path):
    run = Path(__file__).parents[1] / "stored" / "format_1/run"
    assert main(["export", str(run), str(tmp_path), "--format=gguf", "--dtype=bfloat16"]) == 0
    metadata, tensors = read_gguf(tmp_path / "model.gguf")
    assert tensors["token_embd.weight"].dtype == jnp.bfloat16
    assert len(metadata["tokenizer.ggml.tokens"]) == len(tensors["token_embd.weight"])
