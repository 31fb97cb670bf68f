"""One trial, its trial.json, and the messages about it that the scheduler exchanges with a worker."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath

from sketchax.config.flags import ConfigArgs, get_overlay_file
from sketchax.errors import RunError, UserError
from sketchax.storage import resolve_run_directory, wrap_storage_errors, write_atomically
from sketchax.sweeps._spec import SEED_NAMES
from sketchax.sweeps._values import Settings, format_settings, to_json
from sketchax.utils.source_digests import format_file_list

TRIAL_FILE = "trial.json"
LOG_FILE = "log.txt"
UNFINISHED_STATUSES = ("pending", "running")

_FORMAT_VERSION = 1
_REQUIRED_KEYS = ("status", "error", "variant", "entry", "fixed", "point", "bindings", "data", "program", "crowded")
_SOURCE_MISMATCH_PREFIX = "The source has changed since the sweep began"


class SourceMismatchError(RunError):
    """A source file was edited during a sweep."""


def describe_source_mismatch(changed_files: Sequence[str]) -> str:
    """Returns the error message for an edit of `changed_files` during a sweep."""
    return (
        f"{_SOURCE_MISMATCH_PREFIX}: {format_file_list(changed_files)}. Undo the edit "
        "and run the same command again, or use another --output_dir."
    )


@dataclasses.dataclass(frozen=True)
class CheckResult:
    """What a config resolves to. A worker computes it without compiling.

    Attributes:
        bindings: All bindings, with defaults and resolved macros.
        macros: The values of the macros.
        default_names: The `bindings` that have their default value.
        config: The operative config.
        data: The fingerprint of the data.
        sources: The digest of each source file.
        initial_weights: Identifies the checkpoint behind `Experiment.init_from`, or the published weights.
        program: Equal only for configs that share their compiled step.
        budget: The amount of training data, and its unit.
        device_count: The size of the mesh.
        parameter_count: The size of the model.
        target_count: The number of targets in a batch.
    """

    bindings: dict[str, str]
    macros: dict[str, str]
    default_names: frozenset[str]
    config: str
    data: str
    sources: dict[str, str]
    initial_weights: str
    program: str
    budget: tuple[int, str]
    device_count: int
    parameter_count: int
    target_count: int


class RunOptions(NamedTuple):
    """The options that all trials of a sweep run with. A lower `metric_sign * score` is better."""

    metric_name: str
    metric_sign: int
    wandb_project: str | None


class TrialResult(NamedTuple):
    """How a trial ended. The `status` is "pending" if it was interrupted and can resume."""

    status: str
    error: str | None = None


@dataclasses.dataclass(eq=False)
class Trial:
    """The base config with some settings, and its status. The stored attributes have the names of their JSON keys.

    Attributes:
        entry: The name of its variant in the sweep file, if there is one.
        fixed: The settings of that variant.
        point: The swept settings.
        variant: The label under which the report selects among trials.
        is_searched: Whether a search proposed it.
        prune_thresholds: By step, the signed score above which it is stopped early.
        bindings: As in `CheckResult`. A check sets this and the next five attributes.
        data: As in `CheckResult`.
        config: Its operative config. It runs from this, so editing a gin file does not affect a running sweep.
        program: As in `CheckResult`.
        sources: The digest of each source file. It runs only in a process that has imported the same source.
        initial_weights: As in `CheckResult`.
        equivalent_sources: The digests that `--ignore_source_changes` last declared equivalent to those of its run.
        equivalent_versions: All source versions that those declarations cover.
        crowded: Whether another worker shared its CPU cores, which lengthens its training time.
        path: Its run directory.
    """

    entry: str = ""
    fixed: Settings = dataclasses.field(default_factory=dict)
    point: Settings = dataclasses.field(default_factory=dict)
    variant: str | None = None
    is_searched: bool = False
    prune_thresholds: dict[int, float] = dataclasses.field(default_factory=dict)
    bindings: dict[str, str] = dataclasses.field(default_factory=dict)
    data: str = ""
    config: str = ""
    program: str = ""
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    initial_weights: str = ""
    equivalent_sources: dict[str, str] = dataclasses.field(default_factory=dict)
    equivalent_versions: list[str] = dataclasses.field(default_factory=list)
    crowded: bool = False
    path: str = ""
    status: str = "pending"
    error: str | None = None

    @property
    def directory(self) -> epath.Path:
        return resolve_run_directory(self.path)

    @property
    def title(self) -> str:
        seeds_last = dict(sorted(self.point.items(), key=lambda item: item[0] in SEED_NAMES))
        return " ".join(filter(None, [self.entry, *format_settings(seeds_last)])) or "base"

    @property
    def has_source_mismatch(self) -> bool:
        """Whether it did not start because a worker found other source than `sources`."""
        return (self.error or "").startswith(_SOURCE_MISMATCH_PREFIX)

    def with_settings(self, settings: Settings) -> "Trial":
        """Returns a new, unchecked trial of the same variant, with `settings` added to its point."""
        return Trial(self.entry, self.fixed, self.point | settings, self.variant)

    def create_config_args(self, base: ConfigArgs) -> ConfigArgs:
        """Returns `base` with the overlay and the bindings of this trial."""
        settings = self.fixed | self.point
        files = base.files
        overlay = to_json(settings.pop("overlay", "None"))
        if overlay is not None:
            files += (get_overlay_file(str(overlay)),)
        bindings = [f"{name} = {value}" for name, value in settings.items()]
        return ConfigArgs(files, (*base.bindings, *bindings), base.search_paths)

    def apply_check(self, result: CheckResult) -> None:
        """Copies what its config resolves to from `result`."""
        self.bindings = result.bindings
        self.data = result.data
        self.config = result.config
        self.program = result.program
        self.sources = result.sources
        self.initial_weights = result.initial_weights

    def copy_state(self, other: "Trial") -> None:
        """Takes the directory and the recorded state of `other`, which is a stored version of the same trial."""
        self.path = other.path
        self.status = other.status
        self.error = other.error
        self.crowded = other.crowded
        self.equivalent_sources = other.equivalent_sources
        self.equivalent_versions = other.equivalent_versions

    def save_status(self, status: str, error: str | None = None) -> None:
        """Sets `status` and `error`, and writes trial.json."""
        self.status = status
        self.error = error
        settings = {name: to_json(text) for name, text in (self.fixed | self.point).items()}
        record: dict[str, Any] = {"format_version": _FORMAT_VERSION, "settings": settings}
        record |= {key: getattr(self, key) for key in _REQUIRED_KEYS}
        if self.equivalent_sources:
            record["equivalent_sources"] = self.equivalent_sources
            record["equivalent_versions"] = self.equivalent_versions
        write_atomically(self.directory / TRIAL_FILE, json.dumps(record, indent=2) + "\n")

    def reload_status(self) -> str:
        """Reads the state that another process may have saved, and returns the status."""
        self.copy_state(self.read(self.directory))
        return self.status

    @staticmethod
    def read(directory: epath.Path) -> "Trial":
        """Returns the trial that is stored in `directory`."""
        path = directory / TRIAL_FILE
        with wrap_storage_errors(f"Cannot read {path}"):
            content = path.read_bytes()
        with contextlib.suppress(ValueError, KeyError, TypeError):
            record = json.loads(content)
            if record["format_version"] == _FORMAT_VERSION:
                fields = {key: record[key] for key in _REQUIRED_KEYS}
                fields |= {key: dict(record[key]) for key in ("fixed", "point", "bindings")}
                fields["equivalent_sources"] = dict(record.get("equivalent_sources", {}))
                fields["equivalent_versions"] = list(record.get("equivalent_versions", []))
                return Trial(path=str(directory), **fields)
        raise UserError(f"{path} is corrupt, or from a newer Sketchax. Move that trial's directory elsewhere.")
