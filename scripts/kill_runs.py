"""Kills a tiny run at random times, restarts it each time, and compares its final state with an uninterrupted run's.

The run has dropout, bfloat16 weights and int8 momentum. Once it has finished, the next kills go to a new run.
"""

import argparse
import collections
import json
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from processes import TINY_TEXT, Launch, format_flags, read_metrics, read_stored_arrays

STEPS = 60
SETTINGS = TINY_TEXT | {
    "STEPS": STEPS,
    "BATCH_SIZE": 8,
    "LOG_EVERY": 2,
    "CHECKPOINT_EVERY": 5,
    "EVAL_EVERY": 15,
    "Transformer.dropout": 0.1,
    "Transformer.weight_dtype": "bfloat16",
    "SM3.momentum_dtype": "int8",
    "Experiment.eval_examples": 16,
}
# The phases of a run in which consecutive launches are killed.
PHASES = ("saving", "start-up", "stopping", "training", "saving", "training", "finishing")
TIMING_KEYS = ("train_seconds", "tokens_per_second", "mfu")


def read_final_state(run_directory: Path) -> dict[str, Any]:
    """Returns everything that must not depend on the kills: the last checkpoint, the metrics and the summary."""
    summary = json.loads((run_directory / "summary.json").read_text())
    summary |= dict.fromkeys(TIMING_KEYS)
    metrics = (run_directory / "metrics.jsonl").read_bytes()
    return read_stored_arrays(run_directory, STEPS) | {"metrics": metrics, "summary": summary}


def list_partial_checkpoints(run_directory: Path) -> list[Path]:
    """Returns the temporary directories of the saves that have not been committed."""
    return list(run_directory.glob("checkpoints/*-tmp"))


def stat_partial_checkpoints(run_directory: Path) -> set[tuple[Path, int]]:
    """Returns `list_partial_checkpoints` with each one's change time. No process may be writing to the run."""
    return {(path, path.stat().st_ctime_ns) for path in list_partial_checkpoints(run_directory)}


def count_event_files(run_directory: Path) -> int:
    """Returns the number of TensorBoard files. Each launch adds one, after it has truncated metrics.jsonl."""
    return len(list(run_directory.glob("tensorboard/*")))


def kill_in_phase(launch: Launch, run_directory: Path, phase: str, startup_seconds: float, rng: random.Random) -> float:
    """Kills a run that has just been launched, at a random time in one phase.

    Args:
        launch: The run's process.
        run_directory: Its output directory.
        phase: One of `PHASES`.
        startup_seconds: The most recently measured duration of start-up.
        rng: The source of the random times.

    Returns:
        `startup_seconds`, measured again if this launch got past start-up.
    """
    start_time = time.monotonic()
    saved_steps = [int(path.name) for path in run_directory.glob("checkpoints/*") if path.name.isdecimal()]
    target_step = min(max(saved_steps, default=0) + rng.randint(1, 15), STEPS)
    event_file_count = count_event_files(run_directory)
    if phase == "start-up":
        time.sleep(rng.uniform(0, startup_seconds))
        launch.send_signal(signal.SIGKILL)
        return startup_seconds

    launch.wait_until(lambda: count_event_files(run_directory) > event_file_count)
    startup_seconds = time.monotonic() - start_time
    if phase == "finishing":
        launch.wait_until((run_directory / "checkpoints" / str(STEPS)).exists)
        max_delay_seconds = 0.01
    else:
        launch.wait_until(lambda: any(line["step"] >= target_step - 2 for line in read_metrics(run_directory)))
        max_delay_seconds = 0.05
    if phase == "saving":
        launch.wait_until(lambda: list_partial_checkpoints(run_directory))
    elif phase == "stopping":
        launch.send_signal(signal.SIGTERM)
    time.sleep(rng.uniform(0, max_delay_seconds))
    launch.send_signal(signal.SIGKILL)
    return startup_seconds


def run_with_kills(
    kills: int, seed: int, scratch: Path, data: Path | None = None
) -> tuple[collections.Counter[str], list[str]]:
    """Kills and restarts runs, and compares each finished run with an uninterrupted one.

    Args:
        kills: The total number of kills.
        seed: The seed of the kill times.
        scratch: The directory for the runs.
        data: The corpus. None is the config's default.

    Returns:
        `(counts, mismatches)`: the counts of "runs", "launches", "kills", "interrupted saves" and the kills in each
        phase, and the name of each part of a final state that differed.
    """
    rng = random.Random(seed)
    flags = format_flags(SETTINGS | {"DATA": data}, "sm3_transformer")

    def launch_run(run_directory: Path) -> Launch:
        return Launch([[*flags, f"--output_dir={run_directory}"]], scratch, optimized=True)

    launch_run(scratch / "uninterrupted").wait_for_success()
    expected = read_final_state(scratch / "uninterrupted")

    counts = collections.Counter[str]()
    mismatches = []
    startup_seconds = 0.0
    while counts["kills"] < kills:
        run_directory = scratch / f"run-{counts['runs']}"
        phase = PHASES[counts["launches"] % len(PHASES)]
        stale_checkpoints = stat_partial_checkpoints(run_directory)
        with launch_run(run_directory) as launch:
            startup_seconds = kill_in_phase(launch, run_directory, phase, startup_seconds, rng)
            (status,) = launch.wait_for_exit()
        counts["launches"] += 1
        if status == -signal.SIGKILL:
            counts.update(["kills", phase])
            if stat_partial_checkpoints(run_directory) - stale_checkpoints:
                counts["interrupted saves"] += 1
        elif status not in (0, 128 + signal.SIGTERM):
            raise RuntimeError(f"Exit status {status}\n{launch.read_output()}")

        has_finished = status == 0 or (run_directory / "checkpoints" / str(STEPS)).exists()
        if has_finished or counts["kills"] == kills:
            launch_run(run_directory).wait_for_success()
            actual = read_final_state(run_directory)
            for name in expected | actual:
                if actual.get(name) != expected.get(name):
                    mismatches.append(f"{run_directory.name}: {name}")
            counts["runs"] += 1
    return counts, mismatches


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        counts, mismatches = run_with_kills(options.kills, options.seed, Path(scratch))
    phase_counts = ", ".join(f"{counts[phase]} during {phase}" for phase in dict.fromkeys(PHASES))
    print(f"{counts['kills']} kills of {counts['runs']} runs: {phase_counts}.")
    print(f"{counts['interrupted saves']} of them interrupted a save.")
    if mismatches:
        print("Differences from the uninterrupted run:", *mismatches, sep="\n")
        return 1
    print("Every run's final state is bit-identical to the uninterrupted run's.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
