"""What an optimizer's author writes: the slots and the equations for one weight."""

import abc
import copy
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from sketchax.optimizers._core.slots import Slot, compute_layout
from sketchax.optimizers._core.storage import Shape, SlotArray
from sketchax.optimizers._core.tensor import Tensor

Hyperparameter = ArrayLike | Callable[[Array], ArrayLike]
"""A number, or a function from the step (counted from 0) to a number."""

Params = Mapping[str, Array]
"""The hyperparameters' values in the current step, by name."""


def is_constant(value: Hyperparameter, constant: float) -> bool:
    """Returns whether `value` is the Python number `constant`. An array never is, because it may be traced later."""
    return isinstance(value, numbers.Real) and value == constant


class Rule(abc.ABC):
    """The mathematics of an optimizer.

    Attributes:
        exact_on_rows: Without weight decay, a row with a zero gradient does not change. A subclass that overrides
            `rule` does not inherit this.
        joint: Reductions span all the rule's weights.
        curvature: How a training step estimates `Tensor.h`, or None if the rule does not read it.
        guarded: Damps the curvature, and limits the step by the loss where that is known.
        distributes_layers: The rule calls `Tensor.apply_unsharded`, so on a mesh it updates all layers of a stack
            at once.
        takes_coarse_momentum: The rule is stable with its momentum in int4 or int2.
    """

    exact_on_rows: bool = False
    joint: bool = False
    curvature: str | None = None
    guarded: bool = False
    distributes_layers: bool = False
    takes_coarse_momentum: bool = True
    momentum_dtype: str = "float32"

    def __init_subclass__(cls) -> None:
        if "rule" in vars(cls) and "exact_on_rows" not in vars(cls):
            cls.exact_on_rows = False

    @abc.abstractmethod
    def slots(self, shape: Shape) -> dict[str, Slot]:
        """Declares the state for one weight.

        Args:
            shape: The weight's shape, or one layer's if it is stacked.

        Returns:
            The slots, by name.
        """

    @abc.abstractmethod
    def rule(self, x: Tensor, p: Params) -> None:
        """Takes one step for one weight, by calling `x.set` and `x.descend`. It may be traced several times.

        Args:
            x: The weight, its gradient and its slots.
            p: The current `opt_params`.
        """

    def evaluation_weight(self, x: Tensor, p: Params) -> Array:
        """Computes the weight to evaluate. A rule that trains at another point overrides this.

        Args:
            x: The weight and its slots.
            p: The current `opt_params`.

        Returns:
            An array of the weight's shape.
        """
        return x.w

    def diagnose(self, slots: Mapping[str, Array]) -> dict[str, Array]:
        """Computes diagnostics from the state. A run logs them at each evaluation.

        Args:
            slots: One weight's stored slots, or one layer's.

        Returns:
            Scalars, by name.
        """
        return {}


def describe_slot_arrays(rule: Rule, shape: Shape, dtype: DTypeLike) -> dict[str, SlotArray]:
    """Returns the arrays that store the slots of one weight, by name."""
    arrays = {}
    for name, slot in rule.slots(shape).items():
        layout = compute_layout(slot, shape, dtype, rule.momentum_dtype)
        for suffix, array in layout.describe_arrays().items():
            arrays[name + suffix] = array
    return arrays


def has_evaluation_weight(rule: Rule) -> bool:
    """Returns whether `rule` overrides `evaluation_weight`."""
    return type(rule).evaluation_weight is not Rule.evaluation_weight


def get_structure(value: Any) -> Any:
    """Returns a hashable key of all that a rule's trace depends on, which excludes its hyperparameters' values."""
    if isinstance(value, Rule):
        names = list(getattr(value, "hyperparameters", ()))
        return type(value), get_structure(vars(value) | {"hyperparameters": names})
    if isinstance(value, Mapping):
        return tuple(map(get_structure, value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(get_structure, value))
    if isinstance(value, Hashable) and not hasattr(value, "shape"):
        return value
    return id(value)


class StaticRule:
    """A rule as a static argument. Rules of one structure share a trace, though Optax may build one in every step."""

    def __init__(self, rule: Rule) -> None:
        self._structure = get_structure(rule)
        self.rule = copy.copy(rule)
        vars(self.rule).pop("hyperparameters", None)

    def __hash__(self) -> int:
        return hash(self._structure)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticRule) and self._structure == other._structure
