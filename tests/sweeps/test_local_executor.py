"""`LocalExecutor` with real worker processes and a fake runner."""

import contextlib

from sketchax.sweeps import _local_executor
from sketchax.sweeps._signals import DeferredSignals
from sketchax.sweeps._trial import RunOptions, Trial
from tests.support.fake_runner import FakeRunner


def test_worker_is_reused_until_a_trial_crashes_and_then_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(_local_executor, "_create_runner", FakeRunner)
    entries = ["first", "kill", "second", "raise", "third"]
    trials = [Trial(entry, path=str(tmp_path / entry)) for entry in entries]
    queue = list(trials)
    ended_trials = []
    with contextlib.closing(_local_executor.LocalExecutor(DeferredSignals())) as executor:
        while len(ended_trials) < len(trials):
            ended_trials += executor.poll_trials(queue, RunOptions("eval/loss", 1, None))
    stored_trials = [Trial.read(trial.directory) for trial in trials]
    assert [trial.status for trial in stored_trials] == ["done", "crashed", "done", "crashed", "done"]
    assert "signal 9" in stored_trials[1].error
    process_ids = [(trial.directory / "log.txt").read_text() for trial in trials]
    assert [process_ids.index(process_id) for process_id in process_ids] == [0, 0, 2, 2, 4]
