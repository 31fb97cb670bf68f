"""The flags of the commands that read a run, or a published or exported model."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from sketchax.config import flags
from sketchax.errors import UserError
from sketchax.storage import resolve_run_directory

if TYPE_CHECKING:
    from sketchax.cli._published_model import PublishedModel
    from sketchax.training.experiment import Experiment
    from sketchax.training.stored import StoredRun

_HUB_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*")


def add_run_flags(parser: argparse.ArgumentParser, accepts_model: bool = False) -> None:
    """Adds RUN, `--step` and the gin flags to `parser`. With `accepts_model`, RUN may also be a model."""
    description = "the run directory"
    if accepts_model:
        description += ", an exported model's directory, or OWNER/MODEL on the Hugging Face hub"
    parser.add_argument("run", metavar="RUN", help=description)
    parser.add_argument("--step", type=int, help="the checkpoint (default: the newest valid one)")
    flags.add_config_flags(parser)


def open_run(options: argparse.Namespace, args: flags.ConfigArgs) -> tuple["StoredRun", "Experiment"]:
    """Returns the run that `options` name, and its experiment with the overrides in `args`."""
    from sketchax.training.stored import StoredRun

    stored = StoredRun(resolve_run_directory(options.run), options.step)
    return stored, stored.load_experiment(args)


def open_run_or_model(
    options: argparse.Namespace, args: flags.ConfigArgs, needs_data: bool = False
) -> tuple["StoredRun | PublishedModel", "Experiment"]:
    """Like `open_run`, but RUN may be a model. With `needs_data`, `args` must then give it data."""
    if not _is_model(options.run):
        return open_run(options, args)
    if options.step is not None:
        raise UserError(f"--step is for a run's checkpoints, and {options.run} is a model.")
    from sketchax.cli._published_model import PublishedModel

    model = PublishedModel(options.run, args)
    if needs_data and not model.has_data:
        raise UserError(f"{options.run} is a model, with no data of its own. Give --data, or --gin.DATA to split.")
    return model, model.experiment


def _is_model(name: str) -> bool:
    """Returns whether `name` is a model in Hugging Face format. A missing run, such as runs/typo, is no hub name."""
    path = Path(name).expanduser()
    if path.exists():
        return (path / "config.json").exists() and not (path / "config.gin").exists()
    match = _HUB_NAME.fullmatch(name)
    return match is not None and match["owner"] != "runs" and not Path(match["owner"]).is_dir()
