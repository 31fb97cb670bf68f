"""`sketchax train`."""

import argparse
from pathlib import Path

from sketchax import hosts
from sketchax.cli._output_directory import create_default_output_name
from sketchax.config import flags
from sketchax.errors import UserError, check_integer
from sketchax.storage import resolve_run_directory
from sketchax.utils import extras


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output_dir", metavar="DIR", help="the run directory (default: a new one in runs/)")
    parser.add_argument(
        "--profile", metavar="STEPS", type=int, nargs="?", const=5, default=0, help="profile a few steps (default: 5)"
    )
    parser.add_argument("--wandb_project", metavar="[ENTITY/]PROJECT", help="also log to Weights & Biases")
    group = parser.add_argument_group("several hosts", "Run the same command on each. See docs/pods.md.")
    group.add_argument("--distributed", action="store_true", help="join a TPU pod or a Slurm job, which JAX detects")
    group.add_argument("--coordinator_address", metavar="HOST:PORT", help="manual setup: where process 0 listens")
    group.add_argument("--process_count", metavar="N", type=int, help="manual setup: the number of processes")
    group.add_argument("--process_index", metavar="I", type=int, help="manual setup: this one's index, from 0")
    flags.add_config_flags(parser)


def run_command(options: argparse.Namespace, args: flags.ConfigArgs) -> None:
    check_integer("--profile", options.profile, minimum=0, maximum=1000)
    if options.wandb_project:
        extras.import_optional("wandb")
    cluster = hosts.Cluster(options.coordinator_address, options.process_count, options.process_index)
    if options.distributed and cluster.address:
        raise UserError("Give either --distributed, which detects the addresses, or --coordinator_address.")
    is_distributed = options.distributed or cluster.address is not None
    with hosts.join_cluster(cluster if is_distributed else None):
        from sketchax.training.experiment import load_experiment
        from sketchax.training.run import run_experiment

        built = load_experiment(args)
        # Every process takes part in this broadcast, even one whose flags differ.
        default_name = hosts.run_on_primary_host(lambda: create_default_output_name(Path(args.files[0]).stem))
        directory = resolve_run_directory(default_name if options.output_dir is None else options.output_dir)
        run_experiment(built, directory, profile_steps=options.profile, wandb_project=options.wandb_project)
