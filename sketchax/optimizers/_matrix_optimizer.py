"""The base class of the optimizers for hidden matrices."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from sketchax.errors import UserError
from sketchax.optimizers._core import Hyperparameter, Params, Tensor
from sketchax.optimizers._core.matrix_detection import (
    MatrixAxes,
    Model,
    find_tables_and_heads,
    has_vector_name,
    infer_matrix_axes,
)
from sketchax.optimizers._core.rule import Rule
from sketchax.optimizers._core.trees import check_patterns, find_first_pattern, matches
from sketchax.optimizers._core.views import View
from sketchax.optimizers._optimizer import Optimizer
from sketchax.optimizers.adam import Adam


class DefaultAdam(Adam):
    """Adam, with its own defaults for the hyperparameters that the matrix optimizer lacks."""

    def rule(self, x: Tensor, p: Params) -> None:
        super().rule(x, {**Adam().opt_params, **p})


class MatrixOptimizer(Optimizer):
    """An optimizer whose rule sees each hidden matrix with two axes. Its `rest` takes the other weights.

    Embedding tables, the output layer, convolutions, biases and norms are recognized by the names that Linen, NNX,
    Equinox, Haiku and Hugging Face give them. If names and sizes leave a weight ambiguous, it raises an error that
    names the option to set. `describe(weights)` shows the result.

    Args:
        opt_params: The hyperparameters of the rule and of `rest`.
        not_hidden: Name patterns of the matrices that go to `rest`, instead of the recognized tables and output layers.
        matrix_axes: Maps name patterns to `(row axes, column axes)` of one layer, or to None for `rest`. Each index
            of any other axis, such as an expert, is a matrix of its own. The first match wins.
        **options: The options of `Optimizer`.

    Attributes:
        rest: The rule of the other weights, which gets this optimizer's `opt_params`. The default is Adam.
    """

    rest: Rule
    # On a resume, the stored slots show whether a change matters.
    may_change: ClassVar[dict[str, str]] = {"not_hidden": "always", "matrix_axes": "always"}

    def __init__(
        self,
        opt_params: Mapping[str, Hyperparameter],
        *,
        not_hidden: Sequence[str] | None = None,
        matrix_axes: Mapping[str, MatrixAxes | None] | None = None,
        **options: Any,
    ) -> None:
        self.not_hidden = (not_hidden,) if isinstance(not_hidden, str) else not_hidden
        self.matrix_axes = dict(matrix_axes or {})
        super().__init__(opt_params, **options)
        if not hasattr(self, "rest"):
            self.rest = DefaultAdam(momentum_dtype=self.momentum_dtype)

    def _select_rules(self, names: Sequence[str], model: Model) -> dict[str, tuple[Rule, View]]:
        check_patterns(self.matrix_axes, model)
        self._check_rest()
        patterns = {name: find_first_pattern(name, self.matrix_axes) for name in names}
        if self.not_hidden is None:
            excluded = find_tables_and_heads([name for name in names if patterns[name] is None], model)
        else:
            excluded = {name for name in names if matches(name, self.not_hidden)}
            if not any(matches(name, self.not_hidden) for name in model):
                check_patterns(self.not_hidden, find_tables_and_heads([], model))

        rules: dict[str, tuple[Rule, View]] = {}
        for name, pattern in patterns.items():
            rank = len(model[name].shape)
            # A pattern covers a bias or a norm's scale only if it is that weight's exact name.
            if pattern is not None and rank >= 2 and (pattern == name or not has_vector_name(name)):
                axes = self.matrix_axes[pattern]
            elif name in excluded:
                axes = None
            else:
                axes = infer_matrix_axes(type(self).__name__, name, model)
            if axes is None:
                rules[name] = self.rest, View.create_identity(rank)
            else:
                rules[name] = self, _create_matrix_view(name, axes, rank)
        return rules

    def _check_rest(self) -> None:
        if isinstance(self.rest, DefaultAdam) or not isinstance(self.rest, Optimizer):
            return
        missing_keys = [key for key in self.rest.hyperparameters if key not in self.hyperparameters]
        if missing_keys:
            raise UserError(
                f"{type(self).__name__}.rest is {type(self.rest).__name__}, which reads its hyperparameters from the "
                f"opt_params of {type(self).__name__}. Add these keys to them: {', '.join(missing_keys)}."
            )


def _create_matrix_view(name: str, axes: MatrixAxes, rank: int) -> View:
    def normalize_axes(side: int | Sequence[int]) -> tuple[int, ...]:
        side = [side] if isinstance(side, int) else side
        return tuple(range(rank)[axis] for axis in side)

    try:
        row_axes, column_axes = map(normalize_axes, axes)
    except (ValueError, TypeError, IndexError):
        row_axes = column_axes = ()
    matrix_axes = row_axes + column_axes
    if not row_axes or not column_axes or len(set(matrix_axes)) < len(matrix_axes):
        raise UserError(f"matrix_axes for {name!r} must be (row axes, column axes) among its {rank}, not {axes!r}.")
    batch_axes = tuple(axis for axis in range(rank) if axis not in matrix_axes)
    return View(batch_axes, (row_axes, column_axes))
