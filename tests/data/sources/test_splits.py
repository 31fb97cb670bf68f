"""Which file of a source is assigned to which split."""

import pytest

from sketchax.data import Pairs, Text
from sketchax.data.sources.text_files import assign_text_files
from sketchax.errors import UserError
from tests.support.source_directories import write_files
from tests.support.text_files import write_texts

NON_DATA_NAMES = (
    "README.md readme.txt LICENSE CITATION.cff dataset_info.json state.json SHA256SUMS Thumbs.db desktop.ini "
    "train.txt~ __MACOSX/train.txt .DS_Store _SUCCESS run/run.json run/config.gin run/artifacts/test.txt "
    "sweep/.lock sweep/report.csv sweep/a/trial.json export/model.safetensors export/chat.txt "
    "requirements.txt CODE_OF_CONDUCT.md metadata.jsonl wandb/run-1/output.log runs/events.out.tfevents.1"
)


def write_stubs(directory, names):
    """Writes one line to each of the space-separated `names`, for tests in which only the names matter."""
    for name in names.split():
        write_texts(directory / name, ["a line"])
    return directory


def get_split_names(source):
    """Returns the space-separated file names of train, eval and test."""
    splits, _ = assign_text_files(source)
    names = {file: name for name, file in splits.listing.files.items()}
    return tuple(" ".join(names[file] for file in files) for files in splits.files.values())


@pytest.mark.parametrize(
    "expected",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("part-0.txt part-1.txt", "Validation.txt", "TestData.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("squad.jsonl", "squad_dev.jsonl", ""),
        ("en/c4-train.00000-of-01024.json", "en/c4-validation.00000-of-00008.json", ""),
        ("more.jsonl train.jsonl", "held-out.jsonl", "devtest.jsonl test_2016_flickr.jsonl"),
        ("train/a.txt train/b.txt", "val/a.txt", "test/deep/a.txt"),
        ("dev/train.txt", "", "dev/test.txt"),
        ("europarl.txt", "", "dev/newstest2013.txt"),
        ("latest.txt night_train.txt valerian.txt", "", ""),
        ("model.py test_train.py train.py", "", ""),
        ("src/model.py src/train.py", "", "test/test_train.py"),
        ("train/example_train_0.jsonl", "validation/example_holdout_0.jsonl", "test/example_holdout_1.jsonl"),
        ("trn.txt", "vld.txt", "tst.txt"),
        ("训练集.txt", "验证集.txt", "测试集.txt"),
        ("train.py", "valid.py", ""),
        ("train.cs", "valid.cs", "test.cs"),
    ],
    ids=lambda names: names[0],
)
def test_names_determine_the_splits_with_or_without_non_data_files(tmp_path, expected):
    write_files(tmp_path, " ".join(expected))
    assert get_split_names(tmp_path) == get_split_names(tmp_path / "**") == expected
    write_stubs(tmp_path, NON_DATA_NAMES)
    assert get_split_names(tmp_path) == get_split_names(tmp_path / "**") == expected


