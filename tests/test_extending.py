"""The examples of docs/extending.md, run as the page gives them."""

import json
import math
import re
import shlex
import sys
import warnings

import pytest
from safetensors.numpy import load_file

from sketchax.cli import main
from sketchax.data.sources import formats
from sketchax.optimizers import WholeGradientWarning
from tests.support.commands import format_flags, read_metrics
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

CODE_BLOCKS = re.findall(r"^```(.*?)\n(.*?)^```", (ROOT / "docs/extending.md").read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Saves the page's files for an example, runs its commands with some settings, and returns the run's metrics."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run_commands(example, settings):
        command_lines = []
        for language, text in CODE_BLOCKS:
            if file_name := re.match(rf"# ({example}\.\w+)\n", text):
                (tmp_path / file_name[1]).write_text(text)
            elif language == "shell":
                command_lines += [line for line in text.splitlines() if example in line]
        for line in command_lines:
            _, command, *arguments = shlex.split(line)
            flags = [] if command == "sample" else format_flags(settings)
            assert main([command, *arguments, *flags]) == 0
        return read_metrics(tmp_path / "runs" / example)

    return run_commands


@pytest.mark.parametrize("library", ["equinox", "nnx"])
def test_custom_loop_learns_inside_the_backward_pass(library):
    _, training_code = CODE_BLOCKS[0]
    (library_code,) = [text for _, text in CODE_BLOCKS if f"import {library}" in text]
    with warnings.catch_warnings():
        warnings.simplefilter("error", WholeGradientWarning)
        exec(training_code + library_code, {})  # The page asserts that the loss falls.


def test_custom_metric_is_logged_in_training_and_evaluation(run_example, tiny):
    last = run_example("entropy", tiny | {"STEPS": 3})[-1]
    assert 0 < last["eval/entropy"] <= math.log(256)
    assert 0 < last["train/entropy"] <= math.log(256)


def test_custom_file_format_is_read_as_documents(run_example, tiny, corpus, tmp_path, monkeypatch, capsys):
    rows = "".join(f"<row><text>{line}</text></row>" for line in corpus.read_text().splitlines())
    (tmp_path / "corpus.xml").write_text(f"<rows>{rows}</rows>")
    monkeypatch.setattr(formats, "FORMATS", list(formats.FORMATS))
    run_example("xml_rows", {name: value for name, value in tiny.items() if name != "DATA"})
    output = capsys.readouterr().out
    assert "documents" in output
    assert "field: text" in output


def test_mixture_of_experts_is_planned_trained_sampled_and_exported(run_example, tiny, tmp_path, capsys):
    settings = {"MESH": {"fsdp": 2, "tensor": 2}, "Transformer.remat": "full", "STEPS": 20}
    first, *_, last = run_example("moe", tiny | settings | {"Experiment.eval_examples": 32})
    assert last["train/loss"] < first["train/loss"]
    assert 0.019 < last["eval/balance"] <= 0.04
    assert 0.5 <= last["train/busiest_expert"] <= 1
    capsys.readouterr()
    assert main(["eval", "runs/moe", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval/loss"] == pytest.approx(last["eval/loss"], rel=1e-5)
    assert main(["export", "runs/moe", "out"]) == 0
    assert "MoEBlock" in capsys.readouterr().out
    assert load_file(tmp_path / "out/model.safetensors")["blocks/router"].shape == (2, 32, 2)
    assert not (tmp_path / "out/config.json").exists()


def test_custom_task_and_data_are_learned(run_example):
    last = run_example("majority", {"MESH": {"data": 1}})[-1]
    assert last["eval/accuracy"] > 0.95
    assert 0.8 < last["eval/confidence"] <= 1
