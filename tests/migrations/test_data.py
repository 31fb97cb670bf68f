"""Reading the data of a stored run whose split is now an error."""

import pytest

from sketchax.data import Pairs, Text, WordPairs
from sketchax.errors import UserError
from sketchax.migrations.data import open_for_reading
from tests.support.source_directories import write_files
from tests.support.text_files import generate_sentences, write_texts


@pytest.mark.parametrize("version", [1, 2])
def test_stored_run_with_overlapping_splits_opens_for_reading_only_in_format_1(tmp_path, version):
    for name in ("train.txt", "valid.txt"):
        write_texts(tmp_path / name, generate_sentences(0))
    metadata = f'{{"format": {version}, "has_documents": false}}'
    resumed = Text(tmp_path)
    read_only = Text(tmp_path)
    for data in (resumed, read_only):
        data.use_artifacts(Text().tokenizer.files | {"sketchax_data.json": metadata})
        assert data.artifacts()["sketchax_data.json"] == metadata
    open_for_reading(read_only, "")

    with pytest.raises(UserError, match="100%"):
        resumed.eval_batches(1)
    if version == 1:
        assert "would be refused today" in read_only.description
    else:
        with pytest.raises(UserError, match="100%"):
            read_only.eval_batches(1)


def test_word_pairs_recover_the_vocabulary_of_a_run_that_read_every_file(tmp_path):
    directory = write_files(tmp_path / "corpus", "README.md train.txt valid.txt")
    texts = [path.read_text().strip() for path in sorted(directory.iterdir())]
    stored = WordPairs(write_texts(tmp_path / "all.txt", texts))
    opened = WordPairs(directory)
    open_for_reading(opened, stored.fingerprint)
    assert opened.words == stored.words
    assert stored.words != WordPairs(directory).words


def test_pairs_of_format_1_open_for_reading_with_overlapping_splits(tmp_path):
    for name in ("train.en", "train.de", "valid.en", "valid.de"):
        write_texts(tmp_path / name, generate_sentences(0))
    dataset = Pairs(tmp_path)
    dataset.use_artifacts(Text().tokenizer.files | {"sketchax_data.json": '{"format": 1, "has_documents": true}'})
    open_for_reading(dataset, "")
    assert "would be refused today" in dataset.description
