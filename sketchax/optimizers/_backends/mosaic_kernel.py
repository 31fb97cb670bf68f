"""The Mosaic GPU kernel. It holds no optimizer's equations: it evaluates a rule's traced operations on tiles.

A thread block takes a strip of 64 rows and up to 128 columns, 16 rows at a time, from memory to registers and back.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from sketchax.optimizers._backends.mosaic_split import (
    BLOCKS,
    LANES,
    ROWS,
    KernelInput,
    PartialReduction,
    SplitProgram,
    is_elementwise_operation,
    list_tile_operands,
)
from sketchax.optimizers._core.executor import SUM
from sketchax.optimizers._core.jaxprs import Operation, Value, evaluate_operations
from sketchax.optimizers._core.storage import BLOCK_SIZE, Shape

_STRIP_ROWS = 64
_TILE_ROWS = 16
_MAX_TILE_BLOCKS = 4


def _get_layout(axes: Sequence[int]) -> Any:
    """Returns the register layout of an array that has these `axes` of a tile.

    A thread holds 4 adjacent elements, the most that Mosaic reduces across warps. A warp holds 2 blocks of 2 rows.
    """
    tiling = plgpu.Tiling(((8, 2, BLOCK_SIZE), (2, 2, BLOCK_SIZE), (4,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-7,), lane_dims=(-4, -3, -2), vector_dim=-1)
    missing_axes = tuple(axis for axis in (ROWS, BLOCKS, LANES) if axis not in axes)
    return layout.reduce(missing_axes) if missing_axes else layout


def _load_tile(ref: Any, axes: Sequence[int]) -> Array:
    if not axes:
        return ref[...]
    load: Any = plgpu.load  # Its signature differs between the supported versions of JAX.
    return load(ref, layout=_get_layout(axes), optimized=False)


def _store_tile(ref: Any, x: Array) -> None:
    if store := getattr(plgpu, "store", None):  # From JAX 0.12, an assignment rejects a write as narrow as a scale.
        store(ref, x, optimized=False)
    else:
        ref[...] = x


def _broadcast_tile(x: Array, axes: Sequence[int], shape: Shape) -> Array:
    """Broadcasts an array that has these `axes` of a tile to `shape`."""
    if x.shape == shape:
        return x
    return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, axes), _get_layout(range(len(shape))))


def _compute_tile(op: Operation, *tiles: Array) -> Array:
    """Applies `op` to tiles, in terms of the operations that Mosaic has."""
    x = tiles[0]
    name = op.primitive_name
    dtype = op.outputs[0].aval.dtype
    if name == "reduce_max":
        return x.max(LANES)
    if name == "broadcast_in_dim":
        return _broadcast_tile(x, (ROWS, BLOCKS), (*x.shape, BLOCK_SIZE))
    if not is_elementwise_operation(op):  # A reshape, or a no-op. The tile stays the same.
        return x
    if name == "floor":
        nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
        return lax.select(nearest > x, nearest - 1, nearest)
    if name == "select_n" and dtype == jnp.int8:
        return lax.select_n(x, *(case.astype(jnp.int32) for case in tiles[1:])).astype(dtype)
    if name == "convert_element_type" and dtype == jnp.bool_:
        return x != 0
    if name == "integer_pow" and op.equation.params["y"] < 2:
        return _raise_to_low_power(x, op.equation.params["y"])
    return op.bind_inputs(*tiles)[0]


def _raise_to_low_power(x: Array, power: int) -> Array:
    """Returns `x ** power` for a power below 2, which Mosaic's `integer_pow` lacks."""
    if power == 0:
        return jnp.ones_like(x)
    if power == 1:
        return x
    if power == -1:
        return 1 / x
    return 1 / x**-power


def _reduce_tile(partial: PartialReduction, x: Array, axis: int) -> Array:
    return x.sum(axis) if partial.reduction == SUM else x.max(axis)


