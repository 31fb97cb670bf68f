"""Sorts runs into variants, and ranks the variants that share their data and their budget."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence

from sketchax.report import _identity, _settings
from sketchax.report._baselines import find_baselines, match_baselines
from sketchax.report._budgets import count_examples, measure_budgets, split_by_budget
from sketchax.report._runs import Run
from sketchax.report._sources import find_edited_files
from sketchax.report._statistics import Group, Variant, compute_rank_key, group_by, select_best_group
from sketchax.utils.source_digests import format_file_list


@dataclasses.dataclass
class Comparison:
    """The runs and the variants of a report, best first.

    Attributes:
        metric: The validation metric, which selects and ranks.
        test_metric: The same metric on test data, if any selected group has it.
        reported_metric: The metric of the differences: `test_metric` if every selected group has it, or else `metric`.
        setting_names: The names in the runs' `settings`.
        notes: Warnings about the comparability of the runs.
        baseline: The name of the requested baseline, if it has a result.
    """

    runs: list[Run]
    variants: list[Variant]
    metric: str
    test_metric: str | None
    reported_metric: str
    setting_names: list[str]
    notes: list[str]
    baseline: str | None = None


def compare_runs(runs: list[Run], metric: str, baseline: str | None = None) -> Comparison:
    """Groups, selects and ranks runs.

    Args:
        runs: The result of `read_runs`. They are modified.
        metric: The validation metric.
        baseline: The name of the variant that differences are measured from. The default is the best variant.

    Returns:
        The comparison.
    """
    _identity.normalize_identities(runs)
    setting_names = _settings.assign_settings(runs)
    variants = _rank_variants(_create_variants(runs, metric))
    _assign_names(variants)
    notes = _list_comparability_notes(variants) + _adjust_crowded_times(runs)

    test_metric = f"test/{metric.removeprefix('eval/')}"
    has_test_score = [variant.best.estimate_score(test_metric).seed_count > 0 for variant in variants if variant.best]
    reported_metric = metric
    if has_test_score and all(has_test_score):
        reported_metric = test_metric

    baseline_name = None
    if baseline is not None:
        baseline_name = _assign_baselines(baseline, variants, notes)
    for variant in variants:
        _assign_difference(variant, reported_metric, use_baseline=baseline_name is not None)
    return Comparison(
        runs=[run for variant in variants for run in variant.runs],
        variants=variants,
        metric=metric,
        test_metric=test_metric if any(has_test_score) else None,
        reported_metric=reported_metric,
        setting_names=setting_names,
        notes=notes,
        baseline=baseline_name,
    )


def has_unequal_budgets(variants: Sequence[Variant]) -> bool:
    """Returns whether some `variants` share their data, and are ranked separately because of their budgets."""
    leaders = {variant.leader for variant in variants if variant.leader}
    return len({leader.data_key for leader in leaders}) < len(leaders)


def _create_variants(runs: Sequence[Run], metric: str) -> list[Variant]:
    groups = []
    for seed_runs in group_by(runs, lambda run: (run.label, run.rate, _identity.compute_config_key(run))):
        groups.append(Group(sorted(seed_runs, key=lambda run: run.seed or 0), metric))
    groups.sort(key=lambda group: group.rate or 0)

    # Groups with no label form a variant if they differ only in the rate.
    variant_keys: dict[Group, Hashable] = {group: group.config_key for group in groups}
    data_keys = {group: _identity.compute_data_key(group.runs[0]) for group in groups}
    # A label joins whatever its own sweep varied. The same label in another sweep joins only if the rest is equal.
    labelled_groups = [group for group in groups if group.runs[0].label is not None]
    for tuned_groups in group_by(labelled_groups, lambda group: (group.runs[0].label, group.runs[0].sweep)):
        started_groups = [group for group in tuned_groups if group.runs[0].bindings] or tuned_groups
        constant_config = frozenset.intersection(*(group.config_key for group in started_groups))
        representatives = {group: group.runs[0] for group in tuned_groups}
        for group in tuned_groups:
            if not group.runs[0].bindings:  # A group that never started joins the first that did.
                representatives[group] = started_groups[0].runs[0]
        budgets = {group: count_examples(run) for group, run in representatives.items()}
        for equal_groups in split_by_budget(tuned_groups, budgets.__getitem__):
            for group in equal_groups:
                run = representatives[group]
                data_keys[group] = _identity.compute_data_key(run)
                history_key = _identity.compute_history_key(run)
                budget = budgets[equal_groups[0]]
                variant_keys[group] = (run.label, constant_config, data_keys[group], history_key, budget)
    return [
        Variant(members, data_keys[members[0]], select_best_group(members))
        for members in group_by(groups, variant_keys.get)
    ]


def _rank_variants(variants: Sequence[Variant]) -> list[Variant]:
    """Sets each variant's budget and leader. Returns them by data, budget and score, with unfinished ones last."""
    ranked = []
    best_groups = {variant: variant.best for variant in variants if variant.best}
    for same_data in group_by(best_groups, lambda variant: variant.data_key):
        budgets = measure_budgets([best_groups[variant].runs[0] for variant in same_data])
        for variant, budget in zip(same_data, budgets, strict=True):
            variant.budget = budget
        amounts = {variant: budget.amount for variant, budget in zip(same_data, budgets, strict=True)}
        for comparable in split_by_budget(same_data, amounts.__getitem__):
            winner = select_best_group(best_groups[variant] for variant in comparable)
            comparable.sort(key=lambda variant: (variant.best is not winner, compute_rank_key(variant.best)))
            for variant in comparable:
                variant.leader = comparable[0]
            ranked += comparable
    return ranked + [variant for variant in variants if not variant.best]


