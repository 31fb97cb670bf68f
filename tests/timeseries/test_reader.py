"""Reading a series from CSV files as spreadsheets, pandas and statistical agencies write them."""

import datetime

import numpy as np
import pandas as pd
import pytest

from sketchax.errors import UserError
from sketchax.timeseries.reader import SeriesReader

ROWS = [(datetime.date(2024, 1, day), value) for day, value in ((10, 1316.5), (11, -2.25), (13, 0.125), (14, 7.0))]
EXPECTED_VALUES = [1316.5, -2.25, np.nan, 0.125, 7.0]


@pytest.fixture
def read_timeline(tmp_path):
    """Writes text or bytes to a CSV file, and reads it with the given options."""

    def read_timeline(content, **options):
        path = tmp_path / "series.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return SeriesReader(**options).read_timeline(path)

    return read_timeline


def format_csv(row_format="{:%Y-%m-%d},{}\n", header="date,value\n", rows=ROWS):
    return header + "".join(row_format.format(*cells) for cells in rows)


def format_next_time(timeline):
    step_count = len(timeline.values)
    return timeline.get_times(step_count, step_count + 1).astype(str)[0]


@pytest.mark.parametrize(
    "text",
    [
        format_csv(),
        format_csv(header=""),
        format_csv(rows=ROWS[::-1]),
        "\ufeff" + format_csv().replace("\n", "\r\n"),
        format_csv().replace(",", ";").replace(".", ","),
        "sep=;\nDatum;Wert\n10.01.2024;1.316,5\n11.01.2024;-2,25\n13.01.2024;0,125\n14.01.2024;7\n",
        format_csv('{:%m/%d/%Y},"{:,}"\n'),
        format_csv("{:%d %b %Y}\t{}\n", "date\tvalue\n"),
        format_csv('"{:%B %d, %Y}",{}\n'),
        format_csv("{:%Y%m%d},{}\n"),
        "date,value\n45301,1316.5\n45302,-2.25\n45304,0.125\n45305,7\n",
        "Wert;Datum\n1316,5;45301,0\n-2,25;45302,0\n0,125;45304,0\n7;45305,0\n",
        format_csv("{:%Y/%m/%d} 00:00,{}\n,\n\n", "Readings, 2024\n\n# a comment\ndate,value\n") + "Source: a meter\n",
        format_csv(header="Readings\n"),
        format_csv("{:%Y-%m-%d}/2024-12-31,{}\n"),
        format_csv() + "Total,1321.375\nAverage:,330.3\n",
        format_csv(header="date,value\nGrand total,1321.375\n"),
        format_csv("{:%Y-%m-%d},Total,{}\n", "date,kind,value\n"),
        format_csv("{:%Y-%m-%d} 00:00:00+09:00,{}\n"),
        format_csv("{:%Y-%m-%d}T00:00-0500,{}\n"),
        format_csv("{:%Y-%m-%d}+01:00,{}\n"),
        format_csv("{0:%Y},{0:%m},{0.day},{1}\n", "Year,Month,Day,value\n", ROWS[::-1]),
        format_csv(header="Readings, by day, north\ndate,value\n"),
        format_csv("{1},north,{0}\n", "value,site,date\n") + ",north,2024-01-12\nN/A,north,2024-01-15\n",
    ],
)  # fmt: skip
def test_file_variants_give_the_same_timeline(read_timeline, text):
    timeline = read_timeline(text)
    np.testing.assert_array_equal(timeline.values, EXPECTED_VALUES)
    assert timeline.name in ("value", "Wert", "2")
    assert timeline.get_times(4, 6).astype(str).tolist() == ["2024-01-14", "2024-01-15"]


