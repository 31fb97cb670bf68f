"""`sketchax inspect`."""

import argparse
import json

from sketchax.config import flags
from sketchax.errors import RunError
from sketchax.storage import resolve_run_directory


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument(
        "--step", type=int, metavar="N", help="the checkpoint to describe (default: the newest valid one)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run_command(options: argparse.Namespace, args: flags.ConfigArgs) -> None:
    from sketchax.cli.inspection import format_inspection, inspect_run

    directory = resolve_run_directory(options.run)
    result = inspect_run(directory, options.step)
    if options.json:
        print(json.dumps(result, indent=2), flush=True)
    else:
        print(format_inspection(result), flush=True)
    if result["step"] is None:
        subject = "Every checkpoint" if options.step is None else f"The checkpoint of step {options.step}"
        raise RunError(f"{subject} in {directory} is damaged.")
