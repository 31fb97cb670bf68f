"""Runs that commit 728c548 stored. To make these tests pass, change the code and never the stored files.

Each run has its checkpoint of step 2, and the metrics that it went on to log up to step 4.
"""

import json
import shutil
from pathlib import Path

import pytest

from sketchax.cli import main

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/runs_728c548"


def read_losses(run_name):
    """Returns every logged loss, by step and metric name."""
    losses = {}
    for line in Path(run_name, "metrics.jsonl").read_text().splitlines():
        record = json.loads(line)
        for name, value in record.items():
            if "/loss" in name:
                losses[record["step"], name] = value
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("run_name", ["documents", "conversations", "mixture", "lora", "optax"])
def test_stored_run_resumes_with_the_same_losses(run_name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))
    expected = read_losses(run_name)
    assert {(3, "train/loss"), (4, "train/loss"), (4, "eval/loss")} <= expected.keys()

    assert main(["train", f"--gin_file={run_name}/config.gin", f"--output_dir={run_name}"]) == 0

    assert "Resuming from step 2" in capsys.readouterr().out
    actual = read_losses(run_name)
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-4)
