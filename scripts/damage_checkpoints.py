"""Corrupts a copy of a run's latest checkpoint at random, and counts how often the reader detects it.

    python scripts/damage_checkpoints.py RUN [--trials 100] [--seed 0]

Each trial flips one bit or truncates one file. Half of the trials choose the file in proportion to its size, and half
uniformly. The exit status is 1 if any corruption was missed.
"""

import argparse
import collections
import hashlib
import random
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from sketchax.checkpoint import Checkpoints, CorruptCheckpointError
from sketchax.errors import RunError, UserError, check_integer


def count_damage_outcomes(run_directory: Path, trials: int, seed: int) -> collections.Counter[str]:
    """Corrupts and reads a copy of a checkpoint repeatedly.

    Args:
        run_directory: A local run, which is not modified.
        trials: The number of corruptions.
        seed: The seed of the corruptions.

    Returns:
        The number of trials that were "caught" (the error named the file), "harmless" (the same content was read)
        and "missed".
    """
    check_integer("--trials", trials, minimum=1)
    checkpoints = Checkpoints(run_directory)
    checkpoints.info()  # Raises if the run has no checkpoint.
    step = checkpoints.latest_step
    assert step is not None
    rng = random.Random(seed)
    counts = collections.Counter(caught=0, harmless=0, missed=0)
    with tempfile.TemporaryDirectory() as run_copy:
        step_directory = shutil.copytree(checkpoints.get_path(step), Path(run_copy, "checkpoints", str(step)))
        expected = _read_content(run_copy, step)
        files = sorted(path for path in step_directory.rglob("*") if path.is_file() and path.stat().st_size)
        sizes = [path.stat().st_size for path in files]
        for trial in range(trials):
            (path,) = rng.choices(files, weights=sizes if trial % 2 else None)
            file_name = str(path.relative_to(step_directory))
            original = path.read_bytes()
            offset = rng.randrange(len(original))
            if trial % 4 < 2:
                corruption = "flipped"
                flipped_byte = original[offset] ^ (1 << rng.randrange(8))
                path.write_bytes(original[:offset] + bytes([flipped_byte]) + original[offset + 1 :])
            else:
                corruption = "truncated"
                path.write_bytes(original[:offset])
            outcome = _classify_read(run_copy, step, expected, file_name)
            if outcome == "missed":
                print(f"Missed: {file_name} {corruption} at byte {offset}")
            counts[outcome] += 1
            path.write_bytes(original)
    return counts


def _classify_read(run_directory: str, step: int, expected: Any, corrupt_file_name: str) -> str:
    try:
        content = _read_content(run_directory, step)
    except CorruptCheckpointError as error:
        return "caught" if error.fault.startswith(f"{corrupt_file_name} ") else "missed"
    except (RunError, UserError):  # A run would stop on this error, instead of falling back to an older checkpoint.
        return "missed"
    return "harmless" if content == expected else "missed"


def _read_content(run_directory: str, step: int) -> Any:
    """Returns the checkpoint's metadata, and a digest of each array."""
    checkpoint = Checkpoints(run_directory).verify(step)
    names = [name for name, leaf in checkpoint.leaves.items() if leaf.nbytes]
    digests = [hashlib.sha256(checkpoint.read(name).tobytes()).digest() for name in names]
    return checkpoint.info, checkpoint.leaves, digests


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a local run directory, which is not modified")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        counts = count_damage_outcomes(options.run, options.trials, options.seed)
    except (UserError, RunError) as error:
        parser.error(str(error))
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return 1 if counts["missed"] else 0


if __name__ == "__main__":
    sys.exit(main())
