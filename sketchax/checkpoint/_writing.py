"""Writing one checkpoint's files. Orbax is slow to import, so it is imported at the first save.

This uses Orbax's handler and not its `CheckpointManager`. The manager publishes a step and deletes the oldest with no
point between at which to add checksums, and when one of its processes fails, the others wait at a barrier.
"""

import asyncio
import functools
import json
import logging
import re
import sys
import time
from typing import Any

import jax
from etils import epath

from sketchax.checkpoint import _checksums
from sketchax.checkpoint._format import ARRAYS_DIRECTORY, MANIFEST_FILE, encode_manifest, flatten_state
from sketchax.errors import RunError
from sketchax.hosts import HostGroup
from sketchax.storage import list_file_sizes, prepare_shared_directory, wrap_storage_errors, write_atomically

_IN_FLIGHT_MARGIN_BYTES = 2**20  # For small arrays that are written concurrently with the largest one.
_MAX_COPIED_BYTES = 2**28


class CheckpointWriter:
    """Writes one state. Every process calls `start_writing` and then `finish_writing`.

    Args:
        directory: The staging directory.
        state: A pytree of arrays.
        info: A JSON object, which is serialized immediately.
        error_prefix: The start of any error's message.

    Attributes:
        borrows_state: Whether the buffers of `state` are in use until `finish_writing` returns. Otherwise
            `start_writing` copies them.
    """

    def __init__(self, directory: epath.Path, state: Any, info: dict[str, Any], error_prefix: str) -> None:
        import orbax.checkpoint as ocp

        _suppress_duplicate_error_logs()
        leaves = flatten_state(state)
        self._manifest = encode_manifest(leaves, info)
        # Orbax refuses empty arrays and empty trees. The manifest describes them completely.
        self._arrays = {name: leaf for name, leaf in leaves.items() if leaf.size}
        self._has_arrays = bool(self._arrays)
        self._directory = directory
        self._error_prefix = error_prefix
        self._start_time_ns = time.time_ns()
        self._pending_writes: list[Any] = []

        # On the CPU, a copy of a large state would double the run's memory, so one array is written at a time.
        sizes = [array.nbytes for array in self._arrays.values()]
        self.borrows_state = jax.default_backend() == "cpu" and sum(sizes) > _MAX_COPIED_BYTES
        max_in_flight_gb: Any = None
        if self.borrows_state:
            max_in_flight_gb = (max(sizes) + _IN_FLIGHT_MARGIN_BYTES) / 1e9
        # Dividing the write of a replicated array among its replicas would first slice it on the devices.
        array_handler = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
        self._handler = ocp.PyTreeCheckpointHandler(
            type_handler_registry=ocp.type_handlers.create_type_handler_registry((jax.Array, array_handler)),
            # Compression, or chunks smaller than a shard, would cost a second copy. Floats barely compress anyway.
            use_compression=False,
            save_concurrent_gb=max_in_flight_gb,
        )

    def start_writing(self) -> None:
        """Transfers this process's shards to the host, and starts to write them."""
        import orbax.checkpoint as ocp

        arrays = self._arrays
        self._arrays = {}  # Releases the device buffers.
        if not arrays:
            return
        arrays_directory = self._directory / ARRAYS_DIRECTORY
        with wrap_storage_errors(self._error_prefix):
            if not prepare_shared_directory(arrays_directory):
                advice = _checksums.SHARED_STORAGE_ADVICE
                raise RunError(f"{self._error_prefix}: only some processes can see it. {advice}")
            save_coroutine = self._handler.async_save(arrays_directory, args=ocp.args.PyTreeSave(arrays))
            self._pending_writes = asyncio.run(save_coroutine) or []

    def finish_writing(self, hosts: HostGroup) -> None:
        """Waits for the shards of all `hosts`, and then writes the metadata and the checksums."""
        hosts.run_on_all_hosts(self._wait_for_shards)
        sizes = hosts.run_on_primary_host(self._write_metadata)
        checksums = _checksums.compute_checksums(self._directory, sizes, hosts)
        if sizes != {name: size for name, (size, _) in checksums.items()}:
            raise RunError(f"{self._error_prefix}: another process is modifying its files.")
        checksums_path = self._directory / _checksums.CHECKSUMS_FILE
        hosts.run_on_primary_host(lambda: write_atomically(checksums_path, _checksums.encode_checksums(checksums)))

    def _wait_for_shards(self) -> None:
        pending_writes = self._pending_writes
        self._pending_writes = []
        with wrap_storage_errors(self._error_prefix):
            for write in pending_writes:
                write.result()

    def _write_metadata(self) -> dict[str, int]:
        """Adds the files that Orbax's `CheckpointManager` would have, and returns the size of every file."""
        import orbax.checkpoint as ocp

        directory = self._directory
        with wrap_storage_errors(self._error_prefix):
            item_handlers: dict[str, Any] = {"manifest": ocp.JsonCheckpointHandler}
            if self._has_arrays:
                self._handler.finalize(directory / ARRAYS_DIRECTORY)
                item_handlers[ARRAYS_DIRECTORY] = ocp.PyTreeCheckpointHandler
            orbax_metadata = {
                "item_handlers": {name: handler.typestr() for name, handler in item_handlers.items()},
                "init_timestamp_nsecs": self._start_time_ns,
                "commit_timestamp_nsecs": time.time_ns(),
            }
            write_atomically(directory / MANIFEST_FILE, self._manifest)
            write_atomically(directory / "_CHECKPOINT_METADATA", json.dumps(orbax_metadata))
            item_directories = [directory / name for name in item_handlers]
            for committed_directory in (*item_directories, directory):
                write_atomically(committed_directory / "commit_success.txt", "Committed.\n")
            return list_file_sizes(directory)


@functools.cache
def _suppress_duplicate_error_logs() -> None:
    """A failed save is reported as one exception. Orbax would also log it, as would each write still in flight."""
    unretrieved_write_error = re.compile("never retrieved.*OCDBT", re.DOTALL)
    logging.getLogger("absl").addFilter(lambda record: "/orbax/" not in record.pathname)
    logging.getLogger("asyncio").addFilter(lambda record: not unretrieved_write_error.search(record.getMessage()))
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        # TensorStore reports the end of a write to the event loop that Orbax closed at the first failure.
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
