"""Measures how close the optimizers and the training step come to the device's limits.

python scripts/bench_device.py [limits] [bandwidth] [attention] [training] [largest] [start]

On a CPU the sizes are small.
"""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import bench_optimizers
import jax
import jax.numpy as jnp
import optax
import plain_linen
import trial
from measure import Stepper, Table, measure_median_seconds, print_tables, time_call

from sketchax import optimizers as so
from sketchax.cpu.allocator import keep_freed_memory
from sketchax.models.attention import compute_attention
from sketchax.models.matmul import matmul
from sketchax.planning.memory import count_bytes, count_elements, get_peak_bytes
from sketchax.utils.platform import get_compute_capability

ON_CPU = jax.default_backend() == "cpu"
LEAN_CONFIG = ["configs/lean_transformer_336m.gin"]
SIMULATED_DEVICE_BYTES = 2**28  # The memory limit that `largest` assumes on a CPU.


class TrainingProgram(NamedTuple):
    """A model's training functions, its compiled step, and the Sketchax trainer of the same size."""

    init: Callable[[], Any]
    step: Callable[[Any, Any], Any]
    compiled_step: Any
    trainer: Any


@functools.cache
def measure_copy_bandwidth() -> float:
    """Returns the bytes read and written per second by an in-place addition on an array far larger than the caches."""
    x = jnp.zeros(2**26 if ON_CPU else 2**29)
    transferred_bytes = 2 * x.nbytes
    return transferred_bytes / time_call(Stepper(lambda x: x + 1, x), 7)


@functools.cache
def measure_matmul_flops() -> float:
    """Returns the operations per second of a large bfloat16 matmul of random numbers."""
    size = 2048 if ON_CPU else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), jnp.bfloat16)
    square = jax.jit(lambda x: matmul(x, x, -1, -2, x.dtype))
    return 2 * size**3 / time_call(lambda: square(x), 7)


def load_lean_experiment(width: int, layers: int, batch_size: int, length: int, **model_options: Any) -> Any:
    """Returns the lean config's experiment on one device, with these sizes and other Transformer options."""
    model_sizes = {
        "width": width,
        "layers": layers,
        "heads": width // 64,
        "mlp_width": 4 * width,
        "vocab_size": 2048 if ON_CPU else 32768,
    }
    settings = {"BATCH_SIZE": batch_size, "Text.sequence_length": length, "MESH": {"data": 1}}
    settings |= {f"Transformer.{name}": value for name, value in (model_sizes | model_options).items()}
    return trial.load_experiment(LEAN_CONFIG, settings)


def generate_limit_rows() -> Iterator[list[str]]:
    yield [f"{measure_copy_bandwidth() / 1e9:,.0f}", f"{measure_matmul_flops() / 1e12:,.2f}"]


def create_update_stepper(optimizer: so.Optimizer, tree: Any, dtype: Any) -> tuple[Stepper, int]:
    """Returns a step whose weights and gradients are copies of `tree`, and the minimum bytes that it must transfer."""
    weights = jax.tree.map(lambda x: jnp.array(x, dtype), tree)
    grads = jax.tree.map(lambda x: jnp.array(x, dtype), tree)
    slots, _ = optimizer.tree_init(weights)
    # A step reads the gradients once, and reads and writes the weights and the slots once.
    transferred_bytes = count_bytes(grads) + 2 * count_bytes(weights) + 2 * count_bytes(slots)

    def update(state: tuple, grads: Any) -> tuple:
        weights, slots = state
        return optimizer.tree_update(1, grads, weights, slots, {})[:2]

    return Stepper(update, (weights, slots), grads), transferred_bytes


