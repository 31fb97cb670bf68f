"""The JSON that a checkpoint stores beside its arrays."""

import json
import math

from sketchax.training.loop_state import LoopState


def test_state_survives_strict_json():
    state = LoopState(seed=3, position=40, iterator_state={"shard": 2}, metrics={"train/loss": math.inf})
    state.add_timing(5, {"tokens_per_second": 2.0})
    text = json.dumps(state.to_json(), allow_nan=False)
    assert LoopState.from_json(json.loads(text)) == state


def test_timing_history_is_bounded_and_keeps_its_ends():
    state = LoopState(seed=0)
    for step in range(1, 2001):
        state.add_timing(step, {})
    assert 256 <= len(state.timing) <= 512
    assert (state.timing[0].step, state.timing[-1].step) == (1, 2000)
