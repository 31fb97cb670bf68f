"""The benchmarks' baseline: Sketchax's Transformer in plain Linen with Optax, sharing none of its code."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array


def _apply_rotary(x: Array) -> Array:
    half_size = x.shape[-1] // 2
    frequencies = 10000.0 ** (-jnp.arange(half_size) / half_size)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    first_half = x[..., :half_size]
    second_half = x[..., half_size:]
    rotated = [first_half * cos - second_half * sin, second_half * cos + first_half * sin]
    return jnp.concatenate(rotated, -1).astype(x.dtype)


class Block(nn.Module):
    """Attention and an MLP, with the sizes of the Sketchax Transformer `reference`."""

    reference: Any
    dtype: Any

    @nn.compact
    def __call__(self, x: Array, _: None = None) -> tuple[Array, None]:
        reference = self.reference
        implementation: Any = None
        if jax.default_backend() == "gpu" and x.dtype == jnp.bfloat16:
            implementation = "cudnn"

        def apply_dense(features: int, inputs: Array) -> Array:
            return nn.Dense(features, use_bias=False, dtype=self.dtype)(inputs)

        normalized = nn.RMSNorm(dtype=self.dtype)(x)
        heads_shape = (*x.shape[:2], reference.heads, -1)
        query, key, value = (apply_dense(reference.width, normalized).reshape(heads_shape) for _ in range(3))
        attended = jax.nn.dot_product_attention(
            _apply_rotary(query), _apply_rotary(key), value, is_causal=True, implementation=implementation
        )
        x = x + apply_dense(reference.width, attended.reshape(x.shape))

        normalized = nn.RMSNorm(dtype=self.dtype)(x)
        if reference.gated:
            gate = nn.silu(apply_dense(reference.mlp_width, normalized))
            hidden = gate * apply_dense(reference.mlp_width, normalized)
        else:
            hidden = nn.gelu(apply_dense(reference.mlp_width, normalized))
        return x + apply_dense(reference.width, hidden), None


class Model(nn.Module):
    """A decoder that maps tokens to logits.

    Attributes:
        reference: The Sketchax Transformer whose sizes it takes.
        dtype: The dtype of its computation.
        remat: Whether the blocks are a rematerialized scan, instead of a Python loop.
    """

    reference: Any
    dtype: Any
    remat: bool

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        reference = self.reference
        embed = nn.Embed(reference.vocab_size, reference.width, dtype=self.dtype)
        x = embed(tokens)
        if self.remat:
            scanned_block = nn.scan(
                nn.remat(Block, prevent_cse=False),
                variable_axes={"params": 0},
                split_rngs={"params": True},
                length=reference.layers,
            )
            x, _ = scanned_block(reference, self.dtype)(x, None)
        else:
            for _ in range(reference.layers):
                x, _ = Block(reference, self.dtype)(x)
        x = nn.RMSNorm(dtype=self.dtype)(x)
        if reference.tied:
            return embed.attend(x)
        return nn.Dense(reference.vocab_size, use_bias=False, dtype=self.dtype)(x)


def create_train_functions(model: Model, tx: optax.GradientTransformation) -> tuple[Callable, Any]:
    """Creates the baseline's training functions.

    Args:
        model: The model.
        tx: The optimizer.

    Returns:
        The jitted `init()`, which returns the state, and the jitted `train_step(state, batch)`, which donates the
        state and returns `(state, loss)`.
    """

    def init() -> tuple:
        params = model.init(jax.random.key(0), jnp.zeros((1, 8), jnp.int32))
        return params, tx.init(params)

    def compute_loss(params: Any, batch: dict[str, Array]) -> Array:
        logits = jnp.asarray(model.apply(params, batch["inputs"]), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

    def train_step(state: tuple, batch: dict[str, Array]) -> tuple[tuple, Array]:
        params, opt_state = state
        loss, grads = jax.value_and_grad(compute_loss)(params, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    return jax.jit(init), jax.jit(train_step, donate_argnums=0)
