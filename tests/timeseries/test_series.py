"""A series as tokens."""

import numpy as np

from sketchax.timeseries import Series


def test_series_is_split_by_time_and_missing_steps_are_masked(tmp_path):
    rows = [f"{step},{step * step}\n" for step in range(53) if step != 20]
    (tmp_path / "squares.csv").write_text("".join(rows))
    (tmp_path / "README.md").write_text("Squares.")
    series = Series(tmp_path, held_out=0.2)
    assert series.tokens.train_end == 43
    assert np.flatnonzero(series.tokens.ids == series.layout.missing_id).tolist() == [0, 1, 20]
