"""The trials of a sweep directory. A trial is identified by what its config resolves to, and not by its name.

A stored trial is reused only if the data, the source and the initial weights are equal too, and no resume outside the
sweep has changed it.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

from etils import epath

from sketchax.config.flags import ConfigArgs
from sketchax.errors import RunError, UserError
from sketchax.migrations.sweeps import find_upgraded_parameters
from sketchax.storage import list_directory
from sketchax.sweeps._spec import Sweep
from sketchax.sweeps._trial import (
    TRIAL_FILE,
    UNFINISHED_STATUSES,
    CheckResult,
    SourceMismatchError,
    Trial,
    describe_source_mismatch,
)
from sketchax.utils.source_digests import UNRECORDED, compute_source_version, find_changed_files, format_file_list

if TYPE_CHECKING:
    from sketchax.report import Run

_RESERVED_NAMES = ("checkpoints", "results.csv", "report.html")
_MAX_NAME_LENGTH = 120
_MAX_LISTED_CHANGES = 5


class TrialRegistry:
    """Checks trials, and assigns each its directory. It writes nothing.

    Args:
        sweep: The sweep.
        directory: Its output directory.
        check_config: Builds a config in a worker.

    Attributes:
        check_results: The result for each config that has been checked.
        outdated_trials: The trials whose trial.json must be rewritten, for example after an axis was added.
    """

    def __init__(self, sweep: Sweep, directory: epath.Path, check_config: Callable[[ConfigArgs], CheckResult]) -> None:
        self.check_results: dict[ConfigArgs, CheckResult] = {}
        self.outdated_trials: list[Trial] = []
        self._sweep = sweep
        self._directory = directory
        self._check_config = check_config
        self._stored_trials: dict[str, Trial] = {}  # By identity.
        self._registered_trials: dict[str, Trial] = {}
        self._used_names = set(_RESERVED_NAMES)  # In lowercase, for case-insensitive file systems.
        self._source_digests: dict[str, str] = {}  # Of all checks so far, which may run in different processes.

    def check_trial(self, trial: Trial) -> CheckResult:
        """Resolves the config of `trial`, and copies the result into it. An error message names the trial."""
        args = trial.create_config_args(self._sweep.base)
        if args not in self.check_results:
            try:
                self.check_results[args] = self._check_config(args)
            except (UserError, RunError) as error:
                raise type(error)(f"Trial {trial.title}: {error}") from None
            self._require_same_source(self.check_results[args].sources)
        trial.apply_check(self.check_results[args])
        return self.check_results[args]

    def load_stored_trials(self, planned_trials: Iterable[Trial]) -> None:
        """Reads the trials in the directory.

        Args:
            planned_trials: Checked trials of this sweep. A stored trial that equals one needs no check of its own.

        Raises:
            UserError: A stored trial has other base settings, data, source or initial weights than this sweep.
        """
        from sketchax.report import read_runs

        names = list_directory(self._directory)
        if "run.json" in names:
            raise UserError(f"{self._directory} is a run directory. Give the sweep another --output_dir.")
        planned_by_identity = {_compute_identity(trial): trial for trial in planned_trials}
        for name in names:
            path = self._directory / name
            file_names = [file for file in list_directory(path) if not file.startswith(".")]
            has_started = "run.json" in file_names
            is_trial = TRIAL_FILE in file_names
            if path.is_file() or has_started or (file_names and not is_trial):
                self._used_names.add(name.lower())
            if not is_trial:
                continue
            stored = Trial.read(path)
            if not has_started:
                continue
            [run] = read_runs([path], self._sweep.metric)
            # A resume by the sweep itself can only have recorded the source of a trial that had none.
            if any(change.old != UNRECORDED for change in run.changes):
                continue
            identity = _compute_identity(stored)
            self._stored_trials[identity] = stored
            current = planned_by_identity.get(identity) or self._verify_base_settings(stored)
            self._verify_provenance(stored, run, current)

    def register_trial(self, trial: Trial) -> Trial:
        """Returns the first registered trial that equals the checked `trial`, with its directory and its status."""
        identity = _compute_identity(trial)
        if identity in self._registered_trials:
            return self._registered_trials[identity]
        if stored := self._stored_trials.get(identity):
            trial.copy_state(stored)
            if stored.point != trial.point or stored.variant != trial.variant:
                self.outdated_trials.append(trial)
        else:
            trial.path = str(self._directory / self._allocate_name(trial, identity))
        self._registered_trials[identity] = trial
        return trial

    def _allocate_name(self, trial: Trial, identity: str) -> str:
        name = re.sub(r"""['"@()\[\]{}]|(?<=[,:]) """, "", trial.title).replace(" ", "-")
        name = re.sub(r"[^A-Za-z0-9_.=+-]+", "_", name).lstrip("._+-=")
        if not name or len(name) > _MAX_NAME_LENGTH or name.lower() in self._used_names:
            name = f"{name[:_MAX_NAME_LENGTH] or 'trial'}-{identity[:8]}"
        while name.lower() in self._used_names:  # By an equal trial that a resume outside the sweep has changed.
            name += "_"
        self._used_names.add(name.lower())
        return name

    def _require_same_source(self, digests: dict[str, str]) -> None:
        changed_files = []
        for path, digest in digests.items():
            if self._source_digests.setdefault(path, digest) != digest:
                changed_files.append(path)
        if changed_files:
            raise SourceMismatchError(describe_source_mismatch(changed_files))

    def _verify_provenance(self, stored: Trial, run: "Run", current: Trial) -> None:
        """Raises a `UserError` if the `run` of `stored` had other source or initial weights than `current` has."""
        changed_files = find_changed_files(run.sources, current.sources)
        has_other_weights = run.initial_weights not in ("", current.initial_weights)
        if not changed_files and not has_other_weights:
            return
        if stored.status in (*UNFINISHED_STATUSES, "crashed") and not _has_checkpoint(stored):
            stored.status = "pending"  # It starts again from step 0.
            stored.equivalent_sources = {}
            stored.equivalent_versions = []
        elif has_other_weights:
            raise UserError(
                f"{self._directory} holds trials that started from {run.initial_weights}, and the initial weights are "
                f"now {current.initial_weights}. Use another --output_dir."
            )
        elif self._sweep.ignore_source_changes:
            versions = {compute_source_version(run.sources), compute_source_version(current.sources)}
            stored.equivalent_versions = sorted(versions.union(stored.equivalent_versions))
            stored.equivalent_sources = current.sources
            self.outdated_trials.append(stored)
        elif run.sources:  # The report separates a run that recorded no source from those that did.
            raise UserError(
                f"{self._directory} holds trials of other source: {format_file_list(changed_files)} changed since "
                f"{stored.directory.name} ran. Use another --output_dir, or --ignore_source_changes if no result can "
                "differ."
            )

    def _verify_base_settings(self, stored: Trial) -> Trial:
        """Returns the checked trial at the point of `stored` under this sweep's base settings, if the two are equal."""
        current = dataclasses.replace(stored)
        if stored.entry in self._sweep.variants:
            current.fixed = self._sweep.variants[stored.entry].settings
        problem = f"{self._directory} holds trials with other base settings"
        advice = "Use another --output_dir, or the earlier settings."
        try:
            default_names = self.check_trial(current).default_names
        except UserError as error:
            raise UserError(f"{problem}, which no longer apply. {advice}\n{error}") from None
        upgraded_names = find_upgraded_parameters(stored.bindings, default_names)
        if changes := _list_binding_changes(stored, current, ignored_names=upgraded_names):
            raise UserError(f"{problem} ({'; '.join(changes[:_MAX_LISTED_CHANGES])}). {advice}")
        if stored.data != current.data:
            raise UserError(f"{problem} (the content of the data differs). {advice}")
        self._stored_trials[_compute_identity(current)] = stored
        if upgraded_names:  # Otherwise the report would separate it from later seeds of the same config.
            stored.bindings = current.bindings
            self.outdated_trials.append(stored)
        return current


def _list_binding_changes(old: Trial, new: Trial, ignored_names: Collection[str]) -> list[str]:
    """Describes the bindings that differ: first the changed ones, then the added ones, then the removed ones."""
    names = (old.bindings.keys() | new.bindings.keys()).difference(ignored_names)
    changes = []
    for name in sorted(names, key=lambda name: (name not in new.bindings, name not in old.bindings, name)):
        old_value = old.bindings.get(name, "unset")
        new_value = new.bindings.get(name, "unset")
        if old_value != new_value:
            changes.append(f"{name}: {old_value} -> {new_value}")
    return changes


def _has_checkpoint(trial: Trial) -> bool:
    return any(name.isdecimal() for name in list_directory(trial.directory / "checkpoints"))


def _compute_identity(trial: Trial) -> str:
    """Hashes what `trial` resolves to. A trial whose check failed has no bindings, and is identified by its point."""
    content = [trial.entry, trial.bindings or trial.point, trial.data]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
