"""`sketchax prepare`."""

import argparse
import ast
import json
import shlex
from typing import TYPE_CHECKING, Any

from sketchax.config import flags
from sketchax.errors import UserError, check_integer
from sketchax.jobs import CLUSTERS, PoolOptions
from sketchax.storage import resolve_run_directory

if TYPE_CHECKING:
    from sketchax.data import Dataset

_MAX_WORKERS = 2**12


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output_dir", metavar="DIR", help="write token shards there (default: only fill this machine's cache)")
    add(
        "--workers",
        type=int,
        metavar="N",
        help="processes (default: one per core), or with --cluster jobs (default: 8)",
    )
    add("--cluster", choices=CLUSTERS, help="submit jobs through this executor of submitit")
    add("--submitit", action="append", default=[], metavar="NAME=VALUE", help="such as cpus_per_task=32; repeatable")
    flags.add_config_flags(parser)


def run_command(options: argparse.Namespace, args: flags.ConfigArgs) -> None:
    if options.workers is not None:
        check_integer("--workers", options.workers, minimum=1, maximum=_MAX_WORKERS)
    if options.output_dir is None and (options.workers or options.cluster):
        raise UserError("--workers and --cluster are for writing token shards. Give an --output_dir for them.")
    pool_options = PoolOptions(options.workers, options.cluster, dict(map(_parse_parameter, options.submitit)))

    from sketchax.training.experiment import load_experiment

    dataset = load_experiment(args).value.task.data
    if options.output_dir is None:
        _fill_cache(dataset)
    else:
        _write_shards(dataset, options.output_dir, pool_options)


def _fill_cache(dataset: "Dataset") -> None:
    from sketchax.data.loaders.streaming import StreamingLoader
    from sketchax.data.text import TextDataset

    print(f"Data: {dataset.description}")  # Reading the description loads the data.
    if isinstance(dataset, TextDataset) and any(isinstance(loader, StreamingLoader) for loader in dataset.loaders):
        print("A run tokenizes this corpus as it goes. To do that ahead, add --output_dir=DIR.")


def _write_shards(dataset: "Dataset", output_directory: str, pool_options: PoolOptions) -> None:
    from sketchax.data import Text
    from sketchax.data.prepare import prepare_shards
    from sketchax.data.text import TextDataset

    if not isinstance(dataset, TextDataset):
        raise UserError(f"Token shards are for Text and MaskedText, not {type(dataset).__name__}. Drop --output_dir.")
    source, shard_directories = prepare_shards(dataset, resolve_run_directory(output_directory), pool_options)
    for directory in shard_directories:
        print(f"Data: {Text(directory, sequence_length=1).description}")
    if not isinstance(source, str):
        source = json.dumps(source, ensure_ascii=False)
    print(f"Train on it with --gin.DATA={shlex.quote(source)}")


def _parse_parameter(assignment: str) -> tuple[str, Any]:
    name, equals, text = assignment.partition("=")
    if not equals:
        raise UserError(f"--submitit takes NAME=VALUE, not {assignment!r}.")
    try:
        return name, ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return name, text
