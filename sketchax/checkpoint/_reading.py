"""Reading one checkpoint. TensorStore reads the arrays directly, which avoids the slow import of Orbax."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np
from etils import epath

from sketchax.checkpoint import _checksums
from sketchax.checkpoint._format import ARRAYS_DIRECTORY, LeafType, flatten_state, read_manifest
from sketchax.errors import RunError, UserError
from sketchax.hosts import HostGroup
from sketchax.storage import get_kvstore_spec, open_staged_directories, wrap_storage_errors

_INDEX_CACHE_BYTES = 2**24


class CorruptCheckpointError(RunError):
    """A checkpoint's files differ from those that were written.

    Attributes:
        fault: The first difference, which starts with the file's name.
    """

    def __init__(self, path: epath.Path, fault: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {fault}.")
        self.fault = fault


class CheckpointRemovedError(RunError):
    """A checkpoint was deleted while it was being read."""

    def __init__(self, path: epath.Path) -> None:
        super().__init__(
            f"The checkpoint {path} was removed while it was being read, as a live run does with its oldest. "
            "Try again, or give that run a larger CHECKPOINT_EVERY or Experiment.keep_checkpoints."
        )


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose files all match their checksums.

    Attributes:
        path: Its directory.
        leaves: The type of each array, under a name such as "weights.embedding".
        info: The JSON object that was saved with it.
    """

    path: epath.Path
    leaves: dict[str, LeafType]
    info: dict[str, Any]

    @classmethod
    def open_verified(cls, path: epath.Path) -> Self:
        """Verifies every file, with the work divided among the run's processes.

        Args:
            path: The checkpoint's directory.

        Returns:
            The checkpoint.

        Raises:
            CorruptCheckpointError: In all processes, or in none.
        """
        hosts = HostGroup()
        expected = hosts.run_on_primary_host(lambda: _read_checksums(path))
        if isinstance(expected, str):
            raise CorruptCheckpointError(path, expected)
        sizes = {name: size for name, (size, _) in expected.items()}
        actual = _checksums.compute_checksums(path, sizes, hosts)
        if fault := _checksums.find_mismatch(expected, actual):
            raise CorruptCheckpointError(path, fault)
        with wrap_storage_errors(f"Cannot read the checkpoint {path}"):
            manifest = hosts.run_on_primary_host(lambda: read_manifest(path))
            leaves = {name: LeafType.from_string(text) for name, text in manifest["leaves"].items()}
            return cls(path, leaves, manifest["info"])

    def get_field_leaves(self, field: str) -> dict[str, LeafType]:
        """Returns the entries of `leaves` under the state's top-level `field`, such as "weights"."""
        return {name: leaf for name, leaf in self.leaves.items() if name.partition(".")[0] == field}

    def read(self, name: str) -> np.ndarray:
        """Reads one whole array, without using a device.

        Args:
            name: A key of `leaves`.

        Returns:
            The array.
        """
        with self._wrap_read_errors():
            store = self._open_arrays([name])[name].result()
            return store.read().result()

    def restore(self, abstract: Any, only: str | None) -> Any:
        """Restores the state, one array at a time.

        Args:
            abstract: A pytree of `jax.ShapeDtypeStruct`, which must match the stored names and types.
            only: The top-level field that `abstract` describes, or None for the whole state.

        Returns:
            The arrays, with the structure and the shardings of `abstract`.
        """
        if only is None:
            targets = flatten_state(abstract)
            self._check_types(self.leaves, targets)
        else:
            targets = flatten_state({only: abstract})
            self._check_types(self.get_field_leaves(only), targets)

        arrays = []
        with self._wrap_read_errors():
            stores = self._open_arrays([name for name, target in targets.items() if target.size])
            for name, target in targets.items():
                if target.size:
                    arrays.append(_read_sharded_array(stores[name].result(), target))
                else:  # Only the manifest records an empty array.
                    arrays.append(_create_empty_array(target))
        return jax.tree.unflatten(jax.tree.structure(abstract), arrays)

    @contextlib.contextmanager
    def _wrap_read_errors(self) -> Iterator[None]:
        try:
            with wrap_storage_errors(f"Cannot read the checkpoint {self.path}"):
                yield
        except RunError:
            steps = open_staged_directories(self.path.parent).list_published()
            if self.path.name not in map(str, steps):
                raise CheckpointRemovedError(self.path) from None
            raise

    def _open_arrays(self, names: list[str]) -> dict[str, Any]:
        """Returns a future of each array's TensorStore."""
        import tensorstore

        base_spec = get_kvstore_spec(self.path / ARRAYS_DIRECTORY)
        context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": _INDEX_CACHE_BYTES}})
        futures = {}
        for name in names:
            spec = {
                "driver": "zarr",
                "kvstore": {"driver": "ocdbt", "base": base_spec, "cache_pool": "cache_pool#index", "path": name},
                "fill_missing_data_reads": False,  # Otherwise an array deleted after it was opened would read as zeros.
            }
            futures[name] = tensorstore.open(spec, read=True, context=context)
        return futures

    def _check_types(self, stored_types: dict[str, LeafType], targets: dict[str, Any]) -> None:
        expected_types = {name: LeafType.from_array(target) for name, target in targets.items()}
        all_names = expected_types | stored_types
        mismatched_names = [name for name in all_names if stored_types.get(name) != expected_types.get(name)]
        if not mismatched_names:
            return
        name = mismatched_names[0]
        mismatch = f"{name} is {stored_types.get(name, 'absent')}, expected {expected_types.get(name, 'absent')}"
        if len(mismatched_names) > 1:
            mismatch += f" ({len(mismatched_names)} leaves differ)"
        raise UserError(
            f"The checkpoint {self.path} does not match this run: {mismatch}. Use its config, or another run directory."
        )


