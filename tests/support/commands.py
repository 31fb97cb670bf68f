"""Runs `sketchax train` in this process, and reads what it writes."""

import json

from sketchax.cli import main

MAIN_CONFIG_FLAG = "--gin_file=configs/sm3_transformer.gin"


def format_flags(settings):
    """Returns a `--gin.NAME=VALUE` flag for each item of `settings`."""
    return [f"--gin.{name}={value}" for name, value in settings.items()]


def run_train_command(output_directory, *flags, settings):
    """Runs `sketchax train`, and returns its exit status."""
    return main(["train", *flags, *format_flags(settings), f"--output_dir={output_directory}"])


def read_metrics(run_directory):
    """Returns the records of the run's metrics.jsonl."""
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_summary(run_directory):
    """Returns the content of the run's summary.json."""
    return json.loads((run_directory / "summary.json").read_text())
