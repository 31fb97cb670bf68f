"""Reading a sweep from flags and from a sweep file."""

import argparse
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sketchax.cli import sweep as command
from sketchax.config import flags
from sketchax.errors import UserError
from sketchax.sweeps import read_sweep
from sketchax.sweeps._values import parse_value_list, to_json

SWEEP_FILE = """\
gin_file = "a.gin"
set = ["STEPS=5", "DATA=my text.txt"]
seeds = 2
trials = 7
[grid]
SM3.momentum_type = ["ema", "nesterov"]
MESH = [{ data = 2 }, "None"]
[search]
LEARNING_RATE = "log(1e-3, 1)"
"SM3.grafting" = [true, false]
[variants.big]
overlay = "sm3"
set = "Transformer.width = 64"
"""


def parse_sweep(*argv):
    parser = argparse.ArgumentParser()
    command.add_flags(parser)
    options, args = flags.parse_arguments(parser, argv)
    return read_sweep(args, vars(options))


def test_grid_accepts_any_gin_value():
    text = "[0.1, 1e-3, a/b.txt, 'x, ]', true, {'data': 2, 'fsdp': 1}, [1, 2], @a/Adam(), %STEPS, 0.1,]"
    values = [to_json(value) for value in parse_sweep("--gin_file=a", f"--grid=A.b={text}").grid["A.b"]]
    assert values == [0.1, 0.001, "a/b.txt", "x, ]", True, {"data": 2, "fsdp": 1}, [1, 2], "@a/Adam()", "%STEPS"]


leaves = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text() | st.booleans()
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(values, min_size=1, max_size=4, unique_by=repr))
def test_python_list_round_trips(items):
    assert [to_json(text) for text in parse_value_list(repr(items), "here")] == items


@pytest.mark.parametrize("text", [SWEEP_FILE, "\ufeff" + SWEEP_FILE.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_flags_override_the_file(tmp_path, text):
    (path := tmp_path / "s.toml").write_bytes(text.encode())
    sweep = parse_sweep(f"--sweep_file={path}", "--gin.STEPS=9", "--seeds=3", "--grid=LEARNING_RATE=[1]")
    assert sweep.base.files == ("a.gin",)
    assert sweep.trials == 7
    assert sweep.base.bindings == ("STEPS = 5", "DATA = 'my text.txt'", "STEPS = 9")
    assert sweep.grid == {
        "SM3.momentum_type": ["'ema'", "'nesterov'"],
        "MESH": ["{'data': 2}", "None"],
        "SEED": ["0", "1", "2"],
        "LEARNING_RATE": ["1"],
    }
    assert sweep.search == {"SM3.grafting": ("choice", ["True", "False"])}
    assert sweep.variants["big"].settings == {"overlay": "'sm3'", "Transformer.width": "64"}


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "nothing to sweep"),
        (["--grid=A"], "Expected NAME=VALUE"),
        (["--grid=A=1,2"], "in brackets"),
        (["--grid=A=[]"], "one or more"),
        (["--grid=A=[1],[2]"], "Unbalanced"),
        (["--grid=A=['x]"], "Unbalanced"),
        (["--grid=A=[1]", "--grid=A=[2]"], "A twice"),
        (["--grid=A=[1]", "--search=A=int(1,2)"], "both in the grid and searched"),
        (["--search=A=log(0,1)"], "0 < low < high"),
        (["--search=A=int(0.5,2)"], "two integers"),
        (["--search=A=lineer(0,1)"], "Did you mean 'linear'"),
        (["--rates=3", "--grid=LEARNING_RATE=[1]"], "--rates=0"),
        (["--seeds=2", "--metric=test/loss"], "validation metric"),
        (["--seeds=2", "--workers=0"], "at least 1"),
        ([f"--grid={name}={list(range(100))}" for name in "ABCDE"], "has 10,000,000,000"),
        (["--sweep_file=optimizers.toml"], "Did you mean 'configs/sweeps/optimizers.toml'"),
        (["--sweep_file=configs/sweeps/optimizers.toml", "--variants=adan"], "Did you mean 'adam'"),
    ],
)
def test_invalid_flags_are_rejected(argv, message):
    with pytest.raises(UserError, match=message):
        parse_sweep("--gin_file=a.gin", *argv)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 3", "Did you mean 'seeds'"),
        ("rates = '3'", "must be an integer"),
        ("grid = 3", "must be a table"),
        ("[grid]\nA = 3", "grid.A: Expected one or more"),
        ("[variants.a]\noverlays = 'adam'", "Did you mean 'overlay'"),
        ("\n\nrates = [", "not valid TOML"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, text, message):
    (path := tmp_path / "s.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse_sweep("--gin_file=a.gin", f"--sweep_file={path}")


def test_shipped_comparison_has_every_overlay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overlays = (Path(flags.__file__).parents[1] / "configs/optimizers").glob("*.gin")
    variants = parse_sweep("--sweep_file=configs/sweeps/optimizers.toml").variants.values()
    assert sorted(to_json(variant.settings["overlay"]) for variant in variants) == sorted(f.stem for f in overlays)


@pytest.mark.slow
def test_scheduler_process_does_not_import_jax():
    code = "import sys, sketchax.cli.sweep, sketchax.sweeps._designs; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(flags.__file__).parents[1])
