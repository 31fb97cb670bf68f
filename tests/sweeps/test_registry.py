"""Real runs and sweeps of a user's optimizer, whose helper module is edited between launches or during one."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

from sketchax.cli import main
from sketchax.storage import resolve_run_directory
from sketchax.sweeps._runner import Runner
from sketchax.sweeps._trial import Trial
from tests.support.sweeps import install_in_process_executor, read_results

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

RULE = """
import numpy as np
import flax.linen as nn
import optax
import edited_helper
from sketchax.config import register
from sketchax.data import Dataset
from sketchax.tasks import LinenTask

@register
def scaled_sgd(learning_rate):
    return optax.sgd(learning_rate * edited_helper.SCALE)

@register
class Parity(Dataset):
    train_size, eval_size = 64, 16

    def examples(self, split, indices, seeds):
        return {"inputs": indices[:, None] % 2 - 0.5, "targets": indices % 2}

@register
class ParityTask(LinenTask):
    def __init__(self, data):
        self.data, self.model = data, nn.Dense(2)

    def inputs(self, batch):
        return (batch["inputs"],)
"""
CONFIG = """
import edited_rule
include 'configs/base.gin'
STEPS = 2
BATCH_SIZE = 4
LEARNING_RATE = 0.1
MESH = {'data': 1}
Experiment.schedules = None
Experiment.optimizer = @scaled_sgd()
scaled_sgd.learning_rate = %LEARNING_RATE
Experiment.task = @ParityTask()
ParityTask.data = @Parity()
"""


def edit_helper(text):
    """Writes the helper module, and imports it again as a new process would."""
    Path("edited_helper.py").write_text(text)
    importlib.invalidate_caches()
    importlib.reload(importlib.import_module("edited_helper"))


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    (directory / "edited_rule.py").write_text(RULE)
    (directory / "rule.gin").write_text(CONFIG)
    return directory


@pytest.fixture(autouse=True)
def _in_project(project_directory, monkeypatch):
    monkeypatch.chdir(project_directory)
    monkeypatch.syspath_prepend(project_directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    edit_helper("SCALE = 1")


@pytest.fixture(scope="module")
def runner():
    return Runner()


@pytest.fixture
def started_trials(runner, monkeypatch):
    return install_in_process_executor(monkeypatch, runner)


def run_train(directory, *flags):
    return main(["train", "--gin_file=rule.gin", *flags, f"--output_dir={directory}"])


def run_sweep(directory, *flags):
    return main(["sweep", "--gin_file=rule.gin", *flags, f"--output_dir={directory}"])


def list_variant_names(directory):
    return {row["variant"] for row in read_results(directory).values()}


def test_resume_stores_both_sources_and_a_finished_run_refuses_an_edit(tmp_path, capsys):
    assert run_train(tmp_path) == 0
    edit_helper("SCALE = 1  # A comment is no change.")
    assert run_train(tmp_path) == 0
    edit_helper("SCALE = 2")
    assert run_train(tmp_path) == 2
    assert "the source has changed since: edited_helper.py" in capsys.readouterr().err
    assert run_train(tmp_path, "--gin.STEPS=3") == 0
    record = json.loads((tmp_path / "run.json").read_text())
    [change] = [change for change in record["changes"] if change["name"] == "source"]
    assert (change["step"], change["files"], record["task_files"]) == (2, ["edited_helper.py"], ["edited_rule.py"])
    for version, text in ((change["old"], "SCALE = 1"), (change["new"], "SCALE = 2")):
        stored = tmp_path / "artifacts/source" / version
        assert (stored / "edited_helper.py").read_text() == text
        assert (stored / "edited_rule.py").read_text() == RULE


def test_sweep_refuses_an_edit_unless_it_is_declared_equivalent(tmp_path, started_trials, capsys):
    assert run_sweep(tmp_path, "--seeds=1") == 0
    edit_helper("SCALE = 1\nUNUSED = 2")
    assert run_sweep(tmp_path, "--seeds=2") == run_sweep(tmp_path, "--grid=SEED=[1]") == 2
    assert capsys.readouterr().err.count("edited_helper.py changed since SEED=0 ran") == 2
    assert run_sweep(tmp_path, "--seeds=2", "--ignore_source_changes") == run_sweep(tmp_path, "--seeds=2") == 0
    assert started_trials == ["SEED=0", "SEED=1"]
    assert len(list_variant_names(tmp_path)) == 1
    edit_helper("SCALE = 2")
    assert run_sweep(tmp_path, "--seeds=2") == 2


def test_edit_during_a_sweep_stops_it_until_it_is_undone(tmp_path, runner, monkeypatch, capsys):
    edits = {"SEED=1": "SCALE = 2"}

    def edit_before(trial):
        edit_helper(edits.pop(trial.directory.name, "SCALE = 1"))

    started_trials = install_in_process_executor(monkeypatch, runner, edit_before)
    assert run_sweep(tmp_path, "--seeds=3") == 1
    assert "since the sweep began: edited_helper.py" in capsys.readouterr().err
    assert Trial.read(resolve_run_directory(tmp_path / "SEED=1")).status == "pending"
    edit_helper("SCALE = 1")
    assert run_sweep(tmp_path, "--seeds=3") == 0
    assert started_trials == ["SEED=0", "SEED=1", "SEED=1", "SEED=2"]


def test_trial_that_crashed_before_a_checkpoint_reruns_after_a_fix(tmp_path, started_trials):
    assert run_sweep(tmp_path, "--seeds=1") == 0
    shutil.rmtree(tmp_path / "SEED=0/checkpoints")
    (tmp_path / "SEED=0/summary.json").unlink()
    Trial.read(resolve_run_directory(tmp_path / "SEED=0")).save_status("crashed", "A bug.")
    edit_helper("SCALE = 1\nFIXED = True")
    assert run_sweep(tmp_path, "--seeds=1") == 0
    assert started_trials == ["SEED=0", "SEED=0"]


def test_trial_changed_outside_the_sweep_is_replaced(tmp_path, started_trials):
    assert run_sweep(tmp_path, "--seeds=1") == 0
    assert run_train(tmp_path / "SEED=0", "--gin.STEPS=3", "--gin.LEARNING_RATE=0.5") == 0
    assert run_sweep(tmp_path, "--seeds=1") == run_sweep(tmp_path, "--seeds=1") == 0
    assert len(set(started_trials)) == len(started_trials) == len(list_variant_names(tmp_path)) == 2


def test_sweep_refuses_initial_weights_that_have_trained_on(tmp_path, monkeypatch, capsys):
    flag = f"--gin.Experiment.init_from={tmp_path / 'parent'}"
    for parent_steps, expected_status in ((2, 0), (3, 2)):
        assert run_train(tmp_path / "parent", f"--gin.STEPS={parent_steps}") == 0
        install_in_process_executor(monkeypatch, Runner())
        assert run_sweep(tmp_path / "sweep", "--seeds=1", flag) == expected_status
    assert "started from step 2 of" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--search=BATCH_SIZE=choice(4,8)", "--search=STEPS=int(2,4)"])
def test_search_over_the_budget_is_refused(tmp_path, started_trials, capsys, flag):
    assert run_sweep(tmp_path, flag) == 2
    assert "trials of 8 examples to 16 examples" in capsys.readouterr().err
    assert not started_trials
