"""Encoding, decoding and the special ids of each kind of tokenizer."""

import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models

from sketchax.data import Bytes, MaskedText, Published, Subwords, Text
from sketchax.data.tokenizers.tokenizer import create_files_with_bos, load_tokenizer
from sketchax.errors import UserError
from sketchax.migrations.data import migrate_dataset
from tests.support.conversations import write_rows
from tests.support.published_tokenizers import create_prefix_space_files, train_tokenizer, write_files


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.text() | st.sampled_from(["<eos>", "<mask>", " ", "the cat", "\r\n", "\0"])).map("".join))
def test_encoding_is_lossless_and_matches_the_stored_files(text_data, text):
    tokenizer = text_data.tokenizer
    ids = tokenizer.encode(text)
    assert ids.dtype == np.int32
    assert not {tokenizer.bos, tokenizer.eos, tokenizer.mask} & set(ids.tolist())
    assert tokenizer.decode([tokenizer.bos, *ids, tokenizer.mask, tokenizer.eos]) == text
    artifacts = text_data.artifacts()
    library = tokenizers.Tokenizer.from_str(artifacts["tokenizer.json"])
    library.encode_special_tokens = json.loads(artifacts["tokenizer_config.json"])["split_special_tokens"]
    assert library.encode(text).ids == ids.tolist()
    assert library.token_to_id("<eos>") == tokenizer.eos
    assert library.get_vocab_size() == tokenizer.vocab_size


def test_the_default_tokenizer_encodes_utf_8_bytes():
    tokenizer = Text("no such file").tokenizer
    assert tokenizer.vocab_size == 256
    assert tokenizer.encode("aé").tolist() == [97, 195, 169]
    assert tokenizer.decode([97, 195, 169, 195]) == "aé\ufffd"


def test_token_bytes_sum_to_the_size_of_the_text(text_data, text_path):
    text = text_path.read_text("utf-8")[:999]
    ids = [text_data.tokenizer.bos, *text_data.tokenizer.encode(text)]
    assert text_data.token_bytes[ids].sum() == len(text.encode())


def test_token_bytes_are_known_for_sentencepiece_and_not_for_wordpiece():
    def load_trained_tokenizer(kind):
        return load_tokenizer({"tokenizer.json": train_tokenizer(kind, "the 天" * 2000).to_str()}, kind)

    tokenizer = load_trained_tokenizer("prepend_first")
    assert tokenizer.count_token_bytes()[tokenizer.encode("the 天")].sum() == len(" the 天".encode())
    assert load_trained_tokenizer("wordpiece").count_token_bytes() is None


def test_windows_start_with_bos_if_the_published_tokenizer_adds_it(text_path, tmp_path):
    plain_data = Text(text_path, 16, tokenizer=Subwords(290))
    files = create_files_with_bos(plain_data.tokenizer)
    data = Text(text_path, 16, tokenizer=Published(write_files(tmp_path, files)))
    eval_batch = next(data.eval_batches(data.eval_size))
    for batch in (next(data.train_batches(9, 0)), eval_batch):
        assert (batch["inputs"][:, 0] == data.tokenizer.bos).all()
        np.testing.assert_array_equal(batch["inputs"][:, 1:], batch["targets"][:, :-1])
    (plain_batch,) = plain_data.eval_batches(plain_data.eval_size)
    expected_targets = plain_batch["targets"][plain_batch["weights"] > 0]
    np.testing.assert_array_equal(eval_batch["targets"][eval_batch["weights"] > 0][1:], expected_targets)

    format_1_data = Text(text_path, 16)
    format_1_data.use_artifacts(files | {"sketchax_data.json": '{"format": 1, "has_documents": false}'})
    migrate_dataset(format_1_data)
    np.testing.assert_equal(next(format_1_data.train_batches(9, 0)), next(plain_data.train_batches(9, 0)))


def test_the_special_ids_of_a_published_tokenizer_follow_its_files(text_path, tmp_path):
    vocabulary = Published(write_files(tmp_path, create_prefix_space_files() | {"chat_template.jinja": "T"}))
    data = Text(text_path, tokenizer=vocabulary)
    assert (data.tokenizer.bos, data.tokenizer.eos, data.tokenizer.mask) == (1, 1, None)
    assert 1 in data.tokenizer.encode("a</s>")
    assert data.artifacts()["chat_template.jinja"] == "T"
    with pytest.raises(UserError, match="mask token"):
        MaskedText(text_path, tokenizer=vocabulary).train_batches(1, 0)
    write_files(tmp_path, {"tokenizer_config.json": '\ufeff{"bos_token": {"content": "<unk>"}}'})
    assert Text(text_path, tokenizer=vocabulary).tokenizer.bos == 0


def test_a_document_with_its_own_bos_or_eos_gets_each_once(tmp_path):
    # Without `split_special_tokens`, the text of a special token is encoded as that token.
    files = Text(tokenizer=Bytes()).artifacts() | {"tokenizer_config.json": "{}"}
    write_rows(tmp_path / "data/train.jsonl", [{"text": "a"}])
    write_rows(tmp_path / "data/valid.jsonl", [{"text": text} for text in ("<bos>a<eos>", "a<eos>", "<bos>a", "a")])
    data = Text(tmp_path / "data", 32, tokenizer=Published(write_files(tmp_path / "tokenizer", files)))
    (batch,) = data.eval_batches(1)
    is_scored = batch["weights"] > 0
    assert batch["inputs"][is_scored].tolist() == [253, 97] * 4
    assert batch["targets"][is_scored].tolist() == [97, 254] * 4


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no tokenizer.json"),
        ({"tokenizer.json": "{"}, "tokenizer.json is not valid"),
        ({"tokenizer.json": "{}", "tokenizer_config.json": "[]"}, "tokenizer_config.json is not a JSON object"),
        ({"tokenizer.json": tokenizers.Tokenizer(models.BPE()).to_str()}, "no end-of-text token"),
    ],
)
def test_invalid_tokenizer_files_are_rejected(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        Text(tokenizer=Published(write_files(tmp_path, files))).artifacts()
