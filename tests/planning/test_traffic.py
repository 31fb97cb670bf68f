"""The memory traffic of an update, on the CPU's compiler."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from sketchax.optimizers import Adam
from sketchax.planning.traffic import measure_update
from sketchax.step.sharding import make_mesh


@pytest.mark.cpu
def test_frozen_weight_causes_no_traffic():
    sharding = NamedSharding(make_mesh({"data": 1}), PartitionSpec())
    optimizer = Adam(groups={"frozen": None})
    weights = {"frozen": jax.ShapeDtypeStruct((64, 64), jnp.float32), "w": jax.ShapeDtypeStruct((8, 8), jnp.float32)}
    state = (weights, *jax.eval_shape(optimizer.tree_init, weights))
    state = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), state)
    traffic = measure_update(optimizer, *state)
    assert traffic.min_bytes == (3 + 2 * 2) * 4 * 64
    assert traffic.min_bytes <= traffic.moved_bytes < 4 * 64 * 64