@pytest.mark.parametrize(
    ("text", "message", "options", "expected"),
    [
        ("d,v\n01/02/2024,1\n01/03/2024,2\n", "row 2: .* may have the day", {"date_format": "%d/%m/%Y"}, [1, 2]),
        ("d,v\n30/01/24,1\n31/01/24,2\n", "no year of four digits", {"date_format": "%d/%m/%y"}, [1, 2]),
        ("d;v\n2024-01-01;1.234\n2024-01-02;5\n", "row 2: '1.234' may have a decimal", {"decimal": ","}, [1234, 5]),
        ("d,a,B\n2024-01-01,1,3\n2024-01-02,2,4\n", "Series.column to one of 'a', 'B'", {"column": "b"}, [3, 4]),
        ("d,v\n2024-01-01,1\n2024-01-01,2\n2024-01-02,4\n", "row 3: .* repeats", {"step": "D"}, [1.5, 4]),
        ("v\n1\nERR\n-99\n2\n", "row 3: 'ERR' is not a number", {"missing": ["err", -99]}, [1, np.nan, np.nan, 2]),
    ],
)  # fmt: skip
def test_ambiguous_file_raises_unless_an_option_resolves_it(read_timeline, text, message, options, expected):
    with pytest.raises(UserError, match=message):
        read_timeline(text)
    np.testing.assert_array_equal(read_timeline(text, **options).values, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("d,v\n2024-01-01,1,5\n2024-01-02,2,5\n", "row 2: '5' has no column in the header"),
        ("v\n1,5\n2,5\n", "row 2: '5' has no column in the header"),
        ("v\n1\n\n2\n", "row 3 is empty, which may be a missing value"),
        ("d,v\n2024-02-30,1\n2024-03-01,2\n2024-03-02,2\n", "row 2: '2024-02-30' is not a date"),
        (format_csv() + "Forecast,9\n", "row 6: 'Forecast' is not a date"),
        ("v\n1\n2\n1\n3\n7\n", "row 6 is the sum of the others"),
        ("m,v\nw2,1\nw1,2\nw0,3\n", "row 2: the column 'm' looks like time, but 'w2'"),
        ("m,v\nMarch,1\nFebruary,2\nJanuary,3\n", "looks like time"),
        ("site,x,v\nn,FY2021,1\nn,FY2020,2\nn,FY2019,3\n", "'x' looks like time"),
        ("year,v\n2020.5,1\n2020.25,2\n2020.0,3\n", "looks like time"),
        ("days ago,v\n0,1\n1,2\n2,3\n", "looks like time"),
        ("hour,v\n23,1\n0,2\n23,3\n", "looks like time"),
        ("x,v\n2311,1\n2312,1\n2401,2\n2402,3\n", "2 columns contain numbers"),
        ("month,v\n2311,1\n2312,1\n2401,2\n2402,3\n", "row 4: '2401' looks like a date or a time"),
        ("period,v\n202003,1\n202004,1\n202101,2\n202102,3\n", "row 4: '202101' looks like a date"),
        ("period,v\n202051,1\n202052,1\n202101,2\n202102,3\n", "row 4: '202101' looks like a date"),
        ("d,v\n2024-01-01 00:00+01:00,1\n2024-01-02 00:00,2\n", "row 3: .* has no offset"),
        (format_csv() + "2024-01-15,1\n2024-01-16 07:00,1\n", "row 7: .* lies between"),
        ("t,v\n1,1\n2,1\n3,1\n99999999999,1\n", "the limit is 20,000,000"),
        ("date,v\n112020,1\n122020,1\n012021,2\n022021,3\n", "looks like a date"),
        ("period,v\n" + "".join(f"{year}{half},1\n" for year in range(2020, 2024) for half in (1, 2)), "looks like a"),
        ("time,v\n0835,1\n0845,1\n0855,2\n0905,3\n", "row 5: '0905' looks like a date or a time"),
        ("year,v\n2019,1\n2020,1\n2021,2\nSource: a census,2022\n", "row 5: 'Source: a census' is not a time"),
        ("0\n1.5\n2.0\n1.0\n", "the header that pandas writes"),
        ("", "no rows of numbers"),
        ("# only a comment\n\n", "no rows of numbers"),
        pytest.param("1\n" * 2000 + "," * 2000, "one row has 2,001 cells", id="one very wide row"),
    ],
)
def test_invalid_file_raises(read_timeline, text, message):
    with pytest.raises(UserError, match=message):
        read_timeline(text)


