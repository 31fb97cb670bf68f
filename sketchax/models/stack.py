"""Runs one block over weights that are stacked by layer: scanned, unrolled or rematerialized."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

from sketchax.cpu.compiler import MAX_UNROLLED_LAYERS
from sketchax.errors import UserError
from sketchax.models.block import Block
from sketchax.models.layers import Context, shard_by_example
from sketchax.models.linen import SOWN_COLLECTIONS
from sketchax.models.matmul import gathers_weights, get_activation_dtype, get_operand_dtype
from sketchax.utils.platform import get_target_platform
from sketchax.utils.remat import checkpoint_block

_MAX_UNROLLED_ON_ACCELERATOR = 64  # Compile time grows with the layer count.


class Stack(nn.Module):
    """`block`, applied `block.config.layers` times. Its weights, and what it sows, gain a leading axis of layers.

    This is `nn.scan`, except that the KV cache is updated in place.
    """

    block: Block

    def __call__(self, x: Array, context: Context) -> Array:
        if self.is_initializing():
            return self._init_layers(x, context)
        weights = nn.unbox(self.variables["params"])
        if context.visible is None:
            return self._apply_layers(weights, x, context)
        return self._apply_layers_with_cache(weights, x, context)

    def _apply_layers(self, weights: Any, x: Array, context: Context) -> Array:
        config = self.block.config
        collections = [name for name in SOWN_COLLECTIONS if self.is_mutable_collection(name)]
        dropout_key = self.make_rng("dropout") if self.has_rng("dropout") else None

        def apply_layer(x: Array, inputs: tuple[Any, Array]) -> tuple[Array, Any]:
            layer_weights, index = inputs
            rngs = {}
            if dropout_key is not None:
                rngs["dropout"] = jax.random.fold_in(dropout_key, index)
            layer_context = context._replace(layer=index)
            y, sown = self.block.apply({"params": layer_weights}, x, layer_context, rngs=rngs, mutable=collections)
            return shard_by_example(y.astype(x.dtype)), sown

        x = x.astype(get_activation_dtype(get_operand_dtype(config.compute_dtype)))
        remat = config.resolved_remat
        unroll = _should_unroll(remat, config.layers)
        # The weights need no barrier against CSE: keeping their casts does no harm.
        scan_body = checkpoint_block(apply_layer, remat, prevent_cse=(unroll, False))
        x, sown = lax.scan(scan_body, x, (weights, jnp.arange(config.layers)), unroll=unroll)
        for collection, values in sown.items():
            self.sow(collection, "layers", values)
        return x.astype(jnp.float32)

    def _apply_layers_with_cache(self, weights: Any, x: Array, context: Context) -> Array:
        def apply_layer(carry: tuple[Array, Any], inputs: tuple[Any, Array]) -> tuple[tuple[Array, Any], None]:
            x, cache = carry
            layer_weights, index = inputs
            variables = {"params": layer_weights, "cache": cache}
            x, updated = self.block.apply(variables, x, context._replace(layer=index), mutable="cache")
            return (x.astype(jnp.float32), updated["cache"]), None

        def create_layer_cache(inputs: tuple[Any, Array]) -> Any:
            (_, cache), _ = apply_layer((x, {}), inputs)
            return cache

        inputs = (weights, jnp.arange(self.block.config.layers))
        if context.cache_index is None:
            cache = lax.map(create_layer_cache, inputs)
        else:
            (x, cache), _ = lax.scan(apply_layer, (x, self.variables.get("cache", {})), inputs)
        self._put_collection("cache", cache)
        return x

    def _init_layers(self, x: Array, context: Context) -> Array:
        def init_layer(x: Array, inputs: tuple[Array, Array]) -> tuple[Array, Any]:
            key, index = inputs
            mutable = nn.DenyList(SOWN_COLLECTIONS)
            y, variables = self.block.init_with_output(key, x, context._replace(layer=index), mutable=mutable)
            return y.astype(x.dtype), variables

        layer_count = self.block.config.layers
        keys = jax.random.split(self.make_rng("params"), layer_count)
        x, variables = lax.scan(init_layer, x, (keys, jnp.arange(layer_count)))
        other_collections = variables.keys() - {"params"}
        if other_collections:
            raise UserError(
                f"{type(self.block).__name__} uses the collection {min(other_collections)!r}. A block may have only "
                "params, and sow into 'losses' and 'metrics'."
            )
        params = nn.meta.add_axis(variables["params"], 0, {nn.PARTITION_NAME: "layers"})
        self._put_collection("params", params)
        return x

    def _put_collection(self, collection: str, tree: Any) -> None:
        for name, value in tree.items():
            self.put_variable(collection, name, value)


def _should_unroll(remat: str, layer_count: int) -> bool:
    """Whether to unroll the scan. XLA then does not copy the values that it saves through a stack."""
    if remat == "full":
        return False
    if get_target_platform() == "cpu":
        return remat == "none" and layer_count <= MAX_UNROLLED_LAYERS
    # Weights are gathered one layer ahead only in a loop, which also keeps the number of collectives small.
    return not gathers_weights() and layer_count <= _MAX_UNROLLED_ON_ACCELERATOR
