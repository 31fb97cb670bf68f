"""The data that a report needs of one run directory."""

import dataclasses
import math
from typing import Any

import numpy as np

from sketchax.report._changes import Change

FAILED_STATUSES = ("diverged", "crashed", "damaged")
STATUSES = ("done", "running", "pending", "unfinished", "pruned", *FAILED_STATUSES)
EVAL_LOSS = "eval/loss"
TRAIN_LOSS = "train/loss"


@dataclasses.dataclass(eq=False)
class Run:
    """One run, or one trial of a sweep.

    Attributes:
        name: Its path from the common parent of all runs in the report.
        sweep: Its parent directory, which distinguishes the trials of different sweeps.
        rate: The peak learning rate.
        label: The label under which a sweep tuned it.
        entry: The name of a trial's variant in the sweep file.
        data: The fingerprint of the data's content and options.
        test_data: A hash of the test examples that it scores.
        initial_weights: Identifies the checkpoint behind `Experiment.init_from`, or the published weights.
        changes: What resumes changed, as far as it affects the trained weights.
        sources: The digest of each source file. Older runs have none.
        task_files: Those of the user's source files that define the task.
        has_imports: Whether its config.gin imports a module of the user's.
        source_key: Equal for runs of one config whose source is equal. `assign_source_keys` sets it.
        config: Its config.gin without the seed, which identifies its group if the other files are corrupt.
        program: Equal for trials that share their compiled step.
        crowded: Whether it shared its CPU cores with another trial.
        bindings: The `repr` of each parameter's value.
        macro_names: Maps each parameter that is bound to a macro to the name of that macro.
        swept: A trial's swept names and their values.
        values: The last value of each metric, NaN where it is not finite.
        curves: The reported metric and the two losses, each by step.
        seconds_by_step: The training time up to some steps.
        tokens_by_step: The number of targets trained on up to some steps. Older runs have none.
        settings: What the tables show of `swept` and `bindings`. `assign_settings` sets it.
    """

    name: str
    sweep: str
    status: str = "unfinished"
    error: str = ""
    optimizer: str = ""
    rate: float | None = None
    seed: int | None = None
    steps: int | None = None
    label: str | None = None
    entry: str = ""
    data: str = ""
    test_data: str = ""
    initial_weights: str = ""
    changes: tuple[Change, ...] = ()
    sources: dict[str, str] = dataclasses.field(default_factory=dict)
    task_files: list[str] = dataclasses.field(default_factory=list)
    has_imports: bool = False
    source_key: str = ""
    config: str = ""
    program: str = ""
    crowded: bool = False
    bindings: dict[str, str] = dataclasses.field(default_factory=dict)
    macro_names: dict[str, str] = dataclasses.field(default_factory=dict)
    swept: dict[str, Any] = dataclasses.field(default_factory=dict)
    values: dict[str, float] = dataclasses.field(default_factory=dict)
    curves: dict[str, dict[float, float]] = dataclasses.field(default_factory=dict)
    seconds_by_step: dict[float, float] = dataclasses.field(default_factory=dict)
    tokens_by_step: dict[float, float] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def seconds(self) -> float:
        """The training time. Unlike `train_seconds`, it is adjusted or NaN for a trial that shared its cores."""
        return max(self.seconds_by_step.values(), default=math.nan)

    def get_value(self, name: str) -> float:
        """Returns the last value of the metric `name`, or NaN."""
        return self.values.get(name, math.nan)

    def interpolate_seconds(self, step: float) -> float:
        """Returns the training time up to `step`, by linear interpolation between the steps that were timed."""
        if not self.seconds_by_step:
            return math.nan
        return float(interpolate_total(self.seconds_by_step, step))

    def add_error(self, message: str) -> None:
        """Appends a line to `error`."""
        self.error = f"{self.error}\n{message}".strip()


def interpolate_total(totals_by_step: dict[float, float], steps: Any) -> np.ndarray:
    """Interpolates a running total that is 0 at step 0, at `steps`. It is NaN after the last recorded step."""
    recorded_steps, totals = zip(*sorted(({0: 0.0} | totals_by_step).items()), strict=True)
    return np.interp(steps, recorded_steps, totals, right=math.nan)
