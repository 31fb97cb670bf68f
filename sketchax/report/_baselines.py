"""Finds the variants that a baseline's name refers to, and pairs every variant with its own baseline."""

from collections.abc import Sequence

from sketchax.errors import check_choice
from sketchax.report._settings import get_constant_settings
from sketchax.report._statistics import Variant


def find_baselines(name: str, variants: Sequence[Variant]) -> list[Variant]:
    """Returns the variant called `name`, or else all that have it as their label, sweep entry, overlay or optimizer.

    Raises:
        UserError: No variant has the name.
    """
    for aliases in zip(*map(_list_aliases, variants), strict=True):
        candidates = [(variant, alias) for variant, alias in zip(variants, aliases, strict=True) if alias]
        exact_matches = [variant for variant, alias in candidates if alias == name]
        caseless_matches = [variant for variant, alias in candidates if alias.lower() == name.lower()]
        if caseless_matches:
            return exact_matches or caseless_matches
    check_choice("The baseline", name, [variant.name for variant in variants])
    raise AssertionError("A variant's name is its first alias.")


def match_baselines(variant: Variant, baselines: Sequence[Variant]) -> list[Variant]:
    """Returns the finished `baselines` on the data of `variant` that agree with it where they differ from each other.

    In a grid of optimizers and widths, this is the baseline optimizer at the width of `variant`.
    """
    if variant in baselines:
        return [variant]
    baseline_settings = {baseline: get_constant_settings(baseline.runs) for baseline in baselines}
    grid_point = {}
    for name, value in get_constant_settings(variant.runs).items():
        baseline_values = {settings[name] for settings in baseline_settings.values() if name in settings}
        if len(baseline_values) > 1:
            grid_point[name] = value
    return [
        baseline
        for baseline, settings in baseline_settings.items()
        if baseline.best and baseline.data_key == variant.data_key and grid_point.items() <= settings.items()
    ]


def _list_aliases(variant: Variant) -> list[str]:
    """Lists the names that select `variant` as a baseline, the most specific first."""
    run = variant.runs[0]
    return [variant.name, run.label or "", run.entry, str(run.swept.get("overlay") or ""), run.optimizer]
