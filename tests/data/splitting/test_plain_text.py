"""The spans that are held out of a short plain text."""

import pytest

from tests.support.corpora import NUMBERED_LINES, split_plain_text
from tests.support.text_files import write_lines

NOTICE = "This notice stands at the top of every chapter."


def split_lines(path, fraction):
    return [text.decode().splitlines() for text in split_plain_text(path, fraction)]


@pytest.mark.parametrize("fraction", [0.01, 0.05, 0.5, 0.9])
def test_split_partitions_the_lines(numbered_file, fraction):
    training_lines, held_out_lines = split_lines(numbered_file, fraction)
    assert sorted(training_lines + held_out_lines) == NUMBERED_LINES
    assert training_lines == sorted(training_lines)
    assert len(held_out_lines) / len(NUMBERED_LINES) == pytest.approx(fraction, rel=0.1)


def test_every_tenth_of_the_text_has_held_out_lines(numbered_file):
    _, held_out_lines = split_lines(numbered_file, 0.05)
    assert {int(line[:5]) // 500 for line in held_out_lines} == set(range(10))


def test_split_keeps_characters_whole(tmp_path):
    text = "".join(map(chr, range(0x4E00, 0x6000)))
    path = write_lines(tmp_path / "a.txt", [text], line_end="")
    training_text, held_out_text = split_plain_text(path, 0.1)
    assert "".join(sorted(training_text.decode() + held_out_text.decode())) == text


def test_long_line_of_the_training_text_is_not_held_out(tmp_path):
    unique_lines = [f"Line {index:05} of the text occurs in one place only." for index in range(4000)]
    path = write_lines(tmp_path / "book.txt", [f"{NOTICE}\n{line}" for line in unique_lines])
    training_lines, held_out_lines = map(set, split_lines(path, 0.1))
    assert held_out_lines == set(unique_lines) - training_lines
    assert len(held_out_lines) > 300
    assert NOTICE in training_lines


def test_no_part_of_a_repeated_paragraph_is_held_out(tmp_path):
    paragraphs = []
    for index in range(100):
        paragraphs += ["boilerplate " * 300, f"own{index} " * 700]
    _, held_out_text = split_plain_text(write_lines(tmp_path / "book.txt", paragraphs), 0.1)
    assert b"own" in held_out_text
    assert b"plate" not in held_out_text
