"""Loading published weights from a directory or from the hub."""

import hashlib
import http.server
import json
import socket
import threading

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import tokenizers
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file

from sketchax.data import Published, Text
from sketchax.errors import UserError
from sketchax.models import Transformer
from sketchax.pretrained import Pretrained, export_llama
from tests.support.exports import create_abstract_weights, load_model, read_json
from tests.support.published_models import (
    CONFIGS,
    LLAMA_CONFIG,
    REFERENCE_PATH,
    TOKENS,
    create_random_tensors,
    write_model,
)

EMBEDDING_TENSOR = "model.embed_tokens.weight"
UP_TENSOR = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers_after_import_and_export(tmp_path, name):
    config = CONFIGS[name]
    model, weights = load_model(write_model(tmp_path / "in", config, shards=3))
    logits = np.asarray(jax.jit(model.apply)({"params": weights}, TOKENS))
    np.testing.assert_allclose(logits[0, -1], read_json(REFERENCE_PATH)["logits"][name], atol=1e-4)

    directory = tmp_path / "new/out"
    export_llama(model, weights, directory, {}, bos=1, eos=2, max_positions=64)
    np.testing.assert_equal(load_file(directory / "model.safetensors"), create_random_tensors(config))
    exported_model, _ = load_model(directory)
    assert exported_model == model
    exported_config = read_json(directory / "config.json")
    assert exported_config["model_type"] == config["model_type"].replace("mistral", "llama")
    assert exported_config["max_position_embeddings"] == 64
    assert read_json(directory / "generation_config.json") == {"bos_token_id": 1, "eos_token_id": 2}


@pytest.mark.parametrize(("stored_dtype", "requested_dtype"), [("bfloat16", "float32"), ("float16", "bfloat16")])
def test_weights_get_the_requested_sharding_and_dtype(tmp_path, stored_dtype, requested_dtype):
    if jax.device_count() < 8:
        pytest.skip("needs 8 devices")
    tensors = {name: tensor.astype(stored_dtype) for name, tensor in create_random_tensors(LLAMA_CONFIG).items()}
    pretrained = Pretrained(str(write_model(tmp_path / "in", LLAMA_CONFIG, tensors)))
    model = Transformer(**pretrained.read_architecture(), weight_dtype=requested_dtype)
    mesh = Mesh(np.reshape(jax.devices()[:8], (2, 2, 2)), ("a", "b", "c"))

    def shard_every_axis(leaf):
        return leaf.update(sharding=NamedSharding(mesh, PartitionSpec(*mesh.axis_names[: leaf.ndim])))

    abstract = jax.tree.map(shard_every_axis, create_abstract_weights(model))
    weights = pretrained.load_weights(abstract)
    assert jax.tree.structure(weights) == jax.tree.structure(abstract)
    for weight, leaf in zip(jax.tree.leaves(weights), jax.tree.leaves(abstract), strict=True):
        assert (weight.dtype, weight.sharding) == (leaf.dtype, leaf.sharding)

    export_llama(model, weights, tmp_path / "out", {}, bos=1, eos=2, max_positions=8)
    assert read_json(tmp_path / "out/config.json")["torch_dtype"] == requested_dtype
    actual = {name: tensor.tobytes() for name, tensor in load_file(tmp_path / "out/model.safetensors").items()}
    assert actual == {name: tensor.astype(requested_dtype).tobytes() for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({UP_TENSOR: None}, f"lacks tensor {UP_TENSOR}"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(16, "f")}, "unexpected tensor .*q_proj.bias"),
        ({UP_TENSOR: np.ones((16, 24), "f")}, r"has shape \(16, 24\), but the model needs \(24, 16\)"),
        ({UP_TENSOR: np.ones((24, 16), np.int8)}, f"{UP_TENSOR} is I8"),
    ],
)
def test_a_mismatched_tensor_is_rejected(tmp_path, change, message):
    tensors = create_random_tensors(LLAMA_CONFIG) | change
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(UserError, match=message):
        load_model(write_model(tmp_path, LLAMA_CONFIG, tensors))


