"""`as_optax`, alone and inside Optax's wrappers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sketchax import optimizers as so
from sketchax.errors import UserError


def test_as_optax_takes_schedules_and_needs_weights_only_when_it_reads_them():
    ones = jnp.ones(1)
    scheduled = so.Momentum(momentum=0).as_optax(learning_rate=optax.linear_schedule(1.0, 0.0, 2))
    _, state = scheduled.update(ones, scheduled.init(ones))
    update, _ = scheduled.update(ones, state)
    assert update == -0.5
    decayed = so.Adam(weight_decay=0.1).as_optax()
    with pytest.raises(UserError, match="needs the weights"):
        decayed.update(ones, decayed.init(ones))


@pytest.mark.parametrize(
    ("optimizer_class", "key", "value"),
    [
        *((cls, "weight_decay", 0.5) for cls in (so.SM3, so.Adam, so.Muon)),
        *((cls, "momentum", value) for cls in (so.SM3, so.Momentum, so.Adafactor) for value in (0.0, 0.5)),
        (so.SM3, "second_moment_averaging", 1.0),
        (so.Adam, "clip_grad_norm", 0.1),
        (so.Momentum, "clip_tensor_norm", 0.1),
    ],
)
def test_a_traced_hyperparameter_equals_a_constant_one(optimizer_class, key, value):
    w = np.arange(12, dtype=np.float32).reshape(4, 3)

    def create_transformation(value):
        return optimizer_class(0.1, **{key: value}).as_optax()

    def compute_second_update(transformation):
        update = jax.jit(transformation.update)
        _, state = update(w, transformation.init(w), w)
        return update(np.cos(w), state, w)[0]

    constant = compute_second_update(create_transformation(value))
    traced = compute_second_update(optax.inject_hyperparams(create_transformation)(value))
    np.testing.assert_allclose(constant, traced, rtol=1e-4, atol=1e-6)


WRAPPERS = {
    "MultiSteps": lambda inner: optax.MultiSteps(inner, 2),
    "apply_if_finite": lambda inner: optax.apply_if_finite(inner, 3),
    "masked": lambda inner: optax.masked(inner, {"kernel": True, "bias": False}),
    "partition": lambda inner: optax.partition({0: inner, 1: optax.sgd(0.1)}, {"kernel": 0, "bias": 1}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_optax_wrappers_give_the_same_result_as_with_optax_adam(wrapper, dtype):
    ones = {"kernel": jnp.ones((4, 3), dtype), "bias": jnp.ones(3, dtype)}

    def train_kernel(inner):
        transformation = WRAPPERS[wrapper](inner)
        update = jax.jit(transformation.update)
        weights = ones
        state = transformation.init(weights)
        for _ in range(4):
            updates, state = update(ones, state, weights)
            weights = optax.apply_updates(weights, updates)
        return np.asarray(weights["kernel"], float)

    actual = train_kernel(so.Adam(0.125).as_optax())
    expected = train_kernel(optax.adam(0.125))
    np.testing.assert_allclose(actual, expected, atol=1e-5 if dtype == jnp.float32 else 0.03)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("add_update", [optax.apply_updates, jnp.add])
def test_16_bit_weights_keep_their_dtype_and_accumulate_steps_below_their_precision(dtype, add_update):
    transformation = so.Adam(1e-4).as_optax()
    ones = jnp.ones((64, 64), dtype)

    def take_step(_, carry):
        w, state = carry
        update, state = transformation.update(ones, state, w)
        return add_update(w, update), state

    w, _ = jax.lax.fori_loop(0, 1000, take_step, (ones, transformation.init(ones)))
    assert w.dtype == dtype
    assert np.asarray(w, float).mean() == pytest.approx(0.9, abs=2e-3)
