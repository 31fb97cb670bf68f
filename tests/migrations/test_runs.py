"""Every later version must open the runs in tests/stored/. To make these pass, change the code, never those files."""

import csv
import hashlib
import json
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from sketchax.checkpoint import Checkpoints
from sketchax.cli import main
from sketchax.data import Text
from sketchax.optimizers import Momentum
from sketchax.storage import resolve_run_directory
from sketchax.sweeps._trial import Trial
from tests.support.commands import read_metrics
from tests.support.paths import ROOT

STORED_DIRECTORY = ROOT / "tests/stored"
# Read with Orbax itself: the bytes of all arrays in the order of their names, and the start of one.
ARRAYS_SHA256 = "ff7d782f0799e615bc60503fb0a68d10e0721f825aaaa5f326bba0d6b5a4d175"
FINAL_NORM = [1.3410658836364746, 1.6178574562072754, 1.6158325672149658]
LOSSES = {"eval": 2.508527, "test": 2.670676}
STEP_41_LOSS = 2.579808


@pytest.fixture(autouse=True)
def _work_in_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / "format_1", tmp_path / "stored"))


@pytest.fixture
def run_command(capsys):
    """Runs a command that must succeed with no warning about the run, and returns its output."""

    def run_and_check(*arguments):
        status = main(arguments)
        output, errors = capsys.readouterr()
        assert status == 0, errors
        for warning in ("damaged", "corrupt", "not the run's own data"):
            assert warning not in errors
        return output

    return run_and_check


def test_arrays_are_restored_bit_for_bit():
    checkpoint = Checkpoints("run").verify(40)
    arrays = {name: checkpoint.read(name) for name in sorted(checkpoint.leaves)}
    assert hashlib.sha256(b"".join(array.tobytes() for array in arrays.values())).hexdigest() == ARRAYS_SHA256
    assert arrays["slots.output.m"].ravel()[:4].tolist() == [89, -127, -106, -41]
    assert checkpoint.info["position"] == 160


def test_inspect_reads_the_run(run_command):
    result = json.loads(run_command("inspect", "run", "--json"))
    assert (result["step"], result["parameters"], result["state_bytes"]) == (40, 5784, 10528)
    assert set(result["artifacts"].values()) == {"good"}
    assert set(result["weights"]["output"]["sketches"]) == {"v0", "v1"}


@pytest.mark.parametrize("split", LOSSES)
def test_eval_reproduces_the_stored_scores(run_command, split):
    scores = json.loads(run_command("eval", "run", f"--split={split}", "--json"))
    assert scores[f"{split}/loss"] == pytest.approx(LOSSES[split], abs=1e-4)


@pytest.mark.slow
def test_sample_and_export_need_no_data(run_command):
    Path("text.txt").unlink()
    assert run_command("sample", "run", "--prompt=The miller", "--temperature=0", "--length=4") == "The miller ooo\n"
    run_command("export", "run", "out")
    assert load_file("out/model.safetensors")["model.norm.weight"][:3].tolist() == FINAL_NORM


@pytest.mark.slow
def test_run_resumes_at_its_position_in_the_data(run_command):
    path = Path("run/metrics.jsonl")
    before = path.read_text()
    run_command("train", "--gin_file=run/config.gin", "--gin.STEPS=41", "--output_dir=run")
    last = json.loads(path.read_text().removeprefix(before))
    assert last["step"] == 41
    assert last["train/loss"] == pytest.approx(STEP_41_LOSS, abs=1e-4)
    assert {split: last[f"{split}/loss"] for split in LOSSES} == pytest.approx(LOSSES, abs=0.03)
    changed_names = {change["name"] for change in Checkpoints("run").info()["changes"]}
    assert changed_names == {"Experiment.steps", "Schedule.steps"}


