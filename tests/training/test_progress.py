"""The progress display."""

import sys

from sketchax.training import progress
from sketchax.training.progress import Progress


def show_progress(monkeypatch, seconds_by_step):
    """Reports each step of a run from step 10 to 100 at its time on a mock clock."""
    with Progress(10, 100, unit="images") as display:
        for step, seconds in seconds_by_step.items():
            monkeypatch.setattr(progress, "monotonic", lambda seconds=seconds: seconds)
            display.update(step, 100 / step, 12345.6)
        display.print_line("done")


def test_plain_output_has_the_first_line_the_last_and_one_every_five_seconds(monkeypatch, capsys):
    show_progress(monkeypatch, {20: 60, 30: 63, 40: 66, 50: 69, 100: 70})
    assert capsys.readouterr().out.splitlines() == [
        "step 20/100  loss 5.0000  12,346 images/s  ? left",
        "step 40/100  loss 2.5000  12,346 images/s  00:18 left",
        "step 100/100  loss 1.0000  12,346 images/s  00:00 left",
        "done",
    ]


def test_run_that_stops_early_shows_its_last_step(monkeypatch, capsys):
    show_progress(monkeypatch, {20: 0, 25: 1})
    assert capsys.readouterr().out.endswith("step 25/100  loss 4.0000  12,346 images/s  00:15 left\n")


def test_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show_progress(monkeypatch, {20: 0, 50: 30})
    output = capsys.readouterr().out
    assert "done\n" in output
    last_bar = output.split("\r")[-1]
    assert last_bar.startswith("step 50/100 |")
    assert "| loss 2.0000  12,346 images/s  00:50 left" in last_bar
