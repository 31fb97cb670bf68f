"""What a rule's author can rely on, on every back end and at sizes that are updated in several passes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sketchax import optimizers as so
from sketchax.optimizers._backends import accelerator
from sketchax.utils.platform import override_platform
from tests.support.optimizers import compute_deltas, draw_normal, run_updates


@pytest.fixture(autouse=True)
def _lower_the_kernel_threshold(monkeypatch):
    monkeypatch.setattr(accelerator, "MIN_KERNEL_SIZE", 2**15)
    with override_platform("cpu"):
        yield


class IrregularRule(so.SM3):
    """Stores the weight, takes maxima of negative values, reduces inside its own branch, and descends twice."""

    def slots(self, shape):
        return {"copy": so.Slot(), "rows": so.Slot((0,)), "columns": so.Slot((len(shape) - 1,))}

    def rule(self, x, p):
        x.set("copy", x.w)
        x.set("rows", x.max(-1 - x.g * x.g, keep=(0,)))
        x.set("columns", x.max(-1 - x.g * x.g, keep=(-1,)))
        x.descend(x.g)
        x.descend(jax.lax.cond(x.t == 1, lambda: x.mean(x.w), lambda: x.max(x.w)))


@pytest.mark.parametrize("shape", [(5, 3), (130, 260), (300, 2, 60)])
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_every_backend_computes_the_rule_as_written(shape, platform):
    w, g = draw_normal((2, *shape))
    with override_platform(platform):
        new_w, slots, _ = run_updates(IrregularRule(0.5, 0, weight_decay=0.2), w, [g])
    negative = -1 - g * g
    np.testing.assert_allclose(new_w, 0.9 * w - g - w.mean(), atol=1e-5)
    np.testing.assert_array_equal(slots["copy"], w)
    np.testing.assert_allclose(slots["rows"], negative.reshape(len(g), -1).max(1), rtol=1e-6)
    np.testing.assert_allclose(slots["columns"], negative.reshape(-1, shape[-1]).max(0), rtol=1e-6)


def test_a_subclass_with_a_new_rule_does_not_inherit_exact_on_rows():
    assert so.SM3(momentum=0).exact_on_rows
    assert not IrregularRule(momentum=0).exact_on_rows


class ScheduleFreeSGD(so.Optimizer):
    """SGD on z, with the gradient taken between z and its average."""

    def __init__(self, **options):
        super().__init__({"learning_rate": 0.1, "weight_decay": 0.0}, **options)

    def slots(self, shape):
        return {"z": so.Slot(first=lambda w: w)}

    def rule(self, x, p):
        average = self.evaluation_weight(x, p)
        z = x.set("z", x["z"] - p["learning_rate"] * x.g)
        x.descend(x.w - 0.9 * (average + (z - average) / x.t) - 0.1 * z)

    def evaluation_weight(self, x, p):
        return (x.w - 0.1 * x["z"]) / 0.9


@pytest.mark.parametrize("stacked", [(), "*"])
def test_a_slot_can_start_as_the_weight_and_define_the_evaluation_weights(stacked):
    w, *grads = draw_normal((4, 3, 130, 130))
    reference = optax.contrib.schedule_free(optax.sgd(0.1), 0.1)

    @jax.jit
    def compute_expected(w, grads):
        state = reference.init(w)
        for g in grads:
            update, state = reference.update(g, state, w)
            w += update
        return optax.contrib.schedule_free_eval_params(state, w)

    optimizer = ScheduleFreeSGD(stacked=stacked)
    new_w, slots, _ = run_updates(optimizer, w, grads)
    actual = optimizer.evaluation_weights(2, new_w, slots, optimizer.opt_params)
    np.testing.assert_allclose(actual, compute_expected(w, grads), atol=1e-5)
    assert optimizer.has_evaluation_weights(w)
    assert not so.SM3().has_evaluation_weights(w)


class PeriodicNoise(so.Momentum):
    def rule(self, x, p):
        x.descend(x.every(2, lambda: jax.random.normal(x.key, x.shape), jnp.zeros(x.shape)))


@pytest.mark.slow
def test_random_keys_differ_by_weight_layer_and_step_but_not_by_backend():
    zeros = dict.fromkeys("ab", jnp.zeros((2, 130, 130)))
    optimizer = PeriodicNoise(momentum=0, stacked="*")
    after_one, after_two, after_three = (run_updates(optimizer, zeros, [zeros] * n).weights for n in (1, 2, 3))
    draws = np.reshape([after_one["a"], after_one["b"], after_three["a"] - after_one["a"]], (6, -1))
    np.testing.assert_allclose(np.cov(draws), np.eye(6), atol=0.05)
    np.testing.assert_array_equal(after_one["a"], after_two["a"])
    with override_platform("gpu"):
        on_gpu = run_updates(optimizer, zeros, [zeros]).weights
    np.testing.assert_allclose(on_gpu["a"], after_one["a"], atol=1e-6)


def test_bounded_clips_the_rounding_noise_of_an_int8_slot():
    class NormalizedSGD(so.Adam):
        def rule(self, x, p):
            x.descend(x.bounded("m", x.set("m", x.g) / jnp.abs(x.g)))

    row = np.where(np.arange(32) == 0, 1, 1e-6).astype(np.float32)
    deltas = compute_deltas(NormalizedSGD(momentum_dtype="int8"), np.tile(row, (50, 16, 1)))
    np.testing.assert_allclose(np.abs(deltas[..., 1:]).max(), 1, rtol=1e-5)
