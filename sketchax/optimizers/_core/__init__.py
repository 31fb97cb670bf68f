"""Applies an update rule to weights: dense, stacked, row-sparse, quantized or sharded. It holds no rule's equations.

The names exported here are all that a rule's module needs.
"""

from sketchax.optimizers._core.rule import Hyperparameter, Params, is_constant
from sketchax.optimizers._core.slots import Slot
from sketchax.optimizers._core.storage import Shape
from sketchax.optimizers._core.tensor import Tensor

__all__ = ["Hyperparameter", "Params", "Shape", "Slot", "Tensor", "is_constant"]
