"""One run in one directory: starting or resuming it, training it, and its closing summary."""

import contextlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
from etils import epath

from sketchax import hosts
from sketchax.checkpoint import Checkpoints
from sketchax.config import BuiltConfig, collect_sources
from sketchax.planning.memory import count_bytes, count_elements, get_peak_bytes
from sketchax.step import Trainer
from sketchax.storage import lock_directory, wrap_storage_errors, write_atomically
from sketchax.tasks import preview_task
from sketchax.training import run_files
from sketchax.training.bindings import is_path_binding
from sketchax.training.evaluation import format_scores
from sketchax.training.experiment import Experiment
from sketchax.training.loop import OnEvaluation, TrainingLoop, collect_best_weights
from sketchax.training.memory import wrap_out_of_memory_errors
from sketchax.training.profiler import Profiler
from sketchax.training.provenance import SourceSnapshot, hash_test_split
from sketchax.training.startup import StartedRun, start_run
from sketchax.training.throughput import Throughput
from sketchax.training.writers import RunLog


def run_experiment(
    built: BuiltConfig[Experiment],
    directory: epath.Path,
    *,
    make_trainer: Callable[[Experiment], Trainer] = Experiment.create_trainer,
    on_evaluation: OnEvaluation | None = None,
    show_preview: bool = True,
    profile_steps: int = 0,
    wandb_project: str | None = None,
) -> dict[str, Any]:
    """Trains to the last step, from the directory's latest valid checkpoint if it has one.

    Under `jax.distributed`, every process calls this.

    Args:
        built: The config.
        directory: The run directory.
        make_trainer: Lets several runs share their data and compiled programs.
        on_evaluation: Gets the step and the metrics of each evaluation, and may end the run by raising.
        show_preview: Whether to end with a sample of what the model has learned.
        profile_steps: How many steps the primary host profiles.
        wandb_project: Where to log in Weights & Biases, as PROJECT or ENTITY/PROJECT.

    Returns:
        The content of summary.json, which is the same in every process.
    """
    experiment = built.value
    intervals = experiment.get_intervals()
    sources = SourceSnapshot(collect_sources(built))
    settings = {name: text for name, text in built.bindings.items() if not is_path_binding(name)}
    environment = {"the run directory": str(directory), "JAX": jax.__version__}
    hosts.require_equal_values(settings | sources.digests | environment)
    with wrap_out_of_memory_errors(), contextlib.ExitStack() as stack:
        checkpoints = Checkpoints(directory, experiment.keep_checkpoints)
        hosts.run_on_primary_host(lambda: stack.enter_context(lock_directory(directory)))
        summary = {}
        if checkpoints.latest_step == intervals.steps:
            summary = hosts.run_on_primary_host(lambda: run_files.read_finished_summary(directory, built.text))
        if summary:
            stored_digests = hosts.run_on_primary_host(lambda: run_files.read_source_digests(directory))
            sources.require_unchanged(stored_digests, directory)
        started = start_run(built, sources, directory, checkpoints, make_trainer)
        trainer, state, loop_state, is_fine_tune = started
        stack.enter_context(checkpoints)
        checkpoints.quarantine_corrupt_steps()
        signatures = trainer.task.get_metric_signatures()

        if summary:  # A finished run's files stay as they are, with the versions and the devices that made them.
            weights = collect_best_weights(trainer, state)
        else:
            step = int(state.step)
            sizes = _write_run_files(built, sources, directory, started)
            log = None
            if hosts.is_primary_host():
                # The last step is logged again with its scores, and a run from step 0 keeps no line.
                last_kept_step = min(step, intervals.steps - 1) if step else -1
                log = stack.enter_context(RunLog(directory, last_kept_step, wandb_project, config=built.bindings))
            trainer.task.check_model(state.weights)
            has_frozen_weights = None in (experiment.groups or {}).values()
            throughput = Throughput(trainer, with_mfu=not has_frozen_weights)
            loop = TrainingLoop(trainer, state, loop_state, intervals, checkpoints, log, throughput, on_evaluation)
            if is_fine_tune:
                loop.score_initial_weights()
            profiled_steps = profile_steps if hosts.is_primary_host() else 0
            loop.train_to_end(Profiler(directory, profiled_steps, step, intervals.steps))
            state = loop.state
            weights = loop.score_last_step()
            totals: dict[str, Any] = {**sizes, "train_seconds": loop_state.train_seconds, **loop_state.throughput}
            if signatures:
                totals["signatures"] = signatures
            summary = hosts.run_on_primary_host(lambda: log.summarize(totals) if log else {})

        if show_preview and weights is not None:
            key = jax.random.wrap_key_data(state.key.addressable_data(0))
            if preview := preview_task(trainer.task, weights, key):
                print(f"\n{preview}\n")
    if hosts.is_primary_host():
        _print_summary(summary, intervals.steps, signatures, directory)
    return summary


