"""Tokenizing a text in chunks gives the ids of the whole text."""

import numpy as np
import pytest
import tokenizers

from sketchax.data import Published, Subwords, Text
from sketchax.data.splitting import plain_text
from sketchax.data.tokenizers import chunking
from sketchax.data.tokenizers.tokenizer import load_tokenizer
from tests.support.published_tokenizers import create_prefix_space_files, train_tokenizer, write_files


@pytest.mark.parametrize("is_published", [False, True])
def test_a_corpus_has_the_ids_of_its_whole_text(text_path, tmp_path, monkeypatch, is_published):
    monkeypatch.setattr(plain_text, "_BLOCK_BYTES", 9000)
    monkeypatch.setattr(chunking, "_CHUNK_CHARACTERS", 200)
    vocabulary = Subwords(290)
    if is_published:
        vocabulary = Published(write_files(tmp_path, create_prefix_space_files()))
    text = text_path.read_text("utf-8")
    train_path = tmp_path / "train.txt"
    train_path.write_text(text[:9999], encoding="utf-8")
    data = Text(train_path, tokenizer=vocabulary, eval_source=text_path)
    library = tokenizers.Tokenizer.from_str(data.artifacts()["tokenizer.json"])
    library.encode_special_tokens = True
    (batch,) = data.eval_batches(data.eval_size)
    assert batch["targets"][batch["weights"] > 0].tolist() == library.encode(text).ids[1:]


@pytest.mark.parametrize("kind", ["prepend_first", "prepend_always", "byte_level", "unigram", "wordpiece"])
def test_chunks_give_the_same_ids_for_every_tokenizer_and_script(monkeypatch, kind):
    monkeypatch.setattr(chunking, "_CHUNK_CHARACTERS", 300)
    rng = np.random.default_rng(0)
    alphabets = [list("天地人山水。\n"), ["the ", "cat ", " ", "\n\n", "</s>"], list("0123"), ["a"], [" "], ["ab", "b"]]
    text = "".join("".join(rng.choice(alphabet, rng.integers(20, 700))) for alphabet in alphabets * 6)
    library = train_tokenizer(kind, text)
    expected_ids = library.encode(text).ids
    tokenizer = load_tokenizer({"tokenizer.json": library.to_str()}, kind)
    assert len(list(chunking.split_into_chunks(library, [text]))) > 9
    assert tokenizer.encode(text).tolist() == expected_ids
    blocks = (text[start : start + 777].encode() for start in range(0, len(text), 777))
    assert np.concatenate([*tokenizer.encode_stream(blocks)]).tolist() == expected_ids
