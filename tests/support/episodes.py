"""Small .npz files of episodes."""

import numpy as np

from sketchax.rl import Episodes


def create_npz_arrays():
    """Returns 4 episodes in 14 rows. Observation i is (i, -i), so the held-out ones are outside the training range."""
    lengths = (2, 3, 1, 4)
    rows = np.arange(sum(lengths) + len(lengths), dtype=np.float32)
    return {"observations": np.stack([rows, -rows], 1), "actions": np.arange(sum(lengths)) % 3, "lengths": lengths}


def save_episodes(directory, arrays, held_out=0.25, **options):
    """Writes `arrays` to a .npz file in `directory`, and returns its `Episodes`."""
    path = directory / "episodes.npz"
    np.savez(path, **arrays)
    return Episodes(path, held_out=held_out, **options)
