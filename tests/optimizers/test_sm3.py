"""The properties of SM3's sketch, and its diagnostics."""

import doctest
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sketchax.optimizers import SM3, AdaGrad, Rows, sm3
from sketchax.step import sharding
from tests.support.optimizers import draw_normal, run_updates


def expand_sketch(vectors):
    """Returns each element's estimate: the minimum of its entries in the vectors."""
    return functools.reduce(np.minimum, np.ix_(*map(np.asarray, vectors)))


def list_sketch_vectors(slots, rank):
    return [np.asarray(slots[f"v{axis}"]) for axis in range(rank)]


def test_the_docstring_example_runs():
    assert doctest.testmod(sm3) == (0, 5)


@pytest.mark.slow
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(0, 2**16))
def test_the_sketch_bounds_the_sum_of_squares_and_never_decreases(shape, seed):
    rng = np.random.default_rng(seed)
    optimizer = SM3()
    update = jax.jit(optimizer.update)
    w = np.zeros(shape, np.float32)
    slots = jax.jit(optimizer.init)(w)
    square_sums = np.zeros(shape)
    for step in range(5):
        g = (rng.standard_normal(shape) * (rng.random(shape) < 0.6) * 10 ** rng.uniform(-3, 3)).astype(np.float32)
        old_vectors = list_sketch_vectors(slots, len(shape))
        w, slots = update(step, g, w, slots, optimizer.opt_params)
        vectors = list_sketch_vectors(slots, len(shape))
        square_sums += g * g
        assert (square_sums <= expand_sketch(vectors) * (1 + 1e-5)).all()
        assert all((new >= old).all() for new, old in zip(vectors, old_vectors, strict=True))


def test_on_a_vector_without_momentum_it_equals_adagrad_and_has_one_slot():
    grads = draw_normal((6, 9))
    expected = run_updates(AdaGrad(0.1), jnp.ones(9), grads).weights
    actual, slots, _ = run_updates(SM3(0.1, momentum=0), jnp.ones(9), grads)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert list(slots) == ["v0"]


def test_accumulators_keep_growing_under_bfloat16_weights():
    ones = jnp.ones((2, 2), jnp.bfloat16)
    slots = run_updates(SM3(), ones, [ones] * 1000).slots
    np.testing.assert_array_equal(slots["v0"], [1000, 1000])


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [(40009,), (211, 173), (3, 20011), (20011, 3), (37, 7, 131), (3, 3, 67, 61), (2053, 2063)]
)
def test_large_tensors_follow_the_equations_with_grafting_and_a_changing_weight_decay(shape):
    rng = np.random.default_rng(0)
    optimizer = SM3(0.1, 0.9, 0.8)
    update = jax.jit(optimizer.update)
    axes = range(len(shape))
    expected_w = rng.standard_normal(shape)
    m = 0
    sketches = {rho: [np.zeros(size) for size in shape] for rho in (0.8, 1)}
    w = jnp.asarray(expected_w)
    slots = optimizer.init(w)

    for step, weight_decay in enumerate([0, 0.5, 0]):
        g = rng.standard_normal(shape).astype(np.float32)
        directions = {}
        for rho, vectors in sketches.items():
            a = rho * expand_sketch(vectors) + (1 - rho or 1) * g.astype(float) ** 2
            directions[rho] = g / (np.sqrt(a) + 1e-16)
            sketches[rho] = [a.max(tuple(other for other in axes if other != axis)) for axis in axes]
        grafted = directions[0.8] * np.linalg.norm(directions[1]) / np.linalg.norm(directions[0.8])
        m = 0.9 * m + 0.1 * (grafted + weight_decay * expected_w)
        expected_w = expected_w - 0.1 * m
        w, slots = update(step, g, w, slots, optimizer.opt_params | {"weight_decay": jnp.float32(weight_decay)})

    np.testing.assert_allclose(w, expected_w, rtol=1e-5, atol=1e-5)
    for axis in axes:
        np.testing.assert_allclose(slots[f"v{axis}"], sketches[0.8][axis], rtol=1e-5)