def generate_bandwidth_rows() -> Iterator[list[str]]:
    sizes = (256, 1024, 8192, 12) if ON_CPU else (1024, 4096, 32768, 24)
    shapes = bench_optimizers.get_transformer_shapes(*sizes, stacked=True)
    grads = bench_optimizers.create_random_tree(shapes, 1)
    int8_sm3 = functools.partial(so.SM3, momentum_dtype="int8")
    factories: dict[str, Any] = {"SM3": so.SM3, "SM3, int8 momentum": int8_sm3}
    factories |= {
        cls.__name__: cls for cls in (so.Adam, so.AdaGrad, so.AdaDelta, so.SMORMS3, so.Adafactor, so.Momentum)
    }
    factories["SM3, int8 momentum, bfloat16 weights"] = int8_sm3
    if (get_compute_capability() or (0, 0)) >= (9, 0):
        factories["SM3, int8 momentum, bfloat16 weights, Mosaic kernel"] = functools.partial(int8_sm3, kernel="mosaic")
    baseline = bench_optimizers.create_stepper(optax.sm3(0.1), shapes, grads)
    for name, create_optimizer in factories.items():
        dtype = jnp.bfloat16 if "bfloat16" in name else jnp.float32
        stepper, transferred_bytes = create_update_stepper(create_optimizer(stacked="blocks"), grads, dtype)
        seconds = measure_median_seconds({"sketchax": stepper, "optax": baseline}, 5)
        utilization = transferred_bytes / seconds["sketchax"] / measure_copy_bandwidth()
        speedup = f"{seconds['optax'] / seconds['sketchax']:.2f}" if name.startswith("SM3") else ""
        yield [name, f"{seconds['sketchax'] * 1e3:.2f}", f"{utilization:.0%}", speedup]


