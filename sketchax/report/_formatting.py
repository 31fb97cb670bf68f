"""Formats the numbers and the text in a report."""

import math

from sketchax.report._statistics import Estimate, Variant


def sanitize_text(text: str, max_length: int | None = None) -> str:
    """Escapes what is not printable, such as terminal control codes, and elides the middle beyond `max_length`."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    if max_length is None or len(text) <= max_length:
        return text
    half = max_length // 2
    return f"{text[:half]}…{text[-(half - 1) :]}"


def _select_format(magnitude: float) -> str:
    return ".4f" if magnitude == 0 or 1e-3 <= magnitude < 100 else ".4g"


def format_number(value: float, sign: str = "") -> str:
    """Returns a score, or "" if it is not finite. `sign` is "+" to show the sign of a positive one."""
    if not math.isfinite(value):
        return ""
    return format(value, sign + _select_format(abs(value)))


def format_estimate(estimate: Estimate, sign: str = "") -> str:
    """Returns the mean and the half-width of its interval, to the same precision."""
    if not math.isfinite(estimate.half_width):
        return format_number(estimate.mean, sign)
    spec = _select_format(max(abs(estimate.mean), estimate.half_width))
    return f"{estimate.mean:{sign}{spec}} ± {estimate.half_width:{spec}}"


def format_difference(variant: Variant) -> str:
    """Returns the difference of `variant` from its reference, or the word for being that reference."""
    if variant.reference is not variant:
        return format_estimate(variant.difference, "+")
    return "baseline" if variant is variant.baseline else "best"


def format_bytes(byte_count: float) -> str:
    """Returns a size in decimal units with three digits, or "" if it is not finite."""
    if not math.isfinite(byte_count):
        return ""
    for unit in ("B", "kB", "MB", "GB"):
        if byte_count < 999.5:
            return f"{byte_count:.3g} {unit}"
        byte_count /= 1000
    return f"{byte_count:.3g} TB"


def format_seconds(seconds: float) -> str:
    """Returns a duration, or "" for NaN."""
    if math.isnan(seconds):
        return ""
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:,.0f} s"


def format_count(count: int, noun: str) -> str:
    """Returns `count` with `noun` in the singular or the plural."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
