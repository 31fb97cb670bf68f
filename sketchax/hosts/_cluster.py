"""Connects the processes of a run, and initializes their devices."""

import dataclasses
import ipaddress
import os
import socket
import sys
import uuid
from typing import Any

from sketchax.errors import UserError, check_integer
from sketchax.hosts._agreement import HostGroup
from sketchax.hosts._devices import assign_gpus, list_visible_gpus
from sketchax.hosts._jax_private import bind_cpu_collectives

HEARTBEAT_SECONDS = 100  # If a process sends no heartbeat for this long, JAX terminates the others.


@dataclasses.dataclass(frozen=True)
class Cluster:
    """How a process connects to the others. If all three values are None, JAX detects them.

    Attributes:
        address: The HOST:PORT on which process 0 listens.
        count: The number of processes.
        index: The index of this process.
    """

    address: str | None = None
    count: int | None = None
    index: int | None = None

    def __post_init__(self) -> None:
        if self.address is None and self.count is None and self.index is None:
            return
        if self.address is None or self.count is None or self.index is None:
            raise UserError("Give --coordinator_address, --process_count and --process_index together.")
        host, _, port = self.address.rpartition(":")
        is_valid_port = port.isdecimal() and 0 < int(port) < 2**16
        if not host or "/" in host or not is_valid_port:
            raise UserError(f"--coordinator_address must be HOST:PORT, such as 10.0.0.1:8476, not {self.address!r}.")
        check_integer("--process_count", self.count, minimum=1)
        if not 0 <= self.index < self.count:
            raise UserError(f"--process_index must be from 0 to {self.count - 1}, not {self.index}.")


def connect_processes(cluster: Cluster) -> None:
    """Connects this process to the coordinator of `cluster`. A loopback address keeps every socket on loopback."""
    import jax

    jax.config.update("jax_enable_preemption_service", False)  # It would install its own SIGTERM handler.
    options: dict[str, Any] = {"heartbeat_timeout_seconds": HEARTBEAT_SECONDS}
    loopback = ""
    if cluster.address:
        host, _, port = cluster.address.rpartition(":")
        loopback = _parse_loopback_address(host.strip("[]"))
        bind_address = None
        if loopback:
            bind_address = f"[{loopback}]:{port}" if ":" in loopback else f"{loopback}:{port}"
        options |= {
            "coordinator_address": bind_address or cluster.address,
            "coordinator_bind_address": bind_address,
            "num_processes": cluster.count,
            "process_id": cluster.index,
            "cluster_detection_method": "deactivate",
        }
        if cluster.index == 0:
            _require_free_port(loopback, int(port))
    try:
        jax.distributed.initialize(**options)
    except ValueError as error:
        raise UserError(
            f"Found no cluster: {error} Outside a TPU pod or Slurm, give --coordinator_address, --process_count and "
            "--process_index."
        ) from None
    if loopback:
        bind_cpu_collectives(loopback)


def initialize_devices() -> None:
    """Divides each host's GPUs among its connected processes, and initializes the devices."""
    import jax

    def list_assignable_gpus() -> list[str]:
        if "JAX_LOCAL_DEVICE_IDS" in os.environ:
            return []
        return list_visible_gpus(jax.config.values["jax_platforms"])

    # By default, JAX takes one GPU for each Slurm task, and every GPU for each manually connected process.
    hosts = HostGroup()
    gpus_by_process = hosts.run_on_all_hosts(list_assignable_gpus)
    # Every process computes every assignment, so that all of them raise if one is uneven.
    assignments = {index: assign_gpus(index, gpus_by_process) for index, gpus in enumerate(gpus_by_process) if gpus}
    if hosts.index in assignments:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, assignments[hosts.index])))
    # The first `jax.devices()` is a barrier with a timeout, which could expire if it came after reading the data.
    if jax.devices()[0].platform == "gpu" and hosts.count > 1 and not _is_cache_consistent(hosts):
        jax.config.update("jax_enable_compilation_cache", False)


def _is_cache_consistent(hosts: HostGroup) -> bool:
    """Returns whether a lookup in the compilation cache hits in every process or in none.

    GPU processes divide autotuning among them, so those that miss would wait a day for one that hit. Only process 0
    writes the cache, so all must see the same directory. It must also be unbounded, unlike Sketchax's default: an
    eviction, or a timeout on the cache's lock, would cause a miss in some processes only.
    """
    import jax
    from etils import epath

    from sketchax.storage import write_atomically

    cache_directory = jax.config.values["jax_compilation_cache_dir"]
    max_size = jax.config.values["jax_compilation_cache_max_size"]
    settings = hosts.run_on_all_hosts(lambda: [cache_directory, max_size])
    if not all(directory and size == -1 for directory, size in settings):
        return False
    probe_name = hosts.run_on_primary_host(lambda: f".probe-{uuid.uuid4().hex}")
    probe = epath.Path(cache_directory, probe_name)
    hosts.run_on_primary_host(lambda: write_atomically(probe, ""))
    is_shared = all(hosts.run_on_all_hosts(probe.exists))
    hosts.run_on_primary_host(probe.unlink)
    if not is_shared and hosts.index == 0:
        print(f"Not every host sees {cache_directory}, so the compilation cache is disabled.", file=sys.stderr)
    return is_shared


def _parse_loopback_address(host: str) -> str:
    """Returns the IP address of `host` if it is a loopback address, and otherwise ""."""
    if host.lower() == "localhost":
        return "127.0.0.1"
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return ""
    return str(address) if address.is_loopback else ""


def _require_free_port(host: str, port: int) -> None:
    """JAX would crash on a port that is in use, or share it with another run's coordinator."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            raise UserError(f"Cannot listen on port {port} of --coordinator_address: {error.strerror}.") from None
