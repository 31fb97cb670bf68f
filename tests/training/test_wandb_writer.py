"""Weights & Biases, offline: the tests read its own files."""

import json
import struct
import subprocess
import sys

import pytest

LOGGING_SCRIPT = """
import sys
from sketchax.training.writers import RunLog

with RunLog(sys.argv[1], -1) as log:
    log.write(1, {"loss": 4.0})
assert "wandb" not in sys.modules
for resumed_step, steps in ((1, [2, 3]), (3, [4])):
    with RunLog(sys.argv[1], resumed_step, "team/project", {"SM3.momentum": "0.9"}) as log:
        for step in steps:
            log.write(step, {"loss": 1 / step})
            print("a line of the user's data")
        log.summarize({"parameters": 12})
"""


def read_wandb_records(path):
    """A .wandb file is a 7-byte header, and then records in LevelDB's log format. These all fit its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()
    offset = 7
    while offset < len(content):
        _, size, record_type = struct.unpack_from("<IHB", content, offset)
        assert record_type == 1
        start = offset + 7
        offset = start + size
        yield Record.FromString(content[start:offset])


def parse_history(record):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.slow
def test_resumed_run_continues_the_same_wandb_run(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    process = subprocess.run([sys.executable, "-c", LOGGING_SCRIPT, tmp_path / "run"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    files = sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    assert len(files) == 2
    records = [record for path in files for record in read_wandb_records(path)]
    runs = [record.run for record in records if record.HasField("run")]
    run_id = (tmp_path / "run/wandb/run_id").read_text().strip()
    assert {(run.entity, run.project, run.run_id) for run in runs} == {("team", "project", run_id)}
    assert "SM3.momentum" in {item.key for item in runs[0].config.update}
    history = [parse_history(record) for record in records if record.HasField("history")]
    assert [(entry["_step"], entry["loss"]) for entry in history] == [(1, 4.0), (2, 1 / 2), (3, 1 / 3), (4, 1 / 4)]
    assert not any(b"user's data" in path.read_bytes() for path in files)
