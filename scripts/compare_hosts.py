"""Trains small configs in 2 and 4 real processes on loopback, and compares their losses with one process's."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import TINY, TINY_TEXT, Launch, format_flags, read_metrics

TOLERANCE = 1e-4

_OVERLAYS = sorted(path.stem for path in Path(__file__).parents[1].glob("sketchax/configs/optimizers/*.gin"))
_RUN = {"STEPS": 8, "BATCH_SIZE": 8, "LOG_EVERY": 1, "EVAL_EVERY": 4, "Experiment.eval_examples": 2}
_FLOAT32 = {"Transformer.compute_dtype": "float32"}
_MODEL = _RUN | TINY | _FLOAT32
_TEXT = _RUN | TINY_TEXT | _FLOAT32
_EPISODES = _MODEL | {"Episodes.steps": 1000}
_IN_BACKWARD = {
    "Transformer.remat": "full",
    "Transformer.layers": 2,
    "Transformer.dropout": 0.1,
    "LanguageModel.sample_length": 4,
}
_TRANSLATION = {
    "Transformer.encoder_layers": 1,
    "Pairs.sequence_length": 32,
    "Subwords.vocab_size": 320,
    "Translation.bleu_sentences": 4,
}
_MASKED_LM = {"MaskedText.sequence_length": 16, "MaskedText.tokenizer": None}
_FORECAST = {"Forecast.context": 16, "Forecast.horizon": 2, "Forecast.origins": 2}
_FINE_TUNING = {"Text.sequence_length": 16, "LanguageModel.sample_length": 4, "Transformer.weight_dtype": "float32"}

CASES = {
    **{name: format_flags(_TEXT, "sm3_transformer", f"optimizers/{name}") for name in _OVERLAYS},
    "in_backward": format_flags(_TEXT | _IN_BACKWARD, "sm3_transformer"),
    "int8": format_flags(_TEXT | {"SM3.momentum_dtype": "int8"}, "sm3_transformer"),
    "sparse_table": format_flags(_RUN | {"BATCH_SIZE": 64, "WordPairs.vocab_size": 1000}, "adagrad_embeddings"),
    "translation": format_flags(_MODEL | _TRANSLATION, "sm3_translation"),
    "masked_lm": format_flags(_MODEL | _MASKED_LM, "sm3_masked_lm"),
    "classification": format_flags(_RUN, "vsgd_mlp"),
    "world_model": format_flags(_EPISODES | {"WorldModel.rollouts": 4, "WorldModel.horizon": 2}, "sm3_world_model"),
    "policy": format_flags(_EPISODES | {"Policy.games": 1}, "sm3_policy"),
    "time_series": format_flags(_MODEL | _FORECAST, "sm3_time_series"),
}
WARM_START_CASES = ("init_from", "fine_tuning")


def prepare_warm_start(case: str, scratch: Path) -> list[str]:
    """Trains a parent run, and returns the flags of a run that starts from its checkpoint or from its export."""
    subword_flags = ["--gin.Text.tokenizer=@Subwords()", "--gin.Subwords.vocab_size=320"]
    parent = train_new_run([*CASES["sm3"], *subword_flags], 1, scratch)
    if case == "init_from":
        return [f"--gin_file={parent}/config.gin", f"--gin.Experiment.init_from={parent}", "--gin.SEED=1"]
    export_directory = scratch / "published"
    command = [sys.executable, "-m", "sketchax", "export", str(parent), str(export_directory)]
    subprocess.run(command, check=True, capture_output=True)
    return format_flags(_RUN | _FLOAT32 | _FINE_TUNING | {"MODEL": export_directory}, "sm3_finetune_smollm2")


def compute_max_loss_difference(first_run: Path, second_run: Path) -> float:
    """Returns the largest difference in any logged loss. The two runs must have logged the same steps and keys."""
    differences = []
    for first, second in zip(read_metrics(first_run), read_metrics(second_run), strict=True):
        if first.keys() != second.keys() or first["step"] != second["step"]:
            raise RuntimeError(f"{first_run} and {second_run} logged different steps or keys.")
        differences += [abs(first[name] - second[name]) for name in first if name.endswith("/loss")]
    return max(differences)


def train_new_run(flags: list[str], process_count: int, scratch: Path) -> Path:
    """Trains with one device in each process, and returns the new run's directory."""
    run_directory = Path(tempfile.mkdtemp(dir=scratch))
    command = [*flags, f"--output_dir={run_directory}"]
    Launch([command] * process_count, scratch).wait_for_success()
    return run_directory


def compare_case(case: str, process_counts: list[int], scratch: Path) -> list[float]:
    """Returns, for each of `process_counts`, the largest difference from the losses of a single process."""
    flags = prepare_warm_start(case, scratch) if case in WARM_START_CASES else CASES[case]
    reference = train_new_run(flags, 1, scratch)
    runs = [train_new_run(flags, process_count, scratch) for process_count in process_counts]
    return [compute_max_loss_difference(reference, run) for run in runs]


def main() -> int:
    all_cases = [*CASES, *WARM_START_CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(all_cases)} (default: all)")
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4])
    options = parser.parse_args()
    unknown_cases = sorted(set(options.cases) - set(all_cases))
    if unknown_cases:
        parser.error(f"unknown case: {', '.join(unknown_cases)}")

    print("| case |", *(f"{count} processes |" for count in options.processes))
    print("|---|" + "---|" * len(options.processes))
    max_difference = 0.0
    with tempfile.TemporaryDirectory() as scratch:
        for case in options.cases or all_cases:
            differences = compare_case(case, options.processes, Path(scratch))
            print(f"| {case} |", *(f"{difference:.1e} |" for difference in differences), flush=True)
            max_difference = max(max_difference, *differences)
    return int(max_difference > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
