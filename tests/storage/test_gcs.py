"""gs:// paths, with the real clients in child processes and a mock of the service."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.mock_gcs import MockGcs
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

RUN_PREFIX = "runs/a run/"
PRELUDE = """
import json
from sketchax import storage
from sketchax.errors import RunError, UserError
from sketchax.storage import _errors, _lease, _logs, lock_directory, write_atomically

def capture_error(function):
    try:
        return function()
    except (UserError, RunError) as error:
        return f"{type(error).__name__}: {error}"

def send(*values):
    print(json.dumps(values), flush=True)

def send_and_wait(*values):
    send(*values)
    input()

_logs.MIN_REPLACE_INTERVAL_SECONDS = 0
directory = storage.resolve_run_directory("gs://bucket/runs/a run/")
"""
EXECUTE_SCRIPTS = """
import asyncio, os, sys
from unittest import mock
import jax
import numpy as np
from sketchax.checkpoint import Checkpoints
from sketchax.cli.inspection import inspect_run
from sketchax.training.writers import RunLog

def create_state(value):
    return {"weights": jax.device_put(np.full((50, 4), value, np.float32))}

for line in sys.stdin:
    exec(json.loads(line))
"""
SAVE_AND_FALL_BACK = """
with lock_directory(directory), Checkpoints(directory, keep=2) as checkpoints, RunLog(directory, 0) as log:
    for step in range(1, 31):
        log.write(step, {"loss": 1 / step})
        if step % 10 == 0:
            log.flush()
            checkpoints.save(step, create_state(step), {"position": step})
    log.summarize({})
send_and_wait()

with lock_directory(directory), Checkpoints(directory, keep=2) as checkpoints:
    restored = checkpoints.restore({"weights": jax.ShapeDtypeStruct((50, 4), np.float32)})
    send(checkpoints.info(), float(np.asarray(restored["weights"]).mean()))
    checkpoints.quarantine_corrupt_steps()
    with RunLog(directory, 20) as log:
        send_and_wait(log.last, [row["name"] for row in inspect_run(directory)["set_aside"]])
    checkpoints.save(25, create_state(1), {})
    send_and_wait(capture_error(checkpoints.wait), checkpoints.steps)
    checkpoints.save(25, create_state(1), {})

import orbax.checkpoint as ocp
with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
    send(float(np.asarray(reader.restore(directory / "checkpoints/25/state")["weights"]).sum()))
for url in ("gs://absent/run", "gs://private/run"):
    send(capture_error(lock_directory(url).__enter__), capture_error(Checkpoints(url).info))
"""
SAVE_AND_VERIFY = """
with Checkpoints(directory) as checkpoints:
    checkpoints.save(1, {"weights": jax.device_put(np.arange(500_000, dtype=np.float32))}, {})
checkpoints = Checkpoints(directory)
send_and_wait(checkpoints.latest_step)
restored = checkpoints.restore({"weights": jax.ShapeDtypeStruct((500_000,), np.float32)})
send(float(np.asarray(restored["weights"])[-1]))
"""
HOLD_LEASE = """
_lease.RENEWAL_INTERVAL_SECONDS = 0.15
_lease.EXPIRY_SECONDS = {expiry}

def hold_lease():
    with lock_directory(directory):
        send_and_wait("held")
        write_atomically(directory / "config.gin", "{expiry}")

while True:
    send_and_wait(capture_error(hold_lease))
"""
WRITE_THROUGH_OUTAGES = """
short_sleep = lambda seconds, sleep=asyncio.sleep: sleep(seconds / 1000)  # For gcsfs's own backoff.
with mock.patch("asyncio.sleep", short_sleep):
    with Checkpoints(directory) as checkpoints, RunLog(directory, 0) as log:
        log.flush()
        send_and_wait()
        log.write(1, {"loss": 1.0})
        log.flush(strictly=True)
        send_and_wait()
        checkpoints.save(1, create_state(1), {})
        checkpoints.wait()
        send_and_wait(checkpoints.steps)
        log.write(2, {"loss": 2.0})
        log.replace("timing.jsonl", "2")
        log.flush()
        checkpoints.save(2, create_state(1), {})
        send_and_wait(checkpoints.steps, capture_error(lambda: log.summarize({})))
    send_and_wait()

    try:
        with mock.patch.object(_errors, "OUTAGE_TIMEOUT_SECONDS", 0):
            write_atomically(directory / "config.gin", "")
    except RunError as error:
        send(error.exit_status)
"""
LOCK_DURING_OUTAGE = """
import tensorstore

open_store = tensorstore.KvStore.open
no_delay = {"gcs_request_retries": {"max_retries": 1, "initial_delay": "1ms", "max_delay": "1ms"}}
with mock.patch.object(tensorstore.KvStore, "open", lambda spec: open_store(spec | no_delay)):
    for restart_count in ("", "1", "1001"):
        try:
            with mock.patch.dict(os.environ, SLURM_RESTART_COUNT=restart_count):
                lock_directory(directory).__enter__()
        except (UserError, RunError) as error:
            send(error.exit_status)
