"""`sketchax sweep`."""

import argparse
from pathlib import Path

from sketchax.cli._output_directory import create_default_output_name
from sketchax.config import flags
from sketchax.jobs import CLUSTERS
from sketchax.storage import resolve_run_directory


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output_dir", metavar="DIR", help="the sweep's directory (default: a new one in runs/)")
    add("--sweep_file", metavar="FILE", help="a TOML file, such as configs/sweeps/optimizers.toml; flags override it")
    add("--variants", metavar="A,B", help="run only these of the file's variants")
    add("--grid", action="append", metavar="'NAME=[A,B]'", help="values of a binding or of `overlay`; repeatable")
    add("--seeds", type=int, metavar="N", help="short for a grid of SEED from 0 to N - 1")
    add("--metric", help="the validation metric that selects (default: eval/loss); add :max or :min to your own")
    add("--baseline", metavar="VARIANT", help="the variant that the report compares the others with")
    add("--wandb_project", metavar="[ENTITY/]PROJECT", help="also log each trial to Weights & Biases")
    add("--ignore_source_changes", action="store_true", help="reuse trials from before an edit that changes no result")
    add("--dry_run", action="store_true", help="check and list the trials, and write nothing")

    add = parser.add_argument_group("a ladder of rates", "Tunes on the first seed, and repeats the best.").add_argument
    add("--rates", type=int, metavar="N", help="rates around the config's own")
    add("--rate_factor", type=float, metavar="F", help="between neighbouring rates (default: 3)")
    add("--extensions", type=int, metavar="N", help="rates to add at most while the best is at an end (default: 3)")

    add = parser.add_argument_group("a search", "Tunes on the first seed, and repeats the best.").add_argument
    add("--search", action="append", metavar="'NAME=log(A,B)'", help="log, linear, int or choice; repeatable")
    add("--trials", type=int, metavar="N", help="for each variant and point of the grid (default: 20)")
    add("--at_once", type=int, metavar="N", help="trials proposed together, which can run together (default: 4)")
    add("--search_seed", type=int, metavar="N", help="default: 0")
    add("--early_stopping", action=argparse.BooleanOptionalAction, help="stop trials behind the median (default: on)")

    add = parser.add_argument_group("where trials run").add_argument
    add("--workers", type=int, metavar="N", help="concurrent trials")
    add("--cluster", choices=CLUSTERS, help="submit jobs through this executor of submitit")
    add("--submitit", action="append", metavar="NAME=VALUE", help="such as slurm_partition=gpu; repeatable")
    flags.add_config_flags(parser)


def run_command(options: argparse.Namespace, args: flags.ConfigArgs) -> None:
    from sketchax.sweeps import read_sweep, run_sweep

    sweep = read_sweep(args, vars(options))
    config_name = Path(options.sweep_file or args.files[0]).stem
    output_directory = options.output_dir or create_default_output_name(f"{config_name}-sweep")
    run_sweep(sweep, resolve_run_directory(output_directory), options.dry_run)
