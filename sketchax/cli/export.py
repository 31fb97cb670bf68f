"""`sketchax export`."""

import argparse

from sketchax.cli._run_flags import add_run_flags, open_run
from sketchax.config import flags
from sketchax.errors import UserError
from sketchax.storage import expand_home


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty local directory")
    parser.add_argument(
        "--format", choices=("safetensors", "gguf"), help="gguf is for llama.cpp (default: safetensors)"
    )
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), help="bfloat16 is rounded stochastically (default: no rounding)"
    )


def run_command(options: argparse.Namespace, args: flags.ConfigArgs) -> None:
    if "://" in options.out:
        raise UserError(f"OUT must be a local directory, not {options.out}.")
    from sketchax.cli._lazy_weights import open_lazy_weights
    from sketchax.data import Text
    from sketchax.pretrained import ExportOptions
    from sketchax.tasks import LanguageModel, export_task

    stored, experiment = open_run(options, args)
    task = experiment.task
    export_options = None
    if options.format == "gguf" or options.dtype:
        if not (isinstance(task, LanguageModel) and isinstance(task.data, Text)):
            raise UserError("--format=gguf and --dtype apply only to a LanguageModel whose data is Text.")
        export_options = ExportOptions(options.format or "safetensors", options.dtype)
    if getattr(task, "exports_lazily", False):
        weights = open_lazy_weights(stored, task)
    else:
        weights = stored.restore_best_weights(task)
    description = export_task(task, weights, expand_home(options.out), export_options)
    print(f"Wrote step {stored.step} to {options.out}: {description}.")
