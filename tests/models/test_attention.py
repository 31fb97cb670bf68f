"""Each platform's attention and its gradient against the definition. On an accelerator, the real kernels run."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, PartitionSpec

from sketchax.cpu import attention as cpu_attention
from sketchax.models import flash_attention
from sketchax.models.attention import (
    apply_rotary,
    compute_attention,
    compute_rotary_frequencies,
    disable_fused_attention,
)
from sketchax.step.sharding import make_mesh
from sketchax.utils.mesh import MESH_AXES
from sketchax.utils.platform import override_platform


class Kind(NamedTuple):
    causal: bool
    packed: bool
    keys_per_query: float


KINDS = {
    "plain": Kind(causal=True, packed=False, keys_per_query=1),
    "packed": Kind(causal=True, packed=True, keys_per_query=1),
    "masked": Kind(causal=False, packed=True, keys_per_query=1),
    "cross": Kind(causal=False, packed=True, keys_per_query=1.3),
}


def create_inputs(kind, length, batch_size=2, heads=4, kv_heads=2, head_size=8):
    """Returns (q, k, v), a cotangent and the segments. Every value is exact in bfloat16.

    The last queries of a packed row are padding, which in cross-attention has no visible key.
    """
    rng = np.random.default_rng(length)
    key_count = int(KINDS[kind].keys_per_query * length)

    def draw_array(token_count, head_count):
        values = rng.normal(size=(batch_size, token_count, head_count, head_size))
        return values.astype(jnp.bfloat16).astype(np.float32)

    def create_segment_ids(token_count):
        segment_counts = 2 + np.arange(batch_size)[:, None]
        return 1 + np.arange(token_count) * segment_counts // token_count

    arrays = (draw_array(length, heads), draw_array(key_count, kv_heads), draw_array(key_count, kv_heads))
    cotangent = draw_array(length, heads)
    if not KINDS[kind].packed:
        return arrays, cotangent, None
    q_ids = create_segment_ids(length)
    q_ids[:, -2:] = 0
    cotangent[:, -2:] = 0
    k_ids = create_segment_ids(key_count) if kind == "cross" else q_ids
    return arrays, cotangent, (q_ids, k_ids)


def compute_reference(q, k, v, causal, segments):
    group_size = q.shape[2] // k.shape[2]
    k = jnp.repeat(k, group_size, 2)
    v = jnp.repeat(v, group_size, 2)
    visible = np.tri(q.shape[1], k.shape[1], 0 if causal else k.shape[1], bool)
    if segments is not None:
        q_ids, k_ids = segments
        visible = visible & (q_ids[:, None, :, None] == k_ids[:, None, None])
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[-1])
    probabilities = jax.nn.softmax(jnp.where(visible, scores, -1e9))
    return jnp.einsum("bhqk,bkhd->bqhd", probabilities, v)


def assert_matches_reference(kind, length, dtype=jnp.float32, **sizes):
    arrays, cotangent, segments = create_inputs(kind, length, **sizes)
    causal = KINDS[kind].causal

    def compute_output_and_gradients(function, arrays):
        output, pull_back = jax.vjp(function, *arrays)
        return output * (cotangent != 0), *pull_back(jnp.asarray(cotangent))

    @jax.jit
    def compute_both(arrays):
        actual = compute_output_and_gradients(lambda *qkv: compute_attention(*qkv, dtype, causal, segments), arrays)
        expected = compute_output_and_gradients(lambda *qkv: compute_reference(*qkv, causal, segments), arrays)
        return actual, expected

    tolerance = 1e-5 if dtype == jnp.float32 else 3e-2
    for actual, expected in zip(*jax.device_get(compute_both(arrays)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.cpu
@pytest.mark.parametrize(("kind", "length"), [("plain", 11), ("packed", 11), ("cross", 11), ("packed", 7)])
def test_cpu_attention_matches_the_definition(monkeypatch, kind, length):
    monkeypatch.setattr(cpu_attention, "TILE_SIZE", 4)
    assert_matches_reference(kind, length)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "length"), [("plain", 23), ("packed", 23), ("packed", 4), ("masked", 9), ("cross", 9)]
)
def test_chunked_xla_attention_matches_the_definition(monkeypatch, kind, length):
    monkeypatch.setitem(flash_attention.CHUNK_SIZES, "xla", 4)
    with override_platform("gpu"):
        assert_matches_reference(kind, length)


@pytest.mark.cpu
@pytest.mark.slow
@pytest.mark.parametrize(("kind", "length"), [("plain", 7), ("packed", 6), ("packed", 37), ("cross", 19)])
def test_cudnn_gets_aligned_lengths_and_no_row_without_a_key(monkeypatch, kind, length):
    xla_attention = jax.nn.dot_product_attention
    empty_row_counts = []

    def mock_cudnn(q, k, v, *, mask, is_causal, implementation):
        assert implementation == "cudnn"
        assert q.shape[1] % 4 == k.shape[1] % 4 == 0
        assert mask.shape == (len(q), 1, q.shape[1], k.shape[1])
        assert not is_causal or q.shape[1] == k.shape[1]
        jax.debug.callback(empty_row_counts.append, (~mask.any(-1)).sum())
        operands = [x.astype(jnp.float32) for x in (q, k, v)]
        return xla_attention(*operands, mask=mask, is_causal=is_causal).astype(q.dtype)

    monkeypatch.setattr(jax.nn, "dot_product_attention", mock_cudnn)
    monkeypatch.setattr(flash_attention, "get_compute_capability", lambda _: (9, 0))
    monkeypatch.setattr(flash_attention, "ALIGNMENT", 4)
    monkeypatch.setitem(flash_attention.CHUNK_SIZES, "cudnn", 8)
    with override_platform("gpu"):
        assert_matches_reference(kind, length, jnp.bfloat16)
    assert empty_row_counts
    assert not any(empty_row_counts)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(("kind", "length"), [("plain", 256), ("packed", 300), ("masked", 40), ("cross", 100)])
def test_interpreted_splash_attention_matches_the_definition(monkeypatch, kind, length):
    interpreted = functools.partial(flash_attention.compute_splash_attention, interpret=True)
    monkeypatch.setattr(flash_attention, "compute_splash_attention", interpreted)
    with override_platform("tpu"):
        assert_matches_reference(kind, length, jnp.bfloat16, head_size=64)


@pytest.mark.parametrize(
    ("mesh", "heads", "kv_heads"),
    [
        ({"fsdp": 2, "tensor": 2}, 4, 1),
        ({"data": 2, "tensor": 4}, 8, 2),
        ({"tensor": 2}, 6, 3),
        ({"fsdp": 4, "tensor": 2}, 3, 1),
    ],
)
def test_any_head_counts_work_on_any_mesh(mesh, heads, kv_heads):
    with override_platform("gpu"), jax.set_mesh(make_mesh(mesh)):
        assert_matches_reference("packed", 8, heads=heads, kv_heads=kv_heads)


@pytest.mark.parametrize("head_size", [64, 128])
def test_splash_attention_lowers_for_a_tpu_mesh(head_size):
    chip = AbstractDevice("TPU v5 lite", 1, "tpu")
    mesh = AbstractMesh((1, 2, 2), MESH_AXES, (AxisType.Auto,) * 3, abstract_device=chip)
    arrays, _, segments = create_inputs("packed", 1000, kv_heads=1, head_size=head_size)
    replicated = NamedSharding(mesh, PartitionSpec())
    abstract_arrays = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated) for x in arrays]

    def compute_loss(q, k, v):
        return compute_attention(q, k, v, jnp.bfloat16, True, segments).sum()

    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(jax.grad(compute_loss, (0, 1, 2))).trace(*abstract_arrays)
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("@tpu_custom_call") == 3


def test_second_derivatives_avoid_the_fused_kernels():
    (q, k, v), cotangent, segments = create_inputs("packed", 8)

    def compute_hessian_product(attend):
        compute_gradient = jax.grad(lambda q: (attend(q) * cotangent).sum())
        return jax.jit(lambda q: jax.vjp(compute_gradient, q)[1](cotangent)[0])(q)

    with override_platform("tpu"), disable_fused_attention():
        actual = compute_hessian_product(lambda q: compute_attention(q, k, v, jnp.bfloat16, True, segments))
    expected = compute_hessian_product(lambda q: compute_reference(q, k, v, True, segments))
    np.testing.assert_allclose(actual, expected, atol=3e-2 * np.abs(expected).max())


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("length", "head_size"), [(101, 32), (1024, 64), (4500, 128)])
def test_real_kernel_matches_the_definition(kind, length, head_size):
    assert_matches_reference(kind, length, jnp.bfloat16, head_size=head_size)


@pytest.mark.parametrize("max_length", [100, 2**21])
def test_rotary_embedding_is_precise_at_any_position(max_length):
    rng = np.random.default_rng(0)
    frequencies = compute_rotary_frequencies(8, 10000.0, None)
    x = rng.normal(size=(2, 5, 3, 8))
    positions = rng.integers(max_length, size=(2, 5))
    expected = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * positions[..., None, None] * frequencies)
    actual = jax.jit(lambda x, positions: apply_rotary(x, frequencies, positions, max_length))(x, positions)
    np.testing.assert_allclose(actual, np.concatenate([expected.real, expected.imag], -1), atol=2e-6)