def _write_run_files(
    built: BuiltConfig[Experiment], sources: SourceSnapshot, directory: epath.Path, started: StartedRun
) -> dict[str, int]:
    """Writes run.json, the artifacts, the source and the config, and returns the run's sizes."""
    experiment = built.value
    trainer = started.trainer
    sizes = {
        "parameters": count_elements(trainer.abstract_state.weights),
        "state_bytes": count_bytes(trainer.abstract_state.slots),
        "peak_bytes": get_peak_bytes(trainer.compiled_step),
    }
    optimizer_selector = built.bindings["Experiment.optimizer"].strip("@()")
    record = {
        "format_version": 1,
        "optimizer": optimizer_selector.rpartition("/")[2],
        "learning_rate": _find_learning_rate(built, optimizer_selector),
        "seed": experiment.seed,
        "steps": experiment.steps,
        "data": trainer.task.data.fingerprint,
        **sizes,
        "directory": str(Path.cwd()),
        "macros": built.macros,
        "bindings": built.bindings,
        "changes": started.loop_state.changes,
        "initial_weights": started.loop_state.initial_weights,
        "sources": sources.digests,
        "task_files": sources.list_task_files(experiment),
        "test_data": hash_test_split(trainer.task.data, experiment.eval_examples),
    }

    def write_files() -> str:
        with wrap_storage_errors(f"Cannot write to {directory}"):
            (directory / "summary.json").unlink(missing_ok=True)
        text = json.dumps(record, indent=2) + "\n"
        write_atomically(directory / "run.json", text)  # First, as it marks the other files as a run's own.
        run_files.write_artifacts(directory, trainer.task.artifacts())
        sources.write_copies(directory)
        write_atomically(directory / "config.gin", built.text)
        return text

    record_text = hosts.run_on_primary_host(write_files)
    hosts.run_on_all_hosts(lambda: run_files.wait_until_visible(directory / "run.json", record_text))
    return sizes


def _find_learning_rate(built: BuiltConfig[Experiment], optimizer_selector: str) -> float | None:
    """Returns the optimizer's learning rate, or None if it is not a number, as with an Optax schedule."""
    macro_text = built.macros.get("LEARNING_RATE", "None")
    text = built.bindings.get(f"{optimizer_selector}.learning_rate", macro_text)
    try:
        return float(text)
    except ValueError:
        return None


def _print_summary(summary: Mapping[str, Any], step: int, signatures: Mapping[str, str], directory: epath.Path) -> None:
    values = {name: math.nan if value is None else value for name, value in summary.items()}
    print(f"Step {step}: {format_scores(values)}, train loss {values['train/loss']:.4f}")
    for name, signature in signatures.items():
        print(f"Signature of {name}: {signature}")
    if "tokens_per_second" in values:
        mfu = f", MFU {values['mfu']:.1%}" if "mfu" in values else ""
        print(f"Tokens: {values['tokens']:,.0f}, at {values['tokens_per_second']:,.0f} a second{mfu}")
    bytes_per_parameter = values["state_bytes"] / values["parameters"]
    print(f"Optimizer state: {bytes_per_parameter:.3f} bytes per parameter, for {values['parameters']:,} parameters")
    print(f"Run directory: {directory}")
