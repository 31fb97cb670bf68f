"""The figures of docs/accelerators.md, on programs that JAX's CUDA build compiles for GPUs that are not attached.

Where the docs round a figure, its bound is the largest value that rounds to it.
"""

import functools
import json
import math

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from sketchax import optimizers as so
from sketchax.config.flags import ConfigArgs
from sketchax.models.attention import compute_attention
from sketchax.planning import hlo, targets, traffic
from sketchax.planning.memory import count_elements, get_peak_bytes
from sketchax.step import sharding
from sketchax.training import planning
from sketchax.utils.accelerators import GPUS
from tests.support.cuda import require_cuda_build  # noqa: F401 - skips without that build

pytestmark = [pytest.mark.slow, pytest.mark.cuda]
MATRIX_SHAPE = (4096, 4096)
LEAN_CONFIG = "configs/lean_transformer_336m.gin"
POD_LAYER_COUNT = 24


def create_array_factory(mesh_sizes, gpu="h100"):
    """Returns a function that creates abstract arrays on a mesh of these GPUs."""
    mesh = sharding.make_mesh(mesh_sizes, targets.get_devices(gpu, sharding.count_mesh_devices(mesh_sizes)))

    def create_array(shape, dtype, *spec):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))

    return create_array


def test_loops_slices_and_in_place_updates_are_counted():
    def double_rows(x):
        return lax.fori_loop(0, 16, lambda index, x: x.at[index].multiply(2), x)

    x = create_array_factory({"data": 1})((64, 2**16), jnp.float32)
    row_bytes = 4 * 2**16
    program = hlo.Program(jax.jit(double_rows, donate_argnums=0).lower(x).compile().as_text())
    assert 1 <= program.bytes_moved() / (16 * 2 * row_bytes) < 2.01  # XLA may copy the row first.


@pytest.mark.parametrize("gpu", GPUS)
def test_attention_compiles_for_every_gpu(gpu):
    x = create_array_factory({"data": 1}, gpu)((1, 128, 2, 64), jnp.bfloat16)
    lowered = jax.jit(lambda x: compute_attention(x, x, x, x.dtype, True, None)).lower(x)
    text = lowered.compile(sharding.get_compiler_options(x)).as_text()
    assert ("__cudnn$fmha" in text) == (gpu != "t4")


@pytest.mark.parametrize(
    ("causal", "dtype", "tensor_shards", "heads", "kv_heads"),
    [(True, jnp.bfloat16, 2, 4, 1), (False, jnp.bfloat16, 4, 8, 2), (False, jnp.float32, 2, 4, 4)],
)
def test_packed_attention_takes_linear_memory_and_stays_on_its_device(causal, dtype, tensor_shards, heads, kv_heads):
    create_array = create_array_factory({"fsdp": 2, "tensor": tensor_shards})

    def compute_loss(q, k, v, *segments):
        return jnp.square(compute_attention(q, k, v, dtype, causal, segments)).sum()

    def compile_gradient(length):
        q = create_array((2, length, heads, 64), dtype, "fsdp", None, "tensor")
        k = create_array((2, length, kv_heads, 64), dtype, "fsdp")
        segment_ids = create_array((2, length), jnp.int32, "fsdp")
        lowered = jax.jit(jax.grad(compute_loss, (0, 1, 2))).lower(q, k, k, segment_ids, segment_ids)
        return lowered.compile(sharding.get_compiler_options(q))

    short = compile_gradient(2**14)
    long = compile_gradient(2**16)
    assert get_peak_bytes(long) < 4.2 * get_peak_bytes(short)
    assert ("__cudnn$fmhaScaleBiasSoftmaxBackward" in long.as_text()) == (dtype == jnp.bfloat16)
    assert hlo.Program(long.as_text()).bytes_exchanged() <= 4 * 2**16 * kv_heads * 64 * jnp.dtype(dtype).itemsize


def test_the_lean_config_peaks_below_3_bytes_per_parameter(corpus):
    plan = planning.compute_plan(ConfigArgs((LEAN_CONFIG,), (f"DATA = {str(corpus)!r}",)), "h100")
    assert 2.25 < plan["peak_bytes"] / plan["parameters"] <= 3  # The weights and the momentum take 2.25.


