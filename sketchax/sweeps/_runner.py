"""Checks and runs trials in one process, which caches the data and the compiled programs that they can share."""

import contextlib
import dataclasses
import hashlib
import os
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
from etils import epath

from sketchax.config import BuiltConfig, collect_sources
from sketchax.config.flags import ConfigArgs, split_binding
from sketchax.errors import DiskFullError, DivergenceError, RunError, RunInterrupted, StorageUnavailableError, UserError
from sketchax.planning.memory import count_elements
from sketchax.step import Trainer
from sketchax.storage import lock_directory, resolve_run_directory, wrap_disk_full_errors
from sketchax.sweeps._placement import Devices
from sketchax.sweeps._trial import (
    CheckResult,
    RunOptions,
    SourceMismatchError,
    Trial,
    TrialResult,
    describe_source_mismatch,
)
from sketchax.training.bindings import find_reachable_bindings
from sketchax.training.experiment import Experiment, load_experiment, load_stored_experiment
from sketchax.training.provenance import SourceSnapshot, identify_checkpoint, identify_published_weights
from sketchax.training.run import run_experiment
from sketchax.training.stored import StoredRun
from sketchax.training.throughput import get_row_length
from sketchax.utils.source_digests import find_changed_files

_MAX_CACHED_TRAINERS = 16
_LOCK_TIMEOUT_SECONDS = 120
_TASK_BINDINGS = {"Experiment.task", "Experiment.reserve_test", "Experiment.init_from"}


class _TrialPruned(Exception):
    """Early stopping ended the trial."""


class Runner:
    """The handler of a sweep's worker process. It caches the latest trainers that have distinct programs."""

    def __init__(self) -> None:
        self._trainers: dict[str, tuple[str, Trainer]] = {}  # By program, with the key of the task.
        self._initial_weights: dict[str, str] = {}  # By `Experiment.init_from`.

    def get_devices(self) -> Devices:
        """Returns the devices that this process sees."""
        return Devices(jax.default_backend(), jax.device_count())

    def check_config(self, args: ConfigArgs, use_one_device: bool) -> CheckResult:
        """Builds everything that a trial needs, without compiling it.

        Args:
            args: The trial's config.
            use_one_device: Whether the default mesh is one device, and not all of them.

        Returns:
            What the config resolves to. Its `bindings` do not depend on `use_one_device`.
        """
        requested = load_experiment(args)
        sources = _collect_digests(requested)
        built = requested
        if use_one_device and not requested.value.mesh:
            mesh_name = "MESH" if "MESH" in requested.macros else "Experiment.mesh"
            bindings = (*args.bindings, f"{mesh_name} = {{'data': 1}}")
            built = load_experiment(dataclasses.replace(args, bindings=bindings))
        built.value.get_intervals()  # Validates the steps and the intervals.
        program, trainer = self.get_trainer(built, warm_start=True)
        return CheckResult(
            bindings=requested.bindings,
            macros=requested.macros,
            default_names=requested.defaults,
            config=built.text,
            sources=sources,
            initial_weights=self._identify_initial_weights(built.value),
            program=program,
            budget=_compute_budget(trainer, built.value.steps),
            device_count=trainer.mesh.size,
            parameter_count=count_elements(trainer.abstract_state.weights),
            target_count=_count_batch_targets(trainer),
            data=trainer.task.data.fingerprint,
        )

    def run_trial(self, trial: Trial, log_path: Path, options: RunOptions) -> TrialResult:
        """Runs or resumes a trial.

        Args:
            trial: A checked trial.
            log_path: The local file that its output is appended to.
            options: The options of the sweep.

        Returns:
            Its status and its error.

        Raises:
            DiskFullError: The disk is full, so every other trial would fail too.
        """
        with wrap_disk_full_errors(), _redirect_output(log_path):
            try:
                with wrap_disk_full_errors():
                    self._train_trial(trial, options)
            except DiskFullError:
                raise
            except Exception as error:
                return _report_failure(error)
        return TrialResult("done")

    def get_trainer(
        self, built: BuiltConfig[Experiment], program: str | None = None, warm_start: bool = False
    ) -> tuple[str, Trainer]:
        """Creates a trainer that reuses the task and the compiled programs of a cached one, where they are equal.

        Args:
            built: The config.
            program: The name to cache new programs under. The default is a hash of the bindings.
            warm_start: Whether a new task first takes the tokenizer of the run in `Experiment.init_from`.

        Returns:
            The name of the trainer's programs, and the trainer.
        """
        task_key = _compute_task_key(built.bindings)
        candidates = {name: trainer for name, (key, trainer) in self._trainers.items() if key == task_key}
        experiment = built.value
        if candidates:
            experiment = dataclasses.replace(experiment, task=next(iter(candidates.values())).task)
        elif warm_start and experiment.init_from:
            StoredRun(resolve_run_directory(experiment.init_from)).prepare_warm_start(built)
        trainer = experiment.create_trainer()
        for name, candidate in candidates.items():
            if trainer.share_programs(candidate):
                return name, trainer
        program = program or _hash_bindings(built.bindings)
        self._trainers[program] = (task_key, trainer)
        if len(self._trainers) > _MAX_CACHED_TRAINERS:
            del self._trainers[next(iter(self._trainers))]
        return program, trainer

    def _identify_initial_weights(self, experiment: Experiment) -> str:
        """Caches the result for `init_from`, since opening a run verifies its whole checkpoint."""
        init_from = experiment.init_from
        if not init_from:
            return identify_published_weights(experiment)
        if init_from not in self._initial_weights:
            self._initial_weights[init_from] = identify_checkpoint(StoredRun(resolve_run_directory(init_from)))
        return self._initial_weights[init_from]

    def _train_trial(self, trial: Trial, options: RunOptions) -> None:
        built = load_stored_experiment(trial.config.encode(), ConfigArgs())
        if changed_files := find_changed_files(trial.sources, _collect_digests(built)):
            raise SourceMismatchError(describe_source_mismatch(changed_files))
        _wait_for_lock(trial.directory)
        is_resumed = (trial.directory / "checkpoints").exists()

        def make_trainer(experiment: Experiment) -> Trainer:
            if is_resumed:  # Its task has the stored artifacts, such as the tokenizer, and cannot be a cached one.
                trainer = experiment.create_trainer()
            else:
                _, trainer = self.get_trainer(built, trial.program)
            if trainer.task.data.fingerprint != trial.data:
                raise RunError("The content of the data has changed since the sweep began.")
            return trainer

        def prune_if_behind(step: int, scores: dict[str, float]) -> None:
            threshold = trial.prune_thresholds.get(step)
            score = scores.get(options.metric_name)
            if threshold is not None and score is not None and options.metric_sign * score > threshold:
                median = options.metric_sign * threshold
                raise _TrialPruned(
                    f"{options.metric_name} was {score:.5g} at step {step}, and the median {median:.5g}."
                )

        run_experiment(
            built,
            trial.directory,
            make_trainer=make_trainer,
            on_evaluation=prune_if_behind,
            show_preview=False,
            wandb_project=options.wandb_project,
        )