def generate_attention_rows() -> Iterator[list[str]]:
    """Times the forward and backward passes on rows of one document, and on rows of eight packed documents."""
    lengths = (128, 640) if ON_CPU else (1024, 2048, 8192, 32768)
    head_count = 2 if ON_CPU else 16
    dtype = jnp.float32 if ON_CPU else jnp.bfloat16
    compute_grad = jax.jit(jax.grad(lambda x, segments: compute_attention(x, x, x, x.dtype, True, segments).var()))
    for length in lengths:
        x = jax.random.normal(jax.random.key(0), (2, length, head_count, 64), jnp.float32).astype(dtype)
        segment_ids = jnp.tile(jnp.arange(length) * 8 // length, (2, 1))
        calls = {
            "whole": functools.partial(compute_grad, x, None),
            "packed": functools.partial(compute_grad, x, (segment_ids, segment_ids)),
        }
        seconds = measure_median_seconds(calls, 3)
        yield [str(length), f"{seconds['whole'] * 1e3:.2f}", f"{seconds['packed'] / seconds['whole']:.2f}"]


def generate_start_rows() -> Iterator[list[str]]:
    """Times the lean config's first step with no compilation cache. It reads the process's peak, so run it alone."""
    jax.config.update("jax_enable_compilation_cache", False)
    start_time = time.perf_counter()
    if ON_CPU:
        experiment = load_lean_experiment(width=64, layers=2, batch_size=2, length=32)
    else:
        experiment = trial.load_experiment(LEAN_CONFIG, {"MESH": {"data": 1}})
    trainer = experiment.create_trainer()
    state = jax.block_until_ready(trial.train_steps(trainer, seed=0, step_count=1))
    seconds = time.perf_counter() - start_time
    memory_stats = jax.devices()[0].memory_stats() or {}
    measured_peak = memory_stats.get("peak_bytes_in_use", float("nan"))
    planned_peak = get_peak_bytes(trainer.compiled_step)
    parameter_count = count_elements(state.weights)
    yield [f"{seconds:.1f}", f"{planned_peak / parameter_count:.2f}", f"{measured_peak / parameter_count:.2f}"]


def generate_training_rows() -> Iterator[list[str]]:
    """Counts 6 operations for each parameter and token, and the causal half of attention's operations."""
    width, layers, batch_size, length = (256, 4, 8, 128) if ON_CPU else (1024, 8, 16, 1024)
    experiment = load_lean_experiment(
        width, layers, batch_size, length, weight_dtype="float32", remat="none", loss_chunk=32768
    )
    trainer = experiment.create_trainer()
    batch = next(trainer.iterate_batches(0))
    parameter_count = count_elements(trainer.abstract_state.weights)
    flops_per_token = 6 * (parameter_count + layers * length * width)
    baseline_model = plain_linen.Model(experiment.task.model, "bfloat16", remat=False)
    implementations = {
        "Sketchax": (lambda: trainer.init(0), trainer.step),
        "Linen with Optax": plain_linen.create_train_functions(baseline_model, optax.adamw(1e-3)),
    }
    for name, (init, step) in implementations.items():
        stepper = Stepper(lambda state, batch, step=step: step(state, batch)[0], init(), batch, compiled=True)
        tokens_per_second = batch["inputs"].size / time_call(stepper, 3)
        utilization = tokens_per_second * flops_per_token / measure_matmul_flops()
        yield [f"{name}, {parameter_count / 1e6:.0f}M parameters", f"{tokens_per_second:,.0f}", f"{utilization:.0%}"]
        del stepper


def create_wide_trainer(layers: int) -> Any:
    if ON_CPU:
        return load_lean_experiment(width=256, layers=layers, batch_size=2, length=128).create_trainer()
    return load_lean_experiment(width=4096, layers=layers, batch_size=2, length=512).create_trainer()


def compile_sketchax_program(layers: int) -> TrainingProgram:
    trainer = create_wide_trainer(layers)
    return TrainingProgram(lambda: trainer.init(0), trainer.step, trainer.compiled_step, trainer)


def compile_linen_program(layers: int) -> TrainingProgram:
    trainer = create_wide_trainer(layers)
    model = plain_linen.Model(trainer.task.model, "bfloat16", remat=True)
    init, step = plain_linen.create_train_functions(model, optax.adamw(1e-3))
    compiled_step = step.lower(jax.eval_shape(init), next(trainer.iterate_batches(0))).compile()
    return TrainingProgram(init, compiled_step, compiled_step, trainer)


def run_two_steps(program: TrainingProgram) -> float:
    """Returns the loss of the second step."""
    batch = next(program.trainer.iterate_batches(0))
    state, _ = program.step(program.init(), batch)
    _, result = program.step(state, batch)
    return float(result["train/loss"] if isinstance(result, dict) else result)


def generate_largest_rows() -> Iterator[list[str]]:
    """Extrapolates the number of layers whose compiled peak fills the device, and then runs two steps of that size."""
    memory_limit = SIMULATED_DEVICE_BYTES if ON_CPU else (jax.devices()[0].memory_stats() or {})["bytes_limit"]
    compilers = {
        "SM3, int8 momentum, bfloat16 weights": compile_sketchax_program,
        "Linen with Optax's AdamW": compile_linen_program,
    }
    for name, compile_program in compilers.items():
        peak_of_4_layers = get_peak_bytes(compile_program(4).compiled_step)
        peak_of_12_layers = get_peak_bytes(compile_program(12).compiled_step)
        bytes_per_layer = (peak_of_12_layers - peak_of_4_layers) / 8
        layers = int(4 + (memory_limit - peak_of_4_layers) / bytes_per_layer)
        while True:
            program = compile_program(layers)
            try:
                loss = run_two_steps(program)
                break
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error) or layers == 1:
                    raise
                layers = int(0.95 * layers)
        parameter_count = count_elements(program.trainer.abstract_state.weights)
        yield [name, str(layers), f"{parameter_count / 1e6:,.0f}M", f"{loss:.2f}"]


TABLES = {
    "limits": Table(generate_limit_rows, ["copy bandwidth, GB/s", "bfloat16 matmuls, TFLOP/s"]),
    "bandwidth": Table(generate_bandwidth_rows, ["optimizer", "ms", "÷ copy bandwidth", "speed ÷ optax.sm3"]),
    "attention": Table(generate_attention_rows, ["length", "whole rows, ms", "packed ÷ whole"]),
    "start": Table(
        generate_start_rows, ["seconds to the first step", "planned peak, bytes per parameter", "measured peak"]
    ),
    "training": Table(generate_training_rows, ["step", "tokens/s", "FLOP/s ÷ bfloat16 matmuls'"]),
    "largest": Table(
        generate_largest_rows, ["the largest model that trains with", "layers", "parameters", "second loss"]
    ),
}

if __name__ == "__main__":
    keep_freed_memory()
    print_tables(__doc__, TABLES)
