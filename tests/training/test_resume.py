"""Repeating a command ends where an uninterrupted run would have, and harms no directory that is not its own."""

import errno
import json
import os
import shutil
import signal
import sys

import pytest

from sketchax.checkpoint import Checkpoints, _directory
from sketchax.config.flags import ConfigArgs
from sketchax.errors import RunError, RunInterrupted, UserError
from sketchax.storage import lock_directory, resolve_run_directory
from sketchax.training.bindings import describe_change
from sketchax.training.experiment import Experiment, load_experiment
from sketchax.training.loop_state import LoopState
from sketchax.training.resume import check_config_changes
from sketchax.training.run import run_experiment
from tests.support.paths import ROOT
from tests.support.trainers import load_config

sys.path.insert(0, str(ROOT / "scripts"))
from kill_runs import SETTINGS, STEPS, read_final_state, run_with_kills
from processes import Launch, format_flags, read_metrics, read_stored_arrays

pytestmark = pytest.mark.cpu


@pytest.fixture(scope="module")
def run_training(corpus):
    """Runs the kill script's config with some changes. Runs of one shape share their compiled programs."""
    programs_by_shape = {}

    def run_with_changes(directory, changes=(), **options):
        settings = SETTINGS | {"DATA": corpus, "MESH": {"data": 1}} | dict(changes)
        shape = repr([item for item in settings.items() if item[0].startswith(("Transformer.", "Text.", "SM3."))])

        def make_trainer(experiment):
            trainer = experiment.create_trainer()
            trainer._programs = programs_by_shape.setdefault(shape, {})
            return trainer

        built = load_config(settings)
        directory = resolve_run_directory(directory)
        return run_experiment(built, directory, make_trainer=make_trainer, show_preview=False, **options)

    return run_with_changes


@pytest.fixture(scope="module")
def finished_run(run_training, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    run_training(directory)
    return directory


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def call_at_step(monkeypatch, step, action):
    """Calls `action` in the middle of the loop, when it records the timing of `step`."""
    add_timing = LoopState.add_timing

    def call_and_add_timing(self, current_step, rates):
        if current_step == step:
            action()
        add_timing(self, current_step, rates)

    monkeypatch.setattr(LoopState, "add_timing", call_and_add_timing)


@pytest.mark.slow
def test_random_kills_do_not_change_the_result(corpus, tmp_path):
    counts, failures = run_with_kills(3, 0, tmp_path, corpus)
    assert counts["kills"] == 3
    assert counts["runs"]
    assert not failures


@pytest.mark.slow
def test_sigterm_during_start_up_exits_with_143(corpus, tmp_path):
    command = [*format_flags(SETTINGS | {"DATA": corpus, "STEPS": 10**6}, "sm3_transformer"), "--output_dir=run"]
    with Launch([command], tmp_path) as launch:
        launch.wait_until(lambda: "Mesh:" in launch.read_output())
        launch.send_signal(signal.SIGTERM)
        assert launch.wait_for_exit() == [143]
        assert "Traceback" not in launch.read_output()


@pytest.mark.slow
@pytest.mark.parametrize("step", [15, STEPS])
def test_stop_saves_even_when_the_signal_is_repeated(run_training, finished_run, tmp_path, monkeypatch, step):
    def signal_twice():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)

    call_at_step(monkeypatch, step, signal_twice)
    with pytest.raises(RunInterrupted, match=f"saved at step {step}"):
        run_training(tmp_path)
    assert not (tmp_path / "summary.json").exists()
    run_training(tmp_path)
    assert read_final_state(tmp_path) == read_final_state(finished_run)


