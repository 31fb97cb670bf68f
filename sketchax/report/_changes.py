"""What resumes changed in a run, as far as it affects the trained weights."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

# These affect only the placement of a step, logging, evaluation and data paths. Any other change affects the result.
_NEUTRAL_BINDINGS = (
    *("Experiment.mesh", "Experiment.microbatches", "Experiment.update_in_backward", "Experiment.most_skipped"),
    *("Experiment.*_every", "Experiment.eval_examples", "Experiment.keep_checkpoints"),
    *("LanguageModel.sample_length", "LanguageModel.temperature", "Translation.beams", "Translation.length_penalty"),
    *("Translation.bleu_*", "Policy.games", "WorldModel.rollouts", "Forecast.origins"),
    *("*.remat", "*.loss_chunk", "*.source", "*.eval_source", "*.eval_tokens"),
)


class Change(NamedTuple):
    """A binding, or the source version, that went from `old` to `new` when the run resumed after `step`."""

    step: int
    name: str
    old: str
    new: str


def parse_changes(records: Iterable[Mapping[str, Any]]) -> tuple[Change, ...]:
    """Returns the stored changes that affect the trained weights.

    Raises:
        ValueError: `records` is not a list of changes.
    """
    try:
        changes = [Change(int(item["step"]), str(item["name"]), str(item["old"]), str(item["new"])) for item in records]
    except (KeyError, TypeError):
        raise ValueError("'changes' is not a list of objects with step, name, old and new.") from None
    return tuple(change for change in changes if not _is_neutral(change.name))


def format_changes(changes: Iterable[Change], macros: Mapping[str, str]) -> str:
    """Describes changes on one line. A parameter that is bound to one of `macros` appears under the macro's name."""
    by_step: dict[int, dict[str, None]] = {}
    for step, name, old, new in changes:
        by_step.setdefault(step, {})[f"{macros.get(name, name)} {old} -> {new}"] = None
    return "; ".join(f"step {step}: {', '.join(sorted(texts))}" for step, texts in by_step.items())


def _is_neutral(name: str) -> bool:
    unscoped = name.rpartition("/")[2]
    return any(fnmatch.fnmatchcase(unscoped, pattern) for pattern in _NEUTRAL_BINDINGS)
