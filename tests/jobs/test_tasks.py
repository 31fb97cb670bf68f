"""`run_tasks` in this process, in worker processes and in jobs of a mock Slurm."""

import functools
import os
import signal
import subprocess

import pytest
from etils import epath

from sketchax.errors import RunError, UserError, check_integer
from sketchax.jobs import PoolOptions, run_tasks
from tests.support.mock_slurm import MockSlurm

run_shell = functools.partial(subprocess.run, shell=True, check=True)
require_positive = functools.partial(check_integer, "size", minimum=1)
SLURM = PoolOptions(2, "slurm", {"cpus_per_task": 1})
ALL_POOLS = [
    pytest.param(PoolOptions(1), id="inline"),
    pytest.param(PoolOptions(2), id="processes"),
    pytest.param(SLURM, id="slurm", marks=pytest.mark.slow),
]


@pytest.fixture
def run_in_pool(tmp_path, monkeypatch):
    MockSlurm(tmp_path / "slurm", monkeypatch)
    return functools.partial(run_tasks, job_name="test", log_directory=epath.Path(tmp_path, "logs"))


@pytest.mark.parametrize("options", ALL_POOLS)
def test_each_task_runs_once(run_in_pool, tmp_path, options):
    tasks = [f"echo {index} >> '{tmp_path}/output'" for index in range(2)]
    completed = []
    run_in_pool(run_shell, tasks, options, on_task_done=completed.append)
    assert sorted(completed) == tasks
    assert sorted((tmp_path / "output").read_text().split()) == ["0", "1"]


@pytest.mark.parametrize("options", ALL_POOLS)
def test_user_error_keeps_its_type_and_message(run_in_pool, options):
    with pytest.raises(UserError, match=r"^size must be an integer of at least 1, not 0\.$"):
        run_in_pool(require_positive, [1, 0], options)


def test_workers_get_their_environment_and_are_reused(run_in_pool, tmp_path):
    def get_environment(tasks, process_count):
        return {"SHAPE": f"{len(tasks)}x{process_count}"}

    run_in_pool(
        run_shell, [f"echo $SHAPE $PPID >> '{tmp_path}/output'"] * 5, PoolOptions(2), get_environment=get_environment
    )
    rows = [line.split() for line in (tmp_path / "output").read_text().splitlines()]
    assert [shape for shape, _ in rows] == ["5x2"] * 5
    worker_ids = {int(pid) for _, pid in rows}
    assert len(worker_ids) <= 2
    assert os.getpid() not in worker_ids


def test_unexpected_exception_becomes_a_run_error_with_its_traceback(run_in_pool):
    with pytest.raises(RunError, match=r"(?s)Traceback.*CalledProcessError"):
        run_in_pool(run_shell, ["true", "false"], PoolOptions(2))


@pytest.mark.parametrize(
    ("options", "message"),
    [(PoolOptions(2), "killed by signal 9"), pytest.param(SLURM, "2 of 2 jobs ended early", marks=pytest.mark.slow)],
)
def test_killed_worker_raises_a_run_error(run_in_pool, options, message):
    with pytest.raises(RunError, match=message):
        run_in_pool(signal.raise_signal, [signal.SIGKILL] * 2, options)
