"""Slurm's requeue count. Storage reads it too, so it is below `sketchax.jobs`."""

import os

MAX_REQUEUES = 1000


def get_restart_count() -> int:
    """Returns how often Slurm has requeued the job that this process runs in. Outside a job, that is 0."""
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)
