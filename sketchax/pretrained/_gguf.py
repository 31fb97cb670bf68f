"""A Llama or Qwen model as one GGUF file, which llama.cpp loads.

llama.cpp's converter identifies a byte-level BPE tokenizer by a hash of its ids, so it rejects any vocabulary that is
not a published one. Here the pre-tokenizer is identified by its definition.
"""

import functools
import math
import re
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from sketchax.data.tokenizers.auto_tokenizer import QWEN2_PATTERN, list_steps
from sketchax.data.tokenizers.files import merge_config_files, parse_json_object
from sketchax.data.tokenizers.tokenizer import load_tokenizer
from sketchax.errors import UserError
from sketchax.models import Transformer
from sketchax.models.attention import compute_rotary_frequencies
from sketchax.pretrained._sentencepiece import adds_prefix_space, is_sentencepiece, list_merges, list_pieces
from sketchax.pretrained._tensors import TensorGroup, cast_tensors

_VERSION = 3
_ALIGNMENT = 32
_TENSOR_TYPES = {"float32": 0, "bfloat16": 30}
_SCALAR_TYPES = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}  # GGUF's code, and the `struct` format.
_STRING_TYPE = 8
_ARRAY_TYPE = 9
_ARRAY_ELEMENT_TYPES = {"int32": 5, "float32": 6}
_MODULE_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_PRE_TOKENIZERS = {  # llama.cpp's name for each sequence of splits.
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (QWEN2_PATTERN,): "qwen2",
    (QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
}


def build_gguf_metadata(
    model: Transformer, files: Mapping[str, str], context_length: int, end_ids: list[int]
) -> dict[str, Any]:
    """Returns the key-value pairs that describe `model` and its tokenizer.

    Args:
        model: A model for which `find_llama_mismatch` returns None.
        files: The tokenizer's files, by name.
        context_length: The maximum number of tokens that the model attends to.
        end_ids: The ids that end generation, the most important first. GGUF has keys for three.

    Returns:
        The values by key.
    """
    if model.qk_norm and (model.biases or model.rotary_scaling):
        raise UserError("--format=gguf: llama.cpp has no architecture with qk_norm and biases or rotary_scaling.")
    architecture = "qwen3" if model.qk_norm else "llama"
    hyperparameters = {
        "vocab_size": model.vocab_size,
        "context_length": context_length,
        "embedding_length": model.width,
        "block_count": model.layers,
        "feed_forward_length": model.mlp_width,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads or model.heads,
        "attention.key_length": model.resolved_head_size,
        "attention.value_length": model.resolved_head_size,
        "attention.layer_norm_rms_epsilon": float(model.norm_eps),
        "rope.dimension_count": model.resolved_head_size,
        "rope.freq_base": float(model.rotary_base),
    }
    vocabulary = _describe_vocabulary(files, model.vocab_size)
    vocabulary |= dict(zip(("eos_token_id", "eot_token_id", "eom_token_id"), end_ids, strict=False))
    metadata: dict[str, Any] = {"general.architecture": architecture}
    metadata |= {f"{architecture}.{key}": value for key, value in hyperparameters.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    templates = files.get("chat_template.jinja") or merge_config_files(files).get("chat_template", [])
    if isinstance(templates, str):
        templates = [{"name": "default", "template": templates}]
    for entry in templates:
        key = f"tokenizer.chat_template.{entry['name']}".removesuffix(".default")
        metadata[key] = entry["template"]
    return metadata


def convert_tensors(model: Transformer, groups: list[TensorGroup]) -> list[TensorGroup]:
    """Returns Hugging Face's tensors `groups` in llama.cpp's names and layout."""
    converted = []
    for group in groups:
        group = group._replace(names=list(map(_convert_name, group.names)))
        if not model.qk_norm and re.search(r"attn_[qk]\.", group.names[0]):
            group = group.map_tensors(functools.partial(_interleave_halves, head_size=model.resolved_head_size))
        if len(group.shape) == 1:
            group = cast_tensors(group, "float32")
        converted.append(group)
    if model.rotary_scaling:
        divisors = _compute_frequency_divisors(model)
        converted.append(TensorGroup(["rope_freqs.weight"], divisors.shape, divisors.dtype, lambda: [divisors]))
    return converted


def write_gguf(file: BinaryIO, groups: list[TensorGroup], metadata: Mapping[str, Any]) -> None:
    """Writes `metadata`, and then one tensor at a time."""
    tensor_count = sum(len(group.names) for group in groups)
    file.write(b"GGUF" + struct.pack("<IQQ", _VERSION, tensor_count, len(metadata)))
    for key, value in metadata.items():
        file.write(_encode_string(key) + _encode_value(value))
    offset = 0
    for names, shape, dtype, _ in groups:
        size = math.prod(shape) * dtype.itemsize
        for name in names:
            fields = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], _TENSOR_TYPES[dtype.name], offset)
            file.write(_encode_string(name) + fields)
            offset += size + -size % _ALIGNMENT
    file.write(bytes(-file.tell() % _ALIGNMENT))
    for group in groups:
        for tensor in group.read():
            file.write(tensor.ravel().view(np.uint8).data)
            file.write(bytes(-file.tell() % _ALIGNMENT))


