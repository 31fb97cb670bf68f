"""The back end for XLA on the CPU.

XLA on the CPU has no fusion with several outputs, so a value that two results need (SM3's `a`) is written out whole.
Here the rule is traced again for each large result, inside a conditional that is always taken. XLA cannot share work
between conditionals, so each pass recomputes what it needs in registers, and their chain orders reads before in-place
writes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from sketchax.optimizers._backends.cpu_reductions import compute_row_maxima, reduce_in_chunks
from sketchax.optimizers._core.backend import Backend, WeightUpdate
from sketchax.optimizers._core.executor import MAXIMUM, Reduction, StagedExecutor
from sketchax.optimizers._core.operands import Operands, UpdateResult

_MIN_PASS_SIZE = 2**15  # Below this many elements, a temporary costs less than a pass of its own.
_MIN_CHUNKED_SIZE = 2**22
_MAX_MULTIPASS_WEIGHTS = 128


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    """Updates each large weight in several passes over memory, with no temporary of its size.

    Attributes:
        min_multipass_size: A whole weight with fewer elements is updated in one pass, unless it has a quantized slot.
    """

    min_multipass_size: int

    matmul_dtype = None
    search_method = "scan"
    is_accelerator = False

    @classmethod
    def create_for_sizes(cls, weight_sizes: Sequence[int]) -> Self:
        """Returns the back end for a model. Passes compile slowly, so of many weights, only the largest get them."""
        large_count = sum(size >= _MIN_PASS_SIZE for size in weight_sizes)
        if large_count > _MAX_MULTIPASS_WEIGHTS:
            return cls(sum(weight_sizes) // _MAX_MULTIPASS_WEIGHTS)
        return cls(_MIN_PASS_SIZE)

    def run_update(self, update: WeightUpdate, operands: Operands, token: Array) -> tuple[UpdateResult, Array]:
        size = operands.g.size
        if size < _MIN_PASS_SIZE:
            return update.run_unstaged(operands), token
        # Quantizing in one pass takes several temporaries.
        is_quantized = any(slot.dtype.itemsize == 1 for slot in operands.slots.values())
        if size >= self.min_multipass_size or update.is_partial or is_quantized:
            return _run_in_passes(update, operands, token)
        return _run_after_token(update, operands, token)

    def sum_squares(self, g: Array) -> Array:
        return jnp.square(g).sum()

    def schedule_after(self, tree: Any, earlier: Any) -> Any:
        # XLA on the CPU drops optimization barriers before it schedules, so this adds a data dependency.
        zero = jnp.float32(0)
        for x in jax.tree.leaves(earlier):
            if not x.size:
                continue
            is_sharded = any(jax.typeof(x).sharding.spec)
            scalar = x.sum() if is_sharded else _get_first_element(x)
            zero = zero + 0 * scalar.astype(jnp.float32)
        zero = jnp.nan_to_num(zero)
        return jax.tree.map(lambda x: x + zero.astype(x.dtype), tree)


def _get_first_element(x: Array) -> Array:
    return x[(0,) * x.ndim]


def _run_after_token(update: WeightUpdate, operands: Operands, token: Array) -> tuple[UpdateResult, Array]:
    """Updates a weight in one pass, after the previous weight. They then share their temporaries, which stay cached."""
    g = operands.g * token.astype(operands.g.dtype)
    result = update.run_unstaged(operands._replace(g=g))
    large_slots = [slot for slot in result.slots.values() if slot.size >= _MIN_PASS_SIZE]
    elements = [_get_first_element(x) for x in large_slots or [result.w]]
    return result, token | (sum(element.astype(jnp.float32) for element in elements) > 0)


class _Pass(NamedTuple):
    """What a stage computes. With the defaults, it is a reduction.

    Attributes:
        slot_name: The slot that it writes.
        writes_weight: It computes the new weight.
        is_materialized: It is a value that the rule marked with `once`.
        reads_decay: The rule read `x.decay` before this stage.
    """

    slot_name: str | None = None
    writes_weight: bool = False
    is_materialized: bool = False
    reads_decay: bool = False


class _PassExecutor(StagedExecutor):
    """Makes a stage of each result that takes a pass over a large tensor."""

    def __init__(self, known: Sequence[Array], layer_count: int, is_sharded: bool, applies_decay: bool) -> None:
        super().__init__(known)
        self._layer_count = layer_count
        self._is_sharded = is_sharded
        self._applies_decay = applies_decay
        self._has_read_decay = False
        self._cached_row_maxima: tuple[Array, Array] | None = None

    def reduce_axes(self, reduction: Reduction, value: Array, axes: tuple[int, ...]) -> Array:
        if not self._is_large(value):
            return reduction.reduce(value, axes)
        # On a mesh, XLA would move the parts of a sliced or two-result reduction between devices.
        if self._is_sharded or value.dtype != jnp.float32:
            return self.record_stage(reduction.reduce(value, axes), _Pass())
        if reduction is MAXIMUM and value.ndim - 1 in axes and value.shape[-1] >= 128:
            return MAXIMUM.reduce(self._get_row_maxima(value), axes)
        chunk_count = 4 if value.size * self._layer_count > _MIN_CHUNKED_SIZE else 1
        chunks = reduce_in_chunks(reduction, value, axes, chunk_count)
        return functools.reduce(reduction.merge, [self.record_stage(chunk, _Pass()) for chunk in chunks])

    def compute_block_scales(self, blocks: Array, round_up: Callable[[Array], Array]) -> Array:
        scales = round_up(compute_row_maxima(blocks, is_signed=False)[..., 0])
        if not self._is_large(blocks):
            return scales
        return self.record_stage(scales, _Pass())

    def compute_once(self, value: Array) -> Array:
        return self.record_stage(value, _Pass(is_materialized=True))

    def store_result(self, value: Array, slot_name: str | None) -> Array:
        if not self._is_large(value):
            return value
        label = _Pass(slot_name, writes_weight=slot_name is None, reads_decay=self._has_read_decay)
        return self.record_stage(value, label)

    def compute_decay(self, compute_term: Callable[[], Array]) -> Array | float:
        self._has_read_decay = True
        return compute_term() if self._applies_decay else 0.0

    def _get_row_maxima(self, value: Array) -> Array:
        """Returns the maxima along the last axis. One pass serves the sketches of all the other axes."""
        if self._cached_row_maxima is None or self._cached_row_maxima[0] is not value:
            self._cached_row_maxima = value, self.record_stage(compute_row_maxima(value), _Pass())
        return self._cached_row_maxima[1]

    def _is_large(self, value: Array) -> bool:
        return value.size * self._layer_count >= _MIN_PASS_SIZE


def _run_in_passes(update: WeightUpdate, operands: Operands, token: Array) -> tuple[UpdateResult, Array]:
    """Updates a weight as a chain of fused passes over memory.

    Passing the token on keeps this weight's passes adjacent, so that the later ones find the weight in the cache.
    """
    is_sharded = any(jax.typeof(x).sharding.mesh.size > 1 for x in jax.tree.leaves(operands))
    passes: list[_Pass] = []
    known: list[Array] = []

    def trace_rule(operands: Operands, applies_decay: bool = True) -> tuple[UpdateResult, list[Array]]:
        """Returns the update's result, and each stage's, given the `known` ones."""

        def trace_layer(operands: Operands, known: Sequence[Array]) -> tuple[UpdateResult, list[Array]]:
            executor = _PassExecutor(known, update.layer_count, is_sharded, applies_decay)
            result = update.run_layer(operands, executor)
            passes[:] = executor.labels
            return result, executor.results

        return update.view.map_layers(trace_layer)(operands, known)

    def run_next_pass(
        condition: Array, operands: Operands, buffer: Array | None, applies_decay: bool = True
    ) -> tuple[Array, Array]:
        """Returns the next stage's result, and whether it ran. It overwrites `buffer`, which is the other branch's."""
        index = len(known)
        return lax.cond(
            condition,
            lambda: (trace_rule(operands, applies_decay)[1][index], True),
            lambda: (jnp.zeros_like(stage_results[index]) if buffer is None else buffer, False),
        )

    result, stage_results = trace_rule(operands)
    planned = list(passes)
    if planned and planned[-1].writes_weight and (update.returns_delta or len(planned) == 1):
        planned.pop()  # Outside `lax.cond`, XLA can fuse it with what the caller does next.

    for index, current in enumerate(planned):
        name = current.slot_name
        is_superseded = current.writes_weight and any(later.writes_weight for later in passes[index + 1 :])
        if current.is_materialized or is_superseded:
            value = trace_rule(operands)[1][index]
        elif name is None:
            overwrites_weight = current.writes_weight and not update.returns_delta
            value, token = run_next_pass(token, operands, operands.w if overwrites_weight else None)
        elif not current.reads_decay or any(earlier.slot_name == name for earlier in planned[:index]):
            value, token = run_next_pass(token, operands, operands.slots[name])
        else:  # Exactly one of two passes runs. The one for a weight decay of 0 does not read the weight.
            has_no_decay = token & (update.weight_decay == 0)
            value, has_run = run_next_pass(has_no_decay, operands, operands.slots[name], applies_decay=False)
            chained = operands._replace(slots=operands.slots | {name: value})
            value, token = run_next_pass(token & ~has_run, chained, value)
            token = token | has_run
        known.append(value)

    if known:
        result, _ = trace_rule(operands)
    return result, token
