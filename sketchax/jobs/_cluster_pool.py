"""A pool of cluster jobs, submitted through submitit.

Jobs return their results in files of their own, so that the submitting process loads no pickle from shared storage.
"""

import dataclasses
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from sketchax.errors import UserError
from sketchax.jobs import _slurm
from sketchax.jobs._options import PoolOptions
from sketchax.storage import wrap_storage_errors
from sketchax.utils import extras
from sketchax.utils.slurm import MAX_REQUEUES

POLL_SECONDS = 1.0

_DEFAULT_JOB_COUNT = 8
_INTERRUPTED_STATES = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")


class ClusterPool:
    """Submits jobs and tracks them until they end.

    Args:
        options: The executor, its parameters and the number of concurrent jobs.
        log_directory: A local directory. The pool logs to a new subdirectory of it.
        default_parameters: The submitit parameters that `options` may override.

    Attributes:
        max_job_count: The number of jobs that the caller should keep active.
        directory: The local directory of this pool's logs.
        jobs: The submitit jobs that are being tracked.
    """

    def __init__(self, options: PoolOptions, log_directory: Path, default_parameters: Mapping[str, Any]) -> None:
        self.max_job_count = options.worker_count or _DEFAULT_JOB_COUNT
        self.directory = log_directory / uuid.uuid4().hex[:12]
        self.jobs: list[Any] = []
        self._queue = _slurm.SlurmQueue()
        self._is_slurm = options.cluster == "slurm"
        parameters = {**default_parameters, **options.submitit}
        if not parameters.get("gpus_per_node"):
            parameters.pop("gpus_per_node", None)
        if self._is_slurm:
            parameters = _slurm.add_default_resources(parameters)
        self._executor = _create_executor(str(options.cluster), self.directory, parameters)

    def submit_job(self, function: Callable[[], None]) -> Any:
        """Submits a job. If it is preempted or times out, it is requeued and calls `function` again.

        Args:
            function: The picklable function that the job runs.

        Returns:
            submitit's `Job`.
        """
        with wrap_storage_errors("Cannot submit a job"), _slurm.hide_allocation_variables():
            job = self._executor.submit(_RequeueableFunction(function))
        self.jobs.append(job)
        return job

    def collect_ended_jobs(self) -> list[Any]:
        """Waits for one polling interval. Returns the jobs that have ended, and stops tracking them."""
        time.sleep(POLL_SECONDS)
        ended_jobs = [job for job in self.jobs if self._get_state(job) is None]
        for job in ended_jobs:
            self.jobs.remove(job)
        return ended_jobs

    def release_job(self, job: Any) -> None:
        """Stops tracking a `job` that has no work left and will exit by itself."""
        if job in self.jobs:
            self.jobs.remove(job)

    def was_interrupted(self, job: Any) -> bool:
        """Returns whether the cluster ended `job`, by preemption or a node failure."""
        return job.get_info(mode="force").get("State") in _INTERRUPTED_STATES

    def wait_for_running_jobs(self) -> None:
        """Waits until no job is running. Pending and suspended jobs may remain."""
        while any(self._get_state(job, POLL_SECONDS) == "RUNNING" for job in self.jobs):
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        """Cancels the jobs that have not ended."""
        for job in self.jobs:
            if self._get_state(job) is not None:
                job.cancel(check=False)
        self.jobs.clear()

    def _get_state(self, job: Any, max_age_seconds: float | None = None) -> str | None:
        if self._is_slurm:
            return self._queue.get_state(job.job_id, max_age_seconds)
        return None if job.done() else "RUNNING"


@dataclasses.dataclass(frozen=True)
class _RequeueableFunction:
    """Adds the `checkpoint` method by which submitit requeues a job."""

    function: Callable[[], None]

    def __call__(self) -> None:
        self.function()

    def checkpoint(self) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self)


def _create_executor(cluster: str, log_directory: Path, parameters: Mapping[str, Any]) -> Any:
    submitit = extras.import_optional("submitit")
    try:
        executor = submitit.AutoExecutor(log_directory, cluster=cluster, **{f"{cluster}_max_num_timeout": MAX_REQUEUES})
        executor.update_parameters(**parameters)
    except (RuntimeError, NameError, ValueError, TypeError, AssertionError) as error:
        raise UserError(f"submitit: {error}") from None
    return executor
