"""Creates or restores a run's state, and compiles its step. Nothing here writes to the run directory."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from etils import epath

from sketchax import hosts
from sketchax.checkpoint import Checkpoints
from sketchax.config import BuiltConfig
from sketchax.cpu.allocator import release_freed_memory
from sketchax.errors import UserError
from sketchax.migrations.data import migrate_dataset
from sketchax.migrations.runs import restore_state
from sketchax.optimizers import MatrixOptimizer
from sketchax.step import State, Trainer
from sketchax.storage import resolve_run_directory
from sketchax.tasks import Weights
from sketchax.training import resume, run_files
from sketchax.training.bindings import describe_change
from sketchax.training.experiment import Experiment
from sketchax.training.loop_state import LoopState
from sketchax.training.memory import check_program_fits
from sketchax.training.provenance import SourceSnapshot, identify_checkpoint, identify_published_weights
from sketchax.training.stored import StoredRun


class StartedRun(NamedTuple):
    """A run that is ready for its next step. `is_fine_tune` says that it is at step 0, with trained weights."""

    trainer: Trainer
    state: State
    loop_state: LoopState
    is_fine_tune: bool


def start_run(
    built: BuiltConfig[Experiment],
    sources: SourceSnapshot,
    directory: epath.Path,
    checkpoints: Checkpoints,
    make_trainer: Callable[[Experiment], Trainer],
) -> StartedRun:
    """Resumes from the latest valid checkpoint, or starts from step 0 if there is none.

    Args:
        built: The config.
        sources: Its source files.
        directory: The run directory.
        checkpoints: Its checkpoints.
        make_trainer: Creates the trainer.

    Returns:
        The run, whose `loop_state` describes this launch.

    Raises:
        UserError: The directory holds a run that this config may not continue.
    """
    if checkpoints.latest_step is None:
        started = _start_new_run(built, directory, make_trainer)
    else:
        started = _resume_run(built, sources, directory, checkpoints, make_trainer)
    task = started.trainer.task
    loop_state = dataclasses.replace(
        started.loop_state,
        bindings=built.bindings,
        data_fingerprint=task.data.fingerprint,
        artifact_digests=run_files.hash_artifacts(task.artifacts()),
        source_digests=sources.digests,
    )
    return started._replace(loop_state=loop_state)


def _start_new_run(
    built: BuiltConfig[Experiment], directory: epath.Path, make_trainer: Callable[[Experiment], Trainer]
) -> StartedRun:
    experiment = built.value
    unsaved_run = None
    if fields := hosts.run_on_primary_host(lambda: resume.find_unsaved_run(directory, built.text)):
        unsaved_run = resume.RunIdentity(*fields)  # The other hosts receive it as a JSON list.
        resume.check_config_changes(built, directory, unsaved_run.bindings, step=None)
    parent = None
    if experiment.init_from:
        parent = StoredRun(resolve_run_directory(experiment.init_from))
        parent.prepare_warm_start(built)
    trainer = make_trainer(experiment)
    _prepare_trainer(built, trainer, directory, unsaved_run)
    abstract_weights = trainer.abstract_state.weights
    weights: Weights | None
    if parent:
        weights = parent.restore_weights(abstract_weights)
        initial_weights = identify_checkpoint(parent)
    else:
        weights = trainer.task.load_pretrained_weights(abstract_weights, experiment.seed)
        initial_weights = identify_published_weights(experiment)
    state = trainer.init(experiment.seed, weights)
    return StartedRun(trainer, state, LoopState(experiment.seed, initial_weights), is_fine_tune=weights is not None)


def _resume_run(
    built: BuiltConfig[Experiment],
    sources: SourceSnapshot,
    directory: epath.Path,
    checkpoints: Checkpoints,
    make_trainer: Callable[[Experiment], Trainer],
) -> StartedRun:
    experiment = built.value
    step = checkpoints.latest_step
    assert step is not None
    loop_state = LoopState.from_json(checkpoints.info())
    changes = resume.check_config_changes(built, directory, loop_state.bindings, step)
    if step > experiment.steps:
        raise UserError(f"{directory} is already at step {step}, past STEPS = {experiment.steps}.")
    experiment.task.use_artifacts(run_files.read_artifacts(directory, loop_state.artifact_digests))
    migrate_dataset(experiment.task.data)
    experiment.task.data.set_iterator_state(loop_state.iterator_state)
    configured_trainer = make_trainer(experiment)
    identity = resume.RunIdentity(loop_state.bindings, loop_state.data_fingerprint)
    _prepare_trainer(built, configured_trainer, directory, identity)
    trainer, state = restore_state(checkpoints, configured_trainer)
    if trainer is not configured_trainer:
        _compile_step(trainer, printed_notes=configured_trainer.notes)
    release_freed_memory()

    changes += sources.list_changes(loop_state.source_digests)
    print(f"Resuming from step {step}.", flush=True)
    for change in changes:
        print(f"Changed {describe_change(change)}", flush=True)
        loop_state.changes.append({"step": step, **change})
    state = state._replace(opt_params=trainer.replicate_tree(trainer.optimizer.opt_params))
    return StartedRun(trainer, state, loop_state, is_fine_tune=False)


def _prepare_trainer(
    built: BuiltConfig[Experiment], trainer: Trainer, directory: epath.Path, stored: resume.RunIdentity | None
) -> None:
    """Checks the data against the other hosts and the `stored` run, describes the run, and compiles its step."""
    task = trainer.task
    fingerprint = task.data.fingerprint
    hosts.require_equal_values({"the data's fingerprint": fingerprint, **run_files.hash_artifacts(task.artifacts())})
    if stored:
        resume.check_same_data(stored, fingerprint, directory)
    task.get_metric_signatures()  # Reports a missing package now, and not after the last step.
    _print_overview(built, trainer)
    _compile_step(trainer, printed_notes=[])


def _print_overview(built: BuiltConfig[Experiment], trainer: Trainer) -> None:
    from clu import parameter_overview

    weights = trainer.abstract_state.weights
    print(parameter_overview.get_parameter_overview(weights, include_stats=False))
    if isinstance(trainer.optimizer, MatrixOptimizer):  # It infers the hidden matrices from their names and shapes.
        print(trainer.optimizer.describe(weights))
    print(f"Data: {trainer.task.data.description}")
    if built.unused_names:
        print(f"Unused, since a later file or flag replaced what read them: {', '.join(built.unused_names)}")
    hardware = jax.devices()[0].device_kind
    if hosts.get_process_count() > 1:
        hardware += f", in {hosts.get_process_count()} processes"
    print(f"Mesh: {dict(trainer.mesh.shape)} of {hardware}", flush=True)


def _compile_step(trainer: Trainer, printed_notes: list[str]) -> None:
    program = trainer.compiled_step  # Compiling chooses the form of the step, which the notes describe.
    for note in trainer.notes:
        if note not in printed_notes:
            print(note, flush=True)
    check_program_fits(trainer, program)
    hosts.wait_for_all_hosts()  # The first collective would time out on a process that is still compiling.