@pytest.mark.parametrize(
    ("times", "step_count", "next_time"),
    [
        (["2023-11", "2023-12", "2024-02"], 4, "2024-03-01"),
        (["2023-03-31", "2023-06-30", "2023-09-30"], 3, "2023-12-31"),
        (["2023Q1", "2023Q2", "2023Q4"], 4, "2024-01-01"),
        ([f"2024-01-{day:02}" for day in (4, 5, 8, 9, 10, 12)], 7, "2024-01-15"),
        (["2024-03-31T01:00+01:00", "2024-03-31T03:00+02:00"], 2, "2024-03-31 02:00:00"),
        (["2024-01-01,11:00 AM", "2024-01-01,1:00 PM"], 2, "2024-01-01 15:00:00"),
        (["2023 Q4", "2023 Q2", "2023 Q1"], 4, "2024-01-01"),
        (["Q4 2023", "q2-2023", "1Q2023"], 4, "2024-01-01"),
        (["20231", "20232", "20233", "20234", "20241"], 5, "2024-04-01"),
        (["202311", "202312", "202402"], 4, "2024-03-01"),
        (["2024M02", "2023M12", "2023M11"], 4, "2024-03-01"),
        (["2024 Feb", "2023 Dec", "2023 Nov"], 4, "2024-03-01"),
        (["2021-W01", "2020-W53", "2020-W52"], 3, "2021-01-11"),
        (["2023123122", "2023123123", "2024010100"], 3, "2024-01-01 01:00:00"),
        (["2024-02-29", "2024-03-29", "2024-04-30", "2024-05-31"], 4, "2024-06-28"),
        (["2024-03-31 00:00+01:00", "2024-04-01 00:00+02:00", "2024-04-02 00:00+02:00"], 3, "2024-04-03"),
        (["2024-03-01 00:00+01:00", "2024-04-01 00:00+02:00"], 2, "2024-05-01"),
        (
            ["2024-03-30 18:00+01:00", "2024-03-31 00:00+01:00", "2024-03-31 06:00+02:00", "2024-03-31 12:00+02:00"],
            4,
            "2024-03-31 18:00:00",
        ),
        (["1990", "1995", "2005"], 4, "2010"),
    ],
)
def test_step_follows_the_calendar(read_timeline, times, step_count, next_time):
    timeline = read_timeline("".join(f"{time},1.5\n" for time in times))
    assert len(timeline.values) == step_count
    assert format_next_time(timeline) == next_time


