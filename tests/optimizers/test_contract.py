"""What every optimizer guarantees, whatever its equations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding, PartitionSpec

from sketchax import optimizers as so
from sketchax.checkpoint import Checkpoints
from sketchax.optimizers._backends import accelerator
from sketchax.step import sharding
from sketchax.utils.platform import override_platform
from tests.support.optimizers import assert_finite, assert_trees_close, to_abstract

OPTIMIZERS = {
    "sm3": so.SM3,
    "sm3-grafted-int8": functools.partial(
        so.SM3, second_moment_averaging=0.9, momentum_type="nesterov", momentum_dtype="int8"
    ),
    "smorms3": so.SMORMS3,
    "adagrad": so.AdaGrad,
    "adadelta": so.AdaDelta,
    "adadelta-lagged": functools.partial(so.AdaDelta, lagged=True),
    "adam": so.Adam,
    "adam-lagged-bfloat16": functools.partial(so.Adam, lagged=True, momentum_dtype="bfloat16"),
    "adafactor": so.Adafactor,
    "momentum": so.Momentum,
    "muon": so.Muon,
    "soap": functools.partial(so.SOAP, refresh_every=2, max_side=128),
    "galore": functools.partial(so.GaLore, refresh_every=2, rank=2),
    "muon-scaled": functools.partial(so.Muon, scale_columns=True, gradient_weight=2.0, whitening=0.2),
    "vsgd-local": functools.partial(so.VSGD, burn_in_steps=2, form="local"),
    "vsgd-block": functools.partial(so.VSGD, burn_in_steps=2, form="block"),
    "vsgd-global": functools.partial(so.VSGD, burn_in_steps=2, form="global"),
}
each_optimizer = pytest.mark.parametrize("create_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


def draw_tree(shapes, seed):
    rng = np.random.default_rng(seed)
    return {name: np.asarray(rng.standard_normal(shape), np.float32) for name, shape in shapes.items()}


def create_step(optimizer):
    @jax.jit
    def take_step(step, grads, weights, slots, opt_params):
        curvature = jax.tree.map(lambda w: jnp.ones_like(w, jnp.float32), weights)
        return optimizer.tree_update(step, grads, weights, slots, opt_params, curvature)[:2]

    return take_step


def run_steps(optimizer, weights, grads):
    take_step = create_step(optimizer)
    slots, opt_params = optimizer.tree_init(weights)
    for step, g in enumerate(grads):
        weights, slots = take_step(step, g, weights, slots, opt_params)
    return weights


def get_types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


@each_optimizer
def test_edge_case_weights_and_gradients(create_optimizer):
    shapes = {"scalar": (), "empty": (0, 3), "conv": (2, 3, 2, 5)}
    shapes |= dict.fromkeys(["bfloat16", "zero", "tiny", "none"], (4, 3))
    initial_weights = draw_tree(shapes, 0)
    grads = draw_tree(shapes, 1)
    for tree in (initial_weights, grads):
        tree["bfloat16"] = tree["bfloat16"].astype(jnp.bfloat16)
    grads |= {"zero": 0 * grads["zero"], "tiny": 1e-30 * grads["tiny"], "none": None}
    optimizer = create_optimizer()
    take_step = create_step(optimizer)
    initial_slots, opt_params = optimizer.tree_init(initial_weights)
    weights = initial_weights
    slots = initial_slots
    for step in range(4):
        weights, slots = take_step(step, grads, weights, slots, opt_params)

    assert get_types((weights, slots)) == get_types((initial_weights, initial_slots))
    assert_finite((weights, slots))
    assert all(array.dtype == jnp.float32 for name, array in slots["bfloat16"].items() if not name.startswith("m"))
    assert_trees_close((weights["none"], slots["none"]), (initial_weights["none"], initial_slots["none"]))
    assert_trees_close(weights["zero"], initial_weights["zero"])
    for name in ("scalar", "conv"):
        assert np.vdot(np.asarray(weights[name]) - initial_weights[name], grads[name]) < 0

    # New values, as from a schedule, take effect without a new compilation.
    compilation_count = take_step._cache_size()
    overrides = {"learning_rate": jnp.float32(0), "burn_in_steps": jnp.float32(9)}
    paused_params = {key: overrides.get(key, value) for key, value in opt_params.items()}
    paused_weights, _ = take_step(4, grads, weights, slots, paused_params)
    assert_trees_close(paused_weights, weights)
    assert take_step._cache_size() == compilation_count


@each_optimizer
@pytest.mark.slow
def test_eight_devices_and_a_restored_checkpoint_give_the_single_device_result(create_optimizer, tmp_path):
    shapes = {"matrix": (256, 128), "vector": (8,)}
    optimizer = create_optimizer()
    weights, *grads = (draw_tree(shapes, seed) for seed in range(5))
    expected_weights = run_steps(optimizer, weights, grads)

    mesh = sharding.make_mesh({"data": 2, "fsdp": 2, "tensor": 2})
    weight_shardings = sharding.get_weight_shardings(mesh, weights, {"matrix": ("width", "hidden")})
    shardings = weight_shardings, optimizer.slot_shardings(jax.device_put(weights, weight_shardings))
    slots, opt_params = optimizer.tree_init(weights)
    opt_params = jax.device_put(opt_params, NamedSharding(mesh, PartitionSpec()))
    take_step = create_step(optimizer)

    def run_sharded_steps(state, steps):
        for step in steps:
            state = take_step(step, jax.device_put(grads[step], weight_shardings), *state, opt_params)
        return state

    saved = run_sharded_steps(jax.device_put((weights, slots), shardings), [0])  # For vSGD, during the burn-in.
    with Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, saved, {})
        restored = checkpoints.restore(to_abstract(saved))
    uninterrupted = run_sharded_steps(saved, [1, 2, 3])
    assert_trees_close(run_sharded_steps(restored, [1, 2, 3]), uninterrupted)
    tolerance = 1e-5 if optimizer.momentum_dtype == "float32" else 2e-3
    assert_trees_close(uninterrupted[0], expected_weights, rtol=tolerance, atol=tolerance)
    for array, expected in zip(jax.tree.leaves(uninterrupted), jax.tree.leaves(shardings), strict=True):
        assert array.sharding.is_equivalent_to(expected, array.ndim)


@each_optimizer
def test_stacking_layers_changes_no_result(create_optimizer):
    weights = draw_tree({"blocks": (3, 6, 5)}, 0)
    grads = draw_tree({"blocks": (3, 6, 5)}, 1)
    grads["blocks"] *= np.array([0.1, 1, 10], np.float32)[:, None, None]
    stacked = run_steps(create_optimizer(stacked="blocks"), weights, [grads] * 4)
    optimizer = create_optimizer()
    separate = run_steps(optimizer, list(weights["blocks"]), [list(grads["blocks"])] * 4)
    tolerance = 1e-5 if optimizer.momentum_dtype == "float32" else 3e-3
    assert_trees_close(stacked["blocks"], np.stack(separate), rtol=tolerance, atol=tolerance)


@each_optimizer
def test_a_huge_gradient_and_the_last_int32_step_leave_everything_finite(create_optimizer):
    shapes = {"matrix": (128, 130), "vector": (3,)}
    optimizer = create_optimizer()
    take_step = create_step(optimizer)
    weights = draw_tree(shapes, 0)
    grads = draw_tree(shapes, 1)
    huge_grads = jax.tree.map(np.copy, grads)
    for g in huge_grads.values():
        g[0] = 3e38
    slots, opt_params = optimizer.tree_init(weights)

    assert_finite(take_step(np.int32(2**31 - 1), jax.tree.map(np.zeros_like, grads), weights, slots, opt_params))
    for step, g in enumerate([grads, grads, huge_grads, grads, grads]):
        weights, slots = take_step(np.int32(step), g, weights, slots, opt_params)
    assert_finite((weights, slots))


@each_optimizer
@pytest.mark.slow
def test_the_accelerator_backend_gives_the_cpu_result_on_large_tensors(create_optimizer, monkeypatch):
    monkeypatch.setattr(accelerator, "MIN_KERNEL_SIZE", 2**15)
    shapes = {"blocks": (2, 128, 160), "embedding": (300, 131)}
    optimizer = create_optimizer(stacked="blocks", weight_decay=0.1)
    weights, *grads = (draw_tree(shapes, seed) for seed in range(4))
    deltas = {}
    for platform in ("cpu", "gpu"):
        with override_platform(platform):
            new_weights = run_steps(optimizer, weights, grads)
        deltas[platform] = ravel_pytree(new_weights)[0] - ravel_pytree(weights)[0]
    is_rounded = optimizer.momentum_dtype != "float32" or isinstance(optimizer, so.Muon)
    tolerance = 0.03 if is_rounded else 1e-3
    assert np.linalg.norm(deltas["cpu"] - deltas["gpu"]) < tolerance * np.linalg.norm(deltas["cpu"])
