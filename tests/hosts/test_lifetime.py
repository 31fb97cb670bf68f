"""Runs in several real processes on loopback."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
from compare_hosts import CASES, TOLERANCE, compute_max_loss_difference, train_new_run
from processes import Launch, format_flags, read_metrics, read_stored_arrays

pytestmark = [pytest.mark.cpu, pytest.mark.slow]
ENDLESS_FLAGS = format_flags({"STEPS": 10**6, "EVAL_EVERY": 10**6, "CHECKPOINT_EVERY": 10**6})


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("hosts")


@pytest.fixture(scope="module")
def command(corpus):
    return [*CASES["int8"], *format_flags({"DATA": corpus, "CHECKPOINT_EVERY": 4})]


@pytest.fixture(scope="module")
def single_process_directory(command, scratch):
    return train_new_run(command, 1, scratch)


@pytest.fixture(scope="module")
def two_process_run(command, scratch):
    """A run with no --output_dir, and its directory."""
    run = Launch([command] * 2, scratch).wait_for_success()
    (directory,) = (scratch / "runs").iterdir()
    return run, directory


def test_two_processes_share_a_directory_and_match_one(single_process_directory, two_process_run):
    run, directory = two_process_run
    assert len(read_metrics(directory)) == 8
    assert compute_max_loss_difference(single_process_directory, directory) < TOLERANCE
    assert json.loads((directory / "summary.json").read_text())["devices"]["count"] == 2
    assert "in 2 processes" in run.read_output(0)
    assert "Step 8" in run.read_output(0)
    assert "Step 8" not in run.read_output(1)


def test_four_processes_resume_from_the_checkpoint_of_two(
    command, single_process_directory, two_process_run, scratch, tmp_path
):
    directory = shutil.copytree(two_process_run[1], tmp_path / "run")
    shutil.rmtree(directory / "checkpoints/8")
    run = Launch(
        [[*command, "--gin.MESH={'fsdp': 2, 'tensor': 2}", f"--output_dir={directory}"]] * 4, scratch
    ).wait_for_success()
    assert "Resuming from step 4" in run.read_output()
    assert compute_max_loss_difference(single_process_directory, directory) < TOLERANCE


def test_one_process_resumes_from_the_int8_slots_and_sketches_of_two(
    command, single_process_directory, two_process_run, scratch, tmp_path
):
    directory = shutil.copytree(two_process_run[1], tmp_path / "run")
    shutil.rmtree(directory / "checkpoints/8")
    run = Launch([[*command, f"--output_dir={directory}"]], scratch).wait_for_success()
    assert "Resuming from step 4" in run.read_output()
    assert compute_max_loss_difference(single_process_directory, directory) < TOLERANCE


def test_sparse_table_on_two_devices_per_process_matches_one_process(corpus, scratch, tmp_path):
    command = [*CASES["sparse_table"], f"--gin.DATA={corpus}"]
    run = Launch([[*command, f"--output_dir={tmp_path}"]] * 2, scratch, devices=2).wait_for_success()
    assert compute_max_loss_difference(train_new_run(command, 1, scratch), tmp_path) < TOLERANCE
    assert "Nearest neighbours:" in run.read_output()


def test_primary_host_computes_bleu_and_translates(scratch, tmp_path):
    settings = {"STEPS": 1, "Transformer.dropout": 0.0, "SM3.momentum": 0.0, "SM3.weight_decay": 0.0}
    command = [*CASES["translation"], *format_flags(settings), f"--output_dir={tmp_path}"]
    run = Launch([command] * 2, scratch).wait_for_success()
    assert 0 <= read_metrics(tmp_path)[-1]["eval/bleu"] < 100
    assert "Translations:" in run.read_output()


def test_signal_to_either_process_saves_one_step_and_a_killed_peer_ends_the_other(command, scratch, tmp_path):
    commands = [[*command, *ENDLESS_FLAGS, f"--output_dir={tmp_path}"]] * 2
    for signal_number, index in ((signal.SIGTERM, 1), (signal.SIGINT, 0)):
        with Launch(commands, scratch) as run:
            run.wait_until(lambda run=run: "\nstep " in run.read_output())
            run.send_signal(signal_number, index)
            assert run.wait_for_exit() == [128 + signal_number] * 2
        step = read_metrics(tmp_path)[-1]["step"]
        assert all(f"saved at step {step}." in run.read_output(index) for index in (0, 1))
        assert read_stored_arrays(tmp_path, step)["step"] == step.to_bytes(4, sys.byteorder)
    assert [line["step"] for line in read_metrics(tmp_path)] == list(range(1, step + 1))
    with Launch([[*command, "--gin.CHECKPOINT_EVERY=1"] for command in commands], scratch, heartbeat_seconds=5) as run:
        run.wait_until(lambda: list(tmp_path.glob("checkpoints/*-tmp")))
        run.send_signal(signal.SIGKILL, 1)
        assert run.wait_for_exit()[0] not in (0, -signal.SIGKILL)


def test_signal_during_startup_ends_both_processes(command, scratch, tmp_path):
    with Launch([[*command, *ENDLESS_FLAGS, f"--output_dir={tmp_path}"]] * 2, scratch) as run:
        run.wait_until(lambda: "Mesh:" in run.read_output())
        run.send_signal(signal.SIGTERM, 1)
        assert run.wait_for_exit() == [143, 143]


@pytest.mark.parametrize(
    ("primary_settings", "secondary_settings", "message"),
    [
        ({}, {"SEED": 1}, "Process 1 differs from process 0: Experiment.seed is 1, not 0"),
        ({}, {"DATA": __file__}, "the data's fingerprint"),
        ({}, {"DATA": "missing.txt"}, "missing.txt"),
        ({"STPES": 5}, {}, "Did you mean 'STEPS'"),
        ({"MESH": {"data": 1}}, {"MESH": {"data": 1}}, "must use all of them"),
    ],
)
def test_user_error_on_either_host_ends_both_processes(
    command, scratch, tmp_path, primary_settings, secondary_settings, message
):
    run = Launch(
        [
            [*command, *format_flags(settings), f"--output_dir={tmp_path}/run"]
            for settings in (primary_settings, secondary_settings)
        ],
        scratch,
    )
    assert run.wait_for_exit() == [2, 2]
    assert not (tmp_path / "run").exists()
    assert all(message in run.read_output(index) and "Traceback" not in run.read_output(index) for index in (0, 1))
