"""Serializing and deserializing elements of spaces."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sketchax.errors import UserError
from sketchax.serializers import make_serializer

deterministic = settings(max_examples=60, deadline=None, derandomize=True, database=None)
BOX = spaces.Box(np.float32([-1, 0]), np.float32([1, 8]))
NESTED_SPACE = spaces.Dict(
    [
        ("position", spaces.Box(-2, 2, (2, 2))),
        ("inventory", spaces.Tuple([spaces.Discrete(300, start=-7), spaces.MultiBinary([2, 3])])),
        ("pixel", spaces.Box(0, 255, (), np.uint8)),
        ("controls", spaces.MultiDiscrete([[2, 70], [1, 5]], start=[[0, -3], [9, 1]])),
    ]
)


def sample_batch(space, batch_size):
    space.seed(0)
    elements = [space.sample() for _ in range(batch_size)]
    return jax.tree.map(lambda *values: np.stack(values), *elements)


def round_trip(serializer, x):
    return serializer.deserialize(serializer.serialize(x))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["numpy", "jit"])
def test_tokens_match_trax(transform):
    serializer = make_serializer(BOX, vocab_size=4, precision=3)
    tokens = transform(serializer.serialize)(np.float32([[-1, 0], [1, 8], [0.3, 2.7], [-0.55, 7.1]]))
    assert tokens.tolist() == [[0] * 6, [3] * 6, [2, 2, 1, 1, 1, 1], [0, 3, 2, 3, 2, 0]]
    assert transform(serializer.deserialize)(tokens)[0].tolist() == [-1 + 1 / 64, 4 / 64]
    assert serializer.representation_length == 6
    assert serializer.significance_map.tolist() == [0, 1, 2, 0, 1, 2]


@deterministic
@given(st.data(), st.sampled_from([np.float16, np.float32, np.float64]), st.integers(2, 1000))
def test_float_round_trip_is_within_half_a_bin(data, dtype, vocab_size):
    float_info = np.finfo(dtype)
    max_precision = int((float_info.nmant + 1) / np.log2(vocab_size))
    precision = data.draw(st.integers(1, max_precision))
    limit = 2.0 ** min(120, float_info.maxexp - 1)
    low, middle, high = sorted(data.draw(st.floats(-limit, limit, width=float_info.bits)) for _ in range(3))
    serializer = make_serializer(spaces.Box(low, high, (), dtype), vocab_size, precision)
    values = np.array([low, middle, high], dtype)

    tokens = serializer.serialize(values)
    restored = serializer.deserialize(tokens)
    assert restored.dtype == dtype
    assert low <= restored.min() <= restored.max() <= high
    assert 0 <= tokens.min() <= tokens.max() < vocab_size
    half_bin = (high - low) / (2 * vocab_size**precision)
    rounding_error = 2 * float(np.spacing(dtype(max(-low, high))))
    assert np.abs(restored.astype(float) - values).max() <= half_bin + rounding_error


@deterministic
@given(st.integers(-(10**9), 10**9), st.integers(0, 5000), st.integers(2, 100), st.integers(1, 3))
def test_integer_box_is_exact_with_a_bin_for_each_value(low, span, vocab_size, precision):
    serializer = make_serializer(spaces.Box(low, low + span, (), np.int64), vocab_size, precision)
    values = np.arange(low, low + span + 1)
    bin_count = vocab_size**precision
    tolerance = 0 if span < bin_count else span / (2 * bin_count) + 0.5
    assert np.abs(round_trip(serializer, values) - values).max() <= tolerance


@deterministic
@given(st.lists(st.tuples(st.integers(1, 10**12), st.integers(-99, 99)), min_size=1, max_size=4), st.integers(2, 300))
def test_discrete_round_trip_is_exact(sizes_and_starts, vocab_size):
    sizes, starts = np.array(sizes_and_starts).T
    space = spaces.MultiDiscrete(sizes, start=starts)
    serializer = make_serializer(space, vocab_size)
    values = np.vstack([sample_batch(space, 5), starts, starts + sizes - 1])
    tokens = serializer.serialize(values)
    assert (tokens >= 0).all()
    assert (tokens < serializer.token_counts).all()
    assert serializer.token_counts.max() <= vocab_size
    np.testing.assert_array_equal(serializer.deserialize(tokens), values)


def test_nested_space_keeps_its_order_and_agrees_under_jit():
    serializer = make_serializer(NESTED_SPACE, vocab_size=64, precision=2)
    assert serializer.significance_map.tolist() == [0, 1] * 5 + [0] * 6 + [0, 1] + [0, 0, 1, 0, 0]
    batch = sample_batch(NESTED_SPACE, 50)
    tokens = serializer.serialize(batch)
    with jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(jax.jit(serializer.serialize)(batch), tokens)
        restored_under_jit = jax.jit(serializer.deserialize)(tokens)

    def assert_within_half_a_bin(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=2 / 4096 + 1e-6, rtol=0)

    jax.tree.map(assert_within_half_a_bin, serializer.deserialize(tokens), batch)
    jax.tree.map(assert_within_half_a_bin, restored_under_jit, batch)
    empty_batch = jax.tree.map(lambda array: array[:0], batch)
    assert serializer.serialize(empty_batch).shape == (0, 23)


def test_any_tokens_deserialize_to_an_element_of_the_space():
    serializer = make_serializer(NESTED_SPACE)
    for tokens in np.random.default_rng(0).integers(64, size=(20, serializer.representation_length)):
        assert NESTED_SPACE.contains(serializer.deserialize(tokens))


def test_bounds_over_100_are_not_clipped_as_in_trax():
    serializer = make_serializer(spaces.Box(0, 255, (1,)))
    assert round_trip(serializer, [200.0]) == pytest.approx(200, abs=0.04)


def test_discrete_codes_count_from_start():
    serializer = make_serializer(spaces.Discrete(3, start=-1))
    assert serializer.serialize([-1, 0, 1]).tolist() == [[0], [1], [2]]


def test_nan_raises_and_round_trips_under_jit():
    serializer = make_serializer(spaces.Box(0, 255, (1,)))
    with pytest.raises(UserError, match=r"NaN at index \[1, 0\]"):
        serializer.serialize([[1.0], [np.nan]])
    assert np.isnan(jax.jit(lambda x: round_trip(serializer, x))(np.float32([np.nan]))).all()


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max])
def test_only_infinite_bounds_are_fitted(bound):
    space = spaces.Box(np.float32([-5, -bound, 0, 3]), np.float32([5, bound, bound, 3]))
    with pytest.raises(UserError, match=r"no finite bounds at index \[1\]"):
        make_serializer(space)
    serializer = make_serializer(space, data=np.float32([[0, -2, 1, 3], [1, 7, 4, 3]]))
    assert serializer.space.low.tolist() == [-5, -2, 0, 3]
    assert serializer.space.high.tolist() == [5, 7, 4, 3]
    x = np.float32([4, 9, -np.inf, 3])
    assert serializer.is_out_of_bounds(x).tolist() == [False, True, True, False]
    np.testing.assert_allclose(round_trip(serializer, x), [4, 7, 0, 3], atol=2e-3)


def test_int32_limits_count_as_infinite_and_uint8_limits_do_not():
    space = spaces.Tuple([spaces.Box(-np.inf, 2**31 - 1, (), np.int32), spaces.Box(0, 255, (), np.uint8)])
    fitted_space = make_serializer(space, data=([3, 9], [3, 9])).space
    assert [(leaf.low, leaf.high) for leaf in fitted_space] == [(3, 9), (0, 255)]


def test_precision_finer_than_the_dtype_raises():
    make_serializer(BOX, vocab_size=64, precision=4)
    with pytest.raises(UserError, match="finer than the 24 bits"):
        make_serializer(BOX, vocab_size=64, precision=5)
    float64_serializer = make_serializer(spaces.Box(0, 1, (), np.float64), vocab_size=64, precision=5)
    with pytest.raises(UserError, match="jax_enable_x64"):
        jax.jit(float64_serializer.serialize)(0.5)


def test_unsupported_space_raises():
    with pytest.raises(UserError, match="Cannot serialize Text"):
        make_serializer(spaces.Text(3))


def test_wrong_shape_raises():
    with pytest.raises(UserError, match=r"does not end in \(2,\)"):
        make_serializer(BOX).serialize(np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("low", "high", "dtype"), [(-9e37, 9e37, np.float32), (0, 1e-40, np.float32), (1e9, 1e9 + 1, np.float64)]
)
def test_bounds_that_need_64_bits_raise_under_jit(low, high, dtype):
    serializer = make_serializer(spaces.Box(low, high, (), dtype), vocab_size=4, precision=2)
    x = np.array(low + 0.6 * (high - low), dtype)
    assert serializer.serialize(x).tolist() == [2, 1]
    with pytest.raises(UserError, match="needs 64 bits"):
        jax.jit(serializer.serialize)(x)


@pytest.mark.slow
def test_import_loads_no_other_package():
    code = "import sys, sketchax.serializers; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    packages = {module.split(".")[1] for module in modules if module.startswith("sketchax.")}
    assert packages == {"errors", "serializers"}
