"""The batches and the description of a data set of conversations."""

import datetime
import json

import pandas as pd
import pytest

from sketchax.data import Published, Text
from sketchax.data.chat import loader
from sketchax.errors import UserError
from sketchax.migrations.data import migrate_dataset
from tests.support.conversations import (
    write_rows,
)
from tests.support.published_models import (
    MARKER_TEMPLATE,
    TEMPLATES,
    create_row,
    create_tiny_tokenizer_files,
    remove_generation_tags,
)
from tests.support.published_tokenizers import write_files


@pytest.fixture
def create_text(tmp_path):
    """Returns a function that creates a `Text` from rows or from a file, with the tiny tokenizer."""

    def create_text(source, template=MARKER_TEMPLATE, sequence_length=160, held_out=0.25, **options):
        tokenizer_directory = write_files(tmp_path / "tokenizer", create_tiny_tokenizer_files(template))
        if isinstance(source, list):
            source = write_rows(tmp_path / "chat.jsonl", source)
        return Text(source, sequence_length, held_out, Published(tokenizer_directory), **options)

    return create_text


def read_trained_texts(data):
    """Returns the trained text of each sequence in `data`, after checking that it has a segment of its own."""
    texts = []
    for batch in (next(data.train_batches(data.train_size, 0)), *data.eval_batches(data.eval_size)):
        for index, segments in enumerate(batch["segments"]):
            row = {name: array[index] for name, array in batch.items()}
            assert not row["weights"][segments == 0].any()
            for segment in range(1, segments.max() + 1):
                is_in_segment = segments == segment
                assert row["positions"][is_in_segment].tolist() == list(range(is_in_segment.sum()))
                assert row["inputs"][is_in_segment][1:].tolist() == row["targets"][is_in_segment][:-1].tolist()
                texts.append(data.tokenizer.decode(row["targets"][is_in_segment & (row["weights"] > 0)]))
    return sorted(texts)


def test_every_file_format_gives_the_same_rows(create_text, tmp_path):
    rows = []
    for n in range(24):
        row = create_row(f'{n}, "{n}"\n', f"é{n}", "and", f"!{n}", "then", "masked")
        rows.append(row | {"id": str(n), "loss_mask": [0, 1, 0, 1, 0, 0]})
    table = pd.DataFrame(rows)
    table.to_csv(tmp_path / "chat.csv", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    table.to_parquet(tmp_path / "chat.parquet")
    table.to_json(tmp_path / "chat.json", orient="records", indent=2)
    data = create_text(rows, sequence_length=240)
    assert read_trained_texts(data) == sorted(f"é{n}!{n}" for n in range(24))
    assert data.train_size < 18
    assert "<|open|>assistant\\n«é" in data.description
    assert "<|close|>»\\n" in data.description
    for suffix in ("csv", "parquet", "json"):
        converted = create_text(tmp_path / f"chat.{suffix}", sequence_length=240)
        assert converted.fingerprint == data.fingerprint
        assert "ignored fields: id\n" in converted.description


def test_rows_beyond_the_memo_limit_are_read_again(create_text, tmp_path, monkeypatch):
    rows = [create_row(f"q{n}", f"a{n}") for n in range(20)]
    expected = create_text(rows).fingerprint
    monkeypatch.setattr(loader, "_MAX_MEMOIZED_CHARACTERS", 300)
    monkeypatch.setenv("SKETCHAX_CACHE", str(tmp_path / "cache"))
    assert create_text(rows).fingerprint == expected


@pytest.mark.parametrize("template", [MARKER_TEMPLATE, next(iter(TEMPLATES.values())), None])
def test_train_on_selects_the_trained_turns(create_text, template):
    rows = [create_row(f"q{n}", "first", "more", "second") for n in range(4)]
    assert set(read_trained_texts(create_text(rows, template, train_on="last"))) == {"second"}
    assert all("more" in text for text in read_trained_texts(create_text(rows, template, train_on="all")))
    pairs = [{"prompt": row["messages"][:3], "completion": row["messages"][3:]} for row in rows]
    assert set(read_trained_texts(create_text(pairs, template))) == {"second"}


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"loss": False}, {"train": "False"}, {"loss_weight": 0.0}, {"loss_mask": 0}, {"masked": True}],
)
def test_a_marked_turn_or_row_is_not_learned(create_text, mark):
    rows = [create_row(f"q{n}", "wrong", "again", "right") for n in range(4)]
    for row in rows:
        row["messages"][1] |= mark
    rows.append(create_row("q", "wrong") | mark)
    rows.append(create_row("p", "wrong", "again", "right") | {"loss_mask": [0, 0, 0, 1]})
    assert read_trained_texts(create_text(rows, held_out=0.5)) == ["right"] * 5