def test_a_tied_table_loads_under_either_name(tmp_path):
    config = LLAMA_CONFIG | {"tie_word_embeddings": True}
    tensors = create_random_tensors(LLAMA_CONFIG)
    with pytest.raises(UserError, match=r"tied, but lm_head\.weight differs"):
        load_model(write_model(tmp_path, config, tensors))
    del tensors[EMBEDDING_TENSOR]
    table = tensors["lm_head.weight"]
    for extra_tensors in ({}, {EMBEDDING_TENSOR: table, "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(2)}):
        _, weights = load_model(write_model(tmp_path, config, tensors | extra_tensors))
        np.testing.assert_array_equal(weights["embedding"], table)


def test_an_invalid_directory_is_rejected(tmp_path):
    def assert_rejected(message, source=tmp_path):
        with pytest.raises(UserError, match=message):
            load_model(source)

    assert_rejected("nor a hub name", tmp_path / "absent")
    assert_rejected("has no config.json")
    write_model(tmp_path, shards=2)
    shard_path = tmp_path / "model-1.safetensors"
    shard_path.write_bytes(shard_path.read_bytes()[:-1])
    assert_rejected("model-1.safetensors as safetensors")
    shard_path.unlink()
    assert_rejected("has no model-1.safetensors")
    index_path = tmp_path / "model.safetensors.index.json"
    index_path.write_text('{"weight_map": {"a": "../model.safetensors"}}')
    assert_rejected("files beside it")
    index_path.rename(tmp_path / "pytorch_model.bin")
    assert_rejected("Pickles")
    (tmp_path / "config.json").write_text("{,}")
    assert_rejected("config.json is not valid JSON")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Yields the server of a hub on loopback, with the models own/tiny and own/gated."""
    directory = write_model(tmp_path / "served", shards=2)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, model_name, *_, file_name = self.path.split("/")
            path = directory / file_name
            responses = {"tiny": (200, "") if path.exists() else (404, "EntryNotFound"), "gated": (403, "GatedRepo")}
            status, error_code = responses.get(model_name, (404, "RepoNotFound"))
            content = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Error-Code", error_code)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    original_getaddrinfo = socket.getaddrinfo

    def resolve_only_loopback(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"The test tried to resolve {host}.")
        return original_getaddrinfo(host, *args, **kwargs)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        constants = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(socket, "getaddrinfo", resolve_only_loopback)
        huggingface_hub.close_session()
        yield server
        server.shutdown()
        huggingface_hub.close_session()


def test_a_model_loads_by_name_and_then_offline(hub):
    for name, message in [("own/gated", "is gated"), ("own/absent", "nor a model on the hub")]:
        with pytest.raises(UserError, match=message):
            load_model(name)
    expected_table = create_random_tensors(LLAMA_CONFIG)[EMBEDDING_TENSOR]
    _, weights = load_model("own/tiny")
    np.testing.assert_array_equal(weights["embedding"], expected_table)

    hub.shutdown()
    hub.server_close()
    _, cached_weights = load_model("own/tiny")
    np.testing.assert_array_equal(cached_weights["embedding"], expected_table)
    assert json.loads(Pretrained("own/tiny").artifacts()["pretrained.json"])["config"] == LLAMA_CONFIG
    with pytest.raises(UserError, match=r"Cannot fetch config\.json of own/other.*Check the connection"):
        load_model("own/other")


def test_a_cached_tokenizer_is_not_replaced_by_a_later_commit(hub, tmp_path):
    files = Text().tokenizer.files
    for name, text in files.items():
        (tmp_path / "served" / name).write_text(text)
    assert Text(tokenizer=Published("own/tiny")).tokenizer.files == files
    (tmp_path / "served/tokenizer.json").write_text("a later commit's")
    assert Text(tokenizer=Published("own/tiny")).tokenizer.files == files


@pytest.mark.slow
@pytest.mark.download
def test_smollm2_completes_a_sentence():
    pretrained = Pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(pretrained._repository.get_file("tokenizer.json")))
        pretrained._fetch_weight_files()
    except UserError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    model, weights = load_model(pretrained.source)
    assert sum(leaf.size for leaf in jax.tree.leaves(weights)) == 134_515_008
    tokens = np.array([tokenizer.encode("The capital of France is").ids])
    logits = np.asarray(jax.jit(model.apply)({"params": weights}, tokens))
    assert tokenizer.decode([int(logits[0, -1].argmax())]) == " Paris"
