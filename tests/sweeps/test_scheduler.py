"""`sketchax sweep` on real runs. Tests of processes start real workers; the others keep one runner in this process."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sketchax.cli import main
from sketchax.config.flags import ConfigArgs
from sketchax.step import Trainer
from sketchax.storage import lock_directory
from sketchax.sweeps import _cluster_executor
from sketchax.sweeps._runner import Runner
from sketchax.sweeps._trial import Trial
from tests.support.mock_gcs import MockGcs
from tests.support.mock_slurm import MockSlurm
from tests.support.sweeps import InProcessExecutor, disable_figures, install_in_process_executor, read_results

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
FAULTS_MODULE = """
import os, pathlib, signal, time
import gin
from sketchax.tasks import LanguageModel

@gin.register
def faulty_task(model, data):
    '''Seeds 13 and 14 crash. While the file $SWEEP_THROTTLE exists, a run is slow and records its process ids.'''
    def generate_batches(size, seed, *args, original=data.train_batches, **kwargs):
        if seed == 13:
            os.kill(os.getpid(), signal.SIGKILL)
        if seed == 14:
            raise ZeroDivisionError
        for number, batch in enumerate(original(size, seed, *args, **kwargs), 1):
            if (path := pathlib.Path(os.environ.get("SWEEP_THROTTLE", __file__ + "-"))).exists():
                if number == 2:
                    path.with_suffix(".pids").write_text(f"{os.getpid()} {os.getppid()}.")
                time.sleep(0.1)
            yield batch
    data.train_batches = generate_batches
    return LanguageModel(model, data, sample_length=0)
"""
CONFIG = """
import sweep_faults
include 'configs/sm3_transformer.gin'
LEARNING_RATE = 0.03
Experiment.task = @faulty_task()
faulty_task.model = @Transformer()
faulty_task.data = @Text()
Experiment.eval_examples = 8
STEPS = 150
EVAL_EVERY = 50
BATCH_SIZE = 4
MESH = {'data': 1}
Text.sequence_length = 8
Transformer.width = 8
Transformer.layers = 1
Transformer.heads = 1
Transformer.mlp_width = 8
"""


@pytest.fixture(scope="module")
def base_argv(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("config")
    (directory / "sweep_faults.py").write_text(FAULTS_MODULE)
    (directory / "small.gin").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("JAX_COMPILATION_CACHE_DIR", str(directory / "compiled"))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        yield ["sweep", f"--gin_file={directory / 'small.gin'}", f"--gin.DATA={corpus}"]


@pytest.fixture(scope="module")
def runner():
    return Runner()


@pytest.fixture
def started_trials(runner, monkeypatch):
    """Runs trials in this process, and lists their names."""
    return install_in_process_executor(monkeypatch, runner)


@pytest.fixture
def in_process_checks(runner, monkeypatch):
    """Checks the configs of a cluster sweep in this process. Its jobs still start real workers."""
    monkeypatch.setattr(_cluster_executor, "LocalExecutor", lambda *_, **__: InProcessExecutor(runner))
    monkeypatch.setattr("sketchax.jobs._cluster_pool.POLL_SECONDS", 0.2)
    disable_figures(monkeypatch)


@pytest.fixture(scope="module")
def grid_directory(base_argv, tmp_path_factory):
    directory = tmp_path_factory.mktemp("grid") / "sweep"
    grids = ["--grid=LEARNING_RATE=[0.03,1e30]", "--grid=SEED=[0,1]"]
    assert main([*base_argv, *grids, "--workers=2", f"--output_dir={directory}"]) == 0
    return directory


@pytest.fixture
def throttle_file(tmp_path, monkeypatch):
    (file := tmp_path / "hold").touch()
    monkeypatch.setenv("SWEEP_THROTTLE", str(file))
    yield file
    file.unlink(missing_ok=True)


def read_metrics_text(directory):
    return (directory / "metrics.jsonl").read_text()


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def wait_for_training(throttle_file):
    """Waits until a trial is in its loop, and returns the process ids of its worker and of the worker's parent."""
    file = throttle_file.with_suffix(".pids")
    wait_until(lambda: file.exists() and file.read_text().endswith("."))
    pids = [int(word) for word in file.read_text().rstrip(".").split()]
    file.unlink()
    return pids


