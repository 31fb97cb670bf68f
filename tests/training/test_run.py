"""`sketchax train` and `sketchax eval`, run as a user runs them."""

import json
import math
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sketchax.cli import main
from tests.support.commands import MAIN_CONFIG_FLAG, format_flags, read_metrics, read_summary, run_train_command
from tests.support.paths import ROOT

OVERLAYS = sorted(path.stem for path in (ROOT / "sketchax/configs/optimizers").glob("*.gin"))
UNIFORM_LOSS = math.log(16)  # The loss of a model that knows only which bytes occur in the corpus.

pytestmark = pytest.mark.slow


def read_checkpoint_bytes(run_directory, step):
    import orbax.checkpoint as ocp

    arrays = ocp.PyTreeCheckpointer().restore(run_directory / "checkpoints" / str(step) / "state")
    return {name: array.tobytes() for name, array in arrays.items()}


def read_top_level_files(directory):
    return {path: path.read_bytes() for path in directory.glob("*.*")}


@pytest.fixture(scope="module")
def run_settings(tiny):
    return tiny | {
        "Transformer.dropout": 0.1,
        "Transformer.weight_dtype": "bfloat16",
        "SM3.momentum_dtype": "int8",
        "STEPS": 60,
        "CHECKPOINT_EVERY": 25,
        "EVAL_EVERY": 20,
        "LOG_EVERY": 7,
    }


@pytest.fixture(scope="module")
def finished_run(run_settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    assert run_train_command(directory, MAIN_CONFIG_FLAG, settings=run_settings) == 0
    return directory


def test_run_learns_and_writes_its_files(finished_run):
    records = read_metrics(finished_run)
    summary = read_summary(finished_run)
    assert [record["step"] for record in records] == sorted({*range(7, 60, 7), 20, 40, 60})
    assert [record["step"] for record in records if "eval/loss" in record] == [20, 40, 60]
    assert summary["eval/loss"] == records[-1]["eval/loss"] < 1.5
    assert 0.4 < summary["eval/accuracy"] < 1
    assert summary["step"] == 60
    assert summary["parameters"] == 37024
    assert summary["train_seconds"] > 0
    assert 1 < summary["state_bytes"] / summary["parameters"] < 1.5
    assert sorted(path.name for path in (finished_run / "checkpoints").iterdir()) == ["25", "50", "60"]
    assert list((finished_run / "tensorboard").iterdir())


@pytest.mark.cpu
def test_run_resumes_from_its_own_config_bit_for_bit(finished_run, tmp_path, capsys):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    for step in ("50", "60"):
        shutil.rmtree(directory / "checkpoints" / step)
    assert run_train_command(directory, f"--gin_file={directory}/config.gin", settings={}) == 0
    assert read_metrics(directory) == read_metrics(finished_run)
    assert read_checkpoint_bytes(directory, 60) == read_checkpoint_bytes(finished_run, 60)
    output = capsys.readouterr().out
    for expected in ("Resuming from step 25", "Sample:", "bytes per parameter", str(directory)):
        assert expected in output


def test_sigterm_saves_and_the_same_command_finishes(tiny, tmp_path):
    settings = tiny | {"STEPS": 1000, "LOG_EVERY": 500, "Experiment.eval_examples": 8}
    flags = [MAIN_CONFIG_FLAG, *format_flags(settings), f"--output_dir={tmp_path}"]
    command = [sys.executable, ROOT / "train.py", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        next(line for line in process.stdout if line.startswith("step "))
        process.send_signal(signal.SIGTERM)
        process.communicate()
    assert process.returncode == 143
    assert list((tmp_path / "checkpoints").iterdir())
    assert main(["train", *flags]) == 0
    assert [record["step"] for record in read_metrics(tmp_path)] == [250, 500, 750, 1000]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"Transformer.heads": 4}, "Transformer.heads: 2 -> 4"),
        ({"SM3.momentum_type": "nesterov"}, "SM3.momentum_type"),
        ({"SEED": 1}, "seed: 0 -> 1"),
        ({"DATA": "none"}, "the content of the data"),
        ({"STEPS": 10}, "already at step 60"),
    ],
)
def test_directory_of_another_run_is_rejected_and_unchanged(finished_run, run_settings, capsys, change, message):
    before = read_top_level_files(finished_run)
    assert run_train_command(finished_run, MAIN_CONFIG_FLAG, settings=run_settings | change) == 2
    assert message in capsys.readouterr().err
    assert read_top_level_files(finished_run) == before


def test_run_resumes_with_more_steps_another_rate_and_another_mesh(finished_run, run_settings, tmp_path):
    directory = shutil.copytree(finished_run, tmp_path / "run")
    change = {"STEPS": 63, "LEARNING_RATE": 0.02, "Schedule.decay": "constant", "MESH": {"fsdp": 2}}
    assert run_train_command(directory, MAIN_CONFIG_FLAG, settings=run_settings | change) == 0
    assert read_metrics(directory)[-1]["optimizer/learning_rate"] == pytest.approx(0.02)