def test_the_lean_config_on_long_packed_rows_peaks_at_2_6_gb(corpus, tmp_path):
    documents = tmp_path / "documents.jsonl"
    documents.write_text("".join(json.dumps({"text": line}) + "\n" for line in corpus.read_text().splitlines()))
    args = ConfigArgs((LEAN_CONFIG,), (f"DATA = {str(documents)!r}", "Text.sequence_length = 8192"))
    hlo_path = tmp_path / "step.hlo"
    plan = json.loads(planning.create_report(args, (), True, "h100", hlo_path))
    assert plan["peak_bytes"] < 2.65e9
    assert plan["fits"]
    assert plan["platform"] == "gpu"
    assert plan["exchanged_bytes"] == 0
    assert plan["least_update_bytes"] <= plan["update_bytes"]
    assert "documents.jsonl" in plan["data"]
    assert "__cudnn$fmhaScaleBiasSoftmax" in hlo_path.read_text()


@pytest.mark.parametrize(
    ("optimizer", "dtype", "max_ratio"),
    [
        (so.SM3(), jnp.float32, 1.25),
        *((cls(), jnp.float32, 1.05) for cls in (so.Adam, so.AdaGrad, so.AdaDelta, so.SMORMS3, so.Momentum)),
        *((cls(momentum_dtype="int8"), jnp.bfloat16, 1.5) for cls in (so.SM3, so.Adam, so.Momentum)),
        (so.SM3(momentum_dtype="int8", weight_decay=0.1), jnp.bfloat16, 1.5),
        (so.Adam(momentum_dtype="int2", weight_decay=0.1), jnp.bfloat16, 1.4),
        (so.SM3(momentum=0), jnp.bfloat16, 1.4),
        (so.Adafactor(), jnp.float32, 2.35),  # It must read the gradient twice, and the weight once, before its step.
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, so.Optimizer) else None,
)
def test_an_update_moves_close_to_the_minimum_bytes(optimizer, dtype, max_ratio):
    measured = traffic.measure_on_one_device(optimizer, {"w": jax.ShapeDtypeStruct(MATRIX_SHAPE, dtype)})
    assert measured.min_bytes >= 3 * math.prod(MATRIX_SHAPE) * jnp.dtype(dtype).itemsize
    assert measured.min_bytes <= measured.moved_bytes <= max_ratio * measured.min_bytes


@pytest.mark.parametrize(
    ("bits", "mesh_sizes", "max_ratio"),
    [(4, {"data": 1}, 1.9), (2, {"data": 1}, 1.82), (2, {"fsdp": 2}, 1.82), (2, {"fsdp": 4, "tensor": 2}, 2.15)],
)
def test_packed_momentum_is_never_fully_dequantized_and_only_its_sketch_is_exchanged(bits, mesh_sizes, max_ratio):
    create_array = create_array_factory(mesh_sizes)
    optimizer = so.SM3(momentum_dtype=f"int{bits}")
    w = create_array(MATRIX_SHAPE, jnp.bfloat16, "fsdp", "tensor")
    shardings = optimizer.slot_shardings(w)
    slots = jax.eval_shape(optimizer.init, w)
    slots = {name: create_array(slot.shape, slot.dtype, *shardings[name].spec) for name, slot in slots.items()}
    measured = traffic.measure_update(optimizer, w, slots, {"weight_decay": create_array((), jnp.float32)})
    shard_size = math.prod(w.sharding.shard_shape(MATRIX_SHAPE))
    assert measured.compiled.memory_analysis().temp_size_in_bytes < (0.15 + bits / 8) * shard_size
    # The row scales, the column scales with the weight, and the codes each take a sweep. A small shard takes more.
    assert measured.moved_bytes <= max_ratio * measured.min_bytes
    assert hlo.Program(measured.compiled.as_text()).bytes_exchanged() <= 8 * 4 * MATRIX_SHAPE[0]


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize(
    "create_optimizer",
    [
        functools.partial(so.SM3, momentum=0),
        functools.partial(so.SM3, weight_decay=0.1),  # Its momentum reads the weight.
        functools.partial(so.Adam, weight_decay=0.1, momentum_dtype="int8"),
        so.Adafactor,
        so.Muon,
    ],
)
def test_minimize_copies_no_stack_of_weights(create_optimizer, unroll):
    create_array = create_array_factory({"data": 1})
    optimizer = create_optimizer(stacked="tower")
    stack_shape = (3, 1024, 512)
    weights = {"tower": create_array(stack_shape, jnp.bfloat16)}
    slots, _ = jax.eval_shape(optimizer.tree_init, weights)
    slots = jax.tree.map(lambda slot: create_array(slot.shape, slot.dtype), slots)

    def compute_loss(weights, x):
        y = so.scan_blocks(lambda w, x: jnp.tanh(x @ w) @ w.T, x, weights["tower"], remat="products", unroll=unroll)
        return y.astype(jnp.float32).var()

    train_step = jax.jit(optimizer.minimize(compute_loss, skip_nonfinite=True), donate_argnums=(1, 2))
    compiled = train_step.lower(0, weights, slots, {}, create_array((64, 1024), jnp.bfloat16)).compile()
    kernels = hlo.Program(compiled.as_text()).list_kernels()
    stack_writers = [kernel.name for kernel in kernels if kernel.result.dims == stack_shape]
    assert stack_writers
    assert not [name for name in stack_writers if "copy" in name]