class KernelLaunch:
    """One launch. Each array in memory has the layers first, then the values that it packs, then a tile's axes.

    Args:
        split: The rule's program.
        inputs: The result of `split.compute_kernel_inputs`, with the layers first.
        layer_count: The number of layers.
    """

    def __init__(self, split: SplitProgram, inputs: Sequence[Array], layer_count: int) -> None:
        self._split = split
        self._layer_count = layer_count
        self._tile_shape = (_TILE_ROWS, math.gcd(split.sizes[BLOCKS], _MAX_TILE_BLOCKS), BLOCK_SIZE)
        self._grid_rows = split.sizes[ROWS] // _STRIP_ROWS
        self._grid_columns = split.sizes[BLOCKS] // self._tile_shape[BLOCKS]

        # Scalars or vectors with the same axes and dtype share an array, and so the launch that computes it.
        groups: dict[Any, dict[KernelInput, Array]] = {}
        for kernel_input, array in zip(split.kernel_inputs.values(), inputs, strict=True):
            if array.dtype == jnp.bool_:
                array = array.astype(jnp.int32)
            key = kernel_input if kernel_input.value in split.tiled_values else (kernel_input.axes, array.dtype)
            groups.setdefault(key, {})[kernel_input] = array
        self._input_refs: dict[KernelInput, tuple[Any, int]] = {}
        for group in groups.values():
            ref = jax.new_ref(jnp.stack(list(group.values()), 1))
            for index, kernel_input in enumerate(group):
                self._input_refs[kernel_input] = ref, index

    def run_kernel(self, aliases: Mapping[Value, Value]) -> tuple[list[Array], list[Array]]:
        """Runs the kernel.

        Args:
            aliases: Maps an output to the input whose memory it overwrites.

        Returns:
            The outputs and the partial results that `split.compute_result` takes, with the layers first.
        """
        split = self._split
        outputs = split.list_kernel_outputs()
        partials = split.list_partial_reductions()
        refs = {kernel_input.value: ref for kernel_input, (ref, _) in self._input_refs.items()}
        in_place_refs = {output: refs[aliases[output]] for output in outputs if aliases.get(output) in refs}
        allocated = [output for output in outputs if output not in in_place_refs]

        def update_strip(*out_refs: Any) -> None:
            output_refs = in_place_refs | dict(zip(allocated, out_refs[: len(allocated)], strict=True))
            partial_refs = dict(zip(partials, out_refs[len(allocated) :], strict=True))
            self._update_strip(output_refs, partial_refs)

        results = plgpu.kernel(
            update_strip,
            out_type=[*map(self._describe_output, allocated), *map(self._describe_partial_result, partials)],
            grid=(self._layer_count * self._grid_rows * self._grid_columns,),
            grid_names=("strip",),
            compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=8192),
        )()
        arrays = {output: jax.freeze(ref) for output, ref in in_place_refs.items()}
        arrays.update(zip(allocated, results[: len(allocated)], strict=True))
        return [arrays[output] for output in outputs], list(results[len(allocated) :])

    def _describe_output(self, output: Value) -> jax.ShapeDtypeStruct:
        rank = len(self._split.get_tile_axes(output.aval.shape))
        return jax.ShapeDtypeStruct((self._layer_count, 1, *self._split.sizes[:rank]), output.aval.dtype)

    def _describe_partial_result(self, partial: PartialReduction) -> jax.ShapeDtypeStruct:
        row_count, *column_sizes = self._split.sizes
        if partial.is_per_row:
            return jax.ShapeDtypeStruct((self._layer_count, self._grid_columns, row_count), jnp.float32)
        return jax.ShapeDtypeStruct((self._layer_count, self._grid_rows, *column_sizes), jnp.float32)

    def _update_strip(self, output_refs: Mapping[Value, Any], partial_refs: Mapping[PartialReduction, Any]) -> None:
        strip = lax.axis_index("strip")
        layer_and_row = lax.div(strip, jnp.int32(self._grid_columns))
        grid_column = lax.rem(strip, jnp.int32(self._grid_columns))
        layer = lax.div(layer_and_row, jnp.int32(self._grid_rows))
        grid_row = lax.rem(layer_and_row, jnp.int32(self._grid_rows))
        block_count = self._tile_shape[BLOCKS]
        blocks = pl.ds(grid_column * block_count, block_count)
        column_partials = [partial for partial in partial_refs if not partial.is_per_row]

        def update_tile(tile_index: Array, totals: list[Array]) -> list[Array]:
            rows = pl.ds(grid_row * _STRIP_ROWS + tile_index * _TILE_ROWS, _TILE_ROWS)
            window = (rows, blocks, slice(None))
            tiles = self._evaluate_tiles(layer, window)
            for value, ref in output_refs.items():
                _store_tile(ref.at[layer, 0, *window[: tiles[value].ndim]], tiles[value])
            for partial, ref in partial_refs.items():
                if partial.is_per_row:
                    per_block = _reduce_tile(partial, tiles[partial.value], LANES)
                    _store_tile(ref.at[layer, grid_column, rows], _reduce_tile(partial, per_block, BLOCKS))
            pairs = zip(column_partials, totals, strict=True)
            return [partial.reduction.merge(total, tiles[partial.value]) for partial, total in pairs]

        identities = [jnp.float32(partial.reduction.identity) for partial in column_partials]
        totals = [_broadcast_tile(identity, (), self._tile_shape) for identity in identities]
        totals = lax.fori_loop(jnp.int32(0), jnp.int32(_STRIP_ROWS // _TILE_ROWS), update_tile, totals)
        for partial, total in zip(column_partials, totals, strict=True):
            _store_tile(partial_refs[partial].at[layer, grid_row, blocks], _reduce_tile(partial, total, ROWS))

    def _evaluate_tiles(self, layer: Array, window: tuple) -> dict[Value, Array]:
        """Returns a tile of each tiled value. It loads all inputs first, so that they may then be overwritten."""
        split = self._split
        loaded = {}
        for (value, shape, axes), (ref, index) in self._input_refs.items():
            tile = _load_tile(ref.at[layer, index, *(window[axis] for axis in axes)], axes)
            tile = _broadcast_tile(tile, axes, self._get_tile_shape(shape))
            loaded[value, shape] = tile != 0 if value.aval.dtype == jnp.bool_ else tile

        def interpret_on_tiles(op: Operation, tiles: Mapping[Value, Array]) -> list[Array]:
            operands = []
            for value, shape in list_tile_operands(op):
                if value in split.literals:
                    literal = jnp.asarray(split.literals[value])
                    operands.append(_broadcast_tile(literal, (), self._get_tile_shape(shape)))
                elif value in tiles:
                    operands.append(tiles[value])
                else:
                    operands.append(loaded[value, shape])
            return [_compute_tile(op, *operands)]

        tiled_inputs = {value: tile for (value, _), tile in loaded.items() if value in split.tiled_values}
        return evaluate_operations(split.kernel_operations, tiled_inputs, interpret_on_tiles)

    def _get_tile_shape(self, shape: Shape) -> Shape:
        return self._tile_shape[: len(self._split.get_tile_axes(shape))]
