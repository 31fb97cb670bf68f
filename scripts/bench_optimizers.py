"""Times one jitted, donated optimizer step against Optax's: python scripts/bench_optimizers.py [sm3] [dense] [rows]"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from measure import Stepper, Table, measure_median_seconds, print_tables, time_call

from sketchax import optimizers as so

Shapes = dict[str, tuple[int, ...]]

ROUNDS = 21
LOOKUP_COUNT = 4096
EMBEDDING_WIDTH = 64


class Comparison(NamedTuple):
    """The number of parameters, and each optimizer's seconds per step and formatted scratch bytes per parameter."""

    parameter_count: int
    seconds: dict[str, float]
    scratch: dict[str, str]


def get_transformer_shapes(width: int, mlp_width: int, vocab_size: int, layers: int, stacked: bool = False) -> Shapes:
    """Returns the shapes of a Transformer's weights. If `stacked`, the layers are a leading axis of each weight."""
    block_shapes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "up": (width, mlp_width),
        "down": (mlp_width, width),
        "norm": (width,),
    }
    shapes: Shapes = {"embedding": (vocab_size, width)}
    if stacked:
        return shapes | {f"blocks/{name}": (layers, *shape) for name, shape in block_shapes.items()}
    return shapes | {f"{layer}/{name}": shape for layer in range(layers) for name, shape in block_shapes.items()}


MAIN_SHAPES = get_transformer_shapes(512, 2048, 8192, 10)
MODELS: dict[str, Shapes] = {
    "Transformer": MAIN_SHAPES,
    "stacked layers": get_transformer_shapes(512, 2048, 8192, 10, stacked=True),
    "prime sizes": get_transformer_shapes(509, 2039, 8191, 10),
    "rank 3": {str(index): (512, 16, 64) if index % 2 else (16, 64, 512) for index in range(68)},
    "rank 4": {str(index): (3, 3, 512, 512) for index in range(15)},
    "larger Transformer": get_transformer_shapes(768, 3072, 50257, 12),
}


def create_random_tree(shapes: Shapes, seed: int) -> dict[str, jax.Array]:
    return {name: jax.random.normal(jax.random.key(seed), shape) for name, shape in shapes.items()}


def create_stepper(optimizer: Any, shapes: Shapes, grads: Any) -> Stepper:
    """Compiles a step of a Sketchax or an Optax optimizer, which applies `grads` to random weights of `shapes`."""
    weights = create_random_tree(shapes, 0)

    def sketchax_step(state: tuple, grads: Any, opt_params: Any) -> tuple:
        step, weights, slots = state
        weights, slots, *_ = optimizer.tree_update(step, grads, weights, slots, opt_params)
        return step + 1, weights, slots

    def optax_step(state: tuple, grads: Any) -> tuple:
        weights, opt_state = state
        updates, opt_state = optimizer.update(grads, opt_state, weights)
        return optax.apply_updates(weights, updates), opt_state

    if isinstance(optimizer, so.Optimizer):
        slots, opt_params = optimizer.tree_init(weights)
        return Stepper(sketchax_step, (jnp.int32(0), weights, slots), grads, opt_params)
    return Stepper(optax_step, (weights, optimizer.init(weights)), grads)


def compare_optimizers(optimizers: dict[str, Any], shapes: Shapes, rounds: int) -> Comparison:
    """Times the steps of `optimizers` in interleaved rounds."""
    grads = create_random_tree(shapes, 1)
    parameter_count = sum(grad.size for grad in grads.values())
    steppers = {name: create_stepper(optimizer, shapes, grads) for name, optimizer in optimizers.items()}
    scratch = {name: f"{stepper.scratch_bytes / parameter_count:.3f}" for name, stepper in steppers.items()}
    return Comparison(parameter_count, measure_median_seconds(steppers, rounds), scratch)


def generate_sm3_rows() -> Iterator[list[str]]:
    cases: list[tuple[str, Shapes, dict]] = [(name, shapes, {}) for name, shapes in MODELS.items()]
    cases += [
        ("Transformer, grafting", MAIN_SHAPES, {"second_moment_averaging": 0.99}),
        ("Transformer, bfloat16 momentum", MAIN_SHAPES, {"momentum_dtype": "bfloat16"}),
        ("Transformer, int8 momentum", MAIN_SHAPES, {"momentum_dtype": "int8"}),
    ]
    for name, shapes, options in cases:
        stacked = [weight_name for weight_name in shapes if weight_name.startswith("blocks")]
        optimizers = {
            "sketchax": so.SM3(0.1, stacked=stacked, **options),
            "optax": optax.sm3(0.1),
            "sgd": optax.sgd(0.1, 0.9),
        }
        parameter_count, seconds, scratch = compare_optimizers(optimizers, shapes, ROUNDS)
        yield [
            name,
            f"{parameter_count / 1e6:.0f}M",
            f"{seconds['sketchax'] * 1e3:.2f}",
            f"{seconds['optax'] / seconds['sketchax']:.2f}",
            f"{seconds['sketchax'] / seconds['sgd']:.2f}",
            scratch["sketchax"],
            scratch["optax"],
        ]


