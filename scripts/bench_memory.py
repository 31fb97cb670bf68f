"""Reports the compiled peak of a step with about 300M parameters, in bytes per parameter. Nothing is allocated."""

import argparse
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from measure import print_table

from sketchax.config.flags import ConfigArgs
from sketchax.optimizers import SM3, Optimizer
from sketchax.planning import targets
from sketchax.planning.memory import count_elements, get_peak_bytes
from sketchax.training import planning

WIDTH = 1024
LAYER_COUNT = 24
HEAD_COUNT = 16
BATCH_SIZE = 2
SEQUENCE_LENGTHS = (128, 512)


class Block(nn.Module):
    """Flax's own attention and MLP."""

    dtype: Any
    param_dtype: Any

    @nn.compact
    def __call__(self, x: Array, _: None = None) -> tuple[Array, None]:
        dtypes = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        mask = nn.make_causal_mask(x[..., 0])
        x += nn.MultiHeadDotProductAttention(HEAD_COUNT, **dtypes)(nn.LayerNorm(**dtypes)(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * WIDTH, **dtypes)(nn.LayerNorm(**dtypes)(x)))
        return x + nn.Dense(WIDTH, **dtypes)(hidden), None


class GPT(nn.Module):
    """A plain Linen GPT with tied embeddings, and rematerialized blocks in a scan or in a Python loop."""

    dtype: Any
    param_dtype: Any
    scanned: bool = True
    vocab_size: int = 256

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        embed = nn.Embed(self.vocab_size, WIDTH, dtype=self.dtype, param_dtype=self.param_dtype)
        x = embed(tokens)
        block = nn.remat(Block, prevent_cse=not self.scanned)
        if self.scanned:
            scanned_block = nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYER_COUNT)
            x, _ = scanned_block(self.dtype, self.param_dtype, name="blocks")(x, None)
        else:
            for _layer in range(LAYER_COUNT):
                x, _ = block(self.dtype, self.param_dtype)(x)
        x = nn.LayerNorm(dtype=self.dtype, param_dtype=self.param_dtype)(x)
        return embed.attend(x)


def compute_peak_per_parameter(model: GPT, optimizer: Any, target: str | None, sequence_length: int) -> float:
    """Compiles a plain jitted step, as in a user's own training loop.

    Args:
        model: The model.
        optimizer: A Sketchax optimizer, which runs through `minimize`, or an Optax one, which follows `jax.grad`.
        target: The accelerator to compile for, or None for this machine.
        sequence_length: The number of tokens in each row of the batch.

    Returns:
        The step's peak memory, in bytes per parameter.
    """

    def compute_loss(weights: Any, tokens: Array) -> Array:
        logits = jnp.asarray(model.apply({"params": weights}, tokens), jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(tokens, -1, 1)).mean()

    def optax_step(_step: Array, weights: Any, opt_state: Any, _opt_params: None, tokens: Array) -> tuple:
        loss, grads = jax.value_and_grad(compute_loss)(weights, tokens)
        updates, opt_state = optimizer.update(grads, opt_state, weights)
        return optax.apply_updates(weights, updates), opt_state, loss

    tokens = jnp.zeros((BATCH_SIZE, sequence_length), jnp.int32)
    weights = jax.eval_shape(model.init, jax.random.key(0), tokens)["params"]
    train_step: Any
    if isinstance(optimizer, Optimizer):
        train_step = optimizer.minimize(compute_loss)
        opt_state, opt_params = jax.eval_shape(optimizer.tree_init, weights)
    else:
        train_step = optax_step
        opt_state = jax.eval_shape(optimizer.init, weights)
        opt_params = None

    devices = targets.get_devices(target) if target else jax.devices()
    mesh = jax.sharding.Mesh(np.array(devices[:1]), ("device",))
    sharding = jax.NamedSharding(mesh, jax.P())
    arguments = (jnp.int32(0), weights, opt_state, opt_params, tokens)
    abstract_arguments = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments)
    compiled = jax.jit(train_step, donate_argnums=(1, 2)).lower(*abstract_arguments).compile()
    return get_peak_bytes(compiled) / count_elements(weights)


def generate_rows(target: str | None) -> Iterator[list[str]]:
    def measure_row(name: str, weight_dtype: str, optimizer: Any, **model_options: Any) -> list[str]:
        compute_dtypes = {"bfloat16"}
        if target is None:  # On a CPU, each row uses the compute dtype that needs less memory.
            compute_dtypes.add(weight_dtype)
        models = [GPT(compute_dtype, weight_dtype, **model_options) for compute_dtype in compute_dtypes]
        row = [name, weight_dtype]
        for sequence_length in SEQUENCE_LENGTHS:
            peak = min(compute_peak_per_parameter(model, optimizer, target, sequence_length) for model in models)
            row.append(f"{peak:.2f}")
        return row

    sm3 = SM3(momentum_dtype="int8", stacked="blocks")
    for dtype in ("bfloat16", "float32"):
        args = ConfigArgs(("configs/lean_transformer_336m.gin",), (f"Transformer.weight_dtype='{dtype}'",))
        plan = planning.compute_plan(args, target)
        yield ["The lean config", dtype, "", f"{plan['peak_bytes'] / plan['parameters']:.2f}"]
        yield measure_row("Plain Linen, int8 SM3", dtype, sm3)
        yield measure_row("Plain Linen, Optax AdamW", dtype, optax.adamw(1e-3))
        yield measure_row("Plain Linen, Optax Adafactor", dtype, optax.adafactor(0.01))
    yield measure_row("Plain Linen, int8 SM3, a vocabulary of 32,768", "bfloat16", sm3, vocab_size=32768)
    yield measure_row("Plain Linen, int8 SM3, a Python loop", "bfloat16", SM3(momentum_dtype="int8"), scanned=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", help="an accelerator to compile for, such as h100 (default: this machine)")
    target = parser.parse_args().target
    if target:
        jax.config.update("jax_platforms", "cpu")  # The CUDA build then compiles on a machine that has no GPU.
    batch_headers = [f"{BATCH_SIZE} × {length} tokens" for length in SEQUENCE_LENGTHS]
    print_table([f"step on {target or 'this machine'}", "weights", *batch_headers], generate_rows(target))


if __name__ == "__main__":
    main()