def compile_pod_step(corpus, *overlays, bindings=()):
    """Returns the trainer of the pod config on 64 GPUs, and its step's collectives."""
    bindings = (f"DATA = {str(corpus)!r}", "Text.tokenizer = None", "MESH = {'fsdp': 64}", *bindings)
    args = ConfigArgs(("configs/pod_transformer_1b.gin", *overlays), bindings)
    trainer = planning.create_target_trainer(args, "h100")
    return trainer, hlo.Program(trainer.compiled_step.as_text()).collectives()


def list_matrix_operands(*collectives):
    return [shape for collective in collectives for shape in collective.operands if len(shape.dims) > 1]


def count_matrix_elements(*collectives):
    return sum(math.prod(shape.dims) for shape in list_matrix_operands(*collectives))


def count_sent_bytes(collectives):
    return sum(collective.bytes_sent for collective in collectives)


def test_64_gpus_exchange_each_weight_once_in_bfloat16_overlapped_with_matmuls(corpus):
    trainer, collectives = compile_pod_step(corpus)
    stacked_matrices = [w for w in jax.tree.leaves(trainer.abstract_state.weights["blocks"]) if w.ndim == 3]
    layer_size = count_elements(stacked_matrices) // POD_LAYER_COUNT
    per_layer = [op for op in collectives if op.runs == POD_LAYER_COUNT and list_matrix_operands(op)]
    gathers = [op for op in per_layer if op.kind == "all-gather"]
    scatters = [op for op in per_layer if op.kind == "reduce-scatter"]
    reductions = [op for op in collectives if op.kind in ("reduce-scatter", "all-reduce")]

    assert len(gathers) + len(scatters) == len(per_layer)
    assert {shape.dtype for shape in list_matrix_operands(*per_layer, *reductions)} == {"bf16"}
    assert [64 * count_matrix_elements(gather) for gather in gathers] == [layer_size, layer_size]
    assert count_matrix_elements(*scatters) == layer_size
    assert min(gather.overlapped_matmuls for gather in gathers) >= 4
    overlapped_scatters = [scatter for scatter in scatters if scatter.overlapped_matmuls]
    assert count_sent_bytes(overlapped_scatters) > count_sent_bytes(scatters) / 2
    assert len(collectives) <= 23
    assert count_sent_bytes(collectives) < 7.95e9


def test_muon_on_64_gpus_sends_each_matrix_to_one_gpu_and_back(corpus):
    _, collectives = compile_pod_step(corpus, "configs/optimizers/muon.gin")
    assert len(collectives) <= 37
    assert count_sent_bytes(collectives) < 8.05e9


def test_no_gpu_saves_unsharded_matrices_for_the_backward_pass(corpus):
    bindings = ("Transformer.remat = 'none'", "BATCH_SIZE = 64", "Text.sequence_length = 64")
    trainer, _ = compile_pod_step(corpus, bindings=bindings)
    bfloat16_weight_bytes = 2 * count_elements(trainer.abstract_state.weights)
    assert get_peak_bytes(trainer.compiled_step) < 0.5 * bfloat16_weight_bytes


def test_a_pod_saves_the_products_when_its_matmuls_take_longer_than_the_gathers(corpus):
    trainer, collectives = compile_pod_step(corpus, bindings=("BATCH_SIZE = 1024",))
    assert trainer.train_step.task.model.remat == "products"
    assert trainer.train_step.in_backward
    assert len(collectives) <= 23
    assert count_sent_bytes(collectives) < 8e9