def test_diverged_run_fails_and_saves_no_checkpoint(tiny, tmp_path, capsys):
    settings = tiny | {"LEARNING_RATE": 1e38, "SM3.weight_decay": 1e9, "STEPS": 1}
    assert run_train_command(tmp_path, MAIN_CONFIG_FLAG, settings=settings) == 1
    assert "diverged" in capsys.readouterr().err
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_overlay_trains_the_transformer(tiny, tmp_path, overlay):
    settings = tiny | {"STEPS": 150, "LanguageModel.sample_length": 0}
    overlay_flag = f"--gin_file=configs/optimizers/{overlay}.gin"
    assert run_train_command(tmp_path, MAIN_CONFIG_FLAG, overlay_flag, settings=settings) == 0
    assert read_metrics(tmp_path)[-1]["eval/loss"] < UNIFORM_LOSS


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"MLP.activation": "relu"},
        {"Classification.model": "@ConvNet()", "MESH": {"fsdp": 2}},
        {"VSGD.form": "global"},
    ],
)
def test_vsgd_classifies_with_no_tuning(tmp_path, change):
    settings = {"STEPS": 800, "EVAL_EVERY": 800, "CHECKPOINT_EVERY": 800, "MESH": {"data": 1}} | change
    assert run_train_command(tmp_path, "--gin_file=configs/vsgd_mlp.gin", settings=settings) == 0
    last = read_metrics(tmp_path)[-1]
    assert last["eval/accuracy"] > 0.6
    assert last["optimizer/rate"] > 0
    assert last["optimizer/tau"] >= 1


def test_nearest_embedding_has_the_same_prefix(corpus, tmp_path, capsys):
    settings = {"DATA": corpus, "STEPS": 300, "BATCH_SIZE": 256, "MESH": {"fsdp": 2}}
    assert run_train_command(tmp_path, "--gin_file=configs/adagrad_embeddings.gin", settings=settings) == 0
    word, nearest = capsys.readouterr().out.split("Nearest neighbours:\n")[1].split()[:2]
    assert word[:3] == nearest[:3]


def test_documented_custom_optimizer_is_selected_from_gin(tiny, tmp_path, monkeypatch):
    section = (ROOT / "docs/optimizers.md").read_text().split("## Adding an optimizer")[1]
    module, overlay = re.findall(r"^```.*?\n(.*?)^```", section, re.DOTALL | re.MULTILINE)[:2]
    monkeypatch.chdir(tmp_path)
    Path("lion.py").write_text(module)
    Path("lion.gin").write_text(overlay)
    assert run_train_command("run", MAIN_CONFIG_FLAG, "--gin_file=lion.gin", settings=tiny | {"STEPS": 100}) == 0
    assert read_metrics(tmp_path / "run")[-1]["eval/loss"] < UNIFORM_LOSS


def test_run_inside_its_data_directory_resumes_and_is_scored_from_anywhere(tiny, corpus, tmp_path, monkeypatch, capsys):
    (tmp_path / "project/texts").mkdir(parents=True)
    shutil.copy(corpus, tmp_path / "project/texts")
    monkeypatch.chdir(tmp_path / "project")
    for steps in (2, 3):
        assert run_train_command("texts/run", MAIN_CONFIG_FLAG, settings=tiny | {"DATA": "texts", "STEPS": steps}) == 0
    moved_run = Path(shutil.move("texts/run", tmp_path / "moved"))
    monkeypatch.chdir(corpus.parent)
    capsys.readouterr()
    assert main(["eval", str(moved_run), "--json"]) == 0
    output, errors = capsys.readouterr()
    expected_loss = read_metrics(moved_run)[-1]["eval/loss"]
    assert json.loads(output)["eval/loss"] == pytest.approx(expected_loss)
    assert "Note" not in errors

    # If the launch directory has moved too, relative paths start at the current directory.
    monkeypatch.chdir(shutil.move(tmp_path / "project", tmp_path / "renamed"))
    assert main(["eval", str(moved_run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(expected_loss)


def test_eval_rejects_held_out_data_that_may_have_been_trained_on(finished_run, capsys):
    assert main(["eval", str(finished_run), "--gin.Text.held_out=0.5"]) == 2
    assert "may have been trained on" in capsys.readouterr().err


def test_run_on_another_standard_library_is_rejected_until_that_is_set(tiny, corpus, tmp_path, monkeypatch, capsys):
    lines = corpus.read_text().splitlines(keepends=True)
    library = tmp_path / "python3.11"
    library.mkdir()
    for index, name in enumerate(("os.py", "aifc.py")):
        (library / name).write_text("".join(lines[index::2]))
    directory = tmp_path / "run"
    settings = tiny | {"DATA": None}
    monkeypatch.setenv("SKETCHAX_STDLIB", str(library))
    assert run_train_command(directory, MAIN_CONFIG_FLAG, settings=settings) == 0
    record = json.loads((directory / "run.json").read_text())
    del record["directory"]  # As release 0.1.0 stored it.
    (directory / "run.json").write_text(json.dumps(record))

    monkeypatch.delenv("SKETCHAX_STDLIB")
    assert main(["eval", str(directory)]) == 2
    assert run_train_command(directory, MAIN_CONFIG_FLAG, settings=settings | {"STEPS": 6}) == 2
    assert capsys.readouterr().err.count("set SKETCHAX_STDLIB") == 2

    monkeypatch.setenv("SKETCHAX_STDLIB", str(library))
    assert main(["eval", str(directory)]) == 0
    assert run_train_command(directory, MAIN_CONFIG_FLAG, settings=settings | {"STEPS": 6}) == 0
    assert read_metrics(directory)[-1]["step"] == 6
