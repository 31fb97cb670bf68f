"""The values of a warm-up and a decay."""

import pytest

from sketchax.optimizers import Schedule


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"decay": "constant"}, {0: 0.1, 4: 0.5, 9: 1, 99: 1}),
        ({"warmup": "quadratic"}, {4: 0.25, 10: 1, 55: 0.5}),
        ({"decay": "inverse_sqrt"}, {9: 1, 39: 0.5}),
        ({"decay": "cosine", "end": 0.2}, {40: 0.8, 100: 0.2}),
        ({"decay_share": 0.2, "start": 0.5, "peak": 2}, {4: 1.5, 80: 2, 90: 1}),
        ({"min_warmup_steps": 20}, {9: 0.5, 60: 0.5}),
        ({"min_warmup_steps": 5}, {4: 0.5}),
        ({"warmup_steps": 4, "min_warmup_steps": 20}, {1: 0.5, 52: 0.5}),
    ],
)
def test_schedule_values(options, expected):
    schedule = Schedule(100, warmup_share=0.1, **options)
    assert {step: float(schedule(step)) for step in expected} == pytest.approx(expected, abs=1e-6)
