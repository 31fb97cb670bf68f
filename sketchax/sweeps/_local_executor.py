"""Runs trials in a pool of processes on this machine, and records their statuses."""

import collections
from collections.abc import Collection, Mapping
from pathlib import Path

from sketchax import jobs
from sketchax.config.flags import ConfigArgs
from sketchax.cpu.allocator import keep_freed_memory
from sketchax.errors import DiskFullError
from sketchax.storage import append_local_file, get_local_directory
from sketchax.sweeps._placement import Devices, plan_worker_environments
from sketchax.sweeps._signals import DeferredSignals
from sketchax.sweeps._trial import LOG_FILE, CheckResult, RunOptions, Trial, TrialResult


class LocalExecutor:
    """Checks and runs trials in worker processes. It has one worker until `allocate_workers` is called.

    Args:
        signals: The signals that interrupt a wait.
        environment: Additional environment variables of that first worker.
        use_all_gpus: Whether the default mesh of a trial is all GPUs, and not one.
    """

    def __init__(
        self, signals: DeferredSignals, environment: Mapping[str, str] | None = None, use_all_gpus: bool = False
    ) -> None:
        self._use_all_gpus = use_all_gpus
        self._devices: Devices | None = None
        self._compiled_programs: dict[jobs.Worker, set[str]] = collections.defaultdict(set)
        self._pool = jobs.ProcessPool(_create_runner, [environment or {}], signals.raise_if_received)
        self._pool.start_workers(1)

    def check_config(self, args: ConfigArgs) -> CheckResult:
        """Checks a config in an idle worker. There is one at the start, and whenever a trial has just ended."""
        devices = self._get_devices()
        use_one_device = devices.platform == "gpu" and devices.device_count > 1 and not self._use_all_gpus
        return self._pool.call_method("check_config", args, use_one_device)

    def allocate_workers(self, checks: Collection[CheckResult], requested_count: int | None) -> str:
        """Divides the devices among workers for the configs in `checks`, and returns a sentence that says how."""
        devices = self._get_devices()
        environments = plan_worker_environments(devices, checks, requested_count)
        self._pool.set_environments(environments)
        if len(environments) == 1:
            return f"1 worker on the {devices.platform.upper()}."
        if devices.platform == "cpu":
            return f"Up to {len(environments)} workers share the CPU, which lengthens each trial's time."
        return f"{len(environments)} workers on the {devices.platform.upper()}s."

    def poll_trials(self, queue: list[Trial], options: RunOptions) -> list[Trial]:
        """Starts the trials that have an idle worker, and waits briefly for results.

        Args:
            queue: The trials to run. Started ones are removed, and interrupted ones are put back.
            options: The options of the sweep.

        Returns:
            The trials that have just ended.
        """
        self._pool.start_workers(len(queue))
        for worker in self._pool.list_idle_workers()[: len(queue)]:
            trial = self._select_trial(queue, worker)
            queue.remove(trial)
            self._compiled_programs[worker].add(trial.program)
            trial.save_status("running")
            worker.submit_task(trial, "run_trial", trial, _get_log_path(trial), options)
        self._mark_crowded_trials()
        ended_trials = []
        for result in self._pool.collect_results():
            trial = self._save_result(result, is_stopping=False)
            if trial.status == "pending":  # A signal reached only its worker.
                queue.insert(0, trial)
            else:
                ended_trials.append(trial)
        return ended_trials

    def close(self) -> None:
        """Lets the running trials save, and kills the workers."""
        try:
            for result in self._pool.interrupt_tasks():
                self._save_result(result, is_stopping=True)
        finally:
            self._pool.close()

    def _get_devices(self) -> Devices:
        if self._devices is None:
            self._devices = self._pool.call_method("get_devices")
        return self._devices

    def _select_trial(self, queue: list[Trial], worker: jobs.Worker) -> Trial:
        """Prefers a trial whose program `worker` has compiled, and then one whose program no worker has."""
        for trial in queue:
            if trial.program in self._compiled_programs[worker]:
                return trial
        compiled = {program for other in self._pool.workers for program in self._compiled_programs[other]}
        for trial in queue:
            if trial.program not in compiled:
                return trial
        return queue[0]

    def _mark_crowded_trials(self) -> None:
        """Records which trials share the CPU with another worker, which may be running a trial or starting."""
        active_workers = [worker for worker in self._pool.workers if not worker.is_idle]
        if len(active_workers) < 2 or self._get_devices().platform != "cpu":
            return
        for worker in active_workers:
            if worker.task is not None and not worker.task.crowded:
                worker.task.crowded = True
                worker.task.save_status("running")

    def _save_result(self, result: jobs.TaskResult, is_stopping: bool) -> Trial:
        trial: Trial = result.task
        append_local_file(_get_log_path(trial), trial.directory / LOG_FILE)
        if isinstance(result.error, DiskFullError):  # Every other trial would fail too.
            raise result.error
        if result.error is None:
            trial_result = result.value
        elif is_stopping:
            trial_result = TrialResult("pending")
        else:
            trial_result = TrialResult("crashed", str(result.error))
        if trial_result.status == "crashed":  # The failure may have corrupted the state of the process.
            self._pool.remove_worker(result.worker)
        trial.save_status(trial_result.status, trial_result.error)
        return trial


def _create_runner() -> object:
    """Runs in a worker process. Only there is JAX imported."""
    keep_freed_memory()
    from sketchax.sweeps._runner import Runner

    return Runner()


def _get_log_path(trial: Trial) -> Path:
    """Returns a local file. A bucket does not support appends, so it receives the log when the trial ends."""
    directory = get_local_directory(trial.directory, "logs")
    directory.mkdir(parents=True, exist_ok=True)
    return directory / LOG_FILE
