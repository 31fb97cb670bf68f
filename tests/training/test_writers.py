"""metrics.jsonl, TensorBoard events and summary.json."""

import json
import math
import struct

import google_crc32c
import jax
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from sketchax.errors import RunError
from sketchax.storage import _logs
from sketchax.training import tensorboard_writer, writers
from sketchax.training.writers import RunLog


def parse_strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def read_metrics(directory):
    return [parse_strict_json(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def compute_masked_crc(content):
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def read_events(directory):
    """Parses each file as TFRecords: an 8-byte length and the event, each followed by its checksum."""
    events = []
    for path in sorted((directory / "tensorboard").iterdir()):
        records = path.read_bytes()
        while records:
            (size,) = struct.unpack_from("<Q", records)
            for start, end in ((0, 8), (12, 12 + size)):
                assert struct.unpack_from("<I", records, end) == (compute_masked_crc(records[start:end]),)
            events.append(Event.FromString(records[12 : 12 + size]))
            records = records[16 + size :]
    return events


def list_losses(events):
    return [(event.step, item.simple_value) for event in events for item in event.summary.value if item.tag == "loss"]


def test_resume_discards_later_steps_and_a_truncated_line(tmp_path):
    with RunLog(tmp_path, 0) as log:
        log.write(1, {"loss": 4.0, "eval": 5.0})
        log.write(2, {"loss": np.float32(3.0)})
        log.write(3, {"loss": 9.0, "eval": 9.0})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    with RunLog(tmp_path, 2) as log:
        assert log.last == {"loss": 3.0, "eval": 5.0}
        log.write(3, {"loss": 2.0})
        # Both files are complete before the log closes.
        assert read_metrics(tmp_path) == [
            {"step": 1, "loss": 4.0, "eval": 5.0},
            {"step": 2, "loss": 3.0},
            {"step": 3, "loss": 2.0},
        ]
        events = read_events(tmp_path)
    assert [event.step for event in events if event.session_log.status == SessionLog.START] == [1, 3]
    assert list_losses(events) == [(1, 4.0), (2, 3.0), (3, 9.0), (3, 2.0)]


def test_corrupt_line_is_reported_and_nothing_is_discarded(tmp_path):
    text = '{"step": 1}\nnonsense\n{"step": 3}\n'
    (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(RunError, match=r"metrics\.jsonl:2 is corrupt"), RunLog(tmp_path, 3):
        pass
    assert (tmp_path / "metrics.jsonl").read_text() == text


def test_summary_stores_non_finite_values_as_null(tmp_path):
    with RunLog(tmp_path, 0) as log:
        log.write(7, {"loss": math.nan, "norm": math.inf, "eval": 1.5})
    assert read_metrics(tmp_path) == [{"step": 7, "loss": None, "norm": None, "eval": 1.5}]
    with RunLog(tmp_path, 7) as log:
        assert math.isnan(log.last["loss"])
        summary = log.summarize({"parameters": 12, "nested": [math.inf]})
    assert summary == parse_strict_json((tmp_path / "summary.json").read_text())
    expected = {"step": 7, "loss": None, "eval": 1.5, "parameters": 12, "nested": [None], "format_version": 1}
    assert {name: summary[name] for name in expected} == expected
    assert summary["versions"]["jax"] == jax.__version__
    assert summary["devices"]["count"] == jax.device_count()


def test_resumed_run_is_no_longer_marked_as_finished(tmp_path):
    with RunLog(tmp_path, 0) as log:
        log.write(9, {"loss": 1.0})
        log.summarize({})
    with RunLog(tmp_path, 5):
        assert not (tmp_path / "summary.json").exists()


def test_metrics_with_a_byte_order_mark_and_crlf_resume(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(b'\xef\xbb\xbf{"step": 1, "loss": 2}\r\n\r\n{"step": 2, "loss": 1}\r\n')
    with RunLog(tmp_path, 2):
        assert read_metrics(tmp_path) == [{"step": 1, "loss": 2}, {"step": 2, "loss": 1}]


def test_uploaded_event_files_have_a_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "create_log_writer", lambda _: _logs.UploadingLogWriter())
    monkeypatch.setattr(tensorboard_writer, "_MAX_BUFFERED_BYTES", 200)
    monkeypatch.setattr(_logs, "UPLOAD_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(_logs, "MIN_REPLACE_INTERVAL_SECONDS", 0)
    steps = range(1, 21)
    with RunLog(tmp_path, 0) as log:
        for step in steps:
            log.write(step, {"loss": step})
        log.flush()
        assert read_metrics(tmp_path) == [{"step": step, "loss": step} for step in steps]
    assert list_losses(read_events(tmp_path)) == [(step, step) for step in steps]
    assert max(path.stat().st_size for path in (tmp_path / "tensorboard").iterdir()) < 260
