"""What a block is built from: weights with logical axes, RMSNorm, projections and dropout."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn.initializers import Initializer
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from sketchax.models.linen import Axes, normalize_axes
from sketchax.models.matmul import (
    add_bias,
    apply_projections,
    apply_sharded_projections,
    gather_weight,
    get_activation_dtype,
    get_operand_dtype,
)
from sketchax.utils.hashing import generate_random_bits

_MAX_INIT_CHUNK_SIZE = 2**22


class LayerConfig(Protocol):
    """The options that a `Layer` reads. `block.Config` describes them."""

    width: int
    layers: int
    dropout: float
    norm_eps: float
    weight_dtype: str
    compute_dtype: str
    biases: bool | Sequence[str]
    lora_rank: int
    lora_alpha: float

    @property
    def resolved_remat(self) -> str: ...


class Context(NamedTuple):
    """What a block knows of its rows of tokens. By default, each row is one whole sequence.

    Attributes:
        segments: (batch, time). A token attends only to those with the same id, in its row and in `memory`.
        positions: (batch, time). Each token's position in its segment.
        memory: The encoder's output.
        memory_segments: The segment ids of `memory`.
        layer: The block's index in its stack. It is traced, since one trace serves every layer.
        visible: When decoding, (batch or 1, time, cache length): the cache entries that each token attends to.
        cache_index: When decoding, the cache entry of the first token. None creates the cache.
    """

    segments: Array | None = None
    positions: Array | None = None
    memory: Array | None = None
    memory_segments: Array | None = None
    layer: Array | int = 0
    visible: Array | None = None
    cache_index: Array | None = None

    def get_max_length(self, x: Array) -> int:
        """Returns an exclusive upper bound on the positions of the tokens in `x`."""
        if self.visible is None:
            return x.shape[1]
        return self.visible.shape[-1]

    def get_segment_pair(self, cross: bool) -> tuple[Array, Array] | None:
        """Returns the segment ids of the queries and of the keys, or None unless both are known."""
        key_segments = self.memory_segments if cross else self.segments
        if self.segments is None or key_segments is None:
            return None
        return self.segments, key_segments


class Layer(nn.Module):
    """A part of a Transformer. Its methods declare weights, so call them from an `nn.compact` method.

    Attributes:
        config: The Transformer's options. Omit it from a `Transformer.block`, which is given them.
    """

    config: LayerConfig = None  # type: ignore[assignment]

    def weight(self, name: str, init: Initializer, shape: tuple[int, ...], axes: Axes) -> Array:
        """Declares a weight.

        Args:
            name: Its name in this layer.
            init: Its initializer.
            shape: Its shape.
            axes: The logical name of each axis, such as "width", or None for one that is not sharded.

        Returns:
            The weight. On a mesh, a vector is gathered together with the matrices, a layer ahead.
        """
        weight = declare_weight(self, self.config, name, init, shape, axes)
        if weight.ndim == 1:
            return gather_weight(weight, normalize_axes(axes), weight.dtype)
        return weight

    def norm(self, name: str, x: Array, axis: str | None = "width") -> Array:
        """Applies RMSNorm with a learned scale.

        Args:
            name: The name of the scale.
            x: The input, which is normalized over its last axis.
            axis: The logical name of that axis.

        Returns:
            An array like `x`.
        """
        scale = self.weight(name, nn.initializers.ones, x.shape[-1:], (axis,))
        return rms_norm(x, scale, self.config.norm_eps)

    def dense(self, x: Array, axes: Axes, gain: float = 1.0, /, **features: int) -> list[Array]:
        """Applies several projections, which share one low-precision copy of `x`.

        Args:
            x: The input, (..., features).
            axes: The logical names of the input and output axes of each matrix.
            gain: Scales the initial standard deviation, which is otherwise 1 / sqrt(fan-in).
            **features: The output size of each projection, by the name of its matrix.

        Returns:
            The outputs, in the order of `features`.
        """
        config = self.config
        fan_in = x.shape[-1]
        dtype = get_operand_dtype(config.compute_dtype)
        flat = x.reshape(-1, fan_in).astype(get_activation_dtype(dtype))
        init = create_normal_initializer(gain * fan_in**-0.5)
        matrices = [self.weight(name, init, (fan_in, size), axes) for name, size in features.items()]
        in_remat = config.resolved_remat != "none"
        products = apply_sharded_projections(flat, matrices, normalize_axes(axes), dtype, in_remat)
        outputs = []
        for (name, size), y in zip(features.items(), products, strict=True):
            if config.lora_rank:
                y += self._apply_adapter(name, flat, size, axes)
            if config.biases is True or name in (config.biases or ()):
                bias = self.weight(f"{name}_bias", nn.initializers.zeros, (size,), axes[1:])
                y = add_bias(y, bias)
            outputs.append(y.reshape(*x.shape[:-1], size))
        return outputs

    def dense_out(self, name: str, x: Array, axis: str | None) -> Array:
        """Applies the projection that ends a residual branch, with dropout. Its initial scale shrinks with depth.

        Args:
            name: The name of the matrix.
            x: The input, (..., features).
            axis: The logical name of the input's last axis.

        Returns:
            The output, (..., width).
        """
        gain = (2 * self.config.layers) ** -0.5
        (y,) = self.dense(x, (axis, "width"), gain, **{name: self.config.width})
        return shard_by_example(self.dropout(y))

    def dropout(self, x: Array) -> Array:
        """Applies dropout to `x` in training. The mask is a hash of the position, which fuses and is never stored."""
        rate = self.config.dropout
        if not rate or not self.has_rng("dropout"):
            return x
        seed = jax.random.key_data(self.make_rng("dropout"))[-1]
        is_kept = generate_random_bits(seed, x.shape) >= round(rate * 2**16)
        return jnp.where(is_kept, x / (1 - rate), 0)

    def _apply_adapter(self, name: str, x: Array, size: int, axes: Axes) -> Array:
        """Returns LoRA's low-rank term, which is initially zero."""
        rank = self.config.lora_rank
        fan_in = x.shape[-1]
        dtype = get_operand_dtype(self.config.compute_dtype)
        init_a = nn.with_logical_partitioning(create_normal_initializer((3 * fan_in) ** -0.5), (axes[0], None))
        init_b = nn.with_logical_partitioning(nn.initializers.zeros, (None, axes[1]))
        a: Any = self.param(f"{name}_lora_a", init_a, (fan_in, rank))
        b: Any = self.param(f"{name}_lora_b", init_b, (rank, size))
        (low_rank,) = apply_projections(x, (a,), dtype, -2)
        (output,) = apply_projections(low_rank * (self.config.lora_alpha / rank), (b,), dtype, -2)
        return output


