"""Saving and restoring checkpoints in one process."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from sketchax.checkpoint import FORMAT_VERSION, Checkpoints, _writing
from sketchax.errors import RunError, UserError
from tests.support.paths import ROOT


class State(NamedTuple):
    weights: Any
    slots: Any
    step: Any


def to_abstract(tree):
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding), tree)


def shard_tree(tree, device_count, matrix_spec):
    """Shards the matrices of `tree` by `matrix_spec`, and replicates its other arrays."""
    mesh = Mesh(np.array(jax.devices()[:device_count]), ("x",))

    def shard_array(array):
        spec = matrix_spec if array.ndim == 2 else PartitionSpec()
        return jax.device_put(array, NamedSharding(mesh, spec))

    return jax.tree.map(shard_array, tree)


def create_state(value=1.0):
    return jax.device_put({"w": np.full((2, 3), value, np.float32), "n": np.int32(7)})


def list_entries(run_directory):
    return sorted(path.name for path in (run_directory / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def read_only_run(tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("run")
    with Checkpoints(run_directory) as checkpoints:
        checkpoints.save(5, create_state(), {"position": 40})
    return run_directory


@pytest.fixture
def run_directory(read_only_run, tmp_path):
    return shutil.copytree(read_only_run, tmp_path / "run")


def test_every_kind_of_leaf_is_restored_bitwise_on_another_mesh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    weights = {
        "dense/kernel": rng.normal(size=(8, 16)).astype(np.float32),
        "narrow": rng.normal(size=(16, 8)).astype(jnp.bfloat16),
        "special": np.array([np.nan, -0.0, np.inf, 1e-45], np.float32),
        "negative_zero": np.array([-0.0], np.float32),
        "empty": np.zeros((0, 8), np.float32),
    }
    adam_state = optax.adam(0.1).init({"b": np.ones(3, np.float32)})
    int8_codes = rng.integers(-128, 128, (8, 8), np.int8)
    slots = (adam_state, {}, None, (), int8_codes, np.uint32([1, 2**32 - 1]))
    state = State(weights, slots, np.int32(3))
    with Checkpoints(Path("run")) as checkpoints:
        checkpoints.save(3, shard_tree(state, 8, PartitionSpec("x")), {})

    targets = to_abstract(shard_tree(state, 2, PartitionSpec(None, "x")))
    restored = Checkpoints(Path("run")).restore(targets)
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    for actual, expected, target in zip(*map(jax.tree.leaves, (restored, state, targets)), strict=True):
        assert (actual.shape, actual.dtype, actual.sharding) == (expected.shape, expected.dtype, target.sharding)
        assert np.asarray(actual).tobytes() == np.asarray(expected).tobytes()


def test_restored_typed_random_key_equals_the_original(tmp_path):
    state = shard_tree({"key": jax.random.key(4)}, 8, None)
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state, {})
        key = checkpoints.restore(to_abstract(state))["key"]
    assert (key.dtype, key.sharding) == (state["key"].dtype, state["key"].sharding)
    np.testing.assert_array_equal(jax.random.key_data(key), jax.random.key_data(state["key"]))


def test_state_and_info_may_be_modified_as_soon_as_save_returns(tmp_path):
    increment = jax.jit(lambda array: array + 1, donate_argnums=0)
    values = np.arange(2**22, dtype=np.float32).reshape(2048, -1)
    state = increment(shard_tree(values, 2, PartitionSpec("x")))
    info = {"position": [1]}
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, state, info)
        info["position"].append(2)
        for _ in range(10):
            state = increment(state)
        assert checkpoints.latest_step == 1
        assert checkpoints.info() == {"position": [1]}
        assert np.array_equal(checkpoints.restore(to_abstract(state)), values + 1)
    assert np.array_equal(state, values + 11)


def test_save_keeps_the_newest_steps_and_deletes_incomplete_ones(run_directory):
    (run_directory / "checkpoints/9.orbax-checkpoint-tmp/state").mkdir(parents=True)
    (run_directory / "checkpoints/7/state").mkdir(parents=True)  # As if copied from a bucket.
    (run_directory / "checkpoints/7.unfinished").touch()
    with Checkpoints(run_directory, keep=2) as checkpoints:
        assert checkpoints.latest_step == 5
        assert checkpoints.info() == {"position": 40}
        for step in (9, 10):
            checkpoints.save(step, create_state(step), {})
    assert list_entries(run_directory) == ["10", "9"]
    restored = Checkpoints(run_directory).restore(to_abstract(create_state()))
    np.testing.assert_array_equal(restored["w"], np.full((2, 3), 10))


@pytest.mark.parametrize(
    ("changed_leaves", "message"),
    [
        ({"w": np.ones((3, 2), np.float32)}, r"w is float32\[2, 3\], expected float32\[3, 2\]"),
        ({"w": np.ones((2, 3), jnp.bfloat16)}, r"w is float32\[2, 3\], expected bfloat16\[2, 3\]"),
        ({"n": None}, r"n is int32\[\], expected absent"),
        ({"more": {"m": np.ones(0, np.float32)}}, r"more.m is absent, expected float32\[0\]"),
    ],
)
def test_mismatched_state_names_the_leaf(read_only_run, changed_leaves, message):
    targets = to_abstract(create_state() | jax.device_put(changed_leaves))
    with pytest.raises(UserError, match=message):
        Checkpoints(read_only_run).restore(targets)


def test_restore_only_one_field(tmp_path):
    step = jax.device_put(np.int32(4))
    state = {"weights": create_state(2), "weights_2": create_state(3), "average": None, "step": step}
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(4, state, {})

    checkpoints = Checkpoints(tmp_path)
    targets = to_abstract(create_state())
    assert [checkpoints.has(field) for field in ("weights", "step", "average", "weight")] == [True, True, False, False]
    np.testing.assert_array_equal(checkpoints.restore(targets, only="weights")["w"], np.full((2, 3), 2))
    assert int(checkpoints.restore(jax.ShapeDtypeStruct((), jnp.int32), only="step")) == 4
    with pytest.raises(UserError, match=r"weights.n is int32\[\], expected absent"):
        checkpoints.restore(targets | {"n": None}, only="weights")
    with pytest.raises(UserError, match=r"average.n is absent, expected"):
        checkpoints.restore(targets, only="average")


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_orbax_checkpoint_manager_reads_a_step(tmp_path):
    import orbax.checkpoint as ocp

    run_directory = tmp_path / "50% of a run #1?"
    with Checkpoints(run_directory) as checkpoints:
        checkpoints.save(5, create_state(3), {"position": 40})
        assert int(checkpoints.restore(to_abstract(create_state()))["n"]) == 7
    (run_directory / "checkpoints/6.damaged").mkdir()
    with ocp.CheckpointManager(run_directory / "checkpoints") as manager:
        assert manager.all_steps() == [5]
        restored = manager.restore(5)
    assert restored["manifest"] == {
        "format_version": FORMAT_VERSION,
        "leaves": {"n": "int32[]", "w": "float32[2, 3]"},
        "info": {"position": 40},
    }
    np.testing.assert_array_equal(restored["state"]["w"], np.full((2, 3), 3))


def test_large_state_is_written_before_save_returns(tmp_path, monkeypatch):
    monkeypatch.setattr(_writing, "_MAX_COPIED_BYTES", 8)
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, create_state(), {})
        assert jax.default_backend() != "cpu" or list_entries(tmp_path) == ["1"]


@pytest.mark.parametrize("step", [4, 5])
def test_saving_an_earlier_step_raises(run_directory, step):
    with Checkpoints(run_directory) as checkpoints, pytest.raises(RunError, match="already contains step 5"):
        checkpoints.save(step, create_state(), {})


def test_reading_an_empty_run_raises(tmp_path):
    with pytest.raises(UserError, match="no checkpoint"):
        Checkpoints(tmp_path).info()


def test_keeping_one_checkpoint_raises(tmp_path):
    with pytest.raises(UserError, match="at least 2"):
        Checkpoints(tmp_path, keep=1)


SAVE_OVER_FILE_SIZE_LIMIT = """
import resource, sys
import jax
import numpy as np
from sketchax.checkpoint import Checkpoints
from sketchax.errors import RunError

try:
    with Checkpoints(sys.argv[1], keep=2) as checkpoints:
        checkpoints.restore(jax.ShapeDtypeStruct((), np.int32), only="n")
        print(checkpoints.latest_step, checkpoints.info(), "orbax.checkpoint" in sys.modules)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        array = jax.device_put(np.arange(100_000, dtype=np.int32))
        checkpoints.save(6, {f"w{index}": array for index in range(40)}, {})
except RunError as error:
    print(error)
"""


@pytest.mark.slow
def test_failed_write_is_raised_once_on_exit_and_preserves_older_checkpoints(run_directory):
    command = [sys.executable, "-c", SAVE_OVER_FILE_SIZE_LIMIT, run_directory]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    status_before_saving, error = result.stdout.splitlines()
    assert status_before_saving == "5 {'position': 40} False"
    assert error.startswith("Cannot save step 6")
    assert "File too large" in error
    assert "Traceback" not in result.stderr
    assert "absl" not in result.stderr
    restored = Checkpoints(run_directory).restore(to_abstract(create_state()))
    np.testing.assert_array_equal(restored["w"], np.ones((2, 3)))
