"""Trains with every optimizer in an environment that has only JAX and Optax. `make test-alone` creates one."""

import importlib.util
import inspect
import sys
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sketchax import optimizers

HARNESS_PACKAGES = ("flax", "gin", "orbax", "clu", "tensorflow_datasets")
STEP_COUNT = 20

Weights = dict[str, jax.Array]


def compute_loss(weights: Weights, x: jax.Array) -> jax.Array:
    hidden = optimizers.scan_blocks(lambda kernel, h: jnp.tanh(h @ kernel), x, weights["tower"])
    return jnp.mean((hidden - 0.5 * x) ** 2)


def train_with_optax(optimizer: optimizers.Optimizer, weights: Weights, x: jax.Array) -> Weights:
    tx = optimizer.as_optax()

    @jax.jit
    def train_step(weights: optax.Params, state: optax.OptState) -> tuple[optax.Params, optax.OptState]:
        grads = jax.grad(compute_loss)(weights, x)
        updates, state = tx.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state

    state = tx.init(weights)
    for _ in range(STEP_COUNT):
        weights, state = train_step(weights, state)
    return weights


def train_with_minimize(optimizer: optimizers.Optimizer, weights: Weights, x: jax.Array) -> Weights:
    train_step = jax.jit(optimizer.minimize(compute_loss))
    slots, opt_params = optimizer.tree_init(weights)
    for step in range(STEP_COUNT):
        weights, slots, *_ = train_step(step, weights, slots, opt_params, x)
    return weights


def reduces_loss(optimizer: optimizers.Optimizer) -> bool:
    """Returns whether the loss decreases, both through `as_optax` and through `minimize`."""
    x = jax.random.normal(jax.random.key(0), (32, 8))
    weights = {"tower": 0.3 * jax.random.normal(jax.random.key(1), (2, 8, 8))}
    initial_loss = compute_loss(weights, x)
    optax_loss = compute_loss(train_with_optax(optimizer, weights, x), x)
    minimize_loss = compute_loss(train_with_minimize(optimizer, weights, x), x)
    return bool(optax_loss < initial_loss and minimize_loss < initial_loss)


def main() -> int:
    installed = [name for name in HARNESS_PACKAGES if importlib.util.find_spec(name)]
    if installed:
        sys.exit(f"This check needs an environment without {', '.join(installed)}.")
    classes: list[tuple[str, Any]] = inspect.getmembers(optimizers, inspect.isclass)
    results = {}
    for name, cls in classes:
        if optimizers.Optimizer not in cls.__mro__ or inspect.isabstract(cls):
            continue
        optimizer = cls(stacked="tower")
        if not optimizer.curvature_source:  # vSGD also needs a curvature estimate, so it is only constructed.
            results[name] = reduces_loss(optimizer)
    print(results)
    return 0 if results and all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
