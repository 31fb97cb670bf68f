"""Helpers for the tests of tasks."""

import json

import jax
import numpy as np

from sketchax.cli import main
from tests.support.conversations import write_rows
from tests.support.weights import create_random_arrays

GERMAN_NUMBERS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf", "six": "sechs"}
SMALL_SETTINGS = {
    "Transformer.width": 32,
    "Transformer.layers": 1,
    "Transformer.heads": 2,
    "Transformer.mlp_width": 64,
    "Transformer.compute_dtype": "float32",
    "MESH": {"data": 1},
    "BATCH_SIZE": 8,
}


def create_task_weights(task, scale=0.3):
    """Returns random weights for `task`, without compiling its initializers."""
    return create_random_arrays(jax.eval_shape(task.init, jax.random.key(0)), scale)


def run_command(capsys, *arguments, expected_status=0):
    """Runs `sketchax` in this process. Returns its standard output, or its standard error if it should fail."""
    capsys.readouterr()
    status = main(list(map(str, arguments)))
    captured = capsys.readouterr()
    assert status == expected_status, captured.err
    return captured.err if expected_status else captured.out


def run_json_command(capsys, *arguments):
    return json.loads(run_command(capsys, *arguments, "--json"))


def write_sentence_pairs(directory):
    """Writes pairs whose targets are their sources word for word, and returns the settings of a small run on them."""
    rng = np.random.default_rng(0)
    sentences = [tuple(rng.permutation(list(GERMAN_NUMBERS))[: rng.integers(2, 7)]) for _ in range(1700)]
    held_out = list(dict.fromkeys(words for words in sentences if len(words) > 3))[:70]
    splits = {
        "train": [words for words in sentences if words not in held_out],
        "val": held_out[:40],
        "test": held_out[40:],
    }
    for split, sources in splits.items():
        targets = [map(GERMAN_NUMBERS.get, words) for words in sources]
        (directory / f"{split}.en").write_text("".join(" ".join(words) + "\n" for words in sources))
        (directory / f"{split}.de").write_text("".join(" ".join(words) + "\n" for words in targets))
    return SMALL_SETTINGS | {
        "DATA": directory,
        "Transformer.encoder_layers": 1,
        "Pairs.sequence_length": 24,
        "Subwords.vocab_size": 320,
    }


def write_short_documents(directory, corpus):
    """Writes short documents from the lines of `corpus`, and returns the settings of a small run on them."""
    lines = corpus.read_text().splitlines()[:400]
    rows = [{"text": line[: 5 + index % 23]} for index, line in enumerate(lines)]
    return SMALL_SETTINGS | {"DATA": write_rows(directory / "documents.jsonl", rows)}
