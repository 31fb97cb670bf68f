"""Simulated devices, per-session caches, and the fixtures that many test modules use."""

import importlib.util
import os

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from sketchax.step import sharding

SIMULATED_DEVICE_COUNT = 8

jax.config.update("jax_num_cpu_devices", SIMULATED_DEVICE_COUNT)
jax.config.update("jax_default_matmul_precision", "highest")  # Accelerators round float32 operands by default.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share a GPU.


@pytest.fixture(autouse=True)
def _skip_if_unsupported_on_accelerator(request, monkeypatch):
    """On an accelerator, skips the tests marked `cpu`, and those whose mesh needs more devices than it has."""
    if jax.default_backend() == "cpu":
        return
    if request.node.get_closest_marker("cpu"):
        pytest.skip("checks the CPU's form or its exactness")
    count_mesh_devices = sharding.count_mesh_devices

    def count_devices_or_skip(sizes):
        device_count = count_mesh_devices(sizes)
        if jax.device_count() < device_count <= SIMULATED_DEVICE_COUNT:
            pytest.skip(f"needs {device_count} devices")
        return device_count

    monkeypatch.setattr(sharding, "count_mesh_devices", count_devices_or_skip)


@pytest.fixture(scope="session", autouse=True)
def _use_temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKETCHAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _share_compiled_programs(tmp_path_factory):
    """Compiles each program once a session. Many tests lower the same initializer, step, evaluation or decoder."""
    if importlib.util.find_spec("jax_plugins"):  # A program for a compile-only GPU cannot be loaded.
        return
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    compilation_cache.reset_cache()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A small text file of seeded sentences. All the words of a sentence have the same three-letter prefix."""
    rng = np.random.default_rng(0)
    vocabularies = [[f"{prefix}{letter}" for letter in "abcdefghij"] for prefix in ("cat", "dog", "owl", "eel")]
    lines = []
    for _ in range(3000):
        vocabulary = vocabularies[rng.integers(4)]
        lines.append(" ".join(rng.choice(vocabulary, 12)) + ".\n")
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("".join(lines))
    return path


@pytest.fixture(scope="session")
def tiny(corpus):
    """The settings that shrink a Transformer config."""
    return {
        "DATA": corpus,
        "BATCH_SIZE": 8,
        "STEPS": 4,
        "MESH": {"data": 1},
        "Text.sequence_length": 16,
        "LanguageModel.sample_length": 4,
        "Transformer.width": 32,
        "Transformer.layers": 2,
        "Transformer.heads": 2,
        "Transformer.mlp_width": 64,
        "Transformer.compute_dtype": "float32",
    }
