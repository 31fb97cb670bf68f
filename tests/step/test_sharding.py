"""The pod config as compiled for 64 simulated devices, and meshes across slices."""

import dataclasses
import json
import math
import os
import subprocess
import sys

import jax
import pytest

from sketchax.errors import UserError
from sketchax.planning.memory import count_bytes, count_elements, get_peak_bytes
from sketchax.step.hlo import Program
from sketchax.step.sharding import arrange_devices
from sketchax.utils.platform import override_platform
from tests.support.paths import ROOT
from tests.support.trainers import create_trainer

MESHES = [{"fsdp": 64}, {"fsdp": 16, "tensor": 4}]
LAYERS = 24
WIDTH = 2048
HEADS = 16
MLP_WIDTH = 5632
VOCAB_SIZE = 32768
BATCH_SIZE = 256
LENGTH = 1024


def estimate_activation_bytes(mesh):
    """Counts each block's input, and all values of the one block being differentiated with their gradients, in float32.

    Those are two norms and a residual; queries, keys and values, two of them rotated, and attention's result; the
    three hidden layers of a gated MLP; and the attention weights. The tensor axis splits all but the first three.
    """
    block_values = 3 * WIDTH + (6 * WIDTH + 3 * MLP_WIDTH + HEADS * LENGTH) / mesh.get("tensor", 1)
    tokens_per_device = BATCH_SIZE * LENGTH / mesh["fsdp"]
    return 4 * tokens_per_device * ((LAYERS + 1) * WIDTH + 2 * block_values)


def list_exchanged_shapes(compiled):
    """Returns the shape of every array in a program's collectives, with a leading axis for a gather's devices."""
    shapes = []
    for collective in Program(compiled.as_text()).collectives():
        device_axis = [collective.devices] if collective.kind == "all-gather" else []
        shapes += [[*device_axis, *operand.dims] for operand in collective.operands]
    return shapes


def measure_pod_config(mesh, corpus):
    trainer = create_trainer({"MESH": mesh, "DATA": corpus, "Text.tokenizer": None}, config="pod_transformer_1b")
    state = trainer.abstract_state
    results = {
        "step": list_exchanged_shapes(trainer.compiled_step),
        "parameters": count_elements(state.weights),
        "state_bytes": count_bytes((state.weights, state.slots)),
        "peak_bytes": get_peak_bytes(trainer.compiled_step),
    }
    shardings = jax.tree.map(lambda leaf: leaf.sharding, (state.weights, state.slots))
    for platform in ("cpu", "tpu"):  # The optimizers have another form on an accelerator.
        with override_platform(platform):
            update = jax.jit(lambda *arguments: trainer.optimizer.tree_update(*arguments)[:2], out_shardings=shardings)
            lowered = update.lower(state.step, state.weights, state.weights, state.slots, state.opt_params)
        results[platform] = list_exchanged_shapes(lowered.compile())
    return results


@pytest.fixture(scope="module")
def pod_results(corpus):
    """The results of `measure_pod_config` for each mesh. The device count is fixed once JAX starts."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "64", "PYTHONPATH": str(ROOT)}
    return json.loads(subprocess.check_output([sys.executable, __file__, corpus], env=environment))


@pytest.mark.slow
def test_peak_is_an_equal_shard_of_the_state_plus_the_activations(pod_results):
    for mesh, results in zip(MESHES, pod_results, strict=True):
        assert results["parameters"] == 1_367_443_456
        assert results["peak_bytes"] < 1.25 * (results["state_bytes"] / 64 + estimate_activation_bytes(mesh))


@pytest.mark.slow
def test_step_gathers_no_whole_stack_or_table(pod_results):
    for mesh, results in zip(MESHES, pod_results, strict=True):
        activation_size = BATCH_SIZE * LENGTH * WIDTH // mesh["fsdp"]
        max_exchanged_size = max(map(math.prod, results["step"]))
        assert max_exchanged_size <= max(WIDTH * MLP_WIDTH, activation_size) < VOCAB_SIZE * WIDTH


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cpu"])
def test_sm3_exchanges_nothing_larger_than_a_sketch_vector(pod_results, platform):
    for results in pod_results:
        assert results[platform]
        for shape in results[platform]:
            layer_shape = shape[1:] if shape[:1] == [LAYERS] else shape  # A stack has a vector for each layer.
            assert math.prod(layer_shape) == max(layer_shape, default=1) <= VOCAB_SIZE


@dataclasses.dataclass(frozen=True)
class MockDevice:
    id: int
    slice_index: int
    platform: str = "simulated"
    device_kind: str = "simulated"


@pytest.mark.parametrize("shape", [(4, 2, 1), (2, 2, 2), (1, 4, 2)])
def test_last_axes_stay_inside_a_slice(shape):
    devices = arrange_devices(shape, [MockDevice(index, index % 4) for index in range(8)])
    assert devices.shape == shape
    assert [device.slice_index for device in devices.flat] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_slices_of_different_sizes_are_rejected():
    with pytest.raises(UserError, match="same number of devices"):
        arrange_devices((3, 1, 1), [MockDevice(index, index % 2) for index in range(3)])


if __name__ == "__main__":
    print(json.dumps([measure_pod_config(mesh, sys.argv[1]) for mesh in MESHES]))
