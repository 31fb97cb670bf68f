"""The default `--output_dir`."""

from datetime import datetime


def create_default_output_name(prefix: str) -> str:
    """Returns a new path in runs/ that consists of `prefix` and the current time."""
    return f"runs/{prefix}-{datetime.now():%Y%m%d-%H%M%S-%f}"
