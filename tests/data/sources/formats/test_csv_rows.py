"""CSV and TSV files give every row that was written, or an error that names the cause."""

import csv
import io
import random

import pytest

from sketchax.data.sources import files
from sketchax.data.sources.formats import csv_rows
from sketchax.data.sources.formats.csv_rows import read_csv_table
from sketchax.errors import UserError


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
@pytest.mark.parametrize("header", [["text"], ["", "text"], ["text", "score (%)"], ["true?", "text", "€"]], ids=str)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_output_of_the_csv_module_is_read(parse_file, create_texts, name, delimiter, header, quoting):
    for seed in range(10):
        texts = create_texts(random.Random(seed), 20, extra_words=["\n", "\t"])
        rows = [[text if column == "text" else 1 for column in header] for text in texts]
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows([header, *rows])
        assert [fields["text"] for fields in parse_file(name, buffer.getvalue())] == texts


@pytest.mark.parametrize("template", ["{}\n", "1\t{}\n", "{0}\t1\n"])
def test_tsv_with_no_quoting_keeps_its_rows_and_quotes(parse_file, create_texts, monkeypatch, template):
    monkeypatch.setattr(csv_rows, "_SAMPLE_LINES", 20)
    for seed in range(10):
        texts = ["no quote"] * 30 + ['"It opens', 'and closes."', '"Whole."', 'He said "no".']
        texts += create_texts(random.Random(seed), 40)
        rows = parse_file("a.tsv", "".join(map(template.format, ["text", *texts])))
        assert [fields["text"] for fields in rows] == texts


def test_spaces_after_delimiters_are_dropped_only_if_the_header_has_them(parse_file):
    assert parse_file("a.csv", 'id, text\n1, "a, b"\n') == [{"id": "1", "text": "a, b"}]
    assert parse_file("a.csv", "id,text\n1,  indented\n") == [{"id": "1", "text": "  indented"}]


def test_tsv_that_fits_both_dialects_raises(parse_file):
    with pytest.raises(UserError, match=r"row 3: .*ambiguous"):
        parse_file("a.tsv", 'id\ttext\n1\tplain\n2\t"It opens\n\n3\tand closes."\n')
    assert parse_file("a.tsv", 'id\ttext\n1\t"a line\n"\n') == [{"id": "1", "text": "a line\n"}]


@pytest.mark.parametrize("row", ["," * 101, ",".join(['"' + "a" * 400 + "\n" + '"'] * 3)], ids=["cells", "length"])
def test_row_over_a_limit_raises(parse_file, monkeypatch, row):
    monkeypatch.setattr(files, "MAX_EXAMPLE_CHARACTERS", 1000)
    monkeypatch.setattr(files, "MAX_DELIMITERS", 100)
    with pytest.raises(UserError, match=r"row 2: .*over the limit of 1,000 characters or 100 delimiters"):
        parse_file("a.csv", f"a,b,text\n{row}\n")


@pytest.mark.parametrize("ending", ["", "\r\n"])
def test_table_keeps_titles_blank_rows_and_decimal_commas(tmp_path, ending):
    path = tmp_path / "a.csv"
    path.write_bytes(f'\ufeffA title\r\n\r\n2024; 1,5\r\n"a;b" ;2,5{ending}'.encode())
    assert read_csv_table(path) == (";", [["A title"], [], ["2024", "1,5"], ["a;b", "2,5"]])


@pytest.mark.parametrize(
    ("content", "message"), [(b'a,b\n1,"2\n3,4\n', "row 2: not valid CSV"), (b"a,b\n1,2\xb0\n", "line 2: not UTF-8")]
)
def test_table_with_an_unclosed_quote_or_invalid_bytes_raises(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_csv_table(tmp_path / "a.csv")
