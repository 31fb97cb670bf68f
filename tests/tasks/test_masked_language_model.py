"""A masked language model's run."""

import numpy as np
import pytest

from tests.support.commands import run_train_command
from tests.support.tasks import (
    GERMAN_NUMBERS,
    SMALL_SETTINGS,
    run_command,
)


@pytest.mark.slow
def test_masks_are_filled_from_the_context_on_both_sides(tmp_path, capsys):
    words = np.random.default_rng(0).choice(list(GERMAN_NUMBERS), 2000)
    data_path = tmp_path / "text.txt"
    data_path.write_text("".join(f"{word} is {GERMAN_NUMBERS[word]} number {n}\n" for n, word in enumerate(words)))
    settings = SMALL_SETTINGS | {
        "DATA": data_path,
        "MaskedText.sequence_length": 16,
        "Subwords.vocab_size": 310,
        "STEPS": 1500,
        "BATCH_SIZE": 16,
        "LEARNING_RATE": 0.01,
        "Transformer.layers": 2,
    }
    assert run_train_command(tmp_path / "run", "--gin_file=configs/sm3_masked_lm.gin", settings=settings) == 0
    prompts = [f"--prompt=number 17\n{line} number 18\n" for line in ("two is [MASK]", "[MASK] is vier")]
    output = run_command(capsys, "sample", tmp_path / "run", *prompts)
    assert output.splitlines()[1::3] == ["two is zwei number 18", "four is vier number 18"]