@pytest.mark.slow
def test_optax_run_on_whole_stacks_resumes_in_that_layout(run_command, tmp_path, monkeypatch):
    """Commit 1ef5f68 gave Adafactor whole stacks, and so stored a state of other shapes. It logged steps 3 and 4."""
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / "runs_1ef5f68", tmp_path / "optax_run"))
    expected_records = read_metrics(Path("optax"))
    output = run_command("train", "--gin_file=optax/config.gin", "--output_dir=optax")
    assert "Resuming from step 2" in output
    assert "original Optax layout" in output
    actual_records = read_metrics(Path("optax"))
    assert [record["step"] for record in actual_records] == [1, 2, 3, 4]
    for actual, expected in zip(actual_records, expected_records, strict=True):
        assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_report_reads_the_run_and_a_stored_sweep(run_command):
    run_command("report", "run", "sweep")
    rows = list(csv.DictReader(Path("results.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [row["status"] for row in rows] == ["done"] * 3
    assert sorted(float(row["eval/loss"]) for row in rows) == pytest.approx([2.5085, 2.5085, 5.4482], abs=1e-4)
    trial = Trial.read(resolve_run_directory("sweep/LEARNING_RATE=0.01"))
    assert (trial.status, trial.point) == ("done", {"LEARNING_RATE": "0.01"})


def test_data_is_found_from_a_directory_with_another_file_of_its_name(run_command, tmp_path, monkeypatch):
    run_directory = Path("run").absolute()
    (tmp_path / "text.txt").write_text(Path("text.txt").read_text()[::-1])
    monkeypatch.chdir(tmp_path)
    scores = json.loads(run_command("eval", str(run_directory), "--json"))
    assert scores["eval/loss"] == pytest.approx(LOSSES["eval"], abs=1e-4)
    assert main(["sample", str(run_directory), f"--output={run_directory.parent}/text.txt"]) == 2


@pytest.mark.slow
def test_sweep_resumes_after_a_default_has_changed(run_command):
    config = Path("run/config.gin").read_text().replace("LanguageModel.temperature = 0.7\n", "")
    Path("small.gin").write_text(config)
    flags = ["--gin_file=small.gin", "--grid=LEARNING_RATE=[0.01,0.1,0.3]", "--workers=1", "--output_dir=sweep"]
    assert "1 to run, 2 from earlier" in run_command("sweep", *flags)
    assert "temperature" not in Path("sweep/results.csv").read_text(encoding="utf-8-sig")


def test_conversation_artifacts_in_format_2_open():
    files = {path.name: path.read_text() for path in (STORED_DIRECTORY / "data_2").iterdir()}
    data = Text("gone.jsonl")
    data.use_artifacts(files)
    assert data.has_documents
    assert data.has_conversations
    assert data.artifacts() == files


@pytest.mark.parametrize(("dtype", "tolerance"), [("int4", 0.25), ("int2", 1e-6)])
def test_packed_momentum_opens_with_its_values(dtype, tolerance):
    """The stored momentum is −1, 0, 1, −1, ..., which one step at a rate and a momentum of 1 reads back."""
    shapes = {"matrix": (6, 9), "heads": (3, 4, 6)}
    expected = {name: (np.arange(math.prod(shape), dtype="f") % 3 - 1).reshape(shape) for name, shape in shapes.items()}
    optimizer = Momentum(1.0, 1.0, momentum_dtype=dtype)
    checkpoint = Checkpoints(STORED_DIRECTORY / "packed_1").verify(1)
    slot_shapes, _ = jax.eval_shape(optimizer.tree_init, expected)
    slots = {}
    for name, slot in slot_shapes.items():
        slots[name] = {key: checkpoint.read(f"{dtype}.{name}.{key}") for key in slot}
    zeros = jax.tree.map(np.zeros_like, expected)
    weights, _, _ = jax.jit(optimizer.tree_update)(1, zeros, zeros, slots, {})
    for name, weight in weights.items():
        np.testing.assert_allclose(-np.asarray(weight), expected[name], atol=tolerance)
