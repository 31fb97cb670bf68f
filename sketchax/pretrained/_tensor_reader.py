"""Reading the tensors of safetensors files into sharded arrays."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from sketchax.errors import UserError
from sketchax.pretrained._layout import EMBEDDING_TENSOR, OUTPUT_TENSOR, TensorLayout
from sketchax.utils import extras

_SUPPORTED_DTYPES = ("F32", "BF16", "F16")
_COMPARISON_ROW_COUNT = 4096


class _StoredTensor(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]


class TensorReader:
    """The tensors of a model's files. A file is mapped for one read at a time, which bounds the resident memory.

    Args:
        source: The model's name, for errors.
        paths: Its safetensors files.
    """

    def __init__(self, source: str, paths: list[Path]) -> None:
        self._source = source
        self._tensors: dict[str, _StoredTensor] = {}
        for path in paths:
            self._index_file(path)

    def check_tensors(self, expected_shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises a `UserError` unless the files hold exactly the tensors of `expected_shapes`."""
        if OUTPUT_TENSOR in self._tensors and OUTPUT_TENSOR not in expected_shapes:
            self._merge_tied_tables()
        if missing_names := expected_shapes.keys() - self._tensors.keys():
            raise UserError(f"{self._source} lacks tensor {_summarize_names(missing_names)}.")
        if unexpected_names := self._tensors.keys() - expected_shapes.keys():
            raise UserError(f"{self._source} has the unexpected tensor {_summarize_names(unexpected_names)}.")
        for name, expected_shape in expected_shapes.items():
            shape = self._tensors[name].shape
            if shape != expected_shape:
                raise UserError(f"{self._source}: {name} has shape {shape}, but the model needs {expected_shape}.")

    def load_weight(self, layout: TensorLayout, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        """Returns the weight that has the tensors of `layout`, with the dtype and the sharding of `leaf`."""

        @functools.cache  # Replicas share one read.
        def read_shard(bounds: tuple[tuple[int, int], ...]) -> np.ndarray:
            index = tuple(slice(start, stop) for start, stop in bounds)
            if not layout.is_stacked:
                return _read_slice(self._tensors[layout.names[0]], index).astype(leaf.dtype, copy=False)
            layers, *layer_index = index
            shard = np.empty([stop - start for start, stop in bounds], leaf.dtype)
            for layer, name in enumerate(layout.names[layers]):
                shard[layer] = _read_slice(self._tensors[name], tuple(reversed(layer_index))).T
            return shard

        def read_index(index: Any) -> np.ndarray:
            bounds = tuple(part.indices(size)[:2] for part, size in zip(index, leaf.shape, strict=True))
            return read_shard(bounds)

        sharding = leaf.sharding or jax.device_put(0).sharding  # The default device.
        return jax.make_array_from_callback(leaf.shape, sharding, read_index, leaf.dtype).block_until_ready()

    def _index_file(self, path: Path) -> None:
        with _open_safetensors(path) as file:
            for name in file.keys():  # noqa: SIM118 - the file is not iterable
                if name.endswith("rotary_emb.inv_freq"):  # Older files store these, and `transformers` ignores them.
                    continue
                if name in self._tensors:
                    raise UserError(f"{name} is in both {self._tensors[name].path} and {path}.")
                tensor = file.get_slice(name)
                dtype = tensor.get_dtype()
                if dtype not in _SUPPORTED_DTYPES:
                    raise UserError(f"{path}: {name} is {dtype}, not one of {', '.join(_SUPPORTED_DTYPES)}.")
                self._tensors[name] = _StoredTensor(path, name, tuple(tensor.get_shape()))

    def _merge_tied_tables(self) -> None:
        """Keeps a tied table under the embedding's name. Files store it under either name, or under both."""
        output = self._tensors.pop(OUTPUT_TENSOR)
        embedding = self._tensors.setdefault(EMBEDDING_TENSOR, output)
        if embedding is not output and not _are_equal(embedding, output):
            raise UserError(
                f"{self._source}: the model's table is tied, but {OUTPUT_TENSOR} differs from {EMBEDDING_TENSOR}."
            )


@contextlib.contextmanager
def _open_safetensors(path: Path) -> Iterator[Any]:
    safetensors = extras.import_optional("safetensors")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"Cannot read {path} as safetensors: {error}.") from None


def _read_slice(tensor: _StoredTensor, index: tuple[slice, ...]) -> np.ndarray:
    with _open_safetensors(tensor.path) as file:
        return file.get_slice(tensor.key)[index]


def _are_equal(first: _StoredTensor, second: _StoredTensor) -> bool:
    if first.shape != second.shape:
        return False
    row_count = first.shape[0]
    for start in range(0, row_count, _COMPARISON_ROW_COUNT):
        rows = (slice(start, min(start + _COMPARISON_ROW_COUNT, row_count)),)
        if not np.array_equal(_read_slice(first, rows), _read_slice(second, rows)):
            return False
    return True


def _summarize_names(names: set[str]) -> str:
    if len(names) == 1:
        return min(names)
    return f"{min(names)} and {len(names) - 1} more"
