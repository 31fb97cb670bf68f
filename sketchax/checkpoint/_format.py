"""The stored format of a checkpoint: its paths, its manifest, and the names and types of its arrays."""

import json
import math
from typing import Any, NamedTuple, Self

import numpy as np
from etils import epath

from sketchax.errors import UserError
from sketchax.utils.trees import named_leaves

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest/metadata"
ARRAYS_DIRECTORY = "state"


class LeafType(NamedTuple):
    """The dtype and the shape of a stored array. Its string form is, for example, "float32[256, 128]"."""

    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def from_array(cls, array: Any) -> Self:
        """Returns the type of `array`, which may be abstract."""
        return cls(str(array.dtype), tuple(array.shape))

    @classmethod
    def from_string(cls, text: str) -> Self:
        """Returns the type whose string form is `text`."""
        dtype, bracket, shape = text.partition("[")
        return cls(dtype, tuple(json.loads(bracket + shape)))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


def flatten_state(state: Any) -> dict[str, Any]:
    """Names the leaves of a state as they are stored.

    Args:
        state: A pytree.

    Returns:
        Its leaves in order, under names such as "weights.blocks.0.kernel". A bare array is named "state".
    """
    return {name or "state": leaf for name, leaf in named_leaves(state, separator=".").items()}


def encode_manifest(leaves: dict[str, Any], info: dict[str, Any]) -> str:
    """Returns the manifest of a checkpoint with the arrays `leaves` and the JSON object `info`."""
    leaf_types = {name: str(LeafType.from_array(leaf)) for name, leaf in leaves.items()}
    return json.dumps({"format_version": FORMAT_VERSION, "leaves": leaf_types, "info": info})


def read_manifest(checkpoint_path: epath.Path) -> dict[str, Any]:
    """Returns the manifest of the checkpoint at `checkpoint_path`, or raises a `UserError` if its format is newer."""
    manifest = json.loads((checkpoint_path / MANIFEST_FILE).read_bytes())
    if manifest["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"The checkpoint {checkpoint_path} has format {manifest['format_version']}, and this version of "
            f"Sketchax reads up to format {FORMAT_VERSION}. Upgrade Sketchax."
        )
    return manifest
