"""Runs trials in cluster jobs. A job is a `LocalExecutor` with one worker, and some trials that share a program."""

import collections
import contextlib
import dataclasses
import math
import signal
from collections.abc import Collection
from pathlib import Path
from typing import Any

from etils import epath

from sketchax import jobs
from sketchax.config.flags import ConfigArgs
from sketchax.errors import RunInterrupted, UserError
from sketchax.storage import get_local_directory
from sketchax.sweeps._local_executor import LocalExecutor
from sketchax.sweeps._signals import DeferredSignals
from sketchax.sweeps._trial import UNFINISHED_STATUSES, CheckResult, RunOptions, Trial
from sketchax.utils.slurm import MAX_REQUEUES

_JOBS_DIRECTORY = ".jobs"
_ACTIVE_MARKER = "wanted"  # A job saves and exits once this file is deleted.


def stop_earlier_jobs(sweep_directory: epath.Path) -> None:
    """Makes all jobs of `sweep_directory` save and exit, including those of a sweep that was killed."""
    for marker in _get_log_directory(sweep_directory).glob(f"*/{_ACTIVE_MARKER}"):
        marker.unlink(missing_ok=True)


def _get_log_directory(sweep_directory: epath.Path) -> Path:
    return get_local_directory(sweep_directory, "jobs", _JOBS_DIRECTORY)


class ClusterExecutor:
    """Has the methods of `LocalExecutor`. Checks run locally, on as many simulated devices as a job has GPUs.

    Args:
        signals: The signals that interrupt a wait.
        options: The cluster and its parameters.
        sweep_directory: The output directory of the sweep.
    """

    def __init__(self, signals: DeferredSignals, options: jobs.PoolOptions, sweep_directory: epath.Path) -> None:
        self._signals = signals
        self._options = options
        self._log_directory = _get_log_directory(sweep_directory)
        self._defaults = {"name": "sketchax", "timeout_min": 240, "gpus_per_node": int(options.cluster == "slurm")}
        parameters = {**self._defaults, **options.submitit}
        if any(parameters.get(name, 1) != 1 for name in ("nodes", "tasks_per_node")):
            raise UserError("A job of a sweep is one process on one node. Leave nodes and tasks_per_node out.")
        environment = {"JAX_PLATFORMS": "cpu"}
        if parameters["gpus_per_node"]:
            environment["JAX_NUM_CPU_DEVICES"] = str(parameters["gpus_per_node"])
        self._checker = LocalExecutor(signals, environment, use_all_gpus=True)
        self._pool: jobs.ClusterPool | None = None  # A dry run needs no cluster.
        self._trials_by_job: dict[Any, list[Trial]] = {}
        self._interruption_counts: collections.Counter[Trial] = collections.Counter()

    def check_config(self, args: ConfigArgs) -> CheckResult:
        return self._checker.check_config(args)

    def allocate_workers(self, checks: Collection[CheckResult], requested_count: int | None) -> str:
        pool = jobs.ClusterPool(self._options, self._log_directory, self._defaults)
        pool.directory.mkdir(parents=True, exist_ok=True)
        (pool.directory / _ACTIVE_MARKER).touch()
        self._pool = pool
        return f"Up to {pool.max_job_count} jobs run at a time. Their logs are in {pool.directory}."

    def poll_trials(self, queue: list[Trial], options: RunOptions) -> list[Trial]:
        pool = self._pool
        assert pool is not None
        while queue and len(pool.jobs) < pool.max_job_count:
            self._signals.raise_if_received()
            self._submit_trials(pool, queue, options)
        ended_jobs = pool.collect_ended_jobs()
        self._signals.raise_if_received()
        ended_trials = []
        for job, trials in list(self._trials_by_job.items()):
            while trials and trials[0].reload_status() not in UNFINISHED_STATUSES:
                ended_trials.append(trials.pop(0))
            if trials and job not in ended_jobs:
                continue
            del self._trials_by_job[job]
            pool.release_job(job)
            # Failing one trial for each job that ends early bounds the number of resubmissions.
            if trials and self._has_trial_failed(pool, trials[0], job):
                trials[0].save_status("crashed", f"Job {job.job_id} ended early. See {job.paths.stderr}.")
                ended_trials.append(trials.pop(0))
            queue += trials
        return ended_trials

    def close(self) -> None:
        """Lets the running jobs save, and cancels the pending ones."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._checker.close)
            if self._pool is not None:
                stack.callback(self._pool.close)
                (self._pool.directory / _ACTIVE_MARKER).unlink(missing_ok=True)
                self._pool.wait_for_running_jobs()

    def _submit_trials(self, pool: jobs.ClusterPool, queue: list[Trial], options: RunOptions) -> None:
        """Submits one job with its fraction of `queue`, taken from the trials that share the first one's program."""
        max_trial_count = math.ceil(len(queue) / (pool.max_job_count - len(pool.jobs)))
        trials = [trial for trial in queue if trial.program == queue[0].program][:max_trial_count]
        for trial in trials:
            queue.remove(trial)
            if self._options.cluster == "local" and pool.max_job_count > 1:
                trial.crowded = True
            trial.save_status("pending")
        job = pool.submit_job(_TrialJob(trials, options, pool.directory))
        self._trials_by_job[job] = trials

    def _has_trial_failed(self, pool: jobs.ClusterPool, trial: Trial, job: Any) -> bool:
        """Returns whether `trial`, and not a signal or the cluster, is taken as the cause of the early end of `job`."""
        self._interruption_counts[trial] += 1
        if self._interruption_counts[trial] > MAX_REQUEUES:
            return True
        return not (_get_signal_marker(pool.directory, job.job_id).exists() or pool.was_interrupted(job))


def _get_signal_marker(log_directory: Path, job_id: str) -> Path:
    """Returns the file that a job creates if a signal ends it."""
    return log_directory / f"{job_id}.stopped"


@dataclasses.dataclass
class _TrialJob:
    """The function of one job. Its results are the trials' own files."""

    trials: list[Trial]
    options: RunOptions
    log_directory: Path

    def __call__(self) -> None:
        import submitit

        # The time limit sends submitit's warning signal. Preemption sends only SIGTERM, unless the site configures it.
        warning_signal = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]
        signal_marker = _get_signal_marker(self.log_directory, submitit.JobEnvironment().job_id)
        signal_marker.unlink(missing_ok=True)
        try:
            with DeferredSignals(warning_signal, signal.SIGTERM) as signals:
                self._run_trials(signals, signal_marker)
        except RunInterrupted as interruption:
            if interruption.exit_status == 128 + warning_signal:
                signal.raise_signal(warning_signal)  # The trial is saved, so submitit's handler may requeue the job.

    def _run_trials(self, signals: DeferredSignals, signal_marker: Path) -> None:
        queue = [trial for trial in self.trials if trial.reload_status() in UNFINISHED_STATUSES]
        remaining_count = len(queue)
        with contextlib.closing(LocalExecutor(signals, use_all_gpus=True)) as executor:
            try:
                while remaining_count and (self.log_directory / _ACTIVE_MARKER).exists():
                    remaining_count -= len(executor.poll_trials(queue, self.options))
            except RunInterrupted:
                signal_marker.touch()  # Before the save, which SIGKILL may interrupt.
                raise
