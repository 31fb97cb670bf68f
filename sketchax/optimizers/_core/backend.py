"""The interface between the core and a platform. `_backends` implements it."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from jax import Array
from jax.typing import DTypeLike

from sketchax.optimizers._core.executor import Executor
from sketchax.optimizers._core.operands import Operands, UpdateResult
from sketchax.optimizers._core.rule import Rule
from sketchax.optimizers._core.views import View


class WeightUpdate(NamedTuple):
    """The update of one weight, for a back end to schedule.

    Attributes:
        rule: The weight's rule.
        run_layer: Traces the rule for one layer, under an executor. A back end may call it several times.
        view: Its batch axes come first in the operands.
        layer_count: The product of the batch axes' sizes.
        is_partial: The operands are one layer of a stack, or some rows of a table.
        weight_decay: Its value in this step.
        returns_delta: The result is what to add to the weight, so the weight is not overwritten.
    """

    rule: Rule
    run_layer: Callable[[Operands, Executor], UpdateResult]
    view: View
    layer_count: int
    is_partial: bool
    weight_decay: Array
    returns_delta: bool

    def run_unstaged(self, operands: Operands) -> UpdateResult:
        """Traces the rule once, and leaves fusion to the compiler."""
        return self.view.map_layers(lambda layer: self.run_layer(layer, Executor()))(operands)


class Backend(abc.ABC):
    """Orders the work of an update for one platform's compiler. It is hashable, because it is a static argument.

    Attributes:
        matmul_dtype: The dtype for matmuls that tolerate low precision, or None for the compute dtype.
        search_method: The fastest method of `jnp.searchsorted`.
        is_accelerator: Matmuls can read a slice of a stack in place, and collectives can overlap with them.
    """

    matmul_dtype: ClassVar[DTypeLike | None]
    search_method: ClassVar[str]
    is_accelerator: ClassVar[bool]

    @abc.abstractmethod
    def run_update(self, update: WeightUpdate, operands: Operands, token: Array) -> tuple[UpdateResult, Array]:
        """Updates one weight.

        Args:
            update: What to compute.
            operands: The weight's arrays.
            token: A boolean that is always true, which the compiler cannot know. It comes from the previous weight's
                update, so work that depends on it runs after that.

        Returns:
            The result, and the token for the next weight.
        """

    @abc.abstractmethod
    def sum_squares(self, g: Array) -> Array:
        """Returns the squared norm of a gradient."""

    @abc.abstractmethod
    def schedule_after(self, tree: Any, earlier: Any) -> Any:
        """Returns `tree`, which the compiler may use only once it has computed `earlier`."""

    def check_weight(self, rule: Rule, name: str, w: Array) -> None:  # noqa: B027 - most back ends take any weight
        """Raises `UserError` if this back end cannot apply `rule` to the weight."""
