"""The loss weights and the splits of windows over steps."""

import numpy as np
import pytest

from sketchax.rl.windows import StepWindows
from tests.support.episodes import create_npz_arrays, save_episodes


def test_weights_decay_by_digit_and_skip_the_first_step_of_each_episode(tmp_path):
    windows = StepWindows(save_episodes(tmp_path, create_npz_arrays()), context=4, decay=0.5, on_actions=False)
    # This window has the last two steps of episode 0 and the first two of episode 1.
    batch = windows._gather_train_batch(np.array([1]), np.zeros(1))
    scored_step = [1, 0.5, 1, 0.5, 0]
    unscored_step = [0] * 5
    assert np.roll(batch["weights"][0], 1).tolist() == (unscored_step + scored_step) * 2
    assert batch["segments"][0].tolist() == [0] * 10 + [1] * 10
    np.testing.assert_array_equal(batch["targets"][0, :-1], batch["inputs"][0, 1:])


@pytest.mark.parametrize(("on_actions", "tokens_per_step"), [(False, 4), (True, 1)])
@pytest.mark.parametrize("context", [2, 3, 20])
def test_each_held_out_step_is_scored_once_and_never_trained_on(tmp_path, context, on_actions, tokens_per_step):
    episodes = save_episodes(tmp_path, create_npz_arrays(), held_out=0.5)
    windows = StepWindows(episodes, context, decay=1.0, on_actions=on_actions)
    assert sum(batch["weights"].sum() for batch in windows.eval_batches(2)) == 5 * tokens_per_step
    assert next(windows.train_batches(32, 0))["segments"].max() == 1
    assert windows.get_scored_rows("eval").tolist() == list(range(7, 14))
