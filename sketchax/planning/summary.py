"""Formats the plans of `sketchax plan` as text. docs/accelerators.md describes the keys of a plan."""

from collections.abc import Iterator, Mapping
from typing import Any

from sketchax.planning.memory import DEFAULT_MEMORY_FRACTION, USABLE_MEMORY_FRACTION

_COLUMNS = {"weights": "weight_bytes", "slots": "state_bytes", "scratch": "scratch_bytes", "peak": "peak_bytes"}


def format_plans(plan: Mapping[str, Any], alternatives: Mapping[str, Mapping[str, Any]]) -> str:
    """Formats a table of memory, followed by the remarks on each row and by any listed kernels.

    Args:
        plan: The plan of the config.
        alternatives: The plans of the config with other optimizers, by name.

    Returns:
        The text.
    """
    rows = {"as configured": plan, **alternatives}
    name_width = max(map(len, rows))
    titles = "".join(f"{title:>12}" for title in _COLUMNS)
    lines = [
        f"Data: {plan['data']}",
        f"{plan['parameters']:,} parameters on {plan['devices']} × {plan['device_kind']}. MB per device:",
        f"{'':{name_width}}{titles}  peak bytes per parameter",
    ]
    for name, row in rows.items():
        cells = "".join(f"{row[key] / 1e6:12,.2f}" for key in _COLUMNS.values())
        bytes_per_parameter = row["peak_bytes"] * row["devices"] / row["parameters"]
        lines.append(f"{name:{name_width}}{cells}  {bytes_per_parameter:.2f}")
    for name, row in rows.items():
        lines += [f"{name}: {remark}" for remark in list_remarks(row)]
    if "kernels" in plan:
        lines.append(f"\n{'est. ms':>9}{'TFLOP':>9}{'GB':>9}{'launches':>9}  kernel, result and source")
        for kernel in plan["kernels"]:
            figures = f"{kernel['seconds'] * 1e3:9.2f}{kernel['flops'] / 1e12:9.2f}{kernel['bytes'] / 1e9:9.2f}"
            lines.append(f"{figures}{kernel['launch_count']:9}  {kernel['kernel']}")
    return "\n".join(lines)


def list_remarks(plan: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each finding of `plan` that is not in the table."""
    if plan["memory_bytes"]:
        yield _describe_fit(plan)
    if seconds := plan.get("estimated_step_seconds"):
        yield (
            f"A step computes {plan['step_flops'] / 1e12:,.2f} TFLOP and moves {plan['step_bytes'] / 1e9:,.2f} GB, in "
            f"an estimated {seconds * 1e3:,.1f} ms. That is a roofline estimate without collectives, not a measurement."
        )
    if min_bytes := plan["least_update_bytes"]:
        moved_bytes = plan["update_bytes"]
        ratio = moved_bytes / min_bytes
        yield f"The update moves {moved_bytes / 1e6:,.2f} MB, {ratio:.2f} times the minimum, {min_bytes / 1e6:,.2f} MB."
    if plan["collectives"]:
        yield f"Each device sends {plan['exchanged_bytes'] / 1e6:,.2f} MB a step, in {plan['collectives']} collectives."
    yield from plan["notes"]


def _describe_fit(plan: Mapping[str, Any]) -> str:
    fraction = plan["peak_bytes"] / plan["memory_bytes"]
    verdict = "Fits" if plan["fits"] else "Does not fit"
    text = f"{verdict}: {fraction:.0%} of the device's {plan['memory_bytes'] / 1e9:.1f} GB."
    if plan["fits"] and plan["platform"] == "gpu" and fraction > DEFAULT_MEMORY_FRACTION:
        text += f" JAX takes only {DEFAULT_MEMORY_FRACTION:.0%}"
        text += f" unless you set XLA_CLIENT_MEM_FRACTION={USABLE_MEMORY_FRACTION}."
    return text