"""
LIST_AND_READ = """
from sketchax.data.sources.listing import list_source

listing = list_source({source!r})
files = list(listing.files.values())
ranges = storage.RangeReader(files).read(range(len(files)), [1] * len(files), [3] * len(files))
checksums = [storage.compute_checksum(file) for file in files]
send(list(listing.files), listing.is_file, listing.is_directory, [content.decode() for content in ranges], checksums)
"""


class ChildProcess:
    """A process whose Google clients contact only the mock. It sends lines of JSON, and waits for empty lines."""

    def __init__(self, code, environment, stderr_path):
        with stderr_path.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-c", PRELUDE + code],
                env=environment | {"JAX_PLATFORMS": "cpu"},
                cwd=ROOT,
                text=True,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
        self._stderr = stderr_path.open()

    def execute_script(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)

    def receive_values(self):
        line = self.process.stdout.readline()
        assert line, self.read_new_stderr()
        return json.loads(line)

    def resume_and_receive(self):
        print(file=self.process.stdin, flush=True)
        return self.receive_values()

    def read_new_stderr(self):
        return self._stderr.read()

    def close(self):
        self.process.kill()
        self.process.communicate()
        self._stderr.close()


@pytest.fixture(scope="module")
def server():
    with MockGcs() as mock_gcs:
        yield mock_gcs


@pytest.fixture
def gcs(server):
    server.reset_state()
    return server


@pytest.fixture(scope="module")
def start_child(server, tmp_path_factory):
    children = []

    def start_process(code):
        home_directory = tmp_path_factory.mktemp("home")
        children.append(ChildProcess(code, server.environment(home_directory), home_directory / "stderr"))
        return children[-1]

    yield start_process
    for child in children:
        child.close()


@pytest.fixture(scope="module")
def shared_children():
    return []


@pytest.fixture
def child(request, start_child, shared_children):
    """A child that executes scripts. Importing JAX and Orbax takes seconds, so it is reused until a test fails."""
    if not shared_children:
        shared_children.append(start_child(EXECUTE_SCRIPTS))
    failure_count = request.session.testsfailed
    shared_children[0].read_new_stderr()
    yield shared_children[0]
    if request.session.testsfailed > failure_count:
        shared_children.pop().process.kill()


def list_names(gcs, subdirectory=""):
    prefix = RUN_PREFIX + subdirectory
    return sorted({name.removeprefix(prefix).split("/")[0] for name in gcs.objects if name.startswith(prefix)})


def count_logged_steps(gcs):
    return gcs.objects[f"{RUN_PREFIX}metrics.jsonl"].content.count(b"\n")


def is_complete_step(gcs, step):
    """Returns whether every file of the checkpoint is stored, with the metrics up to its step."""
    prefix = f"{RUN_PREFIX}checkpoints/{step}/"
    if f"{prefix}checksums.json" not in gcs.objects:
        return False
    names = json.loads(gcs.objects[f"{prefix}checksums.json"].content)["files"]
    return all(prefix + name in gcs.objects for name in names) and count_logged_steps(gcs) >= int(step)


def test_saving_logging_and_falling_back_from_a_corrupt_checkpoint(gcs, child):
    changed_names = []
    was_always_complete = {}

    def check_visible_steps(method, name):
        """Checks what a kill before this change would leave."""
        changed_names.append(name)
        entries = list_names(gcs, "checkpoints/")
        for step in entries:
            if step.isdecimal() and f"{step}.unfinished" not in entries:
                was_always_complete[step] = was_always_complete.get(step, True) and is_complete_step(gcs, step)

    gcs.before_change = check_visible_steps
    child.execute_script(SAVE_AND_FALL_BACK)
    child.receive_values()
    assert was_always_complete == {"10": True, "20": True, "30": True}
    assert changed_names.count(f"{RUN_PREFIX}metrics.jsonl") in (3, 4)  # The empty file may be superseded.
    assert list_names(gcs) == ["checkpoints", "metrics.jsonl", "summary.json", "tensorboard"]
    assert list_names(gcs, "checkpoints/") == ["20", "30"]

    array_files = [name for name in gcs.objects if "/30/state/ocdbt" in name]
    corrupt_name = max(array_files, key=lambda name: len(gcs.objects[name].content))
    corrupt_content = bytearray(gcs.objects[corrupt_name].content)
    corrupt_content[len(corrupt_content) // 2] ^= 1
    gcs.put(corrupt_name, corrupt_content)
    assert child.resume_and_receive() == [{"position": 20}, 20.0]
    assert child.receive_values() == [{"loss": 1 / 20}, ["30.damaged"]]
    assert was_always_complete == {"10": True, "20": True, "30": True}
    assert gcs.objects[corrupt_name.replace("/30/", "/30.damaged/")].content == corrupt_content
    assert "summary.json" not in list_names(gcs)
    assert count_logged_steps(gcs) == 20

    # A save that can neither finish nor clean up leaves what a kill does.
    gcs.before_change = lambda method, name: 403 if method == "delete" or name.endswith("checksums.json") else None
    error, steps = child.resume_and_receive()
    assert error.startswith("RunError")
    assert "access is denied" in error
    assert steps == [20]
    assert list_names(gcs, "checkpoints/") == ["20", "25", "25.unfinished", "30.damaged"]
    gcs.before_change = lambda method, name: None
    assert child.resume_and_receive() == [200.0]
    assert list_names(gcs, "checkpoints/") == ["20", "25", "30.damaged"]

    assert child.receive_values() == [
        "UserError: Cannot use gs://absent/run as a run directory: NOT_FOUND: The specified bucket does not exist.",
        "UserError: There is no checkpoint in gs://absent/run/checkpoints.",
    ]
    assert all("credentials" in message and len(message) < 200 for message in child.receive_values())
    stderr = child.read_new_stderr()
    assert corrupt_name.partition("/30/")[2] in stderr
    assert "Traceback" not in stderr


def test_lease_excludes_a_second_writer_until_its_holder_stops(gcs, start_child):
    first = start_child(HOLD_LEASE.format(expiry=0.5))
    assert first.receive_values() == ["held"]
    long_expiry = start_child(HOLD_LEASE.format(expiry=600))
    assert long_expiry.receive_values()[0].startswith("UserError: Another run is writing")

    first.process.send_signal(signal.SIGSTOP)
    second = start_child(HOLD_LEASE.format(expiry=1))
    assert second.receive_values() == ["held"]
    first.process.send_signal(signal.SIGCONT)
    assert first.resume_and_receive()[0].startswith("RunError: Another run has taken over")
    assert list_names(gcs) == [".lock"]

    second.process.kill()
    assert first.resume_and_receive() == ["held"]
    assert first.resume_and_receive() == [None]
    assert list_names(gcs) == ["config.gin"]
    assert long_expiry.resume_and_receive() == ["held"]
    assert long_expiry.resume_and_receive() == [None]


def test_saving_and_verifying_download_no_array_even_with_a_managed_key(gcs, child):
    gcs.page_size = 3
    gcs.has_managed_key = True
    child.execute_script(SAVE_AND_VERIFY)
    assert child.receive_values() == [1]
    assert gcs.downloaded < 20_000
    assert child.resume_and_receive() == [499_999.0]
    assert 2_000_000 < gcs.downloaded < 2_100_000


def test_writes_are_retried_through_an_outage_and_a_long_one_requests_a_requeue(gcs, child):
    child.execute_script(WRITE_THROUGH_OUTAGES)
    child.receive_values()
    gcs.outage = 30
    child.resume_and_receive()
    assert count_logged_steps(gcs) == 1
    assert gcs.outage == 0
    gcs.outage = 30
    assert child.resume_and_receive() == [[1]]
    assert gcs.outage == 0

    gcs.before_change = lambda method, name: 403 if name.endswith(".jsonl") else None
    steps, error = child.resume_and_receive()
    assert steps == [1, 2]
    assert "access is denied" in error
    assert "summary.json" not in list_names(gcs)
    gcs.before_change = lambda method, name: None
    child.resume_and_receive()
    assert count_logged_steps(gcs) == 2
    assert "timing.jsonl" in list_names(gcs)

    gcs.outage = 10**6
    assert child.resume_and_receive() == [75]
    assert child.read_new_stderr().count("warning:") == 1


def test_outage_requests_a_requeue_at_a_restart_but_not_at_the_first_start(gcs, child):
    gcs.outage = 10**6
    child.execute_script(LOCK_DURING_OUTAGE)
    assert [child.receive_values() for _ in range(3)] == [[2], [75], [2]]


@pytest.mark.parametrize(
    ("pattern", "expected_names"),
    [
        ("", ["a/b.txt", "a.txt", "valid/c.jsonl"]),
        ("/", ["a/b.txt", "a.txt", "valid/c.jsonl"]),
        ("/**", ["a/b.txt", "a.txt", "valid/c.jsonl"]),
        ("/**/*.txt", ["a/b.txt", "a.txt"]),
        ("/v*", ["valid/c.jsonl"]),
        ("/a.txt", ["a.txt"]),
    ],
)
def test_bucket_and_local_directory_give_the_same_listing(gcs, child, tmp_path, pattern, expected_names):
    data_names = ["a.txt", "a/b.txt", "valid/c.jsonl"]
    output_names = ["run/run.json", "run/config.gin", "run/artifacts/d.txt", "sweep/e.txt", "sweep/1/trial.json"]
    for name in [*data_names, *output_names, ".hidden.txt", ".git/f.txt"]:
        gcs.put(f"corpus/{name}", name.encode())
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "sweep/.lock").touch()  # A bucket's lease is deleted when it is released.
    gcs.put("corpus/a/", b"")
    gcs.put("corpus_2/g.txt", b"beside")

    child.execute_script(LIST_AND_READ.format(source=f"{tmp_path}{pattern}"))
    local_result = child.receive_values()
    child.execute_script(LIST_AND_READ.format(source=f"gs://bucket/corpus{pattern}"))
    assert child.receive_values() == local_result
    assert local_result[0] == expected_names