@pytest.mark.parametrize(
    ("text", "options", "next_time"),
    [
        ("Date,v\n45292,1\n45323,2\n45352,3\n", {}, "2024-04-01"),
        ("date,v\n45292,1\n45292.04166667,2\n45292.08333333,3\n", {}, "2024-01-01 03:00:00"),
        ("when,v\n45292,1\n45293,2\n45294,3\n", {"date_format": "excel"}, "2024-01-04"),
        ("step,v\n45292,1\n45293,2\n45294,3\n", {}, "45295"),
    ],
)
def test_spreadsheet_serial_day_numbers(read_timeline, text, options, next_time):
    timeline = read_timeline(text, **options)
    assert len(timeline.values) == 3
    assert format_next_time(timeline) == next_time


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (",year,v\n0,2021,3\n1,2020,2\n2,2019,1\n", {"column": "v"}),
        ("year,quarter,v\n2021,Q1,3\n2020,Q4,2\n2020,Q3,1\n", {}),
        ("year,month,v\n2021,Jan,3\n2020,Dec,2\n2020,Nov,1\n", {}),
        ("week,v\n202201,3\n202152,2\n202151,1\n", {}),
        ("month,v\n2401,3\n2312,2\n2311,1\n", {"date_format": "%y%m"}),
        ("m,v\nw0,1\nw1,2\nw2,3\nTotal,6\n", {"time_column": False}),
        ("v,Jahre\n3,2021\n2,2020\n1,2019\n", {"column": "v"}),
        (",ym,v\n0,202101,3\n1,202012,2\n2,202011,1\n", {"column": "v"}),
        ("id,unix,v\n1,1700000120,3\n2,1700000060,2\n3,1700000000,1\n", {"column": "v"}),
        ("timestamp,v\n1704067200000,1\n1706745600000,2\n1709251200000,3\n", {}),
        (",0\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3\n", {}),
        (",0\n0,1\n1,2\n2,3\n", {}),
        ("date,2024\n2024-01-01,1\n2024-01-02,2\n2024-01-03,3\n", {}),
        ("time,v\n0.1,1\n0.2,2\n0.3,3\n", {}),
        ("d,v\n01.03.2024 23:00 -0500,1\n02.03.2024 23:00 -0500,2\n03.03.2024 23:00 -0500,3\n",
         {"date_format": "%d.%m.%Y %H:%M %z"}),
        ("d,v\n2024-03-01 00:00+02,0\n2024-03-01 09:00+02,2\n2024-03-02 00:00+02:00,2\n2024-03-03 01:00+02:00,3\n",
         {"step": "D"}),
        ("d,v\n2024-10-27 03:00,3\n2024-10-27 02:00,2\n2024-10-27 02:00,1\n", {"time_zone": "Europe/Berlin"}),
        ("d,v\n2024-03-31 01:00,1\n2024-03-31 03:00,2\n2024-03-31 04:00,3\n", {"time_zone": "Europe/Berlin"}),
    ],
)  # fmt: skip
def test_values_are_chronological_without_false_gaps(read_timeline, text, options):
    assert read_timeline(text, **options).values.tolist() == [1, 2, 3]


@pytest.mark.parametrize("levels", [["Price", "Ticker"], None])
@pytest.mark.parametrize(
    ("symbols", "column", "expected_index"), [("A", "Close", 0), ("A", 3, 1), ("AB", "open a", 2), ("AB", "Close B", 1)]
)
def test_stacked_header_from_pandas(read_timeline, levels, symbols, column, expected_index):
    columns = pd.MultiIndex.from_product([["Close", "Open"], list(symbols)], names=levels)
    values = np.arange(6.0 * len(columns)).reshape(6, -1)
    dates = pd.bdate_range("2021-03-01", periods=6, name="Date")
    text = pd.DataFrame(values, dates, columns).to_csv()
    timeline = read_timeline(text, column=column, time_column="Date")
    assert timeline.values.tolist() == values[:, expected_index].tolist()
    with pytest.raises(UserError, match=r"one of 'Close A', .*'Open A'"):
        read_timeline(text)


@pytest.mark.parametrize("name", ["Temperatur °C", "Umsatz in €"])
def test_windows_1252_file_gives_the_same_timeline_as_utf_8(read_timeline, name):
    text = format_csv("{:%Y-%m-%d},{} €\n", f"date,{name}\n")
    timeline = read_timeline(text.encode("cp1252"), column=name)
    assert timeline.name == name
    np.testing.assert_array_equal(timeline.values, EXPECTED_VALUES)


@pytest.mark.parametrize(("header", "encoding"), [("日付,気温（℃）\n", "shift_jis"), ("Дата,Цена\n", "cp1251")])
def test_header_in_another_legacy_encoding_does_not_change_the_values(read_timeline, header, encoding):
    timeline = read_timeline(format_csv(header=header).encode(encoding))
    np.testing.assert_array_equal(timeline.values, EXPECTED_VALUES)


def test_invalid_byte_in_a_note_does_not_change_utf_8_cells(read_timeline):
    text = format_csv("{:%Y-%m-%d},{} €\n", "date,Größe\n")
    timeline = read_timeline(text.encode() + b"\xa9 the author\n")
    assert timeline.name == "Größe"
    np.testing.assert_array_equal(timeline.values, EXPECTED_VALUES)


def test_invalid_byte_in_a_number_raises(read_timeline):
    with pytest.raises(UserError, match=r"row 3: .* is not a number"):
        read_timeline(b"v\n1\n2\x815\n3\n")
