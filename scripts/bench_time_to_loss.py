"""Measures how much sooner a recipe reaches a tuned baseline's final loss, on the same model and data.

Each run decays its learning rate until its last step, so only final losses are comparable. The recipe has reached the
baseline if its mean loss over the seeds is no higher; otherwise, increase --steps. A run's time is its number of steps
times the time of one step. The configs' steps are timed in interleaved rounds, because a machine's speed drifts over
minutes. To use a sweep's best trial as a config, pass its config.gin.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

import trial
from measure import measure_median_seconds, print_table

from sketchax.cpu.allocator import keep_freed_memory
from sketchax.storage import enable_compilation_cache

# The fast recipe with float32 momentum on every hidden matrix, and the hyperparameters tuned for that.
FLOAT32_MOMENTUM = {
    "Muon.momentum_dtype": "float32",
    "int4/Muon.momentum_dtype": "float32",
    "embedding/SM3.momentum_dtype": "float32",
    "Muon.momentum": 0.8,
    "none/Muon.momentum": 0.8,
    "Muon.gradient_weight": 1.9,
    "Muon.whitening": 0.0,
    "none/Muon.learning_rate": "%LEARNING_RATE",
}
HEADERS = ["corpus", "config", "steps", "final loss (by seed)", "seconds", "speedup", "state bytes"]


def generate_rows(corpus: str, options: argparse.Namespace) -> Iterator[list[str]]:
    """Yields a row for the baseline, and then one for each variant of the recipe."""
    baseline_settings: dict[str, object] = {"DATA": corpus}
    for setting in options.set:
        name, value = setting.split("=", 1)
        baseline_settings[name] = value
    recipe_settings = dict(baseline_settings)
    if options.steps:
        recipe_settings["STEPS"] = options.steps
    configs = {
        options.baseline: ([options.baseline], baseline_settings),
        options.recipe: ([options.recipe], recipe_settings),
    }
    if options.float32:
        configs["the same with float32 momentum"] = ([options.recipe], recipe_settings | FLOAT32_MOMENTUM)

    steppers = {}
    for name, (files, settings) in configs.items():
        steppers[name] = trial.create_stepper(trial.load_experiment(files, settings).create_trainer())
    step_seconds = measure_median_seconds(steppers, 31)

    mean_losses = {}
    run_seconds = {}
    for name, (files, settings) in configs.items():
        results = [trial.run_trial(files, settings | {"SEED": seed}) for seed in range(options.seeds)]
        mean_losses[name] = statistics.mean(result.loss for result in results)
        run_seconds[name] = results[0].steps * step_seconds[name]
        if mean_losses[name] <= mean_losses[options.baseline]:
            speedup = f"{run_seconds[options.baseline] / run_seconds[name]:.2f}"
        else:
            speedup = "not reached"
        losses_by_seed = ", ".join(f"{result.loss:.4f}" for result in results)
        yield [
            Path(corpus.partition("?")[0]).name,
            name,
            str(results[0].steps),
            f"{mean_losses[name]:.4f} ({losses_by_seed})",
            f"{run_seconds[name]:.1f}",
            speedup,
            f"{results[0].state_bytes_per_parameter:.3f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", help="each a file, a directory or a quoted glob")
    parser.add_argument("--recipe", default="configs/fast_transformer.gin")
    parser.add_argument("--baseline", default="configs/adamw_transformer.gin")
    parser.add_argument("--steps", type=int, help="overrides the recipe's STEPS")
    parser.add_argument("--set", nargs="*", default=[], metavar="NAME=VALUE", help="settings for both configs")
    parser.add_argument("--float32", action="store_true", help="also run the fast recipe with float32 momentum")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    keep_freed_memory()
    enable_compilation_cache()
    print_table(HEADERS, (row for corpus in options.corpora for row in generate_rows(corpus, options)))


if __name__ == "__main__":
    main()
