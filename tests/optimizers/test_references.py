"""Agreement with other implementations. reference.json holds trajectories from Trax, Chainer and Theano."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from sketchax import optimizers as so
from tests.support.optimizers import assert_trees_close, run_updates

CASES = json.loads(Path(__file__).with_name("reference.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=[f"{case['optimizer']}-{index}" for index, case in enumerate(CASES)])
def test_reference_trajectory(case):
    options = dict(case["args"])
    if "curvature" in case:
        options["published"] = True
    optimizer = getattr(so, case["optimizer"])(**options)
    update = jax.jit(optimizer.tree_update)
    w = jnp.array(case["weights"])
    slots, opt_params = optimizer.tree_init(w)
    for step, expected in enumerate(case["expected"]):
        g = jnp.array(case["grads"][step])
        if "rows" in case:
            g = so.Rows(jnp.array(case["rows"][step]), g)
        curvature = jnp.array(case["curvature"][step]) if "curvature" in case else None
        w, slots, _ = update(step, g, w, slots, opt_params, curvature=curvature)
        np.testing.assert_allclose(w, expected, rtol=1e-4, atol=1e-4)


# On the CPU, the larger shapes are updated in several passes, and the smaller in one.
SHAPES = [(7,), (5, 3), (257, 131), (3, 129, 130)]
OPTAX_EQUIVALENTS = {
    "sm3": (so.SM3(0.1), optax.sm3(0.1), SHAPES),
    "adam": (so.Adam(0.01), optax.adam(0.01), SHAPES),
    "adamw": (so.Adam(0.01, weight_decay=0.1), optax.adamw(0.01, weight_decay=0.1), SHAPES),
    "adagrad": (so.AdaGrad(0.1), optax.adagrad(0.1, initial_accumulator_value=0, eps=1e-20), SHAPES),
    "adadelta": (so.AdaDelta(), optax.adadelta(1.0, rho=0.95), SHAPES),
    "adafactor": (so.Adafactor(0.1), optax.adafactor(0.1), SHAPES),
    "adafactor-momentum": (so.Adafactor(0.1, momentum=0.9), optax.adafactor(0.1, momentum=0.9), SHAPES),
    "sgd": (so.Momentum(0.1, 0), optax.sgd(0.1), SHAPES),
    "momentum": (so.Momentum(0.1), optax.sgd(0.1, 0.9), SHAPES),
    "nesterov": (so.Momentum(0.1, momentum_type="nesterov"), optax.sgd(0.1, 0.9, nesterov=True), SHAPES),
    "muon": (
        so.Muon(0.02, weight_decay=0.1),
        optax.contrib.muon(0.02, weight_decay=0.1, consistent_rms=0.2),
        [(5, 3), (257, 131), (16, 40)],
    ),
    "muon-no-momentum": (so.Muon(0.02, None), optax.contrib.muon(0.02, beta=0, consistent_rms=0.2), [(16, 40)]),
    "clipped": (
        so.Momentum(0.1, clip_grad_norm=2.0),
        optax.chain(optax.clip_by_global_norm(2.0), optax.sgd(0.1, 0.9)),
        SHAPES,
    ),
    "scheduled": (so.Adam(optax.linear_schedule(0.1, 0, 4)), optax.adam(optax.linear_schedule(0.1, 0, 4)), SHAPES),
}


def run_transformation(transformation, weights, grads):
    @jax.jit
    def take_step(weights, state, g):
        updates, state = transformation.update(g, state, weights)
        return optax.apply_updates(weights, updates), state

    state = jax.jit(transformation.init)(weights)
    for g in grads:
        weights, state = take_step(weights, state, g)
    return weights


def draw_nonzero_arrays(rng, shapes):
    return [(rng.uniform(0.1, 1, shape) * rng.choice([-1, 1], shape)).astype(np.float32) for shape in shapes]


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTAX_EQUIVALENTS)
def test_agrees_with_optax_directly_and_as_a_transformation(name):
    optimizer, reference, shapes = OPTAX_EQUIVALENTS[name]
    rng = np.random.default_rng(0)
    weights, *grads = (draw_nonzero_arrays(rng, shapes) for _ in range(5))
    expected = run_transformation(reference, weights, grads)
    direct = run_updates(optimizer, weights, grads).weights
    wrapped = run_transformation(optax.chain(optax.identity(), optimizer.as_optax()), weights, grads)
    assert_trees_close(direct, expected, rtol=1e-4, atol=2e-5)
    assert_trees_close(wrapped, expected, rtol=1e-4, atol=2e-5)
