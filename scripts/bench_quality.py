"""Compares final metrics: vSGD against tuned SGD on MNIST, and low-precision storage against float32 on a text."""

import argparse
import statistics
from collections.abc import Iterator

import trial
from measure import print_table

from sketchax.cpu.allocator import keep_freed_memory

MAIN_CONFIG = ["configs/sm3_transformer.gin"]
VSGD_CONFIG = ["configs/vsgd_mlp.gin"]
SGD_CONFIG = [*VSGD_CONFIG, "configs/optimizers/momentum.gin"]
SGD_LEARNING_RATES = (0.03, 0.1, 0.3, 1.0, 3.0)
MNIST_HIDDEN_SIZES = {"softmax regression": [], "784-120-10": [120]}
STORAGE_SETTINGS: dict[str, dict[str, object]] = {
    "float32": {},  # The first is the baseline of the others.
    "int8 momentum": {"SM3.momentum_dtype": "int8"},
    "bfloat16 weights": {"Transformer.weight_dtype": "bfloat16"},
}
SEEDS = (0, 1, 2)


def compute_error_rate(files: list[str], settings: trial.Settings, seed: int) -> float:
    return 1 - trial.run_trial(files, {**settings, "SEED": seed}).accuracy


def summarize_error_rates(files: list[str], settings: trial.Settings) -> str:
    """Returns the mean and the range of the error rate over `SEEDS`."""
    error_rates = [compute_error_rate(files, settings, seed) for seed in SEEDS]
    return f"{statistics.mean(error_rates):.2%} ({min(error_rates):.2%} to {max(error_rates):.2%})"


def generate_mnist_rows(data_directory: str) -> Iterator[list[str]]:
    for name, hidden_sizes in MNIST_HIDDEN_SIZES.items():
        settings: dict[str, object] = {"DATA": data_directory, "MLP.hidden": hidden_sizes}
        sgd_settings = settings | {"Momentum.momentum": 0, "Momentum.weight_decay": 1e-4}
        error_by_rate = {
            rate: compute_error_rate(SGD_CONFIG, sgd_settings | {"LEARNING_RATE": rate}, seed=0)
            for rate in SGD_LEARNING_RATES
        }
        best_rate = min(error_by_rate, key=error_by_rate.__getitem__)
        vsgd_summary = summarize_error_rates(VSGD_CONFIG, settings)
        sgd_summary = summarize_error_rates(SGD_CONFIG, sgd_settings | {"LEARNING_RATE": best_rate})
        yield [name, vsgd_summary, sgd_summary, str(best_rate)]


def generate_storage_rows(corpus: str, steps: int) -> Iterator[list[str]]:
    mean_losses: dict[str, float] = {}
    for name, storage_settings in STORAGE_SETTINGS.items():
        settings = storage_settings | {"DATA": corpus, "STEPS": steps}
        losses = [trial.run_trial(MAIN_CONFIG, settings | {"SEED": seed}).loss for seed in SEEDS]
        mean_losses[name] = statistics.mean(losses)
        relative_change = mean_losses[name] / mean_losses["float32"] - 1
        yield [name, ", ".join(f"{loss:.4f}" for loss in losses), f"{relative_change:+.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", metavar="DIRECTORY", help="the directory of MNIST's IDX files")
    parser.add_argument("--text", metavar="FILE", help="a corpus for the main config")
    parser.add_argument("--steps", type=int, default=300, help="the steps of each run on --text")
    options = parser.parse_args()
    keep_freed_memory()
    if options.mnist:
        print_table(["model", "vSGD's test error", "SGD's", "SGD's best rate"], generate_mnist_rows(options.mnist))
    if options.text:
        headers = ["storage", "eval loss by seed", "mean against float32"]
        print_table(headers, generate_storage_rows(options.text, options.steps))


if __name__ == "__main__":
    main()
