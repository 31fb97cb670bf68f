"""Compares the training step's throughput with plain Linen and Optax, and the training loop's with the step's.

Each measurement runs in a new process, because `sketchax train` tunes the allocator for its whole process. The
baseline is measured with and without that tuning, each time in the faster of float32 and bfloat16.
"""

import contextlib
import io
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import optax
import plain_linen
import trial
from measure import Stepper, print_table, time_call
from processes import call_in_new_process, format_flags

from sketchax import cli
from sketchax.checkpoint import Checkpoints
from sketchax.cpu.allocator import keep_freed_memory

MAIN_CONFIG = ["configs/sm3_transformer.gin"]
MODEL_SETTINGS: dict[str, dict[str, Any]] = {
    "0.9M parameters, 32 × 128 tokens": {},
    "21M parameters, 8 × 256 tokens": {
        "BATCH_SIZE": 8,
        "Text.sequence_length": 256,
        "Transformer.width": 512,
        "Transformer.layers": 6,
        "Transformer.heads": 8,
        "Transformer.mlp_width": 1536,
    },
}


def measure_tokens_per_second(settings: dict[str, Any], baseline_dtype: str | None, tune_allocator: bool) -> float:
    """Measures the throughput of a training step.

    Args:
        settings: The changes to the main config.
        baseline_dtype: The compute dtype of plain Linen, or None to measure Sketchax.
        tune_allocator: Whether to apply the allocator setting of `sketchax train`.

    Returns:
        Tokens per second.
    """
    if tune_allocator:
        keep_freed_memory()
    experiment: Any = trial.load_experiment(MAIN_CONFIG, settings | {"MESH": {"data": 1}})
    batch = next(experiment.task.data.train_batches(experiment.batch_size, 0))
    if baseline_dtype:
        model = plain_linen.Model(experiment.task.model, baseline_dtype, remat=False)
        init, train_step = plain_linen.create_train_functions(model, optax.adamw(1e-3))
        state = init()
    else:
        trainer = experiment.create_trainer()
        train_step = trainer.step
        state = trainer.init(0)
    stepper = Stepper(lambda state: train_step(state, batch)[0], state, compiled=True)
    rounds = 3 if settings else 10
    return batch["inputs"].size / time_call(stepper, rounds)


def measure_baseline(settings: dict[str, Any], tune_allocator: bool) -> float:
    """Returns the tokens per second of plain Linen, in its faster dtype."""
    return max(
        call_in_new_process(measure_tokens_per_second, settings, dtype, tune_allocator)
        for dtype in ("float32", "bfloat16")
    )


def measure_loop_efficiency(steps: int = 200, rounds: int = 3) -> float:
    """Returns the bare steps' time divided by `train_seconds`, which includes data, logging and the progress line."""
    keep_freed_memory()
    experiment = trial.load_experiment(MAIN_CONFIG, {"STEPS": steps})
    trainer = experiment.create_trainer()
    batch = next(experiment.task.data.train_batches(experiment.batch_size, 0))
    state, _ = trainer.step(trainer.init(0), batch)
    flags = format_flags({"STEPS": steps, "LanguageModel.sample_length": 0}, "sm3_transformer")
    efficiencies = []
    for _round in range(rounds):
        with tempfile.TemporaryDirectory() as run_directory, contextlib.redirect_stdout(io.StringIO()):
            cli.main(["train", *flags, f"--output_dir={run_directory}"])
            loop_seconds = json.loads(Path(run_directory, "summary.json").read_text())["train_seconds"]
        start_time = time.perf_counter()
        for _step in range(steps):
            state, _ = trainer.step(state, batch)
        jax.block_until_ready(state)
        efficiencies.append((time.perf_counter() - start_time) / loop_seconds)
    return statistics.median(efficiencies)


def measure_save_overhead(rounds: int = 5) -> float:
    """Returns the time of a blocking checkpoint save of the main config, divided by the time of 100 steps."""
    keep_freed_memory()
    trainer = trial.load_experiment(MAIN_CONFIG, {}).create_trainer()
    stepper = trial.create_stepper(trainer)
    step_seconds = time_call(stepper, 20)
    state = stepper()
    step_numbers = itertools.count()
    with tempfile.TemporaryDirectory() as run_directory, Checkpoints(run_directory) as checkpoints:

        def save_checkpoint() -> None:
            assert trainer.is_finite(state)
            checkpoints.save(next(step_numbers), state, {})
            checkpoints.wait()

        return time_call(save_checkpoint, rounds) / (100 * step_seconds)


def generate_rows() -> Iterator[list[str]]:
    for name, settings in MODEL_SETTINGS.items():
        throughput = call_in_new_process(measure_tokens_per_second, settings, None, True)
        baseline = measure_baseline(settings, tune_allocator=False)
        tuned_baseline = measure_baseline(settings, tune_allocator=True)
        yield [name, f"{throughput:,.0f}", f"{throughput / baseline:.2f}", f"{throughput / tuned_baseline:.2f}"]


def main() -> None:
    # `print_table` initializes the device in this process, so everything is measured first.
    rows = list(generate_rows())
    loop_efficiency = call_in_new_process(measure_loop_efficiency)
    save_overhead = call_in_new_process(measure_save_overhead)
    print_table(["model", "tokens/s", "÷ plain Linen", "÷ plain Linen with the tuned allocator"], rows)
    print(f"\nThe loop runs at {loop_efficiency:.1%} of the bare step's speed.")
    print(f"A checkpoint save costs {save_overhead:.1%} of 100 steps.")


if __name__ == "__main__":
    main()