@pytest.mark.slow
@pytest.mark.parametrize("step", [5, STEPS])
def test_failed_save_is_reported_as_neither_a_stop_nor_an_end(run_training, finished_run, tmp_path, monkeypatch, step):
    publish = _directory.StepDirectory.publish

    def publish_or_fail(self, saved_step):
        if saved_step == step:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return publish(self, saved_step)

    monkeypatch.setattr(_directory.StepDirectory, "publish", publish_or_fail)
    if step < STEPS:
        call_at_step(monkeypatch, step, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(RunError, match="No space left"):
        run_training(tmp_path)
    assert not (tmp_path / "summary.json").exists()
    monkeypatch.undo()
    run_training(tmp_path)
    assert read_final_state(tmp_path) == read_final_state(finished_run)


def test_failed_save_ends_the_run_before_the_next_save(run_training, tmp_path, monkeypatch):
    save = Checkpoints.save

    def save_and_wait(self, *arguments):
        save(self, *arguments)
        self._pending_save.exception()

    monkeypatch.setattr(_directory.StepDirectory, "publish", lambda *_: tmp_path.mkdir())  # It exists, so this fails.
    monkeypatch.setattr(Checkpoints, "save", save_and_wait)
    with pytest.raises(RunError, match="Cannot save step 20"):
        run_training(tmp_path, {"CHECKPOINT_EVERY": 20, "LOG_EVERY": 1})
    assert read_metrics(tmp_path)[-1]["step"] == 20


def test_new_directory_is_locked_before_the_data_is_read_and_removed_on_error(run_training, tmp_path, monkeypatch):
    def start_second_writer(_):
        monkeypatch.setattr(Experiment, "create_trainer", None)
        run_training(tmp_path / "new/run")

    monkeypatch.setattr(Experiment, "create_trainer", start_second_writer)
    with pytest.raises(UserError, match="Another run is writing"):
        run_training(tmp_path / "new/run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_finished", [True, False])
def test_run_at_its_last_step_is_scored_again_only_if_unfinished(run_training, finished_run, run_copy, is_finished):
    if not is_finished:
        (run_copy / "summary.json").unlink()
    before = read_all_files(run_copy)
    scored_steps = []
    run_training(run_copy, on_evaluation=lambda step, _: scored_steps.append(step))
    if is_finished:
        assert read_all_files(run_copy) == before
    assert read_final_state(run_copy) == read_final_state(finished_run)
    assert scored_steps == ([] if is_finished else [STEPS])


def test_run_shortened_to_its_checkpoint_gets_its_scores(run_training, finished_run, run_copy):
    shutil.rmtree(run_copy / "checkpoints/60")
    summary = run_training(run_copy, {"STEPS": 55})
    *earlier, last = read_metrics(run_copy)
    assert earlier == [record for record in read_metrics(finished_run) if record["step"] < 55]
    assert last["step"] == summary["step"] == 55
    assert last["eval/loss"] == summary["eval/loss"]


def test_corrupt_checkpoint_is_quarantined_but_not_by_a_rejected_run(run_training, finished_run, run_copy):
    largest = max((run_copy / "checkpoints/60/state").rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-1])
    before = read_all_files(run_copy)
    with pytest.raises(UserError, match="seed: 0 -> 1"):
        run_training(run_copy, {"SEED": 1})
    assert read_all_files(run_copy) == before
    run_training(run_copy)
    assert read_final_state(run_copy) == read_final_state(finished_run)
    assert (run_copy / "checkpoints/60.damaged").is_dir()


@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Transformer.heads": 4}, "Transformer.heads: 2 -> 4"),
        ({"SM3.momentum_dtype": "float32"}, "SM3.momentum_dtype"),
        ({"Text.tokenizer": "@Subwords()"}, "Text.tokenizer"),
        ({"DATA": __file__}, "the content of the data"),
    ],
)
def test_different_run_is_rejected_and_changes_no_file(run_training, run_copy, has_checkpoint, change, message):
    if not has_checkpoint:
        shutil.rmtree(run_copy / "checkpoints")
        (run_copy / "summary.json").unlink()
    before = read_all_files(run_copy)
    with pytest.raises(UserError, match=message):
        run_training(run_copy, change)
    assert read_all_files(run_copy) == before


def test_locked_run_and_finished_run_without_checkpoints_are_rejected(run_training, run_copy):
    with lock_directory(run_copy), pytest.raises(UserError, match="Another run is writing"):
        run_training(run_copy)
    shutil.rmtree(run_copy / "checkpoints")
    with pytest.raises(UserError, match="checkpoints are gone"):
        run_training(run_copy)