def test_ignored_fields_are_listed(create_text):
    rows = [create_row(f"q{n}", "a") | {"id": n, "note": None, "train": True} for n in range(8)]
    rows[5] |= {"score": 0}
    rows[6]["messages"][1] |= {
        "rating": 5,
        "speaker": "Ann",
        "age": 9,
    }  # The template has "age" only within "messages".
    description = create_text(rows, MARKER_TEMPLATE + "{{ messages[0].speaker }}").description
    assert "ignored fields: id, score\n" in description
    assert "ignored fields of turns: age, rating\n" in description


def test_a_conversation_that_is_split_counts_once(create_text):
    data = create_text(
        [create_row(f"q{n}", "a", "p", "b", system="S") for n in range(4)],
        remove_generation_tags(list(TEMPLATES.values())[1]),
    )
    assert "3 conversations (" in data.description
    assert "rewrites earlier turns: 4 conv" in data.description
    assert read_trained_texts(data) == [" a"] * 4 + [" b"] * 4


def test_truncated_and_dropped_conversations_are_counted(create_text):
    rows = [create_row(f"q{n}", "a") for n in range(20)]
    rows += [create_row("q" * 200, "a"), create_row("r" * 300, "a"), create_row("q", "z" * 200), create_row("q", " ")]
    data = create_text(rows)
    assert "3 conversations, of which 1 are cut short and 2 left out" in data.description
    assert "empty or has weight 0: 1 conversations" in data.description
    assert read_trained_texts(data)[:-1] == ["a"] * 20
    assert 100 < len(read_trained_texts(data)[-1]) < 160
    sufficient_length = int(data.description.split("Text.sequence_length = ")[1].split()[0])
    assert "Too long" not in create_text(rows, sequence_length=sufficient_length).description
    assert "Too long" in create_text(rows, sequence_length=sufficient_length - 1).description
    with pytest.raises(UserError, match=r"anything to learn\. Too long for sequence_length = 8"):
        _ = create_text(rows, sequence_length=8).train_size


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (
            "{{ raise_exception('Too many.') if messages[2] }}" + MARKER_TEMPLATE,
            create_row(*"abcd"),
            "rejects .*: Too many",
        ),
        (
            MARKER_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            create_row("Q", "A", system="S"),
            "leave out turn 1, the system's",
        ),
        (MARKER_TEMPLATE, create_row("a", "b") | {"tools": [{"name": "add"}]}, "leave out the tools"),
    ],
)
def test_a_template_error_names_the_row(create_text, template, row, message):
    with pytest.raises(UserError, match=rf"chat\.jsonl, line 9: The chat template.* {message}"):
        _ = create_text([*(create_row(f"q{n}", "a") for n in range(8)), row], template).train_size


def test_artifacts_restore_the_template_and_the_date(create_text, tmp_path):
    template_path = tmp_path / "mine.jinja"
    template_path.write_text("{{ strftime_now('%Y') }}" + MARKER_TEMPLATE)
    rows = [create_row(f"q{n}", "a") for n in range(8)]
    original = create_text(rows, chat_template=template_path)
    artifacts = original.artifacts()
    assert f"«»: {datetime.date.today().year}<|open|>" in original.description

    template_path.unlink()
    restored = create_text(rows, chat_template=template_path)
    restored.use_artifacts(artifacts)
    assert restored.fingerprint == original.fingerprint
    assert restored.artifacts() == artifacts

    migrated = create_text(rows, chat_template=template_path)
    record = {"format": 1, "file": "mine.jinja", "date": "1999-01-01"}
    migrated.use_artifacts(artifacts | {"sketchax_chat.json": json.dumps(record)})
    migrate_dataset(migrated)
    assert "«»: 1999<|open|>" in migrated.description