def _describe_vocabulary(files: Mapping[str, str], size: int) -> dict[str, Any]:
    """Returns the `tokenizer.ggml` entries for `size` ids."""
    definition = parse_json_object(files, "tokenizer.json")
    normalizers = {step["type"] for step in list_steps(definition, "normalizer")} - {"NFC"}
    if is_sentencepiece(definition):
        normalizers -= {"Prepend", "Replace"}
    if normalizers:
        raise UserError(f"--format=gguf: llama.cpp does not apply this tokenizer's {min(normalizers)} normalizer.")
    if is_sentencepiece(definition):
        pieces = list_pieces(definition, size)
        entries: dict[str, Any] = {
            "model": "llama",
            "pre": "default",
            "add_space_prefix": adds_prefix_space(definition),
        }
        entries["scores"] = np.array([piece.score for piece in pieces], np.float32)
    else:
        entries = {"model": "gpt2", "pre": _identify_pre_tokenizer(definition)}
        pieces = list_pieces(definition, size)
        # llama.cpp rejects an empty list. A pair of symbols that byte-level text never contains is never merged.
        entries["merges"] = [" ".join(pair) for pair in list_merges(definition)] or ["\u2581 \u2581"]
    tokenizer = load_tokenizer(files, "the run")
    return entries | {
        "tokens": [piece.text for piece in pieces],
        "token_type": np.array([piece.type for piece in pieces], np.int32),
        "bos_token_id": tokenizer.bos,
        "add_bos_token": tokenizer.adds_bos,
    }


def _identify_pre_tokenizer(definition: dict[str, Any]) -> str:
    """Returns llama.cpp's name for the pre-tokenizer of a byte-level BPE `tokenizer.json`."""
    steps = list_steps(definition, "pre_tokenizer")
    splitting_steps = [step for step in steps if step.get("use_regex", True)]
    splits = tuple(step.get("pattern", {}).get("Regex", step["type"]) for step in splitting_steps)
    merges = definition["model"].get("merges")
    is_byte_level = any(step["type"] == "ByteLevel" and not step["add_prefix_space"] for step in steps)
    if is_byte_level and merges == []:  # Without merges, the splits do not affect the ids.
        return "gpt-2"
    if is_byte_level and merges and splits in _PRE_TOKENIZERS:
        return _PRE_TOKENIZERS[splits]
    raise UserError(
        "--format=gguf supports SentencePiece BPE, and byte-level BPE with the pre-tokenizer of GPT-2, SmolLM, Qwen2 "
        "or Llama 3. For this tokenizer, export without --format and run llama.cpp's convert_hf_to_gguf.py."
    )


def _convert_name(name: str) -> str:
    match = re.fullmatch(r"(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)", name)
    assert match is not None
    layer, module, kind = match.groups()
    prefix = "" if layer is None else f"blk.{layer}."
    return f"{prefix}{_MODULE_NAMES[module]}.{kind}"


def _interleave_halves(tensor: np.ndarray, head_size: int) -> np.ndarray:
    """Reorders each head's rows: we rotate rows i and i + head_size / 2, and llama.cpp's Llama rows 2i and 2i + 1."""
    halves = tensor.reshape(-1, 2, head_size // 2, *tensor.shape[1:])
    return halves.swapaxes(1, 2).reshape(tensor.shape)


def _compute_frequency_divisors(model: Transformer) -> np.ndarray:
    """Returns the factor by which Llama 3's scaling divides each rotary frequency."""
    unscaled = compute_rotary_frequencies(model.resolved_head_size, model.rotary_base, None)
    scaled = compute_rotary_frequencies(model.resolved_head_size, model.rotary_base, model.rotary_scaling)
    return np.asarray(unscaled / scaled, np.float32)


def _encode_string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def _encode_value(value: Any) -> bytes:
    """Returns the type and the content of a scalar, a string, a list of strings or a NumPy vector."""
    if isinstance(value, str):
        return struct.pack("<I", _STRING_TYPE) + _encode_string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _ARRAY_TYPE, _STRING_TYPE, len(value)) + b"".join(map(_encode_string, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", _ARRAY_TYPE, _ARRAY_ELEMENT_TYPES[value.dtype.name], len(value)) + value.tobytes()
    code, scalar_format = _SCALAR_TYPES[type(value)]
    return struct.pack(f"<I{scalar_format}", code, value)
