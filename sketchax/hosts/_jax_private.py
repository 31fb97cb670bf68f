"""Every use of JAX's private API for multiple processes. None of it has a public equivalent.

JAX is imported lazily, so that the signal handlers are installed before that slow import.
"""

import functools
from typing import Any


@functools.cache
def get_distributed_state() -> Any:
    """Returns JAX's process index, process count and coordinator client. It initializes no device."""
    from jax._src.distributed import global_state

    return global_state


def bind_cpu_collectives(address: str) -> None:
    """Makes the CPU's collectives listen on `address`, and not on the address of the hostname."""
    from jax._src import xla_bridge
    from jax._src.lib import _jax

    def create_client() -> Any:
        collectives = _jax.make_gloo_tcp_collectives(get_distributed_state().client, hostname=address)
        return xla_bridge.make_cpu_client(collectives)

    xla_bridge.register_backend_factory("cpu", create_client, priority=0, fail_quietly=False)


def count_tpu_chips() -> int:
    """Returns the number of TPU chips on this host's PCI bus. It initializes no device."""
    from jax._src.hardware_utils import num_available_tpu_chips_and_device_id

    return num_available_tpu_chips_and_device_id()[0]