def test_without_grafting_a_vector_takes_bias_corrected_steps():
    w = run_updates(SM3(0.1, 0, 0.9, grafting=False), jnp.zeros(2), [jnp.array([3.0, -0.01])] * 3).weights
    np.testing.assert_allclose(w, [-0.3, 0.3], rtol=1e-5)


def test_a_sharded_update_exchanges_nothing_larger_than_a_sketch_vector():
    optimizer = SM3(second_moment_averaging=0.99, momentum_dtype="int8")
    weights = {"w": np.ones((1024, 512), np.float32)}
    mesh = sharding.make_mesh({"fsdp": 4, "tensor": 2})
    weights = jax.device_put(weights, sharding.get_weight_shardings(mesh, weights, {"w": ("width", "hidden")}))
    slots, opt_params = optimizer.tree_init(weights)
    assert slots["w"]["v0"].sharding.shard_shape((1024,)) == (256,)
    assert slots["w"]["v1"].sharding.shard_shape((512,)) == (256,)

    def update(weights, slots, grads, opt_params):
        return optimizer.tree_update(0, grads, weights, slots, opt_params)[:2]

    text = jax.jit(update, donate_argnums=(0, 1)).lower(weights, slots, weights, opt_params).compile().as_text()
    result_types = re.findall(r"= (.*?) (?:all-[a-z-]+|collective-permute|reduce-scatter)\(", text)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(result_types))
    sizes = [math.prod(int(size) for size in shape.split(",") if size) for shape in shapes]
    assert sizes
    assert max(sizes) <= 1024


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6, 5), (4, 3, 5), (300, 130)])
@pytest.mark.parametrize("rho", [1.0, 0.9])
def test_diagnostics_compare_the_sketch_with_exact_sums_and_change_no_step(shape, rho):
    optimizer = SM3(0.1, 0.9, rho, diagnostics=True)
    grads = draw_normal((4, *shape))
    w, slots, _ = run_updates(optimizer, jnp.ones(shape), grads)
    np.testing.assert_allclose(w, run_updates(SM3(0.1, 0.9, rho), jnp.ones(shape), grads).weights, rtol=1e-6)

    exact = np.zeros(shape)
    for g in grads:
        exact = rho * exact + (1 - rho or 1) * g.astype(float) ** 2
    exact = exact.reshape(shape[0], -1)
    estimate = expand_sketch(list_sketch_vectors(slots, len(shape))).reshape(shape[0], -1)
    sampled_columns = np.abs(exact - np.asarray(slots["exact"])[:, None]).argmin(1)
    sampled = np.arange(shape[0]), sampled_columns
    np.testing.assert_allclose(slots["exact"], exact[sampled], rtol=1e-5)
    assert len(set(sampled_columns)) > 1

    expected_ratio = np.exp(np.log(estimate / exact)[sampled].mean())
    assert expected_ratio > 1
    assert jax.jit(optimizer.diagnose)(slots)["sketch"] == pytest.approx(expected_ratio, rel=1e-3)


def test_diagnostics_sample_the_same_elements_under_rows_and_in_each_layer():
    optimizer = SM3(momentum=0, diagnostics=True, stacked="stack")
    indices = np.array([7, 2])
    values = draw_normal((2, 4))
    dense = np.zeros((9, 4), np.float32)
    dense[indices] = values
    weights = {"dense": dense, "rows": dense, "stack": np.stack([dense] * 2), "vector": values[0]}
    slots = run_updates(optimizer, weights, [weights | {"rows": Rows(indices, values)}]).slots

    diagnostics = jax.device_get(jax.jit(optimizer.diagnostics)(weights, slots))
    assert diagnostics.keys() == {"sketch/dense", "sketch/rows", "sketch/stack"}
    assert diagnostics["sketch/dense"] > 1
    others = [diagnostics["sketch/rows"], *diagnostics["sketch/stack"]]
    np.testing.assert_allclose(others, diagnostics["sketch/dense"], rtol=1e-6)
