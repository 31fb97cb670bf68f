"""Times `sketchax report` on synthetic runs: python scripts/bench_report.py [--runs=500] [--keep=DIR]."""

import argparse
import itertools
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

OPTIMIZERS = ("SM3", "Adam", "Muon", "Adafactor", "AdaGrad", "SMORMS3", "AdaDelta", "VSGD", "Momentum")
WEIGHT_NAMES = ("attention/qkv", "attention/out", "mlp/up", "mlp/down")
PARAMETER_COUNT = 900_000
LAYER_COUNT = 4
RATE_COUNT = 5
SEED_COUNT = 3
LOG_EVERY = 10


def write_trial(directory: Path, variant: int, rate_index: int, seed: int, steps: int) -> None:
    """Writes one trial of a synthetic sweep, whose final loss is a parabola in the logarithm of the learning rate.

    Args:
        directory: The trial's directory, which must not exist.
        variant: Selects the optimizer and the weight decay.
        rate_index: Selects the learning rate, in steps of √10.
        seed: The trial's SEED.
        steps: The trial's number of steps.
    """
    decay_index, optimizer_index = divmod(variant, len(OPTIMIZERS))
    optimizer = OPTIMIZERS[optimizer_index]
    weight_decay = decay_index / 100
    log_rate = rate_index / 2 - 2.5 - optimizer_index % 3 / 2
    rate = float(f"{10**log_rate:.1g}")
    best_rate_index = 4.2 if optimizer == "AdaDelta" else 2.2  # One optimizer's best rate is outside the grid.
    best_loss = 1.6 + 0.04 * (optimizer_index * 4 % 9) + weight_decay
    final_loss = best_loss + 0.05 * (rate_index - best_rate_index) ** 2 + 0.01 * seed
    diverges = rate_index == RATE_COUNT - 1 and optimizer_index % 4 == 0
    last_step = steps // 4 if diverges else steps

    rng = random.Random(f"{variant} {rate_index} {seed}")
    metrics = []
    timings = []
    for step in range(LOG_EVERY, last_step + 1, LOG_EVERY):
        loss = final_loss + 2.5 * math.exp(-6 * step / steps)
        line = {"step": step, "train/loss": loss + rng.gauss(0, 0.03), "optimizer/grad_norm": rng.random()}
        is_eval_step = step % (steps // 12) < LOG_EVERY
        if is_eval_step:
            line |= {"eval/loss": loss + rng.gauss(0, 0.004), "eval/accuracy": math.exp(-loss / 2)}
            timings.append({"step": step, "train_seconds": step * (0.05 + 0.004 * optimizer_index)})
            if optimizer == "SM3":
                line |= generate_sketch_metrics(rng)
        metrics.append(line)

    settings = {"overlay": optimizer.lower(), "WEIGHT_DECAY": weight_decay, "LEARNING_RATE": rate, "SEED": seed}
    macro_by_parameter = {
        f"{optimizer}.learning_rate": "LEARNING_RATE",
        f"{optimizer}.weight_decay": "WEIGHT_DECAY",
        "Experiment.seed": "SEED",
    }
    bindings = {
        "Experiment.task": "@LanguageModel()",
        "LanguageModel.data": "@Text()",
        "Text.source": "'corpus.txt'",
        **{f"Transformer.option_{index}": "1" for index in range(50)},
        "Experiment.optimizer": f"@{optimizer}()",
        **{parameter: repr(settings[macro]) for parameter, macro in macro_by_parameter.items()},
    }
    state_bytes = PARAMETER_COUNT * (4 + optimizer_index * 5 % 9)
    sizes = {
        "parameters": PARAMETER_COUNT,
        "state_bytes": state_bytes,
        "peak_bytes": state_bytes + 30 * PARAMETER_COUNT,
    }
    run = {"bindings": bindings, "optimizer": optimizer, "learning_rate": rate, "seed": seed, "steps": steps}
    trial: dict[str, Any] = {"status": "done", "error": None, "settings": settings, "variant": None}

    directory.mkdir(parents=True)
    if diverges:
        trial |= {"status": "diverged", "error": f"The loss is not finite at step {last_step}."}
    else:
        test_metrics = {"test/loss": loss + rng.gauss(0.03, 0.005)}
        write_record(directory / "summary.json", metrics[-1] | timings[-1] | sizes | test_metrics)
    write_record(directory / "run.json", run | sizes)
    write_record(directory / "trial.json", trial)
    write_json_lines(directory / "metrics.jsonl", metrics)
    write_json_lines(directory / "timing.jsonl", timings)
    config_lines = [f"{parameter} = %{macro}\n" for parameter, macro in macro_by_parameter.items()]
    (directory / "config.gin").write_text("".join(config_lines))


def generate_sketch_metrics(rng: random.Random) -> dict[str, float]:
    """Returns synthetic SM3 diagnostics for the embedding, and for each weight of each layer."""
    metrics = {"sketch/embedding": 30 + rng.random()}
    for (weight_index, name), layer in itertools.product(enumerate(WEIGHT_NAMES), range(LAYER_COUNT)):
        metrics[f"sketch/blocks/{name}/{layer}"] = 1.5 + weight_index * (layer + 1) + rng.random()
    return metrics


def write_record(path: Path, record: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": 1} | record))


def write_json_lines(path: Path, lines: list[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500, help="5 learning rates × 3 seeds for each variant")
    parser.add_argument("--steps", type=int, default=1200, help="a multiple of 120; every tenth step is logged")
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep the runs and the report")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sweep_directory = options.keep or Path(scratch)
        for index in range(options.runs):
            cell_index, seed = divmod(index, SEED_COUNT)
            variant, rate_index = divmod(cell_index, RATE_COUNT)
            write_trial(sweep_directory / f"trial-{index:03d}", variant, rate_index, seed, options.steps)
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "sketchax", "report", str(sweep_directory)], check=True)
        seconds = time.perf_counter() - start_time
        page_bytes = (sweep_directory / "report.html").stat().st_size
    print(f"{options.runs} runs of {options.steps} steps: {seconds:.2f} s, and a page of {page_bytes / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
