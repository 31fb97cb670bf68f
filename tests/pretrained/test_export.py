"""An export has the weights and the configs of its run."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from sketchax.data import Text
from sketchax.errors import UserError
from sketchax.models import Transformer
from sketchax.pretrained import ExportOptions, Pretrained, export_llama, export_plain, find_llama_mismatch
from tests.support.exports import create_abstract_weights, create_numpy_weights, load_model, read_json
from tests.support.published_models import CONFIGS, LLAMA3_CONFIG, TOKENS, write_model


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-3), ("bfloat16", 0.05)])
def test_a_lora_update_below_the_spacing_of_bfloat16_is_retained(tmp_path, dtype, tolerance):
    model = Transformer(width=128, layers=1, mlp_width=1024, lora_rank=1, lora_alpha=1, weight_dtype="bfloat16")
    weights = create_numpy_weights(model)
    mlp = weights["blocks"]["mlp"]
    mlp["up_lora_a"] *= 1e-3
    base = mlp["up"][0].astype(float).T
    update = (mlp["up_lora_a"][0].astype(float) @ mlp["up_lora_b"][0]).T

    def measure_retained_fraction(merged):
        return ((merged.astype(float) - base) * update).sum() / (update**2).sum()

    assert measure_retained_fraction((base + update).astype(jnp.bfloat16)) < 0.6
    export_llama(model, weights, tmp_path, {}, bos=1, eos=2, max_positions=8, options=ExportOptions(dtype=dtype))
    tensors = load_file(tmp_path / "model.safetensors")
    assert measure_retained_fraction(tensors["model.layers.0.mlp.up_proj.weight"]) == pytest.approx(1, abs=tolerance)
    assert Pretrained(str(tmp_path)).read_weight_dtype() == (dtype or "float32")
    assert tensors["lm_head.weight"].tobytes() == weights["output"].tobytes()


def test_merged_lora_gives_the_same_logits(tmp_path):
    base_model = Transformer(**Pretrained(write_model(tmp_path / "in", CONFIGS["qwen2"])).read_architecture())
    base_model = base_model.clone(compute_dtype="float32")
    model = base_model.clone(lora_rank=2, lora_alpha=3)
    weights = create_numpy_weights(model)
    assert export_llama(model, weights, tmp_path / "out", {}, bos=1, eos=2, max_positions=8) == "Qwen2"
    _, merged_weights = load_model(tmp_path / "out")
    actual = jax.jit(base_model.apply)({"params": merged_weights}, TOKENS)
    expected = jax.jit(model.apply)({"params": weights}, TOKENS)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_artifacts_replace_the_source_and_are_exported(tmp_path):
    source = write_model(tmp_path / "in", LLAMA3_CONFIG | {"eos_token_id": [2, 3]})
    (source / "generation_config.json").write_text('\ufeff{"temperature": 0.6,\r\n"do_sample": true}')
    artifacts = Pretrained(str(source)).artifacts()
    offline = Pretrained(str(tmp_path / "deleted"))
    offline.use_artifacts(artifacts)
    assert offline.read_architecture() == Pretrained(str(source)).read_architecture()
    assert offline.artifacts() == artifacts
    with pytest.raises(UserError, match="has format 2"):
        offline.use_artifacts({"pretrained.json": '{"format": 2}'})

    artifacts["tokenizer.json"] = Text().tokenizer.files["tokenizer.json"]
    artifacts |= {"chat_template.jinja": "é\r\n", "notes.txt": ""}
    directory = tmp_path / "out"
    export_llama(*load_model(source), directory, artifacts, bos=1, eos=2, max_positions=8)
    names = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"}
    assert {path.name for path in directory.iterdir()} == names
    assert (directory / "chat_template.jinja").read_bytes() == "é\r\n".encode()
    assert read_json(directory / "config.json")["max_position_embeddings"] == 99
    expected = {"bos_token_id": 1, "eos_token_id": [2, 3], "temperature": 0.6, "do_sample": True}
    assert read_json(directory / "generation_config.json") == expected


def test_export_plain_writes_any_tree_into_an_empty_directory(tmp_path):
    matrix = np.arange(6.0).reshape(2, 3).T
    weights = {"a": {"b": np.ones(3, jnp.bfloat16), "c": [matrix, np.int8(7)]}, "empty": np.zeros((0, 2), np.float32)}
    export_plain(weights, tmp_path, {"vocabulary.txt": "a"})
    actual = {name: tensor.astype(float) for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    np.testing.assert_equal(actual, {"a/b": np.ones(3), "a/c/0": matrix, "a/c/1": 7, "empty": np.zeros((0, 2))})
    assert {path.name for path in tmp_path.iterdir()} == {"model.safetensors", "vocabulary.txt"}
    for existing_path in (tmp_path, tmp_path / "vocabulary.txt"):
        with pytest.raises(UserError, match="not an empty directory"):
            export_plain(weights, existing_path, {})
    with pytest.raises(UserError, match="cannot be the name"):
        export_plain(weights, tmp_path / "new", {"../x": ""})


def test_an_export_holds_no_second_copy_of_the_weights(tmp_path):
    model = Transformer(layers=8)
    weights = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), create_abstract_weights(model))
    assert find_llama_mismatch(model) is None
    tracemalloc.start()
    export_llama(model, weights, tmp_path, {}, bos=1, eos=2, max_positions=8)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < (tmp_path / "model.safetensors").stat().st_size / 8