def generate_dense_rows() -> Iterator[list[str]]:
    equivalents = {
        "SM3": (so.SM3(0.1), optax.sm3(0.1)),
        "Adam": (so.Adam(), optax.adam(1e-3)),
        "AdaGrad": (so.AdaGrad(), optax.adagrad(0.1)),
        "AdaDelta": (so.AdaDelta(), optax.adadelta(1.0)),
        "Adafactor": (so.Adafactor(), optax.adafactor(0.01)),
        "Momentum": (so.Momentum(), optax.sgd(0.01, 0.9)),
        "Nesterov": (so.Momentum(momentum_type="nesterov"), optax.sgd(0.01, 0.9, nesterov=True)),
        "SGD": (so.Momentum(momentum=0), optax.sgd(0.01)),
        "Muon": (so.Muon(not_hidden=()), optax.contrib.muon(0.01, consistent_rms=0.2)),
    }
    for name, (optimizer, baseline) in equivalents.items():
        optimizers = {"sketchax": optimizer, "as_optax": optimizer.as_optax(), "optax": baseline}
        rounds = 3 if name == "Muon" else ROUNDS
        _, seconds, scratch = compare_optimizers(optimizers, MAIN_SHAPES, rounds)
        yield [
            name,
            f"{seconds['sketchax'] * 1e3:.2f}",
            f"{seconds['optax'] / seconds['sketchax']:.2f}",
            f"{seconds['optax'] / seconds['as_optax']:.2f}",
            scratch["sketchax"],
            scratch["optax"],
        ]


def create_embedding_steppers(row_count: int, with_optax: bool) -> dict[str, Stepper]:
    """Compiles AdaGrad for lookups in an embedding table: the "update" alone, and a "step" with the gradient too."""
    table_shape = (row_count, EMBEDDING_WIDTH)
    ids = jax.random.randint(jax.random.key(1), (LOOKUP_COUNT,), 0, row_count)
    targets = jnp.ones((LOOKUP_COUNT, EMBEDDING_WIDTH))
    optimizer = so.AdaGrad()
    baseline = optax.adagrad(0.1)

    def compute_loss(embeddings: jax.Array) -> jax.Array:
        return jnp.square(embeddings - targets).mean()

    def sparse_update(state: tuple, grad: so.Rows) -> tuple:
        table, slots = state
        return optimizer.update(0, grad, table, slots, optimizer.opt_params)

    def sparse_step(state: tuple, ids: jax.Array) -> tuple:
        table, _ = state
        return sparse_update(state, so.Rows(ids, jax.grad(compute_loss)(table[ids])))

    def dense_update(state: tuple, grad: jax.Array) -> tuple:
        table, opt_state = state
        updates, opt_state = baseline.update(grad, opt_state)
        return optax.apply_updates(table, updates), opt_state

    def dense_step(state: tuple, ids: jax.Array) -> tuple:
        table, _ = state
        return dense_update(state, jax.grad(lambda table: compute_loss(table[ids]))(table))

    def create_state(init: Callable[[jax.Array], Any]) -> tuple:
        table = jnp.full(table_shape, 0.5, jnp.float32)
        return table, init(table)

    steppers = {
        "step": Stepper(sparse_step, create_state(optimizer.init), ids),
        "update": Stepper(sparse_update, create_state(optimizer.init), so.Rows(ids, targets)),
    }
    if with_optax:
        dense_grad = jnp.zeros(table_shape).at[ids].add(targets)
        steppers["optax step"] = Stepper(dense_step, create_state(baseline.init), ids)
        steppers["optax update"] = Stepper(dense_update, create_state(baseline.init), dense_grad)
    return steppers


def generate_embedding_rows() -> Iterator[list[str]]:
    for row_count in (10_000, 100_000, 1_000_000, 10_000_000):
        with_optax = row_count <= 1_000_000
        steppers = create_embedding_steppers(row_count, with_optax)
        # These are not interleaved, because a dense step would evict the sparse steps' data from the caches.
        seconds = {name: time_call(stepper, ROUNDS) for name, stepper in steppers.items()}
        del steppers
        speedups = ["", ""]
        if with_optax:
            speedups = [f"{seconds[f'optax {name}'] / seconds[name]:.0f}" for name in ("step", "update")]
        yield [f"{row_count:,}", f"{seconds['step'] * 1e3:.3f}", f"{seconds['update'] * 1e3:.3f}", *speedups]


TABLES = {
    "sm3": Table(
        generate_sm3_rows,
        ["weights", "size", "ms", "speed ÷ optax.sm3", "time ÷ SGD with momentum", "scratch", "Optax's scratch"],
    ),
    "dense": Table(
        generate_dense_rows,
        ["optimizer", "ms", "speed ÷ Optax", "through as_optax()", "scratch", "Optax's scratch"],
    ),
    "rows": Table(
        generate_embedding_rows,
        ["table rows", "gradient and update, ms", "update, ms", "speed ÷ dense Optax", "update alone"],
    ),
}

if __name__ == "__main__":
    print_tables(__doc__, TABLES)
