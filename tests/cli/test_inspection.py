"""`sketchax inspect` on small checkpoints."""

import hashlib
import json
import shutil

import jax.numpy as jnp
import optax
import pytest

from sketchax.checkpoint import Checkpoint, Checkpoints
from sketchax.cli import main
from sketchax.optimizers import SM3

WEIGHTS = {"head": {"kernel": jnp.ones((4, 3)), "bias": jnp.ones(3, jnp.bfloat16)}}
CHANGE = {"step": 1, "name": "STEPS", "old": "1", "new": "2"}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    optimizer = SM3()
    slots, opt_params = optimizer.tree_init(WEIGHTS)
    gradient = jnp.array([[1.0, 2, 0], [0, 0, 0], [3, 1, 0], [5, 0, 0]])
    grads = {"head": {"kernel": gradient, "bias": jnp.ones(3, jnp.bfloat16)}}
    weights, updated, _ = optimizer.tree_update(0, grads, WEIGHTS, slots, opt_params)
    (directory / "artifacts").mkdir()
    for name in "ab":
        (directory / "artifacts" / name).write_text(name)
    info = {"changes": [CHANGE], "artifacts": dict.fromkeys("abc", hashlib.sha256(b"a").hexdigest())}
    with Checkpoints(directory) as checkpoints:
        checkpoints.save(1, {"weights": WEIGHTS, "slots": slots}, {})
        checkpoints.save(2, {"weights": weights, "slots": updated, "skipped": jnp.int32(5)}, info)
    return directory


def run_inspect(capsys, *args, status=0):
    assert main(["inspect", *map(str, args), "--json"]) == status
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_bytes_and_sketches_without_reading_weights_or_momentum(run_directory, capsys, monkeypatch):
    read_names = []
    monkeypatch.setattr(
        Checkpoint,
        "read",
        lambda self, name, original_read=Checkpoint.read: read_names.append(name) or original_read(self, name),
    )
    result = run_inspect(capsys, run_directory)
    assert sorted(read_names) == ["skipped", "slots.head.kernel.v0", "slots.head.kernel.v1"]
    size = sum(path.stat().st_size for path in (run_directory / "checkpoints/2").rglob("*") if path.is_file())
    assert result["checkpoints"][1] == {"step": 2, "bytes": size, "good": True, "fault": None}
    assert (result["step"], result["skipped"], result["changes"]) == (2, 5, [CHANGE])
    assert result["artifacts"] == {"a": "good", "b": "changed", "c": "missing"}
    assert (result["parameters"], result["weight_bytes"], result["state_bytes"]) == (15, 54, 100)
    assert result["slot_bytes"] == {"m": 60, "v0": 28, "v1": 12}
    assert result["weights"]["head.kernel"]["slot_bytes"] == {"m": 48, "v0": 16, "v1": 12}
    # The largest squared gradient of each row is 4, 0, 9 and 25, and of each column 25, 4 and 0.
    assert result["weights"]["head.kernel"]["sketches"] == {
        "v0": {"shape": [4], "minimum": 0, "median": 6.5, "maximum": 25, "zeros": 1 / 4},
        "v1": {"shape": [3], "minimum": 0, "median": 4, "maximum": 25, "zeros": 1 / 3},
    }
    assert run_inspect(capsys, run_directory, "--step", 1)["weights"]["head.kernel"]["sketches"]["v0"]["zeros"] == 1


def test_text_output(run_directory, capsys):
    assert main(["inspect", str(run_directory)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"Changed at step 1: STEPS: 1 -> 2", "slot m 60 4.000", "head.kernel v0 [4] 0 6.5 25 25.0%"} <= set(lines)


def test_corrupt_checkpoints_are_listed_and_not_moved(run_directory, tmp_path, capsys):
    run = shutil.copytree(run_directory, tmp_path / "run")
    shutil.copytree(run / "checkpoints/2", run / "checkpoints/3.damaged")
    (run / "checkpoints/2/state/_METADATA").unlink()
    result = run_inspect(capsys, run)
    assert [row["fault"] for row in result["checkpoints"]] == [None, "state/_METADATA is missing"]
    assert (result["step"], [row["name"] for row in result["set_aside"]]) == (1, ["3.damaged"])
    assert run_inspect(capsys, run, "--step", 2, status=1)["step"] is None
    (run / "checkpoints/1/checksums.json").unlink()
    assert main(["inspect", str(run)]) == 1
    assert "damaged: checksums.json is missing" in capsys.readouterr().out
    assert Checkpoints(run).steps == [1, 2]


def test_optax_slots_are_attributed_to_their_weights(tmp_path, capsys):
    weights = {"a": jnp.ones((2, 3)), "b": {"a": jnp.ones(5)}}
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"weights": weights, "slots": optax.adam(0.1).init(weights)}, {})
    result = run_inspect(capsys, tmp_path)
    assert result["slot_bytes"] == {"0.count": 4, "0.mu": 44, "0.nu": 44}
    assert result["weights"]["b.a"]["slot_bytes"] == {"0.mu": 20, "0.nu": 20}


def test_missing_run_or_step_is_rejected(run_directory, tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "absent")]) == 2
    assert main(["inspect", str(run_directory), "--step", "9"]) == 2
    errors = capsys.readouterr().err
    assert "There is no checkpoint in" in errors
    assert "It has 1, 2." in errors
    assert not (tmp_path / "absent").exists()