@pytest.mark.parametrize("name", ["config.gin", "run.json", "metrics.jsonl", "artifacts/tokenizer.json"])
def test_file_that_no_run_wrote_is_never_overwritten(run_training, tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("[1]")
    with pytest.raises(UserError, match=f"overwrite its {name.partition('/')[0]}"):
        run_training(tmp_path)
    assert read_all_files(tmp_path) == {path: b"[1]"}


@pytest.mark.slow
def test_run_starts_beside_other_files_and_a_copy_of_its_config(run_training, finished_run, tmp_path):
    shutil.copy(finished_run / "config.gin", tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    run_training(tmp_path)
    assert read_final_state(tmp_path) == read_final_state(finished_run)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_changes_of_steps_and_rate_are_recorded(run_training, run_copy):
    run_training(run_copy, {"STEPS": 62, "LEARNING_RATE": 0.02})
    changes = {change["name"]: change for change in Checkpoints(run_copy).info()["changes"]}
    assert changes["SM3.learning_rate"] == {"step": 60, "name": "SM3.learning_rate", "old": "0.01", "new": "0.02"}
    assert changes["Experiment.steps"]["new"] == "62"
    assert json.loads((run_copy / "run.json").read_text())["steps"] == 62


@pytest.mark.parametrize("change", [{"LEARNING_RATE": 0.02}, {"BATCH_SIZE": 16}, {"Schedule.decay": "constant"}])
def test_finished_run_rejects_settings_that_no_step_would_use(run_training, run_copy, change):
    before = read_all_files(run_copy)
    with pytest.raises(UserError, match="has completed all 60 steps, so no step would use"):
        run_training(run_copy, change)
    assert read_all_files(run_copy) == before


def test_new_run_starts_from_the_weights_of_another(run_training, finished_run, tmp_path):
    before = read_all_files(finished_run)
    warm_start = {"Experiment.init_from": finished_run, "STEPS": 1, "LEARNING_RATE": 0.0}
    with pytest.raises(UserError, match=r"Transformer\.heads: 2 -> 4"):
        run_training(tmp_path, warm_start | {"Transformer.heads": 4})
    run_training(tmp_path, warm_start)
    parent = read_stored_arrays(finished_run, STEPS)
    child = read_stored_arrays(tmp_path, 1)
    changed_fields = {name.partition(".")[0] for name in parent if parent[name] != child[name]}
    assert changed_fields == {"step", "slots", "opt_params"}
    assert read_all_files(finished_run) == before


GROUP = ["Experiment.groups = {'embedding': @table/SM3()}", "table/SM3.momentum = 0.5"]
OPTAX = ["Experiment.optimizer = @optax.sgd()", "Experiment.schedules = None"]
CONSTANT_RATE = ["optax.sgd.learning_rate = 0.1"]
COSINE_RATE = [
    "optax.sgd.learning_rate = @optax.cosine_decay_schedule()",
    "optax.cosine_decay_schedule.init_value = 0.1",
    "optax.cosine_decay_schedule.decay_steps = %STEPS",
]


def load_with_lines(directory, lines):
    path = directory / "my.gin"
    path.write_text("\n".join(lines))
    return load_experiment(ConfigArgs(("configs/sm3_transformer.gin", str(path))))


def describe_resume(directory, stored_bindings, lines):
    """Returns the changes when a run at step 1 with `stored_bindings` resumes with these gin `lines`."""
    changes = check_config_changes(load_with_lines(directory, lines), directory, stored_bindings, step=1)
    return [describe_change(change) for change in changes]


@pytest.mark.parametrize(
    ("lines", "added_lines", "expected"),
    [
        (GROUP, ["table/SM3.momentum = 0.25"], "table/SM3.momentum: 0.5 -> 0.25"),
        (OPTAX + CONSTANT_RATE, ["optax.sgd.learning_rate = 0.2"], "learning_rate: 0.1 -> 0.2"),
        (OPTAX + COSINE_RATE, ["STEPS = 2000"], "decay_steps: 1200 -> 2000"),
        (OPTAX + CONSTANT_RATE, COSINE_RATE, "init_value: unset -> 0.1"),
    ],
)
def test_rates_of_groups_and_of_optax_may_change(tmp_path, lines, added_lines, expected):
    stored = load_with_lines(tmp_path, lines).bindings
    assert any(change.endswith(expected) for change in describe_resume(tmp_path, stored, lines + added_lines))


def test_structure_of_a_group_may_not_change(tmp_path):
    stored = load_with_lines(tmp_path, GROUP).bindings
    with pytest.raises(UserError, match=r"differs in table/SM3.momentum_dtype: 'float32' -> 'int8'\. Use"):
        describe_resume(tmp_path, stored, [*GROUP, "table/SM3.momentum_dtype = 'int8'"])


def test_binding_on_one_side_is_a_change_unless_it_is_a_new_default(tmp_path):
    current = load_with_lines(tmp_path, []).bindings
    older = {name: text for name, text in current.items() if name != "Transformer.norm_eps"}
    assert describe_resume(tmp_path, older, []) == []
    with pytest.raises(UserError, match=r"Transformer\.norm_eps: unset -> 0\.5"):
        describe_resume(tmp_path, older, ["Transformer.norm_eps = 0.5"])
    with pytest.raises(UserError, match=r"activation\.slope: 2 -> unset"):
        describe_resume(tmp_path, current | {"activation.slope": "2"}, [])
