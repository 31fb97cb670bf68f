"""Checkpoints under jax.distributed, with two real processes on loopback."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

from sketchax.checkpoint import Checkpoints
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

HOST_SCRIPT = """
import json, pathlib, resource, sys
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from sketchax.checkpoint import Checkpoints, _checksums
from sketchax.errors import RunError

directory = pathlib.Path(sys.argv[1])
address = sys.argv[2]
host_index = int(sys.argv[3])
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, host_index, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("host", "device"))
specs = {"rows": P(("host", "device")), "columns": P(None, "host"), "replicated": P()}
shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
abstract = {name: jax.ShapeDtypeStruct((256, 256), np.float32, sharding=shardings[name]) for name in specs}
values = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)

def create_state(step):
    return {
        name: jax.make_array_from_callback(values.shape, sharding, lambda index: values[index] + step)
        for name, sharding in shardings.items()
    }

verified_files = []
compute_file_checksum = _checksums._compute_file_checksum

def record_and_compute(path):
    verified_files.append(str(path.relative_to(directory)))
    return compute_file_checksum(path)

_checksums._compute_file_checksum = record_and_compute
with Checkpoints(directory, keep=2) as checkpoints:
    result = {"step": checkpoints.latest_step, "info": checkpoints.info(), "verified_files": list(verified_files)}
    for array in checkpoints.restore(abstract).values():
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, values[shard.index] + 1)
    checkpoints.quarantine_corrupt_steps()
    for step in (2, 3):
        checkpoints.save(step, create_state(step), {"position": step})
    result["steps"] = checkpoints.steps
    if host_index == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    try:
        checkpoints.save(4, create_state(4), {})
        checkpoints.wait()
    except RunError as error:
        result["save_error"] = str(error)

unshared_reader = Checkpoints(directory if host_index == 0 else directory / "1")
unshared_writer = Checkpoints(directory / str(host_index))
result["unshared_errors"] = []
for operation in (unshared_reader.info, lambda: unshared_writer.save(1, create_state(1), {})):
    try:
        operation()
    except RunError as error:
        result["unshared_errors"].append(str(error))
print(json.dumps(result))
"""


def run_two_hosts(run_directory):
    """Runs `HOST_SCRIPT`, and returns each host's result and each host's stderr."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment["JAX_PLATFORMS"] = "cpu"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT, "env": environment}
    command = [sys.executable, "-c", HOST_SCRIPT, run_directory, address]
    processes = [subprocess.Popen([*command, host_index], **options) for host_index in "01"]
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    results = [json.loads(stdout.splitlines()[-1]) for stdout, _ in outputs]
    return results, [stderr for _, stderr in outputs]


def test_two_hosts_agree_on_corruption_saves_and_failures(tmp_path):
    values = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)
    with Checkpoints(tmp_path) as checkpoints:
        for step in (1, 2):
            state = dict.fromkeys(("rows", "columns", "replicated"), jax.device_put(values + step))
            checkpoints.save(step, state, {"position": step})
    (tmp_path / "checkpoints/2/state/_METADATA").write_text("")
    stored_paths = [path for path in tmp_path.rglob("*") if path.is_file() and path.name != "checksums.json"]

    (first, second), stderr_texts = run_two_hosts(tmp_path)

    assert first["verified_files"]
    assert second["verified_files"]
    verified_files = first.pop("verified_files") + second.pop("verified_files")
    assert sorted(verified_files) == sorted(str(path.relative_to(tmp_path)) for path in stored_paths)
    unshared_errors = first.pop("unshared_errors") + second.pop("unshared_errors")
    assert ["shared file system" in message for message in unshared_errors] == [True] * 4
    assert first == second
    assert (first["step"], first["info"], first["steps"]) == (1, {"position": 1}, [2, 3])
    assert first["save_error"].startswith("Cannot save step 4")
    assert "File too large" in first["save_error"]
    assert ["is damaged" in stderr for stderr in stderr_texts] == [True, False]

    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.steps == [2, 3]
    assert len(checkpoints.quarantined_paths) == 1
    abstract = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), state)
    for array in checkpoints.restore(abstract).values():
        np.testing.assert_array_equal(array, values + 3)
