"""Runs a sweep's trials in the test's own process, and reads its results."""

import csv

from sketchax.report import _page
from sketchax.sweeps import _scheduler


class InProcessExecutor:
    """Replaces `LocalExecutor`. `started_trials` lists the directory name of each trial that starts."""

    def __init__(self, runner, before_trial=lambda trial: None):
        self.started_trials = []
        self._runner = runner
        self._before_trial = before_trial

    def check_config(self, args):
        return self._runner.check_config(args, use_one_device=False)

    def allocate_workers(self, checks, requested_count):
        return ""

    def poll_trials(self, queue, options):
        trial = queue.pop(0)
        trial.save_status("running")
        self.started_trials.append(trial.directory.name)
        self._before_trial(trial)
        trial.save_status(*self._runner.run_trial(trial, trial.directory / "log.txt", options))
        return [trial]

    def close(self):
        pass


def install_in_process_executor(monkeypatch, runner, before_trial=lambda trial: None):
    """Makes sweeps use `runner`. Returns the list that receives the name of each trial that starts."""
    executor = InProcessExecutor(runner, before_trial)
    monkeypatch.setattr(_scheduler, "LocalExecutor", lambda signals: executor)
    disable_figures(monkeypatch)
    return executor.started_trials


def disable_figures(monkeypatch):
    """Leaves the figures out of report.html. Drawing them takes longer than a small trial."""
    monkeypatch.setattr(_page, "_render_figure_sections", lambda comparison: {})
    monkeypatch.setattr(_page, "_render_figure", lambda figure, caption: "")


def read_results(directory):
    """Returns the rows of results.csv by run name."""
    with (directory / "results.csv").open(newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}
