"""Fine-tunes a chat model to translate, with the shipped recipe, AdamW, Adafactor and LoRA, each at a tuned rate.

    python scripts/bench_finetune.py MULTI30K_DIRECTORY RESULTS_DIRECTORY

The learning rate is searched by factors of 2 until the best on the validation pairs is bracketed. The reported loss is
on the test pairs. Losses are cached as they are computed, so the same command resumes after an interruption. Steps are
always timed again.
"""

import argparse
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import trial
from measure import print_table, time_call

from sketchax.cpu.allocator import keep_freed_memory
from sketchax.data.sources.files import read_lines
from sketchax.planning.memory import get_peak_bytes
from sketchax.storage import enable_compilation_cache, resolve_run_directory, write_atomically


class Recipe(NamedTuple):
    """The gin files and settings of a fine-tuning method, and the learning rate at which its search starts."""

    files: list[str]
    settings: dict[str, object]
    initial_rate: float


CONFIG = "configs/sm3_finetune_smollm2.gin"
ADAMW_SETTINGS: dict[str, object] = {
    "Experiment.optimizer": "@optax.adamw()",
    "optax.adamw.learning_rate": "%LEARNING_RATE",
    "Transformer.weight_dtype": "float32",
}
RECIPES = {
    "AdamW": Recipe([CONFIG], ADAMW_SETTINGS, 1e-4),  # The first is the baseline of the others.
    "ours": Recipe([CONFIG], {}, 8e-4),
    "Adafactor": Recipe([CONFIG, "configs/optimizers/adafactor.gin"], {}, 2e-3),
    "LoRA": Recipe([CONFIG, "configs/lora.gin"], {}, 4e-3),
}
SPLIT_BY_FILE_STEM = {"train": "train", "val": "validation", "test_2016_flickr": "test"}
HEADERS = ["recipe", "rate", "test loss", "improvement ÷ AdamW's", "compiled peak", "peak ÷ AdamW's", "seconds a step"]


def write_conversations(multi30k_directory: Path, output_directory: Path) -> None:
    """Converts each split of Multi30k to a JSON Lines file of conversations."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for stem, split in SPLIT_BY_FILE_STEM.items():
        english_lines = read_lines(next(multi30k_directory.glob(f"{stem}.en*")))
        german_lines = read_lines(next(multi30k_directory.glob(f"{stem}.de*")))
        with (output_directory / f"{split}.jsonl").open("w") as file:
            for english, german in zip(english_lines, german_lines, strict=True):
                if english:
                    row = {"system": "Translate into German.", "prompt": english, "completion": german}
                    file.write(json.dumps(row) + "\n")


def compute_losses(
    cache_path: Path, files: list[str], settings: trial.Settings, rate: float, train: bool = True
) -> dict[str, float]:
    """Fine-tunes at one learning rate, unless the result is cached.

    Args:
        cache_path: The JSON file of earlier results.
        files: The gin files.
        settings: Their settings.
        rate: The learning rate.
        train: If False, the pretrained model is evaluated.

    Returns:
        The loss on the "eval" and "test" splits.
    """
    config = trial.load_config(files, {**settings, "LEARNING_RATE": rate})
    cache = json.loads(cache_path.read_text()) if cache_path.exists() else {}
    key = json.dumps([config.bindings, train], sort_keys=True)
    if key not in cache:
        run = config.value
        trainer = run.create_trainer()
        state = trial.train_steps(trainer, run.seed, run.steps if train else 0)
        cache[key] = {
            split: trainer.evaluate(state.weights, run.eval_examples, split)["loss"] for split in ("eval", "test")
        }
        write_atomically(resolve_run_directory(cache_path), json.dumps(cache, indent=1))
    return cache[key]


def measure_step(files: list[str], settings: trial.Settings) -> tuple[int, float]:
    """Returns the compiled peak bytes and the seconds of a training step."""
    trainer = trial.load_experiment(files, settings).create_trainer()
    return get_peak_bytes(trainer.compiled_step), time_call(trial.create_stepper(trainer), 3)


def generate_rows(options: argparse.Namespace) -> Iterator[list[str]]:
    data_directory = options.results / "conversations"
    cache_path = options.results / "losses.json"
    write_conversations(options.multi30k, data_directory)
    common_settings = {
        "DATA": data_directory,
        "STEPS": options.steps,
        "BATCH_SIZE": options.batch_size,
        "Text.sequence_length": options.length,
        "Experiment.eval_examples": options.eval_rows,
        "Transformer.remat": "full",  # Every recipe is measured at its smallest peak.
    }
    if options.model:
        common_settings["MODEL"] = options.model

    initial_loss = compute_losses(cache_path, [CONFIG], common_settings | ADAMW_SETTINGS, 0, train=False)["test"]
    yield ["before", "", f"{initial_loss:.3f}", "", "", "", ""]
    improvements = {}
    peaks = {}
    for name, recipe in RECIPES.items():
        settings = common_settings | recipe.settings
        train = functools.partial(compute_losses, cache_path, recipe.files, settings)
        rate, losses = trial.tune_learning_rate(train, recipe.initial_rate, lambda losses: losses["eval"])
        improvements[name] = initial_loss - losses["test"]
        peaks[name], step_seconds = measure_step(recipe.files, settings)
        yield [
            name,
            f"{rate:g}",
            f"{losses['test']:.3f}",
            f"{improvements[name] / improvements['AdamW']:.0%}",
            f"{peaks[name] / 1e6:,.0f} MB",
            f"{peaks[name] / peaks['AdamW']:.2f}",
            f"{step_seconds:.2f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("multi30k", type=Path, help="the directory of train.en, val.de and so on, gzipped or not")
    parser.add_argument("results", type=Path, help="the directory for the conversations and the cached losses")
    parser.add_argument("--model", help="overrides the config's MODEL")
    for flag, default in {"steps": 50, "batch_size": 1, "length": 256, "eval_rows": 24}.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    keep_freed_memory()
    enable_compilation_cache()
    print_table(HEADERS, generate_rows(options))


if __name__ == "__main__":
    main()
