"""Synchronizes the processes of a multi-host run through JAX's coordination service.

Unlike a collective on the devices, the service may be used from a background thread during training.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

from sketchax.errors import DiskFullError, RunError, StorageUnavailableError, UserError
from sketchax.hosts._jax_private import get_distributed_state

_TIMEOUT_MS = 3_600_000  # Allows for slow storage. The heartbeat detects a dead peer.
_NO_TIMEOUT_MS = 2**31 - 1
_MAX_LISTED_DIFFERENCES = 5
# Subclasses precede their bases, since the other processes raise the first type that matches.
_ERROR_TYPES = (UserError, StorageUnavailableError, DiskFullError, RunError)
_group_ids = itertools.count()


class HostGroup:
    """The processes of one operation. Each must create its groups, and call their methods, in the same order.

    Attributes:
        index: The index of this process.
        count: The number of processes.
    """

    def __init__(self) -> None:
        state = get_distributed_state()
        self._client: Any = state.client
        self._round_ids = itertools.count()
        self.index = 0
        self.count = 1
        if self._client:
            self.index = state.process_id
            self.count = state.num_processes
            self._key_prefix = f"sketchax/agreement/{next(_group_ids)}"

    def run_on_all_hosts[T](self, function: Callable[[], T]) -> list[T]:
        """Calls `function` in every process. If it fails in one, all raise that error.

        Args:
            function: Returns a JSON-serializable value.

        Returns:
            The values of all processes, by index.
        """
        if self.count == 1:
            return [function()]
        messages = self._exchange_messages(self._capture_result(function))
        for message in messages:
            if "error" in message:
                raise _ERROR_TYPES[message["type_index"]](message["error"])
        return [message["result"] for message in messages]

    def run_on_primary_host[T](self, function: Callable[[], T]) -> T:
        """Calls `function` in process 0. If it fails, all processes raise its error.

        Args:
            function: Returns a JSON-serializable value.

        Returns:
            That value, in every process.
        """
        results: list[Any] = self.run_on_all_hosts(function if self.index == 0 else lambda: None)
        return results[0]

    def _capture_result(self, function: Callable[[], object]) -> dict[str, Any]:
        try:
            return {"result": function()}
        except _ERROR_TYPES as error:
            matches = [isinstance(error, error_type) for error_type in _ERROR_TYPES]
            return {"error": str(error), "type_index": matches.index(True)}
        except Exception as error:
            return {"error": f"Process {self.index} failed: {error!r}", "type_index": _ERROR_TYPES.index(RunError)}

    def _exchange_messages(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        """Publishes `message`, and returns the messages of all processes by index."""
        key = f"{self._key_prefix}/{next(self._round_ids)}"
        self._client.key_value_set(f"{key}/{self.index:06d}", json.dumps(message))
        self._client.wait_at_barrier(f"{key}/written", _TIMEOUT_MS)
        messages = [json.loads(text) for _, text in sorted(self._client.key_value_dir_get(key))]
        self._client.wait_at_barrier(f"{key}/read", _TIMEOUT_MS)
        if self.index == 0:
            self._client.key_value_delete(key)
        return messages


def get_process_count() -> int:
    """Returns the number of processes. Unlike `jax.process_count`, it initializes no device."""
    return get_distributed_state().num_processes


def is_primary_host() -> bool:
    """Returns whether this is process 0, which locks the run directory, writes the logs and prints."""
    return get_distributed_state().process_id == 0


def wait_for_all_hosts() -> None:
    """Waits at a barrier for all processes, with no timeout."""
    if get_process_count() > 1:
        get_distributed_state().client.wait_at_barrier("sketchax/barrier", _NO_TIMEOUT_MS)


def run_on_primary_host[T](function: Callable[[], T]) -> T:
    """Calls `function` in process 0, while the others wait with no timeout.

    Args:
        function: Returns a JSON-serializable value.

    Returns:
        That value, in every process.
    """
    result: Any = None
    if is_primary_host():
        result = function()
    wait_for_all_hosts()
    return HostGroup().run_on_primary_host(lambda: result)


def run_on_all_hosts(function: Callable[[], object]) -> None:
    """Waits for all processes, and then calls `function` in each. If it fails in one, all raise that error."""
    wait_for_all_hosts()
    HostGroup().run_on_all_hosts(function)


def require_equal_values(values: dict[str, str]) -> None:
    """Raises a `UserError` in all processes unless each has the same `values` as process 0."""
    expected_values = run_on_primary_host(lambda: values)

    def compare_values() -> None:
        differences = []
        for name in expected_values | values:
            if values.get(name) != expected_values.get(name):
                differences.append(f"{name} is {values.get(name, 'unset')}, not {expected_values.get(name, 'unset')}")
        if differences:
            listed = "; ".join(differences[:_MAX_LISTED_DIFFERENCES])
            raise UserError(f"Process {get_distributed_state().process_id} differs from process 0: {listed}.")

    run_on_all_hosts(compare_values)


def reduce_max(values: list[int]) -> list[int]:
    """Returns the elementwise maximum over the processes. It uses a device collective, which scales to many hosts."""
    if get_process_count() == 1:
        return values
    import numpy as np
    from jax.experimental import multihost_utils

    gathered = multihost_utils.process_allgather(np.array(values, np.int32))
    return gathered.max(axis=0).tolist()
