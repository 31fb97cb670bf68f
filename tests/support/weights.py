"""Random weights that need no compiled initializer."""

import jax
import numpy as np


def create_random_arrays(shapes, scale=0.3):
    """Returns seeded normal arrays with the shapes and dtypes of the tree `shapes`."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: jax.device_put(rng.normal(0, scale, leaf.shape).astype(leaf.dtype)), shapes)


def create_random_weights(model, scale=0.3):
    """Returns seeded normal weights for a `Transformer`."""
    tokens = np.zeros((3, 2), np.int32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens, tokens)["params"]
    return create_random_arrays(shapes, scale)