@pytest.mark.parametrize(
    "name",
    [
        *("prepare.py", "NOTES.md", "notes.txt", "vocab.txt", "counts.csv", "raw.jsonl", "Makefile", "labels.txt"),
        *("train.log", "eval.log", "train_config.yaml", "train_stats.json", "test_results.txt"),
    ],
)
def test_auxiliary_file_beside_named_splits_is_not_read(tmp_path, name):
    expected_fingerprint = Text(write_files(tmp_path, "train.txt valid.txt")).fingerprint
    write_stubs(tmp_path, name)
    text = Text(tmp_path)
    assert text.fingerprint == expected_fingerprint
    assert text.description.splitlines()[1:] == ["  train: train.txt", "  eval: valid.txt", f"  not read: {name}"]


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("news.jsonl dev_to_posts.jsonl", "train=*", ("dev_to_posts.jsonl news.jsonl", "", "")),
        ("emma.txt the_acid_test.txt", "eval=the_acid*", ("emma.txt", "the_acid_test.txt", "")),
        ("train/a.txt test/night_train.txt", "test=test/", ("train/a.txt", "", "test/night_train.txt")),
        ("a.txt train_test.txt", "train=a.txt&test=", ("a.txt", "", "")),
        ("train.txt wikitest.txt", "test=wiki*", ("train.txt", "", "wikitest.txt")),
        ("WIKITRAIN.TXT WIKIVAL.TXT", "eval=*VAL*", ("WIKITRAIN.TXT", "WIKIVAL.TXT", "")),
        ("train.txt prueba.txt", "train=*", ("prueba.txt train.txt", "", "")),
        ("train/a.txt other/b.txt", "eval=other", ("train/a.txt", "other/b.txt", "")),
        ("train.txt val.txt te.txt", "test=te.txt", ("train.txt", "val.txt", "te.txt")),
        ("tr.txt va.txt", "eval=va.txt", ("tr.txt", "va.txt", "")),
        (
            "train-novels/a.txt development.txt test.txt",
            "eval=dev*",
            ("train-novels/a.txt", "development.txt", "test.txt"),
        ),
        ("valid.txt test.txt", "train=valid.txt", ("valid.txt", "", "test.txt")),
        ("a.txt b.jsonl c.jsonl", "train=*.jsonl&eval=c.jsonl", ("b.jsonl", "c.jsonl", "")),
    ],
)
def test_ambiguous_names_raise_until_an_option_assigns_them(tmp_path, names, options, expected):
    with pytest.raises(UserError, match=r"\?train=FILES&eval=FILES") as error:
        get_split_names(write_files(tmp_path, names))
    assert all(name in str(error.value) for name in names.split())
    assert get_split_names(f"{tmp_path}?{options}") == expected


def test_explicit_names_are_read_but_a_train_wildcard_selects_no_held_out_file(tmp_path):
    write_stubs(tmp_path, "a.txt valid-0.txt valid-1.txt README.md")
    assert get_split_names(f"{tmp_path}?train=*.txt+README.md") == ("README.md a.txt", "valid-0.txt valid-1.txt", "")
    assert get_split_names(f"{tmp_path}?eval=") == ("a.txt", "", "")
    assert get_split_names(tmp_path / "valid-*") == ("valid-0.txt valid-1.txt", "", "")
    assert get_split_names(tmp_path / "README.md") == ("README.md", "", "")


def test_train_wildcard_selects_no_held_out_file_with_a_longer_name(tmp_path):
    write_files(tmp_path, "c4-train.0.jsonl c4-validation.0.jsonl")
    assert get_split_names(f"{tmp_path}?train=*.jsonl") == ("c4-train.0.jsonl", "c4-validation.0.jsonl", "")


@pytest.mark.parametrize(("options", "message"), [("eval=b.txt", "matches none"), ("evl=a.txt", "Did you mean 'eval'")])
def test_invalid_option_raises(tmp_path, options, message):
    write_stubs(tmp_path, "a.txt valid-0.txt")
    with pytest.raises(UserError, match=message):
        get_split_names(f"{tmp_path}?{options}")


def test_vocabulary_files_are_not_parallel_text(tmp_path):
    write_files(tmp_path, "a.en a.de vocab.en vocab.de dict.en.txt dict.de.txt")
    assert "train: a.de, a.en\n" in Pairs(tmp_path).description


def test_notes_beside_unnamed_training_files_are_not_read(tmp_path):
    write_files(tmp_path, "part-0.jsonl valid.jsonl notes.txt get.sh")
    assert get_split_names(tmp_path) == ("part-0.jsonl", "valid.jsonl", "")


def test_link_is_read_once_within_a_split_and_is_overlap_across_splits(tmp_path):
    write_files(tmp_path, "part-0.jsonl valid.jsonl")
    (tmp_path / "part-1.jsonl").symlink_to("part-0.jsonl")
    assert get_split_names(tmp_path)[0] == "part-0.jsonl"
    (tmp_path / "all.jsonl").symlink_to("valid.jsonl")
    with pytest.raises(UserError, match="100% of the eval split"):
        Text(tmp_path).train_batches(1, 0)


def test_run_files_in_the_data_directory_are_ignored(tmp_path):
    expected_fingerprint = Text(write_files(tmp_path, "a.txt b.txt")).fingerprint
    write_stubs(tmp_path, "run.json config.gin metrics.jsonl checkpoints/1/x")
    assert Text(tmp_path).fingerprint == expected_fingerprint
