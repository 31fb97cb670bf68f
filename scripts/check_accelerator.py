"""Runs the checks and benchmarks that need an accelerator, most important first, and writes their output to one file.

python scripts/check_accelerator.py [PART...]

Each part has a time limit of at most 8 minutes. What it has printed by then is kept.
"""

import argparse
import importlib.metadata
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
MAX_MINUTES = 8
WORKER_COUNT = min(12, os.cpu_count() or 1)
PYTEST = ["-m", "pytest", "-q", "--tb=line", f"-n{WORKER_COUNT}", "-m", "not cuda"]
# The shipped configs that need no download and no data of the user's.
CONFIGS = [
    "sm3_transformer",
    "fast_transformer",
    "adamw_transformer",
    "lean_transformer_336m",
    "sm3_masked_lm",
    "sm3_translation",
    "adagrad_embeddings",
    "vsgd_mlp",
]


class Part(NamedTuple):
    """Python commands, which run at the same time if they `share_device`, and else in order."""

    commands: list[list[str]]
    share_device: bool = False


def list_parts(run_directory: str) -> dict[str, Part]:
    """Returns the parts by name, most important first. Training runs write under `run_directory`."""
    trainings = [
        ["train.py", f"--gin_file=configs/{name}.gin", "--gin.STEPS=50", f"--output_dir={run_directory}/{name}"]
        for name in CONFIGS
    ]
    return {
        "configs": Part(trainings, share_device=True),
        "kernels": Part([[*PYTEST, "-k", "real_kernel or mosaic", "tests"]], share_device=True),
        "gpt": Part([["scripts/bench_step.py", "gpt"]], share_device=True),
        "llama": Part([["scripts/bench_step.py", "llama"]], share_device=True),
        "llama_large_batch": Part([["scripts/bench_step.py", "llama_large_batch"]], share_device=True),
        "updates": Part([["scripts/bench_device.py", "limits", "bandwidth", "attention"]]),
        "repeat": Part([["scripts/bench_step.py", "repeat"]]),
        "memory": Part([["scripts/bench_device.py", "start"], ["scripts/bench_device.py", "largest"]]),
        "tests": Part([[*PYTEST, "tests/optimizers", "tests/models", "tests/step"]], share_device=True),
        "optimizers": Part([["scripts/bench_optimizers.py"], ["scripts/bench_device.py", "training"]]),
        "scaling": Part([["scripts/bench_scaling.py", "decoding", "serializers", "models", "trees"]]),
    }


def run_command(command: list[str], deadline: float, share_device: bool) -> tuple[str, bool]:
    """Runs `command` until `deadline` on the monotonic clock. Returns its output, and whether it succeeded."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    environment["XLA_CLIENT_MEM_FRACTION"] = "0.95"
    if share_device:
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    seconds = max(1, deadline - time.monotonic())
    limited = ["timeout", "--signal=KILL", f"{seconds:.1f}", sys.executable, *command]  # It kills child processes too.
    process = subprocess.run(limited, cwd=ROOT, env=environment, capture_output=True, text=True)
    output = process.stdout
    if command[0] == "train.py":
        output = f"{command[1]}: {' '.join(output.splitlines()[-3:])}\n"
    if process.returncode in (-9, 137):
        output += "\n**Timed out.**\n"
    elif process.returncode:
        output += f"\n**Failed.**\n\n```\n{process.stderr[-1500:]}\n```\n"
    return output, process.returncode == 0


def run_part(part: Part, minutes: float) -> tuple[str, bool]:
    """Runs the commands of `part` within `minutes`. Returns their output, and whether all succeeded."""
    deadline = time.monotonic() + 60 * minutes
    with ThreadPoolExecutor(WORKER_COUNT if part.share_device else 1) as pool:
        results = list(pool.map(lambda command: run_command(command, deadline, part.share_device), part.commands))
    return "".join(output for output, _ in results), all(succeeded for _, succeeded in results)


def main() -> int:
    names = list(list_parts(""))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=names, metavar="|".join(names))
    parser.add_argument("--minutes", type=float, default=MAX_MINUTES, help="the time limit of each part")
    parser.add_argument("--output", type=Path, default=Path("accelerator.md"))
    options = parser.parse_args()
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "flax", "optax"))
    failure_count = 0
    with options.output.open("w", encoding="utf-8") as file, tempfile.TemporaryDirectory() as run_directory:
        file.write(f"# Accelerator check\n\nPython {sys.version.split()[0]}, {', '.join(versions)}\n")
        for name in options.parts or names:
            output, succeeded = run_part(list_parts(run_directory)[name], options.minutes)
            failure_count += not succeeded
            for stream in (file, sys.stdout):
                print(f"\n## {name}\n{output}", file=stream, flush=True)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
