"""`sketchax plan`."""

import argparse
from pathlib import Path

from sketchax.config import flags
from sketchax.errors import check_integer
from sketchax.utils.accelerators import GPUS


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--optimizers", metavar="A,B", default="", help="overlays to compare, such as adam,adafactor")
    parser.add_argument(
        "--target",
        help=f"compile for a GPU ({', '.join(GPUS)}) or a TPU topology (such as v5e:4x4), with or without one here",
    )
    parser.add_argument("--hlo", metavar="FILE", type=Path, help="write the compiled step's text")
    parser.add_argument(
        "--kernels", metavar="N", type=int, nargs="?", const=20, default=0, help="list a GPU's N slowest kernels"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    flags.add_config_flags(parser)


def run_command(options: argparse.Namespace, args: flags.ConfigArgs) -> None:
    import jax

    from sketchax.training.planning import create_report

    check_integer("--kernels", options.kernels, minimum=0)
    if options.target:
        jax.config.update("jax_platforms", "cpu")  # Does not occupy this machine's accelerators.
        jax.config.update("jax_enable_compilation_cache", False)  # These programs cannot be loaded.
    overlays = options.optimizers.replace(",", " ").split()
    print(create_report(args, overlays, options.json, options.target, options.hlo, options.kernels))
