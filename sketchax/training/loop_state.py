"""Everything on the host that a run carries from step to step."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from sketchax.migrations.runs import upgrade_loop_state
from sketchax.training.bindings import Change

_MAX_TIMING_ENTRIES = 512


class TimingEntry(NamedTuple):
    """One line of timing.jsonl. `rates` are those since the previous entry."""

    step: int
    train_seconds: float
    rates: dict[str, float]


@dataclasses.dataclass
class LoopState:
    """What a checkpoint stores as JSON, beside the arrays of `State`.

    Attributes:
        seed: Determines the order of the batches.
        initial_weights: Identifies the checkpoint or published model that the run started from, or is "".
        position: The number of examples that the run has trained on.
        iterator_state: What the data set needs in order to resume at `position`.
        train_seconds: The time in training steps, over all launches.
        timing: The history of `train_seconds`.
        throughput: The rates of the latest launch.
        metrics: Those of the latest saved step.
        changes: What differed on each resume.
        bindings: The config of the latest launch.
        data_fingerprint: Identifies the data and its split.
        artifact_digests: The hash of each artifact.
        source_digests: The hash of each source file.
    """

    seed: int
    initial_weights: str = ""
    position: int = 0
    iterator_state: Any = None
    train_seconds: float = 0.0
    timing: list[TimingEntry] = dataclasses.field(default_factory=list)
    throughput: dict[str, float] = dataclasses.field(default_factory=dict)
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    changes: list[Change] = dataclasses.field(default_factory=list)
    bindings: dict[str, str] = dataclasses.field(default_factory=dict)
    data_fingerprint: str = ""
    artifact_digests: dict[str, str] = dataclasses.field(default_factory=dict)
    source_digests: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Returns the state that `to_json`, in this version or an older one, converted to `stored`."""
        stored = upgrade_loop_state(stored)
        return cls(
            seed=stored["seed"],
            initial_weights=stored["initial_weights"],
            position=stored["position"],
            iterator_state=stored["bookmark"],
            train_seconds=stored["train_seconds"],
            timing=[TimingEntry(*entry) for entry in stored["timing"]],
            throughput=stored["throughput"],
            metrics={name: float(text) for name, text in stored["metrics"].items()},
            changes=stored["changes"],
            bindings=stored["bindings"],
            data_fingerprint=stored["data"],
            artifact_digests=stored["artifacts"],
            source_digests=stored["sources"],
        )

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON object for `Checkpoints.save`. Its keys are part of the checkpoint format."""
        return {
            "seed": self.seed,
            "initial_weights": self.initial_weights,
            "position": self.position,
            "bookmark": self.iterator_state,
            "train_seconds": self.train_seconds,
            "timing": self.timing,
            "throughput": self.throughput,
            "metrics": {name: repr(value) for name, value in self.metrics.items()},  # JSON has no NaN.
            "changes": self.changes,
            "bindings": self.bindings,
            "data": self.data_fingerprint,
            "artifacts": self.artifact_digests,
            "sources": self.source_digests,
        }

    def add_timing(self, step: int, rates: dict[str, float]) -> None:
        """Records `train_seconds` and `rates` at `step`. A full history first drops every other entry."""
        if len(self.timing) >= _MAX_TIMING_ENTRIES:
            self.timing = self.timing[::2]
        self.timing.append(TimingEntry(step, self.train_seconds, rates))
