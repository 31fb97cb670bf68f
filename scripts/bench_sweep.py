"""Times 12 short trials of the main config as one sweep and as 12 commands, both with a warm compilation cache.

Further arguments, such as --gin.DATA=corpus.txt, are passed to every command.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

from processes import time_sketchax_command

LEARNING_RATES = [0.0025, 0.005, 0.01, 0.02]
SEEDS = [0, 1, 2]


def read_metrics_bytes(run_directory: Path) -> bytes:
    return (run_directory / "metrics.jsonl").read_bytes()


def compare_sweeps(options: argparse.Namespace, common_flags: list[str], scratch: Path) -> None:
    """Prints the time of the separate commands and of each sweep. It exits if a trial's metrics differ."""
    rates = LEARNING_RATES[: options.rates]
    seeds = SEEDS[: options.seeds]
    time_sketchax_command(["train", *common_flags, f"--output_dir={scratch / 'warm-up'}"])

    separate_seconds = 0.0
    train_seconds = 0.0
    expected_metrics = {}
    for rate, seed in itertools.product(rates, seeds):
        run_directory = scratch / f"LEARNING_RATE={rate}-SEED={seed}"
        flags = [f"--gin.LEARNING_RATE={rate}", f"--gin.SEED={seed}", f"--output_dir={run_directory}"]
        separate_seconds += time_sketchax_command(["train", *common_flags, *flags])
        train_seconds += json.loads((run_directory / "summary.json").read_text())["train_seconds"]
        expected_metrics[run_directory.name] = read_metrics_bytes(run_directory)
    print(f"{len(expected_metrics)} trials of {options.steps} steps. Their steps alone took {train_seconds:.1f} s.\n")
    print("| method | seconds | speedup |\n|---|---|---|")
    print(f"| separate commands | {separate_seconds:.1f} | 1 |", flush=True)

    for workers in options.workers:
        sweep_directory = scratch / f"sweep-{workers}"
        flags = [f"--grid=LEARNING_RATE={rates}", f"--grid=SEED={seeds}", f"--output_dir={sweep_directory}"]
        if workers != "default":
            flags.append(f"--workers={workers}")
        sweep_seconds = time_sketchax_command(["sweep", *common_flags, *flags])
        mismatches = [
            name
            for name, expected in expected_metrics.items()
            if read_metrics_bytes(sweep_directory / name) != expected
        ]
        if mismatches:
            sys.exit(f"These trials differ from their separate runs: {', '.join(mismatches)}")
        speedup = separate_seconds / sweep_seconds
        print(f"| sweep, workers: {workers} | {sweep_seconds:.1f} | {speedup:.2f} |", flush=True)
    print("\nEach trial's metrics.jsonl is byte-identical to that of its separate run.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--workers", nargs="+", default=["default"], help="the sweeps to time, such as: default 1")
    parser.add_argument("--rates", type=int, default=len(LEARNING_RATES), help="the number of learning rates")
    parser.add_argument("--seeds", type=int, default=len(SEEDS), help="the number of seeds")
    options, extra_flags = parser.parse_known_args()
    common_flags = [
        "--gin_file=configs/sm3_transformer.gin",
        "--gin.LanguageModel.sample_length=0",  # A trial generates no final sample, so the separate runs skip it too.
        f"--gin.STEPS={options.steps}",
        *extra_flags,
    ]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SKETCHAX_CACHE"] = str(Path(scratch, "cache"))
        compare_sweeps(options, common_flags, Path(scratch))


if __name__ == "__main__":
    main()
