"""The processes of a multi-host run: joining, synchronizing, stopping and exiting. All of it works in one process."""

from sketchax.hosts._agreement import (
    HostGroup,
    get_process_count,
    is_primary_host,
    require_equal_values,
    run_on_all_hosts,
    run_on_primary_host,
    wait_for_all_hosts,
)
from sketchax.hosts._cluster import Cluster
from sketchax.hosts._devices import isolate_tpu_host
from sketchax.hosts._lifetime import join_cluster
from sketchax.hosts._signals import StopSignals

__all__ = [
    "Cluster",
    "HostGroup",
    "StopSignals",
    "get_process_count",
    "is_primary_host",
    "isolate_tpu_host",
    "join_cluster",
    "require_equal_values",
    "run_on_all_hosts",
    "run_on_primary_host",
    "wait_for_all_hosts",
]
