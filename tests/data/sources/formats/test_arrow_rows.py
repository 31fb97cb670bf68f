"""Parquet and Arrow files give the values of the JSON that they were written from, or an error."""

import io
import json
import random

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from sketchax.data.sources import files
from sketchax.data.sources.formats import arrow_rows, read_records
from sketchax.errors import UserError


def write_stream(table, sink):
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=280)


WRITERS = {
    "a.parquet": pyarrow.parquet.write_table,
    "a.feather": pyarrow.feather.write_feather,
    "a.arrow": write_stream,
}


def read_fields(path, columns=None):
    return [record.fields for record in read_records(path, columns)]


@pytest.fixture(params=WRITERS)
def round_trip(request, tmp_path):
    def write_and_read(table):
        WRITERS[request.param](table, tmp_path / request.param)
        return read_fields(tmp_path / request.param)

    return write_and_read


def create_turn(rng):
    arguments = {name: rng.choice(["Brest", ""]) for name in ("port", "day", "unit") if rng.random() < 0.5}
    optional = {"calls": [{"arguments": arguments}] * rng.randrange(3), "weight": rng.randrange(2), "loss": False}
    return {"role": "assistant"} | {key: value for key, value in optional.items() if rng.random() < 0.5}


def test_structs_omit_the_keys_of_other_rows(round_trip):
    rng = random.Random(0)
    rows = [{"messages": [create_turn(rng) for _ in range(rng.randrange(4))]} for _ in range(600)]
    rows[300] = {"messages": None}
    rows[301] = {"messages": [None, {}]}
    assert round_trip(pyarrow.Table.from_pylist(rows)) == rows


def test_json_values_are_parsed_at_any_depth_and_keep_their_nulls(round_trip):
    values = [{"a": None, "b": [1, 2.5]}, "text", [], None]
    column = pyarrow.array([None if value is None else json.dumps(value) for value in values], pyarrow.json_())
    table = pyarrow.table(
        {
            "top": column,
            "list": pyarrow.ListArray.from_arrays(range(5), column),
            "struct": pyarrow.StructArray.from_arrays([column], ["key"]),
            "map": pyarrow.MapArray.from_arrays(range(5), ["key"] * 4, column),
        }
    )
    expected = [{"top": value, "list": [value], "struct": {"key": value}, "map": {"key": value}} for value in values]
    expected[-1]["struct"] = {}
    assert round_trip(table) == expected


def test_invalid_json_names_its_column(round_trip):
    with pytest.raises(UserError, match="rows 1 to 2: a value of column 'tools' is not JSON"):
        round_trip(pyarrow.table({"tools": pyarrow.array(["[]", "[oops"], pyarrow.json_())}))


@pytest.mark.parametrize(
    ("arrow_type", "values"),
    [
        (pyarrow.large_list(pyarrow.large_string()), [["a"], None, [], ["b", None]]),
        (pyarrow.list_(pyarrow.int32(), 2), [[1, 2], [3, None]]),
        (pyarrow.string_view(), ["a", None, "a string of more than 12 bytes"]),
        (pyarrow.dictionary(pyarrow.int32(), pyarrow.string()), ["a", None, "b", "a"]),
        (pyarrow.map_(pyarrow.string(), pyarrow.int64()), [{"a": 1, "b": None}, None, {}]),
    ],
    ids=str,
)
def test_other_types_keep_their_values_across_batches(round_trip, arrow_type, values):
    table = pyarrow.table({"value": pyarrow.array(values * 150, arrow_type)})
    assert round_trip(table) == [{"value": value} for value in values * 150]


def test_dates_outside_the_range_of_datetime_do_not_stop_reading(round_trip):
    turn_type = pyarrow.list_(pyarrow.struct({"content": pyarrow.string(), "sent": pyarrow.timestamp("ms")}))
    turns = pyarrow.array([[{"content": "hello", "sent": 2**60}]], turn_type)
    (row,) = round_trip(pyarrow.table({"turns": turns, "day": pyarrow.array([-(10**6)], pyarrow.date32())}))
    assert row["turns"][0]["content"] == "hello"
    assert repr(row["day"]) == "a date32[day] value"


@pytest.mark.parametrize("name", WRITERS)
def test_every_truncation_raises(tmp_path, name):
    sink = io.BytesIO()
    WRITERS[name](pyarrow.table({"text": ["a"] * 290}), sink)
    content = sink.getvalue()
    for size in range(0, len(content), 8):
        (tmp_path / name).write_bytes(content[:size])
        with pytest.raises(UserError, match="is not a valid"):
            read_fields(tmp_path / name)


def test_concatenated_streams_raise(tmp_path):
    sink = io.BytesIO()
    write_stream(pyarrow.table({"text": ["a"]}), sink)
    (tmp_path / "a.arrow").write_bytes(sink.getvalue() * 2)
    with pytest.raises(UserError, match="bytes follow its end-of-stream marker"):
        read_fields(tmp_path / "a.arrow")


def test_page_checksums_are_verified(tmp_path):
    options = {"compression": None, "write_page_checksum": True, "write_statistics": False}
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"text": ["original"]}), path, **options)
    path.write_bytes(path.read_bytes().replace(b"original", b"originaX"))
    with pytest.raises(UserError, match=r"not a valid Parquet file.*checksum"):
        read_fields(path)


def test_string_over_the_limit_raises(round_trip, monkeypatch):
    monkeypatch.setattr(files, "MAX_EXAMPLE_CHARACTERS", 1000)
    with pytest.raises(UserError, match="column 'text' is over the limit of 1,000 characters"):
        round_trip(pyarrow.table({"text": ["short", "x" * 1001]}))


@pytest.mark.parametrize(
    ("value", "message"), [("x" * 10**6, "1,000 to 1"), ([0] * 10**5, "a row decodes to")], ids=[0, 1]
)
def test_oversized_parquet_column_raises_only_if_it_is_selected(tmp_path, monkeypatch, value, message):
    monkeypatch.setattr(arrow_rows, "_MAX_CHUNK_BYTES", 10**5)
    monkeypatch.setattr(files, "MAX_EXAMPLE_CHARACTERS", 10**5)
    table = pyarrow.table({"text": ["a"], "text_2": [value]})
    path = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(table, path, compression="zstd")
    assert read_fields(path, ["text"]) == [{"text": "a"}]
    with pytest.raises(UserError, match=message):
        read_fields(path)


def test_long_dictionary_value_is_decoded_in_small_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_rows, "_MAX_CHUNK_BYTES", 10**6)
    text = random.Random(0).randbytes(10**5).hex()
    pyarrow.parquet.write_table(pyarrow.table({"text": [text] * 256}), tmp_path / "a.parquet")
    initial_bytes = pyarrow.total_allocated_bytes()
    records = read_records(tmp_path / "a.parquet")
    assert next(records).fields == {"text": text}
    assert pyarrow.total_allocated_bytes() - initial_bytes < 32 * len(text)