def _report_failure(error: Exception) -> TrialResult:
    """Prints `error` to the log, and returns the result that it stands for."""
    if isinstance(error, UserError | RunError | RunInterrupted | _TrialPruned):
        message = str(error)
    else:
        message = "".join(traceback.format_exception(error)).strip()
    print(message, file=sys.stderr)
    if isinstance(error, RunInterrupted | StorageUnavailableError):
        return TrialResult("pending")
    if isinstance(error, DivergenceError):
        return TrialResult("diverged", message)
    if isinstance(error, _TrialPruned):
        return TrialResult("pruned", message)
    return TrialResult("crashed", message)


def _collect_digests(built: BuiltConfig[Experiment]) -> dict[str, str]:
    return SourceSnapshot(collect_sources(built)).digests


def _count_batch_targets(trainer: Trainer) -> int:
    single_row = next(trainer.task.data.eval_batches(trainer.batch_size, 1, rows=np.arange(1)))
    return single_row["weights"].size * trainer.batch_size


def _compute_budget(trainer: Trainer, steps: int) -> tuple[int, str]:
    """Returns how much a trial trains on, and the unit of that amount."""
    example_count = steps * trainer.batch_size
    if trainer.task.unit == "tokens":
        return example_count * get_row_length(trainer.task.data), "tokens"
    return example_count, "examples"


def _compute_task_key(bindings: Mapping[str, str]) -> str:
    """Hashes the `bindings`, except those that only the optimizer, the loop or the mesh can read."""
    other_fields = {name for name in bindings if split_binding(name)[0] == "Experiment"} - _TASK_BINDINGS
    unrelated = find_reachable_bindings(bindings, other_fields) - find_reachable_bindings(bindings, _TASK_BINDINGS)
    return _hash_bindings({name: value for name, value in bindings.items() if name not in unrelated})


def _hash_bindings(bindings: Mapping[str, str]) -> str:
    return hashlib.sha256(repr(sorted(bindings.items())).encode()).hexdigest()[:16]


def _wait_for_lock(directory: epath.Path) -> None:
    """Waits until `directory` is unlocked, since a job of an earlier sweep may still be saving this trial."""
    for _ in range(_LOCK_TIMEOUT_SECONDS):
        with contextlib.suppress(UserError), lock_directory(directory):
            return
        time.sleep(1)


@contextlib.contextmanager
def _redirect_output(path: Path) -> Iterator[None]:
    """Appends stdout and stderr to `path`. It redirects the file descriptors, to capture native code too."""
    saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with path.open("ab") as log:
        for descriptor in saved_descriptors:
            os.dup2(log.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, saved in saved_descriptors.items():
            os.dup2(saved, descriptor)
            os.close(saved)
