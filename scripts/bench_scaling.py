"""Times the Python API and the training step on typical and on extreme sizes, with their compilation.

python scripts/bench_scaling.py [trees] [models] [serializers] [decoding]
"""

import functools
import time
from collections.abc import Iterator
from typing import Any

import bench_optimizers
import jax
import jax.numpy as jnp
import numpy as np
import optax
import plain_linen
import trial
from measure import Stepper, Table, measure_median_seconds, print_tables, time_call

from sketchax.cpu.allocator import keep_freed_memory
from sketchax.models import Transformer
from sketchax.models.decoding import generate
from sketchax.models.layers import Context
from sketchax.optimizers import SM3, Adam
from sketchax.planning.memory import get_peak_bytes
from sketchax.serializers import make_serializer

TREES: dict[str, bench_optimizers.Shapes] = {
    "100 tiny tensors": {str(index): (8 + index % 5, 16) for index in range(100)},
    "1,000 tiny tensors": {str(index): (8 + index % 5, 16) for index in range(1000)},
    "one of 16M": {"w": (4096, 4096)},
    "one of 160M": {"w": (20000, 8000)},
    "96 layers, not stacked": bench_optimizers.get_transformer_shapes(256, 1024, 8192, 96),
}
MODEL_SETTINGS: dict[str, dict[str, Any]] = {
    "main config": {},
    "96 layers": {"Transformer.layers": 96, "BATCH_SIZE": 4},
    "vocabulary of 100,000": {"Transformer.vocab_size": 100_000, "BATCH_SIZE": 4},
    "2 × 2,048 tokens": {"Text.sequence_length": 2048, "BATCH_SIZE": 2},
}
DECODERS = {
    "0.9M parameters": Transformer(compute_dtype="float32"),
    "21M parameters": Transformer(width=512, layers=6, heads=8, mlp_width=1536, compute_dtype="float32"),
}
BASELINE_DTYPES = ("float32", "bfloat16")
DECODED_LENGTH = 256
PADDING_MULTIPLE = 32


def generate_tree_rows() -> Iterator[list[str]]:
    equivalents = {"SM3": (SM3(0.1), optax.sm3(0.1)), "Adam": (Adam(), optax.adam(1e-3))}
    for tree_name, shapes in TREES.items():
        grads = {
            name: jnp.asarray(np.random.default_rng(0).random(shape, np.float32)) for name, shape in shapes.items()
        }
        for optimizer_name, (optimizer, baseline) in equivalents.items():
            steppers = {
                "sketchax": bench_optimizers.create_stepper(optimizer, shapes, grads),
                "as_optax": bench_optimizers.create_stepper(optimizer.as_optax(), shapes, grads),
                "optax": bench_optimizers.create_stepper(baseline, shapes, grads),
            }
            seconds = measure_median_seconds(steppers, 7)
            yield [
                tree_name,
                optimizer_name,
                f"{seconds['sketchax'] * 1e3:.2f}",
                f"{seconds['optax'] / seconds['sketchax']:.2f}",
                f"{seconds['optax'] / seconds['as_optax']:.2f}",
                f"{steppers['sketchax'].compile_seconds:.1f}",
                f"{steppers['optax'].compile_seconds:.1f}",
            ]
            del steppers


