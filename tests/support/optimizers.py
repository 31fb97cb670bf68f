"""Helpers for the tests of the optimizers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class FinalState(NamedTuple):
    weights: Any
    slots: Any
    stats: dict


def draw_normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def run_updates(optimizer, weights, grads, **options):
    """Takes one step for each of `grads`. `options` go to `tree_update`."""
    slots, opt_params = optimizer.tree_init(weights)
    update = jax.jit(optimizer.tree_update)
    for step, g in enumerate(grads):
        weights, slots, stats = update(step, g, weights, slots, opt_params, **options)
    return FinalState(weights, slots, stats)


def compute_deltas(optimizer, grads):
    """Returns the change of a weight in each step, at a curvature of 1. A non-finite gradient skips its step."""

    def take_step(state, inputs):
        step, g = inputs
        w, slots, _ = optimizer.tree_update(step, g, *state, {}, jnp.ones_like(g), only_if=True)
        return (w, slots), w - state[0]

    @jax.jit
    def run_steps(grads):
        w = jnp.zeros(grads.shape[1:])
        _, deltas = jax.lax.scan(take_step, (w, optimizer.init(w)), (jnp.arange(len(grads)), grads))
        return deltas

    return np.asarray(run_steps(grads))


def compute_adam_direction(m, s, t, beta, rho):
    return m / (1 - beta**t) / (np.sqrt(s / (1 - rho**t)) + 1e-8)


def assert_trees_close(actual, expected, rtol=0.0, atol=0.0):
    def assert_close(actual, expected):
        np.testing.assert_allclose(np.asarray(actual, np.float64), np.asarray(expected, np.float64), rtol, atol)

    jax.tree.map(assert_close, actual, expected)


def assert_finite(tree):
    for leaf in jax.tree.leaves(tree):
        assert np.isfinite(np.asarray(leaf, np.float64)).all()


def to_abstract(tree):
    """Returns the shapes, dtypes and shardings of the arrays."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), tree)
