"""JSON files give every object that was written, or an error that names the cause."""

import json
import random

import pytest

from sketchax.data.sources import files
from sketchax.data.sources.formats.json_rows import MAX_DEPTH, starts_like_json_lines
from sketchax.errors import UserError


@pytest.mark.parametrize("chunk_size", [1, 7, 2**18])
@pytest.mark.parametrize("options", [{}, {"indent": 2, "ensure_ascii": False}], ids=["ascii", "indented"])
def test_array_equals_json_loads_at_any_chunk_size(parse_file, create_texts, monkeypatch, chunk_size, options):
    monkeypatch.setattr(files, "_CHUNK_SIZE", chunk_size)
    rng = random.Random(0)
    values = [2**64, -1.5e-300, float("-inf"), None, True, [], {"a": [{}]}]
    rows = [{"other": rng.choice(values), "text": text} for text in create_texts(rng, 200)]
    assert parse_file("a.json", json.dumps(rows, **options)) == rows
    assert parse_file("a.json", " [ ] ") == []


def test_every_truncation_and_concatenation_of_an_array_raises(parse_file):
    text = json.dumps([{"text": "a", "score": 1.5}] * 3)
    truncations = [text[:length] for length in range(2, len(text))]
    for content in [*truncations, text * 2, text.replace("}, {", "} {")]:
        with pytest.raises(UserError, match="is not one JSON array of objects"):
            parse_file("a.json", content)


@pytest.mark.parametrize("template", ['[{"text": %s}]', '{"text": %s}\n'])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("[" * MAX_DEPTH + "]" * MAX_DEPTH, "256 levels of nesting"),
        ("[" * 200_000, "256 levels of nesting"),
        (json.dumps("a" * 2**20), "524,288 characters"),
        ("[" + "0," * 250_000 + "0]", "250,000 commas"),
    ],
    ids=["depth", "recursion", "length", "values"],
)
def test_value_over_a_limit_raises(parse_file, monkeypatch, template, value, message):
    monkeypatch.setattr(files, "MAX_EXAMPLE_CHARACTERS", 2**19)
    monkeypatch.setattr(files, "MAX_DELIMITERS", 250_000)
    with pytest.raises(UserError, match=f"over the limit of {message}"):
        parse_file("a.json", template % value)


def test_value_at_the_depth_limit_and_brackets_in_text_are_read(parse_file):
    depth = MAX_DEPTH - 1
    row = {"text": "[" * 1000, "other": json.loads("[" * depth + "]" * depth)}
    assert parse_file("a.jsonl", json.dumps(row)) == [row]
    assert parse_file("a.json", json.dumps([row])) == [row]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('\ufeff{"text": "a"}\r\n\r\n{"text": "b"}\r\n', True),
        (json.dumps({"text": "a" * 100_000}) + '\n{"text": "b"}', True),
        ('{"title": "Front matter"}\nThe text follows.\n', False),
        ("{{Infobox}}\n{{Citation}}\n", False),
        ("Plain text\n", False),
    ],
    ids=range(5),
)
def test_json_lines_are_recognized_by_their_first_lines(tmp_path, text, expected):
    path = tmp_path / "part-00000"
    path.write_bytes(text.encode())
    assert starts_like_json_lines(path) == expected
