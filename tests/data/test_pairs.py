"""Pairs of sentences: their rows, their splits, and the files that they accept."""

import numpy as np
import pytest

from sketchax.data import Pairs, Subwords
from sketchax.errors import UserError
from tests.support.corpora import read_epoch
from tests.support.segments import extract_segments
from tests.support.text_files import write_lines

PAIRS = [(f"source {index}" + " x" * (index % 7), f"Ziel\u2028{index}" + " ü" * (index % 5)) for index in range(300)]


def write_parallel_files(directory, pairs=PAIRS, name="corpus.{}", **options):
    write_lines(directory / name.format("en"), [source for source, _ in pairs], **options)
    write_lines(directory / name.format("de"), [target for _, target in pairs], **options)
    return directory


def decode_pairs(dataset, batch):
    """Returns the (source, target) texts of a batch, after checking its markers and its alignment."""
    tokenizer = dataset.tokenizer
    sources = extract_segments(batch, "sources", "source_")
    targets = extract_segments(batch, "targets")
    np.testing.assert_array_equal(batch["source_segments"].max(axis=1), batch["segments"].max(axis=1))
    assert extract_segments(batch, "inputs") == [(tokenizer.bos, *ids[:-1]) for ids in targets]
    assert {ids[-1] for ids in sources + targets} == {tokenizer.eos}
    return list(zip(map(tokenizer.decode, sources), map(tokenizer.decode, targets), strict=True))


@pytest.mark.parametrize("tokenizer", [None, Subwords(300)])
def test_pairs_stay_aligned_and_sentences_follow_the_split(tmp_path, tokenizer):
    dataset = Pairs(write_parallel_files(tmp_path), held_out=0.2, tokenizer=tokenizer)
    dataset.reserve_test()
    all_pairs = decode_pairs(dataset, read_epoch(dataset))
    assert len(all_pairs) == 240
    for split in ("eval", "test"):
        held_out_pairs = decode_pairs(dataset, next(dataset.eval_batches(99, split=split)))
        assert dataset.sentences(split) == sorted(held_out_pairs, key=PAIRS.index)
        all_pairs += held_out_pairs
    assert sorted(all_pairs) == sorted(PAIRS)


def test_named_splits_keep_every_held_out_pair(tmp_path):
    long_and_empty = [("long " * 20 + "end", "lang"), ("", "leer")]
    write_parallel_files(tmp_path, PAIRS[:200] + long_and_empty, "train.{}.gz")
    write_parallel_files(tmp_path, PAIRS[200:250] + long_and_empty, "val.{}.gz")
    write_parallel_files(tmp_path, PAIRS[250:], "test_2016_flickr.{}.gz")
    write_lines(tmp_path / "train.fr", ["autre"])
    dataset = Pairs(tmp_path)
    dataset.reserve_test()

    assert "200 pairs for training (2 more left out" in dataset.description
    assert "(1 of them cut" in dataset.description
    assert dataset.sentences("eval") == PAIRS[200:250] + long_and_empty
    assert dataset.sentences("test") == PAIRS[250:]
    assert sum(batch["segments"].max(axis=1).sum() for batch in dataset.eval_batches(5)) == 52
    assert Pairs(tmp_path, "de", "en").sentences("test") == [pair[::-1] for pair in PAIRS[250:]]


def test_other_layouts_of_pairs_give_the_same_tokens(tmp_path):
    with_blank_lines = write_parallel_files(tmp_path / "blank")
    write_lines(with_blank_lines / "corpus.de", [*(target for _, target in PAIRS), "", " "])
    with_readme = write_parallel_files(tmp_path / "en")
    write_lines(with_readme / "README", ["About"])
    records = [{"en": source, "de": target} for source, target in PAIRS]
    sources = [
        with_blank_lines,
        with_readme,
        write_parallel_files(tmp_path / "a", name="news.de-en.{}.gz", line_end="\r\n", prefix="\ufeff"),
        write_parallel_files(tmp_path / "b", name="{}.TXT", line_end="\r") / "*",
        write_parallel_files(tmp_path / "c", name="{}/all.txt"),
        write_parallel_files(tmp_path / "d", name="{0}/all.{0}"),
        write_lines(tmp_path / "flat.jsonl", records),
        write_lines(tmp_path / "nested.jsonl", [{"translation": record} for record in records]),
    ]
    assert len({Pairs(source).fingerprint for source in sources}) == 1


def test_invalid_parallel_files_raise(tmp_path):
    even = write_parallel_files(tmp_path / "even")
    uneven = write_parallel_files(tmp_path / "uneven")
    write_lines(uneven / "corpus.de", ["eins", "zwei"])
    messages = {
        Pairs(uneven): "corpus.en has 300 lines, but .*corpus.de has 2",
        Pairs(uneven / "corpus.en"): "no 'de' file",
        Pairs(uneven, "fr", "es"): "no parallel files",
        Pairs(even, sequence_length=4): "Raise sequence_length",
    }
    for dataset, message in messages.items():
        with pytest.raises(UserError, match=message):
            read_epoch(dataset)


def test_generated_corpus_fits_the_default_length():
    dataset = Pairs()
    assert "left out" not in dataset.description
    assert "cut" not in dataset.description
    expected = ("Here she paints sixty-four red hats.", "Hier malt sie vierundsechzig rote Hüte.")
    assert expected in dataset.sentences("eval")