def _get_sharding(target: jax.ShapeDtypeStruct) -> jax.sharding.Sharding:
    return target.sharding or jax.device_put(0).sharding  # The latter is that of the default device.


def _create_empty_array(target: jax.ShapeDtypeStruct) -> jax.Array:
    empty = np.empty(target.shape, target.dtype)
    return jax.make_array_from_callback(target.shape, _get_sharding(target), lambda index: empty[index])


def _read_sharded_array(store: Any, target: jax.ShapeDtypeStruct) -> jax.Array:
    """Reads the shards of this process's devices. A replicated shard is read once."""
    import tensorstore

    sharding = _get_sharding(target)
    indices_by_device = sharding.addressable_devices_indices_map(store.shape)
    distinct_indices = {str(index): index for index in indices_by_device.values()}
    with tensorstore.Batch() as batch:  # Shards in the same stored chunk use one read.
        futures = {key: store[index].read(batch=batch) for key, index in distinct_indices.items()}
    # A buffer that the CPU aliased from NumPy could not be donated to the first step.
    shards = [
        jax.device_put(futures[str(index)].result(), device, may_alias=False)
        for device, index in indices_by_device.items()
    ]
    array = jax.make_array_from_single_device_arrays(store.shape, sharding, shards).block_until_ready()
    if jax.dtypes.issubdtype(target.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(array, dtype=target.dtype)
    return array


def _read_checksums(path: epath.Path) -> _checksums.Checksums | str:
    """Returns the stored checksums, or else their fault. Both can be sent to the other hosts as JSON."""
    with wrap_storage_errors(f"Cannot read the checkpoint {path}"):
        try:
            content = (path / _checksums.CHECKSUMS_FILE).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            fault = "is missing"
        else:
            if checksums := _checksums.decode_checksums(content):
                return checksums
            fault = "does not match its own checksum"
        try:
            read_manifest(path)  # Raises for a newer format, which may store its checksums differently.
        except UserError:
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            pass
    return f"{_checksums.CHECKSUMS_FILE} {fault}"
