"""Every format and compression gives the same records."""

import bz2
import csv
import functools
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from compression import zstd

from sketchax.data import Text
from sketchax.data.sources import formats
from sketchax.data.sources.files import Portion, read_chunks, read_lines
from sketchax.data.sources.formats import Record, RecordFormat, is_divisible, read_records
from sketchax.errors import UserError

ROWS = [{"id": str(index), "text": f'Café {index}; "so",\nthen\tmore' + " x" * (index % 9)} for index in range(300)]
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": functools.partial(lzma.compress, preset=0),
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


def encode_csv(delimiter=",", title=""):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([list(ROWS[0]), *(row.values() for row in ROWS)])
    return (title + buffer.getvalue()).encode()


def encode_table(write_table):
    buffer = io.BytesIO()
    write_table(pyarrow.Table.from_pylist(ROWS), buffer)
    return buffer.getvalue()


def write_arrow_stream(table, sink):
    with pyarrow.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def read_fields(path, **options):
    return [record.fields for record in read_records(path, **options)]


JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CONTENTS = {
    "a.jsonl": JSON_LINES,
    "a.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "array.jsonl": json.dumps(ROWS).encode(),
    "a.csv": encode_csv(),
    "semicolons.CSV": encode_csv(";", "\ufeffMy corpus;\r\n;\r\n\r\n"),
    "a.tsv": encode_csv("\t", "A title\n"),
    "a.parquet": encode_table(functools.partial(pyarrow.parquet.write_table, row_group_size=40)),
    "a.feather": encode_table(pyarrow.feather.write_feather),
    "a.arrow": encode_table(write_arrow_stream),
}


@pytest.mark.parametrize("suffix", ["", *COMPRESSORS])
@pytest.mark.parametrize("name", CONTENTS)
def test_every_format_and_compression_gives_the_same_records(tmp_path, name, suffix):
    path = tmp_path / f"{name}{suffix}"
    compress = COMPRESSORS.get(suffix, bytes)
    path.write_bytes(compress(CONTENTS[name]))
    assert read_fields(path) == ROWS
    assert is_divisible(path) == (path.name in ("a.jsonl", "a.parquet"))
    if is_divisible(path):
        for count in (2, 13):
            portions = [Portion(index, count) for index in range(count)]
            assert [fields for portion in portions for fields in read_fields(path, portion=portion)] == ROWS


def test_new_format_needs_one_function_and_one_entry(tmp_path, monkeypatch):
    def read_key_values(file, options):
        for line_number, line in enumerate(read_lines(file), 1):
            name, _, value = line.partition("=")
            yield Record({name: value}, file, line_number)

    monkeypatch.setattr(formats, "FORMATS", [*formats.FORMATS, RecordFormat((".kv",), read_key_values)])
    texts = [f"Document {index**3}" for index in range(300)]
    (tmp_path / "a.kv.gz").write_bytes(gzip.compress("".join(f"text={text}\n" for text in texts).encode()))
    (tmp_path / "a.json").write_text(json.dumps([{"text": text} for text in texts]))
    assert Text(tmp_path / "a.kv.gz").fingerprint == Text(tmp_path / "a.json").fingerprint


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_concatenated_streams_are_read_and_truncated_or_misnamed_ones_raise(tmp_path, suffix):
    content = COMPRESSORS[suffix](JSON_LINES)
    path = tmp_path / f"a.jsonl{suffix}"
    path.write_bytes(content * 2)
    assert read_fields(path) == ROWS * 2
    path.write_bytes(content[:-20])
    with pytest.raises(UserError, match="is not a valid"):
        read_fields(path)
    with pytest.raises(UserError, match=r"not UTF-8 text\. If the file is compressed"):
        list(read_chunks(path.rename(tmp_path / "a.txt")))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_corrupt_second_stream_raises(tmp_path, suffix):
    content = COMPRESSORS[suffix](JSON_LINES)
    path = tmp_path / f"a.jsonl{suffix}"
    path.write_bytes(content + bytes(2**17) + content + bytes(4))  # Padding is valid.
    assert read_fields(path) == ROWS * 2
    for corrupt_stream in (b"?" + content[1:], content[:3], content[:10] + bytes(40) + content[50:]):
        path.write_bytes(content + corrupt_stream)
        with pytest.raises(UserError, match="is not a valid"):
            read_fields(path)


def test_zstd_with_the_longest_window_is_read(tmp_path):
    path = tmp_path / "a.jsonl.zst"
    with zstd.open(path, "wb", options={zstd.CompressionParameter.window_log: 31}) as stream:
        stream.write(JSON_LINES)
    assert read_fields(path) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a"}, 3]', "item 2: not a JSON object"),
        ("a.json", b'[{"text": "a"}, {"te', "not one JSON array"),
        ("a.json", b'{\n "data": []\n}', "line 1: not JSON"),
        ("a.csv", b"id,text\n1,a\n2,b\n3,c,d\n", "row 4: 3 cells under a header of 2"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "row 3: not valid CSV"),
        ("a.parquet", CONTENTS["a.parquet"][:-9], "not a valid Parquet file"),
        ("a.arrow", CONTENTS["a.arrow"][:-99], "not a valid Arrow file"),
        ("a.jsonl", b"PK\3\4\x14\0", "binary data"),
    ],
    ids=range(8),
)
def test_invalid_file_raises_with_its_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_fields(tmp_path / name)
