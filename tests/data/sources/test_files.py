"""The text and the lines of one file."""

import gzip

import pytest

from sketchax.data.sources import files
from sketchax.data.sources.files import Portion, read_chunks, read_lines
from sketchax.errors import UserError


@pytest.fixture
def write_file(tmp_path):
    def write_content(content):
        path = tmp_path / "a.txt"
        path.write_bytes(content)
        return path

    return write_content


@pytest.mark.parametrize("chunk_size", [*range(3, 12), 2**18])
@pytest.mark.parametrize("terminator", ["\n", "\r\n"])
def test_carriage_return_within_a_line_becomes_a_space(write_file, monkeypatch, terminator, chunk_size):
    monkeypatch.setattr(files, "_CHUNK_SIZE", chunk_size)
    path = write_file(terminator.join(["a", "a\rb", "", "déjà vu", "c\rd\re", ""]).encode())
    assert list(read_lines(path)) == ["a", "a b", "", "déjà vu", "c d e"]


def test_carriage_return_ends_lines_only_in_a_file_with_no_line_feed(write_file):
    assert list(read_lines(write_file(b"a\rb\rc"))) == ["a", "b", "c"]
    assert list(read_lines(write_file(b"a\rb\rc\n"))) == ["a b c"]


@pytest.mark.parametrize("chunk_size", [1, 2, 2**18])
def test_byte_order_mark_is_dropped_and_line_ends_become_line_feeds(write_file, monkeypatch, chunk_size):
    monkeypatch.setattr(files, "_CHUNK_SIZE", chunk_size)
    assert "".join(read_chunks(write_file("\ufeffé\r\n😀\rc\n".encode()))) == "é\n😀\nc\n"


@pytest.mark.parametrize("portion_count", [2, 7, 500])
def test_portions_contain_each_line_once(write_file, portion_count):
    expected = [f"é{index}" * (index % 5) for index in range(1, 50)]
    path = write_file("\r\n".join(expected).encode())
    portions = [Portion(index, portion_count) for index in range(portion_count)]
    assert [line for portion in portions for line in read_lines(path, portion)] == expected


def test_invalid_bytes_are_reported_with_their_line_and_then_skipped(write_file, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_SIZE", 4)
    path = write_file(b"one\nt\xffwo\nthree\nfo\0ur\n\xc3")
    messages = []
    assert "".join(read_chunks(path, on_error=messages.append)) == "one\ntwo\nthree\nfour\n"
    expected_starts = ["line 2: not UTF-8", "line 4: a NUL byte", "line 5: not UTF-8"]
    for message, expected_start in zip(messages, expected_starts, strict=True):
        assert message.startswith(f"{path}, {expected_start}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(b"text"), "If the file is compressed, Parquet or Arrow, give it that suffix"),
        (b"PK\3\4\x14\0", "a NUL byte"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    ],
    ids=["gzip", "zip", "git-lfs"],
)
def test_file_that_is_not_the_text_raises(write_file, content, message):
    with pytest.raises(UserError, match=message):
        list(read_chunks(write_file(content)))
