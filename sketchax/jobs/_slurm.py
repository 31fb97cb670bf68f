"""Slurm's default resources, submission environment and queue."""

import contextlib
import getpass
import math
import os
import subprocess
import time
from collections.abc import Iterator, Mapping
from typing import Any

POLL_SECONDS = 30.0  # Every query loads the cluster's controller.

# The resources for each GPU, or for a job with none. Slurm's own default is one CPU.
_DEFAULT_CPU_COUNT = 8
_DEFAULT_MEMORY_GB = 32
# Prefixes of the variables that a site or a user sets to configure submission. No allocation sets them.
_CONFIG_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_", "SUBMITIT_PREEMPT_SIGNAL")


def add_default_resources(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the submitit `parameters` with CPUs and memory, unless they request those in any form."""
    completed = dict(parameters)
    requested_names = " ".join([*parameters, *parameters.get("slurm_additional_parameters", ())])
    gpu_count = parameters.get("gpus_per_node") or 1
    if "cpus" not in requested_names:
        completed["cpus_per_task"] = _DEFAULT_CPU_COUNT * gpu_count
    if "mem" not in requested_names:
        completed["mem_gb"] = _DEFAULT_MEMORY_GB * gpu_count
    if cpu_count := completed.get("cpus_per_task"):  # Some versions of srun do not inherit it from sbatch.
        completed["slurm_srun_args"] = [f"--cpus-per-task={cpu_count}", *parameters.get("slurm_srun_args", ())]
    return completed


@contextlib.contextmanager
def hide_allocation_variables() -> Iterator[None]:
    """Removes the variables of any allocation that this process runs in from `os.environ`.

    A submitted job's `srun` would take them as its own options, and then fail or be bound to the wrong CPUs.
    """
    import submitit

    config = {name: value for name, value in os.environ.items() if name.startswith(_CONFIG_VARIABLES)}
    with submitit.helpers.clean_env():
        os.environ.update(config)
        yield


class SlurmQueue:
    """The states of the user's jobs, cached from `squeue`.

    submitit's `done()` queries `sacct`. It stays false for a job that was preempted without a requeue, and on a
    cluster with no accounting, and it is true for a job that is only suspended.
    """

    def __init__(self) -> None:
        self._states: dict[str, str] = {}
        self._known_job_ids: set[str] = set()
        self._query_time = -math.inf

    def get_state(self, job_id: str, max_age_seconds: float | None = None) -> str | None:
        """Looks up a job, and queries `squeue` if the cached states are too old.

        Args:
            job_id: Slurm's id of the job.
            max_age_seconds: The maximum age of the cached states. The default is `POLL_SECONDS`.

        Returns:
            Slurm's state, such as "RUNNING", or None if the job has ended.
        """
        if job_id not in self._known_job_ids:  # The job may be newer than the last query.
            self._known_job_ids.add(job_id)
            self._states[job_id] = "PENDING"
        if max_age_seconds is None:
            max_age_seconds = POLL_SECONDS
        if time.monotonic() - self._query_time >= max_age_seconds:
            self._query_states()
        return self._states.get(job_id)

    def _query_states(self) -> None:
        command = ["squeue", "--all", "--noheader", f"--user={getpass.getuser()}", "--format=%i %T"]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode == 0:  # Jobs keep running while the controller restarts.
            rows = [line.split() for line in process.stdout.splitlines()]
            self._states = {row[0]: row[-1] for row in rows if row}
        self._query_time = time.monotonic()
