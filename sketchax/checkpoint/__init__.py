"""Asynchronous, checksummed checkpoints of a state pytree. docs/format.md describes what is stored."""

from sketchax.checkpoint._checkpoints import Checkpoints
from sketchax.checkpoint._format import FORMAT_VERSION, LeafType
from sketchax.checkpoint._reading import Checkpoint, CheckpointRemovedError, CorruptCheckpointError

__all__ = [
    "FORMAT_VERSION",
    "Checkpoint",
    "CheckpointRemovedError",
    "Checkpoints",
    "CorruptCheckpointError",
    "LeafType",
]
