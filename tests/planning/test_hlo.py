"""The traffic, FLOPs and collectives that are read from HLO text."""

import jax
import jax.numpy as jnp
import pytest

from sketchax.planning import estimate, hlo, targets

PROGRAM = """HloModule step, num_partitions=8

%scale_row (p0: f32[10,100], p1: s32[], p2: bf16[100]) -> f32[10,100] {
  %p0 = f32[10,100]{1,0} parameter(0)
  %p1 = s32[] parameter(1)
  %p2 = bf16[100]{0} parameter(2)
  %row = f32[1,100]{1,0} dynamic-slice(%p0, %p1, %p1), dynamic_slice_sizes={1,100}
  %scale = f32[100]{0} convert(%p2)
  %new = f32[1,100]{1,0} multiply(%row, %scale)
  ROOT %written = f32[10,100]{1,0} dynamic-update-slice(%p0, %new, %p1, %p1)
}

%body (state: (s32[], f32[10,100], bf16[25])) -> (s32[], f32[10,100], bf16[25]) {
  %state = (s32[], f32[10,100]{1,0}, /*index=2*/bf16[25]{0}) parameter(0)
  %i = s32[] get-tuple-element(%state), index=0
  %x = f32[10,100]{1,0} get-tuple-element(%state), index=1
  %shard = bf16[25]{0} get-tuple-element(%state), index=2
  %start = ((bf16[25]{0}), bf16[100]{0}) all-gather-start(%shard), replica_groups=GROUPS, dimensions={0}
  %gemm = (f32[10,10]{1,0}, s8[4096]{0}) custom-call(%x, %x), custom_call_target="__cublas$gemm"
  %whole = bf16[100]{0} all-gather-done(%start)
  %scaled = f32[10,100]{1,0} fusion(%x, %i, %whole), kind=kLoop, calls=%scale_row
  ROOT %next = (s32[], f32[10,100]{1,0}, bf16[25]{0}) tuple(%i, %scaled, %shard)
}

ENTRY %main (first: (s32[], f32[10,100], bf16[25]), codes: s4[64]) -> s4[64] {
  %first = (s32[], f32[10,100]{1,0}, bf16[25]{0}) parameter(0)
  %codes = s4[64]{0:E(4)} parameter(1)
  %loop = (s32[], f32[10,100]{1,0}) while(%first), body=%body, backend_config={"known_trip_count":{"n":"10"}}
  %copied = s4[64]{0:E(4)} copy(%codes)
  ROOT %sum = s4[64]{0:E(4)} all-reduce(%copied), replica_groups={}, to_apply=%add
}
"""


@pytest.mark.parametrize(
    "groups", ["{{0,1,2,3},{4,5,6,7}}", "[2,4]<=[8]", "mesh['a'=2,'b'=4] {'b'}", "mesh['a'=2,'b'=4] {'a','b':(1)2}"]
)
def test_traffic_and_collectives_of_a_small_program(groups):
    program = hlo.Program(PROGRAM.replace("GROUPS", groups))
    moved_bytes = {kernel.name: kernel.runs * kernel.bytes for kernel in program.list_kernels()}
    assert moved_bytes == {"gemm": 10 * (4000 + 400), "scaled": 10 * (400 + 4 + 200 + 400), "copied": 64}
    collectives = [
        (collective.kind, collective.devices, collective.runs, collective.overlapped_matmuls, collective.bytes_sent)
        for collective in program.collectives()
    ]
    assert collectives == [("all-gather", 4, 10, 1, 10 * 3 * 50), ("all-reduce", 8, 1, 0, 2 * 7 / 8 * 32)]


def count_compiled_flops(function, *shapes):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    program = hlo.Program(jax.jit(function).lower(*arguments).compile().as_text())
    return estimate.estimate_cost(program.list_kernels(), targets.get_accelerator("h100")).flops


@pytest.mark.cpu
def test_flops_of_matmuls_in_loops_and_of_convolutions():
    def apply_layers(x, stack):
        return jax.lax.scan(lambda x, weight: (x @ weight, None), x, stack)[0]

    def convolve_images(images, kernel):
        return jax.lax.conv(images, kernel, (1, 1), "VALID")

    assert count_compiled_flops(apply_layers, (24, 32), (5, 32, 32)) == 5 * 2 * 24 * 32 * 32
    assert count_compiled_flops(convolve_images, (2, 3, 10, 10), (7, 3, 3, 3)) == 2 * (2 * 7 * 8 * 8) * (3 * 3 * 3)
