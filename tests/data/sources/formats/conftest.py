import pytest

from sketchax.data.sources.formats import read_records


@pytest.fixture
def parse_file(tmp_path):
    """Returns a function that writes `text` to the file `name`, and returns the fields of its records."""

    def write_and_read(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return [record.fields for record in read_records(tmp_path / name)]

    return write_and_read


@pytest.fixture
def create_texts():
    """Returns a function that draws short texts with quotes, delimiters and any `extra_words`."""
    words = ["a", "so", '"', '"said"', "é", "😀", ",", ";", "|", "\\", "]", "}", "'"]

    def draw_texts(rng, count, extra_words=()):
        return [" ".join([*rng.choices([*words, *extra_words], k=rng.randrange(6)), "end"]) for _ in range(count)]

    return draw_texts
