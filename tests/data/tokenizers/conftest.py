import numpy as np
import pytest

from sketchax.data import Bytes, Subwords, Text


@pytest.fixture(scope="session")
def text_path(tmp_path_factory):
    """A text with multi-byte characters, runs of whitespace and the text of a special token."""
    words = ["the", "cat", "café", "sat", "мир", "on", "mat,", "42", "\n", " ", "<eos>"]
    path = tmp_path_factory.mktemp("tokenizers") / "a.txt"
    path.write_text(" ".join(np.random.default_rng(0).choice(words, 20_000)), encoding="utf-8")
    return path


@pytest.fixture(scope="module", params=[Bytes(), Subwords(290)], ids=["bytes", "subwords"])
def text_data(request, text_path):
    return Text(text_path, 16, tokenizer=request.param)
