"""`sketchax eval`."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

from sketchax.cli._run_flags import add_run_flags, open_run_or_model
from sketchax.config import flags
from sketchax.errors import UserError

if TYPE_CHECKING:
    from sketchax.training.stored import StoredRun


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", choices=("eval", "test"), help="the held-out data (default: eval)")
    parser.add_argument("--all", action="store_true", help="score every example, ignoring the config's limits")
    parser.add_argument("--data", metavar="SOURCE", help="score all of another text or test set")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_run_flags(parser, accepts_model=True)


def run_command(options: argparse.Namespace, args: flags.ConfigArgs) -> None:
    from sketchax.training.evaluation import compute_held_out_scores
    from sketchax.training.stored import StoredRun

    has_other_data = options.data is not None
    stored, experiment = open_run_or_model(options, args, needs_data=not has_other_data)
    task = experiment.task
    data = task.data
    prefix = options.split or "eval"
    split = prefix
    if has_other_data:
        data.score_only(options.data, options.split)
        split = "eval"
    max_examples = experiment.eval_examples
    if options.all or has_other_data:
        max_examples = None
        task.disable_eval_limits()
    signatures = {f"{prefix}/{name}": text for name, text in task.get_metric_signatures().items()}
    trainer = experiment.create_trainer()
    print(f"Data: {data.description}", file=sys.stderr)
    if isinstance(stored, StoredRun) and data.fingerprint != stored.data_fingerprint:
        _check_changed_data(stored, has_other_data, has_overrides=bool(args.files or args.bindings))

    weights = stored.restore_best_weights(trainer.task, trainer.weight_shardings)
    split_size = getattr(data, f"{split}_size")
    trainer.task.check_model(weights)
    scores = compute_held_out_scores(trainer, weights, max_examples, split) | trainer.task.measure(weights, split)
    scores = {f"{prefix}/{name}": value for name, value in scores.items()}
    example_count = min(max_examples or split_size, split_size)

    if options.json:
        record: dict[str, object] = {"step": stored.step, "examples": example_count, **scores}
        if signatures:
            record["signatures"] = signatures
        print(json.dumps(record, indent=2))
        return
    print(f"Step {stored.step}, on {example_count:,} of {split_size:,} examples")
    for name, value in scores.items():
        print(f"{name} {value:.6g} {signatures.get(name, '')}".rstrip())


def _check_changed_data(stored: "StoredRun", has_other_data: bool, has_overrides: bool) -> None:
    """Handles data whose fingerprint differs from the run's: raises if it may have been trained on, or else warns."""
    from sketchax.training.resume import get_default_corpus_advice

    if not has_other_data and stored.may_have_trained_on_held_out(has_overrides):
        raise UserError(
            "The run's data or its split has changed since training, so what is held out now may have been "
            "trained on. To score other data, give it as --data." + get_default_corpus_advice(stored.bindings)
        )
    note = "Note: this is not the run's own data."
    if not has_other_data and not has_overrides:
        note += " Its split was another in training, which may have included what is held out now."
    print(note, file=sys.stderr)
