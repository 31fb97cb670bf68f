"""LoRA gets distinct embeddings for the special tokens that a base model never saw."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

from sketchax.data import Published, Text
from sketchax.models import Transformer
from sketchax.pretrained import Pretrained, reinitialize_untrained_rows
from sketchax.tasks import LanguageModel
from tests.support.exports import write_conversations
from tests.support.published_models import write_chat_model


@pytest.mark.parametrize("is_tied", [False, True])
def test_only_untrained_rows_of_tokens_in_use_are_reinitialized(tmp_path, is_tied):
    conversations = write_conversations(tmp_path)
    data = Text(conversations, 64, tokenizer=Published(write_chat_model(tmp_path / "model")))
    unused, opening, closing = (data.tokenizer.encode(text)[0] for text in ("</s>", "<|open|>", "<|close|>"))
    rng = np.random.default_rng(0)
    embedding, output = rng.normal(0.5, 1, (2, 272, 64)).astype(np.float32)
    embedding[[unused, opening]] = 0
    output[[unused, opening, closing]] = output[-1] + rng.normal(0, 0.01, (3, 64))
    tables = {"embedding": output} if is_tied else {"embedding": embedding, "output": output}
    expected = {"embedding": [opening, closing]} if is_tied else {"embedding": [opening], "output": [closing]}
    sharding = NamedSharding(Mesh(jax.devices()[:2], "vocab"), PartitionSpec("vocab"))
    weights = reinitialize_untrained_rows(
        jax.tree.map(lambda x: jax.device_put(x.copy(), sharding), tables), data.tokenizer, data, 0
    )
    for name, table in tables.items():
        distances = np.linalg.norm(np.asarray(weights[name]) - table, axis=1)
        assert np.flatnonzero(distances).tolist() == expected[name]
        assert weights[name].sharding == sharding
        assert distances[expected[name]] == pytest.approx(8, rel=0.3)


@pytest.mark.parametrize("lora_rank", [0, 1])
def test_an_untrained_end_token_is_reinitialized_only_for_lora(tmp_path, lora_rank):
    conversations = write_conversations(tmp_path)
    source = write_chat_model(tmp_path / "model")
    data = Text(conversations, 64, tokenizer=Published(source))
    (closing,) = data.tokenizer.encode("<|close|>")
    tensors = load_file(source / "model.safetensors")
    tensors["lm_head.weight"][closing] = tensors["lm_head.weight"][-1]
    save_file(tensors, source / "model.safetensors")
    task = LanguageModel(Transformer(lora_rank=lora_rank), data, pretrained=Pretrained(str(source)))
    weights = task.load_pretrained_weights(jax.eval_shape(task.init, jax.random.key(0)))
    changed_ids = np.flatnonzero((weights["output"] != tensors["lm_head.weight"]).any(1))
    assert changed_ids.tolist() == [closing] * lora_rank
