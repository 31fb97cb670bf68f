"""The columns, statuses and escaping of results.csv."""

import pytest

from sketchax.report import write_report
from tests.support.report_runs import ReportPage, read_csv_rows, write_run


def test_each_differing_setting_has_one_column(tmp_path):
    links = {"Experiment.steps": "STEPS", "Schedule.steps": "STEPS"}
    for seed, steps in enumerate(("10", "20")):
        extra_bindings = dict.fromkeys(links, steps) | {
            "Net.layers": str(seed),
            "Net.same": "1",
            "Net.shift": f"-{steps}.5",
        }
        write_run(tmp_path, seed=seed, loss=1 / 3 + seed, extra_bindings=extra_bindings, links=links)
    first, second = read_csv_rows(tmp_path)
    columns = ["run", "status", "eval/loss", "optimizer", "LEARNING_RATE", "SEED", "STEPS", "Net.layers", "Net.shift"]
    assert list(first)[:10] == [*columns, "variant"]
    assert [first[name] for name in columns] == [
        "SM3-0.1-0",
        "done",
        repr(1 / 3),
        "SM3",
        "0.1",
        "0",
        "10",
        "0",
        "-10.5",
    ]
    assert second["STEPS"] == "20"


def test_difference_between_a_macro_and_a_literal_is_shown(tmp_path):
    write_run(tmp_path, name="a", extra_bindings={"SM3.momentum": "0.9"}, links={"SM3.momentum": "BETA"})
    write_run(tmp_path, name="b", extra_bindings={"SM3.momentum": "0.5"})
    assert [row["SM3.momentum"] for row in read_csv_rows(tmp_path)] == ["0.9", "0.5"]


def test_statuses_of_unfinished_and_damaged_runs(tmp_path):
    cut = write_run(tmp_path, name="cut", seed=1)
    (cut / "summary.json").unlink()
    with (cut / "metrics.jsonl").open("a") as file:
        file.write('{"step": 30, "eval/lo')
    (write_run(tmp_path, name="extended", seed=2) / "summary.json").write_text('{"step": 10, "eval/loss": 5.0}')
    (write_run(tmp_path, name="broken", seed=3) / "summary.json").write_bytes(b"\xff{")
    (write_run(tmp_path, name="newer", seed=4) / "run.json").write_text('{"format_version": 2}')
    (write_run(tmp_path, name="line", rate=0.3) / "metrics.jsonl").write_text('\0\0\n{"step": 20, "eval/loss": null}\n')
    write_run(tmp_path, name="nan", rate=9.0, status="diverged", error="Not finite.")
    write_run(tmp_path, "Muon", name="early", status="crashed", error="Traceback\nBoom")
    text = write_report([tmp_path], tmp_path)
    assert {row["run"]: (row["status"], row["eval/loss"]) for row in read_csv_rows(tmp_path)} == {
        "cut": ("unfinished", "2.0"),
        "extended": ("unfinished", "2.0"),
        "broken": ("damaged", ""),
        "newer": ("damaged", ""),
        "line": ("done", "2.0"),
        "nan": ("diverged", ""),
        "early": ("crashed", ""),
    }
    for problem in ("summary.json is damaged", "has format 2", "metrics.jsonl:1 is damaged", "Boom"):
        assert problem in text
        assert problem in ReportPage(tmp_path).text


@pytest.mark.slow
def test_user_text_is_escaped_in_every_output(tmp_path):
    labels = ["=1+1", "_$\\nope{$ <b>名", "<script>\x1b[2J\udcff"]
    for index, label in enumerate(labels):
        for rate in (0.1, 0.3):
            text = {"swept": {"@name": "-1", "number": -1}, "metrics": {f"sketch/{label}/0": 2.0}, "error": label}
            write_run(tmp_path, rate=rate, name=f"+<b>{index}{rate}", status="done", label=label, **text)
    terminal = write_report([tmp_path], tmp_path, picture=tmp_path / "figure.png")
    assert "\x1b" not in terminal
    assert "<script>\\x1b[2J" in terminal
    page = ReportPage(tmp_path)
    assert not page.tags & {"script", "b"}
    assert labels[1] in page.text
    assert len(page.figures) == 6
    assert all(labels[1] in texts for texts in page.figures)
    assert all(address.startswith(("data:", "#")) for address in page.addresses)
    row = read_csv_rows(tmp_path)[0]
    assert (row["run"], row["variant"], row["'@name"], row["number"]) == ("'+<b>00.1", "'=1+1", "'-1", "-1")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
