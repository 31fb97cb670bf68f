"""A task whose model is any Linen module."""

import abc
import dataclasses
import functools
import glob
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from sketchax.errors import UserError
from sketchax.models import linen
from sketchax.tasks._types import Batch, Weights
from sketchax.tasks.base import Task
from sketchax.tasks.metrics import Totals


class LinenTask(Task):
    """Trains `model(*inputs(batch))`, with its dropout, batch statistics, and sown "losses" and "metrics".

    Sharding follows the module's partitioning metadata, and the weights of `nn.scan` are treated as stacked layers.

    Attributes:
        model: A Linen module. A subclass may make it a property.
    """

    model: Any

    @abc.abstractmethod
    def inputs(self, batch: Batch) -> tuple:
        """Selects the module's inputs.

        Args:
            batch: A batch of `data`.

        Returns:
            The module's positional arguments.
        """

    def get_keyword_inputs(self, batch: Batch) -> dict[str, Any]:
        """Selects the module's optional inputs.

        Args:
            batch: A batch of `data`.

        Returns:
            Keyword arguments. The module gets those that it accepts.
        """
        return {}

    def create_example_batch(self) -> Batch:
        """Returns the batch that the module is initialized with."""
        return jax.tree.map(jnp.asarray, next(self.data.eval_batches(1, 1)))

    def init(self, key: Array) -> Weights:
        # On a mesh, Linen would constrain each weight to the axes that its metadata names, which the mesh may lack.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return nn.unbox(self._jitted_init(key))

    @functools.cached_property
    def weight_axes(self) -> dict[str, tuple[str | None, ...]]:  # type: ignore[override]
        return linen.get_logical_axes(self._abstract_weights)

    @functools.cached_property
    def stacked(self) -> tuple[str, ...]:  # type: ignore[override]
        names = linen.find_stacked_weights(lambda: self._init_boxed(jax.random.key(0)))
        return tuple(map(glob.escape, names))

    @functools.cached_property
    def statistics(self) -> tuple[str, ...]:  # type: ignore[override]
        if linen.STATISTICS in self._abstract_weights:
            return (linen.STATISTICS,)
        return ()

    @functools.cached_property
    def recomputes_blocks(self) -> bool:  # type: ignore[override]
        traced_init = jax.make_jaxpr(lambda: self._jitted_init(jax.random.key(0)))()
        return linen.has_full_remat(traced_init.jaxpr)

    def outputs(self, weights: Weights, batch: Batch, key: Array | None) -> Array:
        return self._apply_model(weights, batch, key).output

    def compute_totals(self, weights: Weights, batch: Batch, key: Array | None) -> Totals:
        totals, _ = self._compute_totals_and_statistics(weights, batch, key)
        return totals

    def forward(self, weights: Weights, batch: Batch, key: Array) -> tuple[Totals, Weights]:
        totals, statistics = self._compute_totals_and_statistics(weights, batch, key)
        if self._overrides_any(LinenTask, "compute_totals"):
            totals = self.compute_totals(weights, batch, key)
        return totals, statistics

    def _compute_totals_and_statistics(
        self, weights: Weights, batch: Batch, key: Array | None
    ) -> tuple[Totals, Weights]:
        totals, applied = self._apply_and_score(weights, batch, key)
        sown_means = applied.metrics | applied.losses
        sown_sums = {name: mean * totals.count for name, mean in sown_means.items()}
        auxiliary = sum((sown_sums[name] for name in applied.losses), totals.auxiliary)
        totals = dataclasses.replace(totals, auxiliary=auxiliary, metrics={**sown_sums, **totals.metrics})
        return totals, applied.statistics

    def _apply_and_score(self, weights: Weights, batch: Batch, key: Array | None) -> tuple[Totals, linen.ApplyResult]:
        applied = self._apply_model(weights, batch, key)
        return self.score(applied.output, batch), applied

    def _apply_model(self, weights: Weights, batch: Batch, key: Array | None) -> linen.ApplyResult:
        return linen.apply(self.model, weights, key, *self.inputs(batch), **self.get_keyword_inputs(batch))

    def _get_data_attribute(self, name: str) -> Any:
        """Returns an attribute that this task requires of its data."""
        value = getattr(self.data, name, None)
        if value is None:
            raise UserError(
                f"{type(self).__name__} needs data with a `{name}`, and {type(self.data).__name__} has none."
            )
        return value

    def _overrides_any(self, base: type, *method_names: str) -> bool:
        return any(getattr(type(self), name) is not getattr(base, name) for name in method_names)

    def _init_boxed(self, key: Array) -> Weights:
        """Returns the initial weights with their partitioning metadata."""
        batch = self.create_example_batch()
        return linen.init(self.model, key, *self.inputs(batch), **self.get_keyword_inputs(batch))

    @functools.cached_property
    def _jitted_init(self) -> Callable[[Array], Weights]:
        return jax.jit(self._init_boxed)  # It is traced once for all its uses, and XLA drops the forward pass.

    @functools.cached_property
    def _abstract_weights(self) -> Weights:
        return jax.eval_shape(lambda: self._jitted_init(jax.random.key(0)))