def create_baseline_stepper(model: Any, dtype: str, batch: Any) -> Stepper:
    """Compiles a step of plain Linen with AdamW. Its state is random, because `init` would be slow to compile."""

    def create_random_array(spec: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.asarray(np.random.default_rng(0).random(spec.shape) * 0.01, spec.dtype)

    baseline_model = plain_linen.Model(model, dtype, remat=False)
    init, train_step = plain_linen.create_train_functions(baseline_model, optax.adamw(1e-3))
    state = jax.tree.map(create_random_array, jax.eval_shape(init))
    return Stepper(lambda state: train_step(state, batch)[0], state)


def compare_model_steps(settings: dict[str, Any]) -> list[str]:
    """Compares the training step with plain Linen's, in whichever of `BASELINE_DTYPES` is faster."""
    experiment: Any = trial.load_experiment(["configs/sm3_transformer.gin"], settings | {"MESH": {"data": 1}})
    trainer = experiment.create_trainer()
    batch = next(trainer.iterate_batches(0))
    start_time = time.perf_counter()
    compiled_step = trainer.compiled_step
    compile_seconds = time.perf_counter() - start_time

    steppers = {"sketchax": trial.create_stepper(trainer)}
    for dtype in BASELINE_DTYPES:
        steppers[dtype] = create_baseline_stepper(experiment.task.model, dtype, batch)
    seconds = measure_median_seconds(steppers, 3)
    fastest_dtype = min(BASELINE_DTYPES, key=seconds.__getitem__)
    baseline = steppers[fastest_dtype]
    return [
        f"{seconds['sketchax'] * 1e3:.0f}",
        f"{seconds[fastest_dtype] / seconds['sketchax']:.2f}",
        f"{compile_seconds:.1f} and {baseline.compile_seconds:.1f}",
        f"{get_peak_bytes(compiled_step) / 1e6:,.0f} and {get_peak_bytes(baseline.compiled) / 1e6:,.0f}",
    ]


def generate_model_rows() -> Iterator[list[str]]:
    for name, settings in MODEL_SETTINGS.items():
        yield [name, *compare_model_steps(settings)]


def time_round_trip(shape: tuple[int, ...], element_count: int) -> list[str]:
    """Times serializing and deserializing a batch of elements of a Box."""
    from gymnasium import spaces

    serializer = make_serializer(spaces.Box(-1, 1, shape), vocab_size=64, precision=2)
    x = jnp.asarray(np.random.default_rng(0).uniform(-1, 1, (element_count, *shape)), jnp.float32)

    @jax.jit
    def round_trip(x: jax.Array) -> jax.Array:
        tokens = jax.lax.optimization_barrier(serializer.serialize(x))
        return serializer.deserialize(tokens)

    start_time = time.perf_counter()
    round_trip(x).block_until_ready()
    first_call_seconds = time.perf_counter() - start_time
    seconds = time_call(functools.partial(round_trip, x), 5)
    return [f"{seconds / x.size * 1e9:.1f}", f"{first_call_seconds:.2f}"]


def generate_serializer_rows() -> Iterator[list[str]]:
    for shape, element_count in (((4,), 100_000), ((4,), 1_000_000), ((84, 84, 3), 200)):
        yield [f"{element_count:,} × Box{shape}", *time_round_trip(shape, element_count)]


def compare_decoding(model: Transformer) -> list[str]:
    """Compares greedy decoding with a KV cache against running the model on the whole padded prefix at each step."""
    weights = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 1), int))["params"]

    @jax.jit
    def predict_token(weights: Any, tokens: jax.Array, position: int) -> Any:
        def compute_argmax(module: Transformer) -> jax.Array:
            features = module.features(weights["embedding"][tokens], Context())
            return module.logits(features[:, position - 1]).argmax(-1)

        return model.apply({"params": weights}, method=compute_argmax)

    def decode_without_cache() -> np.ndarray:
        tokens = np.zeros((1, DECODED_LENGTH + 1), np.int32)
        for position in range(1, DECODED_LENGTH + 1):
            padded_length = position + -position % PADDING_MULTIPLE
            tokens[:, position] = predict_token(weights, tokens[:, :padded_length], position)
        return tokens

    def decode_with_cache() -> np.ndarray:
        tokens = np.zeros((1, DECODED_LENGTH + 1))
        is_generated = np.arange(DECODED_LENGTH + 1) > 0
        return generate(model, weights, tokens, is_generated, lambda logits, _: logits.argmax(-1))

    seconds = measure_median_seconds({"cached": decode_with_cache, "uncached": decode_without_cache}, 2)
    are_equal = np.array_equal(decode_with_cache(), decode_without_cache())
    return [
        f"{DECODED_LENGTH / seconds['cached']:,.0f}",
        f"{seconds['uncached'] / seconds['cached']:.1f}",
        "yes" if are_equal else "no",
    ]


def generate_decoding_rows() -> Iterator[list[str]]:
    for name, model in DECODERS.items():
        yield [name, *compare_decoding(model)]


TABLES = {
    "trees": Table(
        generate_tree_rows,
        ["weights", "optimizer", "ms", "speed ÷ Optax", "through as_optax()", "seconds to compile", "Optax's"],
    ),
    "models": Table(
        generate_model_rows,
        ["model", "ms", "speed ÷ plain Linen", "seconds to compile, Sketchax and Linen", "peak MB"],
    ),
    "serializers": Table(generate_serializer_rows, ["input", "round trip, ns per number", "first call, seconds"]),
    "decoding": Table(generate_decoding_rows, ["model", "tokens/s", "speed ÷ uncached", "same tokens"]),
}

if __name__ == "__main__":
    keep_freed_memory()
    print_tables(__doc__, TABLES)