def has_exited(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] in ("", "Z")


def test_grid_has_a_row_for_each_trial(grid_directory):
    rows = read_results(grid_directory)
    assert {name: row["status"] for name, row in rows.items()} == {
        f"LEARNING_RATE={rate}-SEED={seed}": status
        for rate, status in (("0.03", "done"), ("1e+30", "diverged"))
        for seed in (0, 1)
    }
    trial = grid_directory / "LEARNING_RATE=0.03-SEED=1"
    assert (
        float(rows[trial.name]["eval/loss"]) == json.loads(read_metrics_text(trial).splitlines()[-1])["eval/loss"] < 3
    )
    assert json.loads((trial / "trial.json").read_text())["settings"] == {"LEARNING_RATE": 0.03, "SEED": 1}
    assert "Step 150: eval loss" in (trial / "log.txt").read_text()
    assert (grid_directory / "report.html").exists()
    assert Trial.read(grid_directory / "LEARNING_RATE=0.03-SEED=0").crowded


def test_config_of_a_trial_reproduces_it(grid_directory, tmp_path):
    trial = grid_directory / "LEARNING_RATE=0.03-SEED=1"
    assert main(["train", f"--gin_file={trial / 'config.gin'}", f"--output_dir={tmp_path}"]) == 0
    assert (
        read_metrics_text(tmp_path)
        == read_metrics_text(trial)
        != read_metrics_text(grid_directory / "LEARNING_RATE=0.03-SEED=0")
    )


def test_trials_share_a_compiled_step_and_only_new_points_run(
    base_argv, grid_directory, started_trials, tmp_path, monkeypatch
):
    traced = []
    trace_step = Trainer._trace_step
    monkeypatch.setattr(Trainer, "_trace_step", lambda self: traced.append(self.task) or trace_step(self))
    argv = [*base_argv, f"--output_dir={tmp_path}"]
    assert main([*argv, "--grid=LEARNING_RATE=[0.1,0.03]", "--gin.SEED=1"]) == 0
    assert read_metrics_text(tmp_path / "LEARNING_RATE=0.03") == read_metrics_text(
        grid_directory / "LEARNING_RATE=0.03-SEED=1"
    )
    extended_grids = ["--grid=LEARNING_RATE=[0.10,3e-2]", "--grid=SEED=[1]", "--grid=Schedule.decay_share=[0.7,0.5]"]
    assert main([*argv, *extended_grids]) == main([*argv, *extended_grids]) == 0
    assert started_trials[2:] == [f"LEARNING_RATE={rate}-Schedule.decay_share=0.5-SEED=1" for rate in (0.1, 0.03)]
    assert len(traced) <= 1
    assert len(read_results(tmp_path)) == 4


def test_other_base_settings_are_rejected(base_argv, grid_directory, corpus, started_trials, tmp_path, capsys):
    before = read_results(grid_directory)
    assert main([*base_argv, "--gin.STEPS=20", "--grid=SEED=[5]", f"--output_dir={grid_directory}"]) == 2
    assert "Experiment.steps: 150 -> 20" in capsys.readouterr().err
    assert read_results(grid_directory) == before
    assert not started_trials

    copy = shutil.copytree(grid_directory / "LEARNING_RATE=0.03-SEED=0", tmp_path / "old")
    (trial := Trial.read(copy)).data = "of other content"
    trial.save_status("done")
    assert main([*base_argv, "--seeds=1", f"--output_dir={tmp_path}"]) == 2
    assert "the content of the data" in capsys.readouterr().err
    with lock_directory(grid_directory):
        assert main([*base_argv, "--seeds=1", f"--output_dir={grid_directory}"]) == 2
    assert "Another run is writing" in capsys.readouterr().err


