"""Reading the segments of packed batches."""

import numpy as np


def extract_segments(batch, name, prefix=""):
    """Returns the segments of `batch[name]` as tuples, after checking their numbers and their positions."""
    result = []
    rows = zip(batch[name], batch[f"{prefix}segments"], batch[f"{prefix}positions"], strict=True)
    for values, segments, positions in rows:
        expected_segments = []
        expected_positions = []
        for number, length in enumerate(np.bincount(segments)[1:].tolist(), start=1):
            start = len(expected_segments)
            result.append(tuple(values[start : start + length].tolist()))
            expected_segments += [number] * length
            expected_positions += range(length)
        padding = [0] * (len(values) - len(expected_segments))
        assert segments.tolist() == expected_segments + padding
        assert positions.tolist() == expected_positions + padding
    return result
