"""Runs tasks in local worker processes or in cluster jobs. Sweeps and `sketchax prepare` both use it.

`run_tasks` runs a fixed list of tasks. A caller that schedules its tasks itself, as a sweep does, uses `ProcessPool`
and `ClusterPool`.
"""

from sketchax.jobs._cluster_pool import ClusterPool
from sketchax.jobs._options import CLUSTERS, PoolOptions, count_cpu_cores
from sketchax.jobs._process_pool import ProcessPool, TaskResult, Worker
from sketchax.jobs._tasks import run_tasks

__all__ = [
    "CLUSTERS",
    "ClusterPool",
    "PoolOptions",
    "ProcessPool",
    "TaskResult",
    "Worker",
    "count_cpu_cores",
    "run_tasks",
]
