"""Attention on accelerators, in memory linear in the length: cuDNN on GPUs, splash attention on TPUs, or plain XLA.

Arrays are (batch, time, heads, size). On a training mesh, each device runs the kernel on its own rows and heads.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AbstractMesh, PartitionSpec

from sketchax.models.matmul import use_full_precision
from sketchax.utils.mesh import create_partition_spec, is_training_mesh
from sketchax.utils.platform import get_compute_capability, get_target_mesh, get_target_platform
from sketchax.utils.remat import ATTENTION_RESIDUALS, is_attention_result

Segments = tuple[Array, Array] | None

# The queries in one call. cuDNN then stores a mask of (batch, queries, keys), and XLA those scores for every head.
CHUNK_SIZES = {"cudnn": 2048, "xla": 512}
ALIGNMENT = 128  # The kernels take lengths that are multiples of this.
_MAX_CUDNN_HEAD_SIZE = 128
_CAUSAL_BAND_COUNT = 4
_SPLASH_BLOCK_SIZE = 512
_PADDING_ID = np.iinfo(np.int32).min


def compute_attention(q: Array, k: Array, v: Array, causal: bool, segments: Segments, may_fuse: bool) -> Array:
    """Implements `models.attention.compute_attention` with the fastest kernel that accepts these arrays.

    Args:
        q: The queries, in the dtype of the matmuls' operands.
        k: The keys.
        v: The values.
        causal: Whether a query attends to no later key.
        segments: The ids of the queries and of the keys, or None.
        may_fuse: Whether cuDNN and splash attention are allowed.

    Returns:
        An array in the shape of `q`.
    """
    capability = get_compute_capability(q)
    if capability and capability < (8, 0):  # Before Ampere there are no bfloat16 matmuls.
        q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    mesh = get_target_mesh(q)
    head_size = q.shape[-1]
    can_fuse = may_fuse and q.dtype == jnp.bfloat16
    kernel: Callable[..., Array]
    if can_fuse and get_target_platform(q) == "tpu" and (mesh.size <= 1 or is_training_mesh(mesh)):
        kernel = functools.partial(compute_splash_attention, causal=causal)
    elif can_fuse and capability and head_size % 8 == 0 and head_size <= _MAX_CUDNN_HEAD_SIZE:
        kernel = functools.partial(_attend_in_chunks, causal=causal, implementation="cudnn")
    else:
        kernel = functools.partial(_attend_in_chunks, causal=causal, implementation="xla")
    if segments is not None:
        q_ids, k_ids = (jnp.broadcast_to(ids, (len(q), ids.shape[1])).astype(jnp.int32) for ids in segments)
        segments = (q_ids, k_ids)
    if is_training_mesh(mesh):
        return _run_on_each_device(kernel, mesh, q, k, v, segments)
    return kernel(q, k, v, segments)


def _attend_in_chunks(
    q: Array, k: Array, v: Array, segments: Segments, *, causal: bool, implementation: Literal["cudnn", "xla"]
) -> Array:
    """Calls JAX's attention, which takes segments only as a dense mask, on a chunk of the queries at a time."""
    dot_product_attention = functools.partial(jax.nn.dot_product_attention, implementation=implementation)
    length = q.shape[1]
    has_even_lengths = length % 2 == 0 and k.shape[1] % 2 == 0
    if implementation == "cudnn" and segments is None and has_even_lengths:
        return dot_product_attention(q, k, v, is_causal=causal)
    chunk_count = -(-length // CHUNK_SIZES[implementation])
    alignment = ALIGNMENT if implementation == "cudnn" else 1
    chunk_size = -(-length // (chunk_count * alignment)) * alignment
    q, k, v, (q_ids, k_ids) = _pad_inputs(q, k, v, segments, chunk_size, alignment)

    # The backward pass recomputes the mask, and XLA's scores too.
    @functools.partial(jax.checkpoint, policy=is_attention_result)
    def attend_chunk(k: Array, v: Array, k_ids: Array, chunk: tuple[Array, Array, Array]) -> Array:
        q, q_ids, positions = chunk
        mask = q_ids[:, None, :, None] == k_ids[:, None, None]
        if causal and chunk_count > 1:
            mask &= positions[:, None] >= jnp.arange(k.shape[1])
        mask |= ~mask.any(-1, keepdims=True)  # The kernel is undefined on a row with no key.
        with use_full_precision(q.dtype):
            return dot_product_attention(q, k, v, mask=mask, is_causal=causal and chunk_count == 1)

    if chunk_count == 1:
        return attend_chunk(k, v, k_ids, (q, q_ids, jnp.arange(chunk_size)))[:, :length]
    q_chunks, id_chunks = (x.reshape(len(x), -1, chunk_size, *x.shape[2:]).swapaxes(0, 1) for x in (q, q_ids))
    position_chunks = jnp.arange(q.shape[1]).reshape(-1, chunk_size)
    # Causal chunks are grouped into a few bands, each of which skips the keys that come after it.
    band_size = len(q_chunks)
    if causal:
        band_size = -(-len(q_chunks) // _CAUSAL_BAND_COUNT)
    outputs = []
    for start in range(0, len(q_chunks), band_size):
        end = start + band_size
        chunks = tuple(x[start:end] for x in (q_chunks, id_chunks, position_chunks))
        key_inputs = [k, v, k_ids]
        if causal:
            key_inputs = [x[:, : end * chunk_size] for x in key_inputs]
        outputs.append(lax.map(functools.partial(attend_chunk, *key_inputs), chunks))
    padded_output = jnp.concatenate(outputs).swapaxes(0, 1).reshape(q.shape)
    return padded_output[:, :length]


def compute_splash_attention(
    q: Array, k: Array, v: Array, segments: Segments, *, causal: bool, interpret: bool = False
) -> Array:
    """Calls JAX's splash attention kernel for TPUs, as `compute_attention`. With `interpret`, it runs on any device."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, head_count, head_size = q.shape
    needs_ids = segments is not None or k.shape[1] % ALIGNMENT > 0
    q, k, v, ids = _pad_inputs(q, k, v, segments, ALIGNMENT, ALIGNMENT)
    q_block = math.gcd(q.shape[1], _SPLASH_BLOCK_SIZE)
    k_block = math.gcd(k.shape[1], _SPLASH_BLOCK_SIZE)
    block_sizes = splash.BlockSizes(
        block_q=q_block,
        block_q_dkv=q_block,
        block_q_dq=q_block,
        block_kv=k_block,
        block_kv_dkv=k_block,
        block_kv_dq=k_block,
    )
    mask_class = splash.CausalMask if causal else splash.FullMask
    mask = splash.MultiHeadMask([mask_class((q.shape[1], k.shape[1]))] * head_count)
    kernel = splash.make_splash_mha_single_device(
        mask, block_sizes=block_sizes, residual_checkpoint_name=ATTENTION_RESIDUALS, interpret=interpret
    )
    scaled = (q.astype(jnp.float32) * head_size**-0.5).astype(q.dtype)
    heads_first = [x.swapaxes(1, 2) for x in (scaled, k, v)]
    segment_ids = splash.SegmentIds(*ids) if needs_ids else None
    output = jax.vmap(kernel)(*heads_first, segment_ids)
    return output.swapaxes(1, 2)[:, :length]


def _run_on_each_device(
    kernel: Callable[..., Array], mesh: AbstractMesh, q: Array, k: Array, v: Array, segments: Segments
) -> Array:
    spec = create_partition_spec(mesh, q.shape, ("batch", None, "heads", None))
    if spec[2]:  # Each device needs the key heads of its query heads, so there must be at least one for each.
        kv_head_count = k.shape[2]
        repeat_count = math.lcm(kv_head_count, mesh.shape["tensor"]) // kv_head_count
        k = jnp.repeat(k, repeat_count, axis=2)
        v = jnp.repeat(v, repeat_count, axis=2)
    in_specs = (spec, spec, spec, PartitionSpec(spec[0]))
    sharded_kernel = jax.shard_map(kernel, mesh=mesh, in_specs=in_specs, out_specs=spec, check_vma=False)
    return sharded_kernel(q, k, v, segments)


def _pad_inputs(
    q: Array, k: Array, v: Array, segments: Segments, q_multiple: int, k_multiple: int
) -> tuple[Array, Array, Array, tuple[Array, Array]]:
    """Pads the lengths to these multiples. The padding is a segment of its own."""
    if segments is None:
        segments = (jnp.zeros(q.shape[:2], jnp.int32), jnp.zeros(k.shape[:2], jnp.int32))
    q_ids = _pad_length(segments[0], q_multiple, _PADDING_ID)
    k_ids = _pad_length(segments[1], k_multiple, _PADDING_ID)
    return _pad_length(q, q_multiple), _pad_length(k, k_multiple), _pad_length(v, k_multiple), (q_ids, k_ids)


def _pad_length(x: Array, multiple: int, value: int = 0) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[1] = (0, -x.shape[1] % multiple)
    return jnp.pad(x, widths, constant_values=value)
