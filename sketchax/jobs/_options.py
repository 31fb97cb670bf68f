"""The options that select where tasks run."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from sketchax.errors import UserError, check_choice

CLUSTERS = ("slurm", "local")


@dataclasses.dataclass(frozen=True)
class PoolOptions:
    """Where tasks run.

    Attributes:
        worker_count: The number of local processes, or of concurrent jobs with `cluster`. None selects a default.
        cluster: The submitit executor, "slurm" or "local". None runs the tasks in local processes.
        submitit: The parameters of that executor.
    """

    worker_count: int | None = None
    cluster: str | None = None
    submitit: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.cluster is not None:
            check_choice("cluster", self.cluster, CLUSTERS)
        if self.submitit and not self.cluster:
            raise UserError("The submitit options need --cluster=slurm.")


def count_cpu_cores() -> int:
    """Returns the number of CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