def _assign_baselines(name: str, variants: Sequence[Variant], notes: list[str]) -> str | None:
    """Sets each variant's baseline, and adds to `notes`. Returns the name to show, or None if it has no result."""
    baselines = find_baselines(name, variants)
    if len(baselines) == 1:
        name = baselines[0].name
    if not any(baseline.best for baseline in baselines):
        notes.append(f"The baseline {name} has no finished group, so differences are from the best variant.")
        return None
    ambiguous_names = []
    for variant in variants:
        if not variant.best:
            continue
        matches = match_baselines(variant, baselines)
        if len(matches) == 1:
            variant.baseline = matches[0]
        else:
            ambiguous_names += [repr(match.name) for match in matches]
    if ambiguous_names:
        candidates = ", ".join(dict.fromkeys(ambiguous_names))
        notes.append(f"The baseline {name} is ambiguous for some variants. Give one of {candidates}.")
    return name


def _assign_difference(variant: Variant, metric: str, use_baseline: bool) -> None:
    if not use_baseline:
        variant.reference = variant.leader
    elif variant.baseline and variant.baseline.leader is variant.leader:
        variant.reference = variant.baseline
    reference = variant.reference
    if variant.best and reference and reference.best and reference is not variant:
        variant.difference = variant.best.estimate_difference(reference.best, metric)


def _get_base_name(variant: Variant) -> str:
    run = variant.runs[0]
    return run.label or _settings.format_value(run.swept.get("overlay") or run.optimizer or run.name)


def _assign_names(variants: Sequence[Variant]) -> None:
    """Gives each variant a unique name, and each group one that is unique within its variant."""
    for similar in group_by(variants, _get_base_name):
        details = _settings.describe_differences([variant.runs[0] for variant in similar])
        for variant, detail in zip(similar, details, strict=True):
            variant.name = f"{_get_base_name(variant)} {detail}".strip()
    for duplicates in group_by(variants, lambda variant: variant.name):
        for number, variant in enumerate(duplicates[1:], start=2):
            variant.name += f" #{number}"
    for variant in variants:
        details = _settings.describe_differences([group.runs[0] for group in variant.groups])
        for group, detail in zip(variant.groups, details, strict=True):
            rate = ""
            if group.rate is not None and not variant.tuned_setting:
                rate = f"{group.rate:.4g}"
            group.name = ", ".join(filter(None, [rate, detail]))


def _adjust_crowded_times(runs: Sequence[Run]) -> list[str]:
    """Averages or removes the times of trials that shared their CPU cores. Returns a note that says which."""
    timed_runs = [run for run in runs if run.seconds_by_step]
    crowded_runs = [run for run in timed_runs if run.crowded]
    if not crowded_runs:
        return []
    if len({run.program for run in timed_runs}) == 1:  # With one program, any difference is due to the sharing.
        total_steps = sum(max(run.seconds_by_step) for run in timed_runs)
        seconds_per_step = sum(run.seconds for run in timed_runs) / total_steps
        for run in timed_runs:
            run.seconds_by_step = {step: seconds_per_step * step for step in run.seconds_by_step}
        return ["These trials run the same step and shared the CPU's cores, so times use their mean time per step."]
    for run in crowded_runs:
        run.seconds_by_step = {}
    return ["Times are left out for trials that shared the CPU's cores. To compare times, sweep with --workers=1."]


def _list_comparability_notes(variants: Sequence[Variant]) -> list[str]:
    notes = []
    runs = [run for variant in variants for run in variant.runs]
    data_keys = {variant.data_key for variant in variants if variant.data_key}
    if len(data_keys) > 1:
        value_counts = Counter(name for name, _ in frozenset().union(*data_keys))
        differing_names = sorted(name for name, count in value_counts.items() if count > 1) or sorted(value_counts)
        notes.append(
            "These runs are not comparable: their task, data, tokenizer or evaluation set differs "
            f"({', '.join(differing_names)}). Each variant is ranked only among those that share its data."
        )
    if ungrouped_runs := [run for run in runs if run.status == "damaged" and not run.bindings]:
        notes.append(f"A damaged run such as {ungrouped_runs[0].name} has no known group, so a group may lack a seed.")
    if has_unequal_budgets(variants):
        notes.append(
            "The budgets differ, and each variant is ranked only among those with its own. "
            "To rank them together, give them the same STEPS × BATCH_SIZE."
        )
    if edited_files := find_edited_files(runs):
        notes.append(
            f"Runs are averaged only if their source is equal. It differs in {format_file_list(edited_files)}."
        )
    return notes