def declare_weight(
    module: nn.Module, config: LayerConfig, name: str, init: Initializer, shape: tuple[int, ...], axes: Axes
) -> Array:
    """Declares a parameter of `module`, as `Layer.weight` does, in `config.weight_dtype`. LoRA freezes it."""
    weight: Any = module.param(name, nn.with_logical_partitioning(init, axes), shape, config.weight_dtype)
    if config.lora_rank:
        return lax.stop_gradient(weight)
    return weight


def rms_norm(x: Array, scale: Array, eps: float) -> Array:
    """Divides `x` by its root mean square over the last axis, in float32.

    Args:
        x: The input.
        scale: Multiplies the result.
        eps: Is added to the mean square.

    Returns:
        An array like `x`.
    """
    y = x.astype(jnp.float32)
    mean_square = jnp.mean(y * y, -1, keepdims=True)
    normalized = y * lax.rsqrt(mean_square + eps)
    return (normalized * scale.astype(jnp.float32)).astype(x.dtype)


def create_normal_initializer(stddev: float) -> Initializer:
    """Returns an initializer that draws a large weight in chunks, as the random bits take several times its memory."""

    def init(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        row_count = math.prod(shape[:-1])
        chunk_count = -(-math.prod(shape) // _MAX_INIT_CHUNK_SIZE)
        chunk_shape = (-(-row_count // chunk_count), shape[-1])

        def draw_chunk(key: Array) -> Array:
            return (stddev * jax.random.normal(key, chunk_shape, jnp.float32)).astype(dtype)

        if chunk_count == 1:
            return draw_chunk(key).reshape(shape)
        chunks = lax.map(draw_chunk, jax.random.split(key, chunk_count))
        interleaved = chunks.swapaxes(0, 1)  # Each chunk spans every shard.
        return interleaved.reshape(-1, shape[-1])[:row_count].reshape(shape)

    return init  # type: ignore[return-value]


def shard_by_example(x: Array) -> Array:
    """On a training mesh, keeps the activations `x` sharded over the batch, so that XLA gathers the weights instead."""
    auto_axes = jax.sharding.get_abstract_mesh().auto_axes
    batch_axes = tuple(name for name in ("data", "fsdp") if name in auto_axes)
    if not batch_axes:
        return x
    return lax.with_sharding_constraint(x, PartitionSpec(batch_axes))
