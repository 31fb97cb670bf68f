"""A Transformer's weights as lazily read tensors, under Hugging Face's names, and the safetensors writer.

A weight is anything with a `shape` and a `dtype` that `np.asarray` accepts, so it may stay on disk until it is written.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from sketchax.models import Transformer
from sketchax.pretrained._layout import flatten_weights, get_tensor_layout
from sketchax.pretrained._lora import get_adapter_factors, is_adapter, merge_adapter
from sketchax.utils import extras

_FORMAT = "1"


class TensorGroup(NamedTuple):
    """The tensors that one weight becomes, all of one shape. `read` yields them in the order of `names`."""

    names: list[str]
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Iterable[np.ndarray]]

    def map_tensors(self, function: Callable[[np.ndarray], np.ndarray], **changes: Any) -> "TensorGroup":
        """Returns a group whose tensors are `function` of these, with the fields in `changes` replaced."""
        return self._replace(read=lambda: map(function, self.read()), **changes)


def collect_plain_tensors(weights: Any) -> list[TensorGroup]:
    """Returns each leaf of `weights` under its slash-joined name."""
    return [
        TensorGroup([name], weight.shape, weight.dtype, functools.partial(_read_whole, weight))
        for name, weight in flatten_weights(weights).items()
    ]


def collect_llama_tensors(model: Transformer, weights: Any) -> list[TensorGroup]:
    """Returns the tensors of a Hugging Face model. A matrix with a LoRA adapter is merged with it, in float32."""
    leaves = flatten_weights(weights)
    groups = []
    for name, weight in leaves.items():
        if is_adapter(name):
            continue
        layout = get_tensor_layout(name, weight.shape)
        adapters = get_adapter_factors(name, leaves)
        if layout.is_stacked:
            read = functools.partial(_read_layers, model, weight, adapters)
        else:
            read = functools.partial(_read_whole, weight)
        dtype = np.dtype("float32") if adapters else weight.dtype
        groups.append(TensorGroup(layout.names, layout.shape, dtype, read))
    return groups


def cast_tensors(group: TensorGroup, dtype: str, seed: int = 0) -> TensorGroup:
    """Returns `group` in `dtype`: "float32", or "bfloat16" with unbiased stochastic rounding from `seed`."""
    if group.dtype.name == dtype:
        return group
    if dtype == "float32":
        return group.map_tensors(lambda tensor: tensor.astype(np.float32), dtype=np.dtype(np.float32))
    rng = np.random.default_rng(seed)

    def round_stochastically(tensor: np.ndarray) -> np.ndarray:
        bits = tensor.astype(np.float32).view(np.uint32)
        bits += rng.integers(2**16, size=bits.shape, dtype=np.uint16)
        bits >>= 16
        return bits.astype(np.uint16).view(jnp.bfloat16)

    return group.map_tensors(round_stochastically, dtype=np.dtype(jnp.bfloat16))


def write_safetensors(file: BinaryIO, groups: list[TensorGroup], metadata: Mapping[str, str]) -> None:
    """Writes one tensor at a time. The library's writer needs all of them in memory."""
    safetensors = extras.import_optional("safetensors")
    groups = sorted(groups, key=lambda group: -group.dtype.itemsize)  # Keeps each tensor aligned.
    header: dict[str, Any] = {"__metadata__": {**metadata, "sketchax_format": _FORMAT}}
    offset = 0
    for names, shape, dtype, _ in groups:
        size = math.prod(shape) * dtype.itemsize
        code = safetensors.TensorSpec(dtype=dtype.name, shape=shape, data_ptr=0, data_len=size).dtype
        for name in names:
            header[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + size]}
            offset += size
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for group in groups:
        file.writelines(tensor.ravel().view(np.uint8).data for tensor in group.read())


def _read_whole(weight: Any) -> Iterator[np.ndarray]:
    yield np.asarray(weight)


def _read_layers(model: Transformer, weight: Any, adapters: list[Any]) -> Iterator[np.ndarray]:
    for layer, *factors in zip(*map(np.asarray, (weight, *adapters)), strict=True):
        if factors:
            layer = merge_adapter(model, layer, *factors)
        yield layer.T
