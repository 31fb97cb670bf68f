"""The options that all optimizers share, and the errors for invalid ones."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sketchax import optimizers as so
from sketchax.errors import UserError
from tests.support.optimizers import run_updates

ONE = np.ones(1, np.float32)


def test_groups_have_their_own_rules_and_opt_params_and_frozen_weights_have_no_slots():
    weights = {"embed": jnp.ones(2), "body": {"bias": jnp.ones(2), "kernel": jnp.ones(2)}}
    optimizer = so.Momentum(0.5, 0, groups={"*/bias": None, "embed": so.AdaGrad(0.25)})
    new_weights, slots, stats = run_updates(optimizer, weights, [jax.tree.map(lambda w: 3 * w, weights)])
    assert jax.tree.map(lambda w: float(w[0]), new_weights) == {"embed": 0.75, "body": {"bias": 1.0, "kernel": -0.5}}
    assert slots["body"]["bias"] == {}
    assert list(slots["embed"]) == ["s"]
    assert optimizer.opt_params["embed/learning_rate"] == 0.25
    assert stats["gradient_norm"] == 6


def test_clip_tensor_norm_clips_each_layer_separately():
    optimizer = so.Momentum(1.0, 0, clip_tensor_norm=1.0, stacked="blocks")
    grads = {"blocks": jnp.array([[3.0, 4.0], [0.3, 0.4]])}
    weights = run_updates(optimizer, {"blocks": jnp.zeros((2, 2))}, [grads]).weights
    np.testing.assert_allclose(weights["blocks"], [[-0.6, -0.8], [-0.3, -0.4]], rtol=1e-6)


@pytest.mark.parametrize("dtype", [jnp.complex64, jnp.float8_e4m3fn])
def test_an_unsupported_weight_dtype_is_rejected_unless_frozen(dtype):
    weights = {"unsupported": jnp.ones(3, dtype), "float": jnp.ones(3), "count": jnp.int32(3)}
    with pytest.raises(UserError, match="'unsupported' is"):
        so.Adam().tree_init(weights)
    slots, _ = so.Adam(groups={"unsupported": None}).tree_init(weights)
    assert slots["count"] == {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: so.Adam(b1=0.9), "Did you mean 'momentum'"),
        (lambda: so.SM3(lr=0.1), "Did you mean 'learning_rate'"),
        (lambda: so.Adam().update(0, ONE, ONE, so.Adam().init(ONE), {"beta2": 0.9}), "mean 'second_moment_averaging'"),
        (lambda: so.SM3(momentum=9), "from 0 to 1"),
        (lambda: so.SM3(clip_tensor_norm=0), "clip_tensor_norm must be above 0, not 0"),
        (lambda: so.SM3(momentum_type="nestrov"), "Did you mean 'nesterov'"),
        (lambda: so.SM3(groups={"embd": None}).tree_init({"embed": ONE}), "matches no weight. Did you mean 'embed'"),
        (lambda: so.SM3().update(0, jnp.ones(2), ONE, so.SM3().init(ONE), {}), "has shape"),
        (lambda: so.VSGD().update(0, ONE, ONE, so.VSGD().init(ONE), {}), "needs `curvature`"),
    ],
)
def test_an_invalid_argument_raises_an_error_that_names_it(call, message):
    with pytest.raises(UserError, match=message):
        call()


@pytest.mark.slow
def test_importing_the_optimizers_loads_no_training_dependency():
    code = (
        "import sys, sketchax.optimizers; print(sorted({'gin', 'flax', 'optax', 'orbax', 'grain'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
