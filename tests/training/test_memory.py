"""Runs that do not fit the machine."""

from types import SimpleNamespace

import numpy as np
import pytest

from sketchax.errors import RunError
from sketchax.training import memory
from tests.support.commands import MAIN_CONFIG_FLAG, run_train_command


@pytest.mark.cpu
@pytest.mark.slow
def test_error_for_a_model_too_large_for_the_machine_suggests_plan(tiny, tmp_path, capsys):
    settings = tiny | {"Transformer.layers": 4096, "Transformer.mlp_width": 2**20}
    assert run_train_command(tmp_path, MAIN_CONFIG_FLAG, settings=settings) == 1
    assert "sketchax plan" in capsys.readouterr().err


def test_host_batches_count_towards_the_memory_of_a_step(monkeypatch):
    data = SimpleNamespace(eval_batches=lambda *_: iter([{"inputs": np.zeros((1, 250), np.float32)}]))
    mesh = SimpleNamespace(local_devices=[0])
    trainer = SimpleNamespace(task=SimpleNamespace(data=data), batch_size=10**6, mesh=mesh)
    monkeypatch.setattr(memory, "get_peak_bytes", lambda program: 10**9)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=1.5e9))
    with pytest.raises(RunError, match="Out of memory"):
        memory.check_program_fits(trainer, None)
