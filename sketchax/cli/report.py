"""`sketchax report`."""

import argparse

from sketchax.config import flags
from sketchax.utils import extras


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", metavar="DIR", nargs="+", help="a run directory, or any directory above one")
    parser.add_argument("--output_dir", metavar="D", help="default: the one DIR given, or else the working directory")
    parser.add_argument("--metric", default="eval/loss", help="the validation metric that selects (%(default)s)")
    parser.add_argument("--baseline", metavar="VARIANT", help="compare the others with this one (default: the best)")
    parser.add_argument("--picture", metavar="F.png", help="also save one figure, as PNG, SVG or PDF")
    parser.add_argument("--figure", default="headline", help="that figure: headline (default), state or peak")


def run_command(options: argparse.Namespace, args: flags.ConfigArgs) -> None:
    extras.require_extra("report")
    from sketchax.report import write_report

    output_directory = options.output_dir
    if not output_directory:
        output_directory = options.directories[0] if len(options.directories) == 1 else "."
    table = write_report(
        options.directories, output_directory, options.metric, options.picture, options.baseline, options.figure
    )
    print(f"{table}\n\nWrote results.csv and report.html in {output_directory}")
