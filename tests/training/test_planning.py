"""`sketchax plan`, with no CUDA build."""

import json
import subprocess
import sys

import pytest

from sketchax.cli import main
from sketchax.planning.summary import list_remarks
from sketchax.planning.targets import get_accelerator
from sketchax.training.planning import compute_fit
from tests.support.commands import MAIN_CONFIG_FLAG, format_flags
from tests.support.paths import ROOT


@pytest.mark.slow
def test_plan_compares_optimizers_on_a_mesh_larger_than_the_machine(tiny):
    flags = format_flags(tiny | {"MESH": {"data": 2, "fsdp": 4, "tensor": 2}})
    command = [sys.executable, "-m", "sketchax", "plan", MAIN_CONFIG_FLAG, *flags, "--optimizers=adam", "--json"]
    plan = json.loads(subprocess.check_output(command, cwd=ROOT))
    assert plan["devices"] == 16
    assert plan["parameters"] == 37024
    assert plan["weight_bytes"] == 4 * ((37024 - 160) // 8 + 160 // 4)  # Norms are split four ways, the rest eight.
    assert plan["optimizers"]["adam"]["state_bytes"] == 2 * plan["weight_bytes"] > plan["state_bytes"]
    assert plan["peak_bytes"] > plan["weight_bytes"] + plan["state_bytes"]


@pytest.mark.parametrize(
    ("peak_bytes", "expected"),
    [(10e9, "Fits: 39%"), (21e9, "XLA_CLIENT_MEM_FRACTION=0.95"), (25e9, "Does not fit: 97%")],
)
def test_remark_says_whether_the_peak_fits(peak_bytes, expected):
    plan = {"peak_bytes": peak_bytes, "platform": "gpu", "notes": [], "least_update_bytes": None, "collectives": 0}
    (remark,) = list_remarks(plan | compute_fit(peak_bytes, get_accelerator("rtx4090")))
    assert expected in remark
    assert ("XLA_CLIENT" in remark) == (peak_bytes == 21e9)


@pytest.mark.cpu
def test_too_many_simulated_devices_are_rejected(tiny, capsys):
    assert main(["plan", MAIN_CONFIG_FLAG, *format_flags(tiny | {"MESH": {"fsdp": 4096}})]) == 2
    assert "--target" in capsys.readouterr().err