def test_search_prunes_and_resumes(base_argv, started_trials, tmp_path):
    argv = [*base_argv, "--search=LEARNING_RATE=log(1e-5,0.1)", f"--output_dir={tmp_path}"]
    assert main([*argv, "--trials=5"]) == main([*argv, "--trials=8", "--seeds=2"]) == 0
    rows = read_results(tmp_path)
    assert len(started_trials) == len(set(started_trials)) == len(rows) == 9
    losses_at_step_50 = {
        name: json.loads(read_metrics_text(tmp_path / name).splitlines()[4])["eval/loss"] for name in started_trials
    }
    median = sum(sorted(losses_at_step_50[name] for name in started_trials[:4])[1:3]) / 2
    expected_pruned = {name for name in started_trials[4:8] if losses_at_step_50[name] > median}
    assert expected_pruned
    assert expected_pruned == {name for name, row in rows.items() if (row["status"], row["step"]) == ("pruned", "50")}
    best = min(started_trials[:8], key=lambda name: float(rows[name]["eval/loss"]))
    assert (rows[started_trials[8]]["LEARNING_RATE"], rows[started_trials[8]]["SEED"]) == (
        rows[best]["LEARNING_RATE"],
        "1",
    )


def test_trial_that_raises_is_marked_crashed_and_retried(base_argv, started_trials, tmp_path):
    argv = [*base_argv, "--grid=SEED=[14]", f"--output_dir={tmp_path}"]
    assert main(argv) == main(argv) == 1
    assert started_trials == ["SEED=14"] * 2
    row = read_results(tmp_path)["SEED=14"]
    assert row["status"] == "crashed"
    assert "ZeroDivisionError" in row["error"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--grid=SM3.momentum_type=[ema,emma]", "Trial SM3.momentum_type=emma: "),
        ("--grid=LEARNING_RAET=[1]", "Did you mean 'LEARNING_RATE'"),
        ("--grid=LEARNING_RATE=[0.1,fast]", "fast"),
        ("--grid=overlay=[sm3,adan]", "adam.gin"),
        ("--grid=MESH=[{'data':1},{'data':3}]", "must be a multiple of 3"),
        ("--grid=STEPS=[1,0]", "STEPS must be"),
        ("--search=Schedule.decay_share=linear(0,2)", "Trial Schedule.decay_share=2.0: "),
        ("--grid=DATA=[missing.txt]", "missing.txt"),
    ],
)
def test_every_trial_is_checked_before_any_runs(base_argv, started_trials, tmp_path, capsys, flag, message):
    assert main([*base_argv, flag, f"--output_dir={tmp_path / 'new'}"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("argv", "count", "name"),
    [
        (["--sweep_file=configs/sweeps/optimizers.toml", "--rates=3"], 33, "adam-LEARNING_RATE=0.008-SEED=0"),
        (["--sweep_file=configs/sweeps/sm3_ablation.toml", "--rates=1"], 9, "nesterov-LEARNING_RATE=0.002-SEED=0"),
        (
            ["--grid=MESH=[{'data':2}]", "--grid=Experiment.optimizer=[@SM3(),@Adam()]"],
            2,
            "MESH=data_2-Experiment.optimizer=Adam",
        ),
    ],
)
def test_dry_run_lists_the_trials(base_argv, started_trials, tmp_path, capsys, argv, count, name):
    assert main([*base_argv, *argv, "--dry_run", f"--output_dir={tmp_path}"]) == 0
    *lines, last = capsys.readouterr().out.splitlines()
    assert last.startswith(f"{count} trials")
    assert f"pending  {name}" in lines
    assert not list(tmp_path.iterdir())


def test_one_device_is_recorded_as_the_mesh(base_argv, runner, corpus):
    args = ConfigArgs((base_argv[1].partition("=")[2],), (f"DATA = '{corpus}'", "MESH = None"))
    result = runner.check_config(args, use_one_device=True)
    assert result.device_count == 1
    assert "MESH = {'data': 1}" in result.config
    assert result.bindings["Experiment.mesh"] == "None"


def test_sweep_resumes_after_signals_and_survives_a_killed_worker(
    base_argv, grid_directory, throttle_file, tmp_path, monkeypatch
):
    disable_figures(monkeypatch)
    directory = tmp_path / "sweep"
    argv = [*base_argv, "--grid=SEED=[1,13]", "--workers=1", f"--output_dir={directory}"]
    for number, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        with subprocess.Popen([sys.executable, "-m", "sketchax", *argv], stdout=subprocess.DEVNULL) as process:
            try:
                worker, _ = wait_for_training(throttle_file)
            finally:
                process.send_signal(number)
        assert process.returncode == status
        assert wait_until(lambda pid=worker: has_exited(pid))
        assert len(list((directory / "SEED=1/checkpoints").iterdir())) == 1
    throttle_file.unlink()
    assert main(argv) == 0
    rows = read_results(directory)
    assert rows["SEED=13"]["status"] == "crashed"
    assert "signal 9" in rows["SEED=13"]["error"]
    assert read_metrics_text(directory / "SEED=1") == read_metrics_text(grid_directory / "LEARNING_RATE=0.03-SEED=1")
    assert (directory / "SEED=1/log.txt").read_text().count("Resuming from step") == 2
    assert not Trial.read(directory / "SEED=1").crowded


@pytest.mark.usefixtures("in_process_checks")
def test_preempted_job_saves_and_is_requeued(base_argv, grid_directory, throttle_file, tmp_path):
    def preempt_job():
        with contextlib.ExitStack() as stack:
            stack.callback(throttle_file.unlink)
            os.kill(wait_for_training(throttle_file)[1], signal.SIGUSR2)
            wait_until(lambda: list(directory.glob("SEED=0/checkpoints/[0-9]*")))

    directory = tmp_path / "sweep"
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(preempt_job)
        assert main([*base_argv, "--seeds=2", "--cluster=local", "--workers=1", f"--output_dir={directory}"]) == 0
        future.result()
    [log] = directory.glob(".jobs/*/*.out")
    assert "Requeued job" in log.read_text()
    assert "Resuming from step" in (directory / "SEED=0/log.txt").read_text()
    for seed in (0, 1):
        assert read_metrics_text(directory / f"SEED={seed}") == read_metrics_text(
            grid_directory / f"LEARNING_RATE=0.03-SEED={seed}"
        )


@pytest.mark.usefixtures("in_process_checks")
def test_suspended_job_is_kept_and_cancelled_job_is_resubmitted(
    base_argv, grid_directory, throttle_file, tmp_path, monkeypatch
):
    def suspend_and_preempt():
        with contextlib.ExitStack() as stack:
            stack.callback(throttle_file.unlink)
            wait_for_training(throttle_file)
            slurm.set_state("1", "SUSPENDED")
            slurm.wait_for_queries(3)
            assert slurm.list_job_ids() == ["1"]
            slurm.preempt("1")
            wait_until(lambda: list(directory.glob("SEED=0/checkpoints/[0-9]*")))

    directory = tmp_path / "sweep"
    slurm = MockSlurm(tmp_path / "slurm", monkeypatch)
    flags = ["--seeds=1", "--cluster=slurm", "--submitit=gpus_per_node=0", f"--output_dir={directory}"]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(suspend_and_preempt)
        assert main([*base_argv, *flags]) == 0
        future.result()
    assert slurm.list_job_ids() == ["1", "2"]
    assert slurm.get_job("2") | {"cpus": 8, "memory": "32GB"} == slurm.get_job("2")
    assert "Resuming from step" in (directory / "SEED=0/log.txt").read_text()
    assert read_metrics_text(directory / "SEED=0") == read_metrics_text(grid_directory / "LEARNING_RATE=0.03-SEED=0")


def test_full_disk_ends_the_sweep_and_fails_no_trial(base_argv, tmp_path):
    code = "import resource, sys; from sketchax.cli import main; "
    code += "resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000)); sys.exit(main())"
    argv = [*base_argv, "--seeds=2", "--workers=1", "--gin.STEPS=2", f"--output_dir={tmp_path}"]
    process = subprocess.run([sys.executable, "-B", "-W", "ignore", "-c", code, *argv], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "Make room" in process.stderr
    assert [Trial.read(path.parent).status for path in tmp_path.glob("*/trial.json")] == ["running"]


def test_sweep_writes_to_a_bucket(base_argv, grid_directory, tmp_path):
    with MockGcs() as gcs:
        command = [sys.executable, "-m", "sketchax", *base_argv, "--seeds=1", "--output_dir=gs://bucket/s"]
        subprocess.run(command, env=gcs.environment(tmp_path) | {"JAX_PLATFORMS": "cpu"}, check=True)
    stored = {name: content for name, (content, _) in gcs.objects.items()}
    assert stored["s/SEED=0/metrics.jsonl"].decode() == read_metrics_text(grid_directory / "LEARNING_RATE=0.03-SEED=0")
    assert b"Step 150" in stored["s/SEED=0/log.txt"]
    assert b"SEED=0,done," in stored["s/results.csv"]


def test_parameter_added_by_a_later_version_keeps_finished_trials_valid(base_argv, started_trials, tmp_path):
    command = [*base_argv, "--gin.STEPS=2", f"--output_dir={tmp_path}"]
    assert main([*command, "--grid=SEED=[0]"]) == 0
    for path in (tmp_path / "SEED=0/trial.json", tmp_path / "SEED=0/run.json"):
        record = json.loads(path.read_text())
        del record["bindings"]["Transformer.norm_eps"]
        path.write_text(json.dumps(record))
    assert main([*command, "--grid=SEED=[0,1]"]) == 0
    assert started_trials == ["SEED=0", "SEED=1"]
    assert {row["variant"] for row in read_results(tmp_path).values()} == {"SM3"}


def test_fair_comparison_searches_the_hyperparameters_of_each_optimizer(base_argv, started_trials, tmp_path, capsys):
    argv = [*base_argv, "--sweep_file=configs/sweeps/fair.toml", f"--output_dir={tmp_path}"]
    assert main([*argv, "--trials=1", "--seeds=1", "--dry_run"]) == 0
    listed_variants = [line.split()[1].partition("-")[0] for line in capsys.readouterr().out.splitlines()[:-1]]
    overlays = {path.stem.replace("adam", "adamw") for path in (ROOT / "sketchax/configs/optimizers").glob("*.gin")}
    assert set(listed_variants) == overlays | {"fast", "fast_no_momentum"}

    assert main([*argv, "--variants=adamw,sm3", "--trials=2", "--seeds=1", "--gin.STEPS=4"]) == 0
    assert "from adamw" in capsys.readouterr().out
    for variant, owner in (("adamw", "Adam"), ("sm3", "SM3")):
        trials = [Trial.read(path) for path in tmp_path.glob(f"{variant}-*")]
        assert len(trials) == 2
        assert trials[0].program == trials[1].program
        optimizer_names = [
            f"{owner}.{name}" for name in ("learning_rate", "momentum", "second_moment_averaging", "weight_decay")
        ]
        for name in (
            *optimizer_names,
            f"embedding/{owner}.learning_rate",
            "Schedule.warmup_share",
            "Schedule.decay_share",
        ):
            assert trials[0].bindings[name] != trials[1].bindings[name]
