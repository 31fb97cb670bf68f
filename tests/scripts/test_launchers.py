"""The launch scripts, with mocks of Slurm, gcloud and the workers' Python."""

import json
import os
import subprocess
import sys

import pytest

from sketchax.jobs import ClusterPool, PoolOptions
from sketchax.jobs._slurm import add_default_resources
from tests.support.mock_slurm import MockSlurm
from tests.support.paths import ROOT

# Flags that a shell or sbatch would misread if they were not quoted.
TRAIN_FLAGS = [
    "--output_dir=my runs/a",
    "--gin.MESH={'data': 2}",
    '--gin.DATA=$(touch expanded); `touch expanded` "*"\n#SBATCH x',
]
EXPECTED_PYTHON_ARGUMENTS = ["-m", "sketchax", "train", "--distributed", *TRAIN_FLAGS]
TPU_COMMAND = ["launch_tpu_pod.py", "pod", "--zone=z", "--workdir=a b", "--python=mock python"]
SLURM_COMMAND = ["launch_slurm.py", "--nodes=2", "--gpus_per_node=4", "--time=60", "--python=mock python"]
ALLOCATION_VARIABLES = {
    "SLURM_MEM_PER_CPU": "4000",
    "SLURM_CPU_BIND": "mask_cpu:0x1",
    "SRUN_DEBUG": "3",
    "SLURMD_NODENAME": "a",
}
SITE_VARIABLES = {"SLURM_CONF": "/etc/other.conf", "SBATCH_ACCOUNT": "lab"}

# Like the real gcloud, it exits with the remote command's status.
MOCK_GCLOUD = """#!/bin/sh
case "$4" in
  describe) echo "$NODE_DESCRIPTION" ;;
  *) printf "%s\\0" "$@" > "$0.arguments"
     for last_argument; do :; done
     exec sh -c "${last_argument#--command=}" ;;
esac
"""
# It runs while its .running file exists, and on SIGTERM it takes a moment to save.
MOCK_PYTHON = """#!/bin/sh
case "$1$3" in
  -c) exit "$VERSION_CHECK_STATUS" ;;
  -m--help) exit 0 ;;
esac
trap 'sleep 0.2; echo > "$0.saved"; exit 143' TERM
printf "%s\\0" "$@" > "$0.arguments"
echo "error: invalid flag"
while [ -e "$0.running" ]; do sleep 0.02; done
exit "$TRAIN_STATUS"
"""
MOCK_VARIABLES = {"TRAIN_STATUS": "0", "VERSION_CHECK_STATUS": "0", "NODE_DESCRIPTION": "{}"}


def read_mock_arguments(directory):
    """Returns the arguments that each mock program last recorded, by program name."""
    return {path.stem: path.read_text().split("\0")[:-1] for path in directory.glob("*.arguments")}


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    return MockSlurm(tmp_path / "slurm", monkeypatch)


@pytest.fixture
def run_launcher(tmp_path, slurm):
    """Runs a launch script. With `dry_run`, it then runs the shell command that the script printed."""
    (tmp_path / "a b").mkdir()
    for name, source in {"gcloud": MOCK_GCLOUD, "mock python": MOCK_PYTHON}.items():
        (tmp_path / name).write_text(source)
        (tmp_path / name).chmod(0o755)

    def run_launcher(script, *flags, train_flags=TRAIN_FLAGS, dry_run=False, **variables):
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"} | MOCK_VARIABLES | variables
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        command = [sys.executable, "-S", ROOT / "scripts" / script, *flags]
        if not dry_run:
            return subprocess.run([*command, "--", *train_flags], **options)
        printed_command = subprocess.run([*command, "--dry_run", "--", *train_flags], **options).stdout
        assert not read_mock_arguments(tmp_path)
        assert not slurm.list_job_ids()
        return subprocess.run(["sh", "-c", printed_command], **options)

    yield run_launcher
    (tmp_path / "mock python.running").unlink(missing_ok=True)
    assert not list(tmp_path.rglob("expanded"))


@pytest.mark.parametrize("dry_run", [False, True])
def test_tpu_workers_get_the_flags_unchanged(run_launcher, tmp_path, dry_run):
    assert run_launcher(*TPU_COMMAND, dry_run=dry_run).returncode == 0
    arguments = read_mock_arguments(tmp_path)
    assert arguments["mock python"] == EXPECTED_PYTHON_ARGUMENTS
    assert arguments["gcloud"][:-1] == ["compute", "tpus", "tpu-vm", "ssh", "pod", "--zone=z", "--worker=all"]
    assert (tmp_path / "a b/sketchax.log").exists()


def test_tpu_run_outlives_the_launcher(run_launcher, tmp_path):
    (tmp_path / "mock python.running").touch()
    assert run_launcher(*TPU_COMMAND, "--watch_seconds=0", TRAIN_STATUS="1").returncode == 0


def test_tpu_launch_fails_before_training_on_an_old_python(run_launcher, tmp_path):
    result = run_launcher(*TPU_COMMAND, VERSION_CHECK_STATUS="1")
    assert result.returncode == 2
    assert "Python 3.14" in result.stderr
    assert "mock python" not in read_mock_arguments(tmp_path)


def test_tpu_launch_reports_an_early_training_failure(run_launcher):
    result = run_launcher(*TPU_COMMAND, TRAIN_STATUS="2")
    assert result.returncode == 2
    assert "error: invalid flag" in result.stdout


def test_tpu_launch_rejects_one_slice_of_a_multislice(run_launcher, tmp_path):
    node = {"multisliceNode": True, "queuedResource": "projects/p/locations/z/queuedResources/all"}
    result = run_launcher(*TPU_COMMAND, NODE_DESCRIPTION=json.dumps(node))
    assert result.returncode == 2
    assert "all --queued_resource" in result.stderr
    assert not read_mock_arguments(tmp_path)


def test_queued_resource_launch_reaches_every_slice(run_launcher, tmp_path):
    assert run_launcher(*TPU_COMMAND, "--queued_resource").returncode == 0
    expected = ["queued-resources", "ssh", "pod", "--zone=z", "--node=all", "--batch-size=all", "--worker=all"]
    assert read_mock_arguments(tmp_path)["gcloud"][2:-1] == expected


@pytest.mark.parametrize(("status", "dry_run"), [(0, False), (1, False), (75, False), (143, False), (143, True)])
def test_slurm_job_is_requeued_after_a_save_or_a_storage_outage(run_launcher, slurm, tmp_path, status, dry_run):
    result = run_launcher(*SLURM_COMMAND, "--sbatch=--partition=p", dry_run=dry_run, TRAIN_STATUS=str(status))
    assert result.returncode == 0
    job = slurm.wait_for_field("1", "status")
    assert job["status"] == status
    assert job.get("requeued", False) == (status in (75, 143))
    assert read_mock_arguments(tmp_path)["mock python"] == EXPECTED_PYTHON_ARGUMENTS
    assert {"--requeue", "--signal=TERM@300", "--ntasks-per-node=4", "--partition=p"} <= set(job["flags"])
    pool_defaults = add_default_resources({})  # The launcher cannot import these, so it has its own copy.
    assert job["cpus"] == pool_defaults["cpus_per_task"]
    assert job["memory"] == f"{4 * pool_defaults['mem_gb']}G"


def test_slurm_launcher_keeps_site_variables_and_drops_allocation_variables(run_launcher, slurm):
    run_launcher(*SLURM_COMMAND, **ALLOCATION_VARIABLES, **SITE_VARIABLES)
    assert slurm.wait_for_field("1", "status")["variables"] == SITE_VARIABLES


def test_cluster_pool_keeps_site_variables_and_drops_allocation_variables(slurm, tmp_path, monkeypatch):
    variables = ALLOCATION_VARIABLES | SITE_VARIABLES
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ClusterPool(PoolOptions(cluster="slurm"), tmp_path / "logs", {}).submit_job(print)
    job_variables = slurm.wait_for_field("1", "status")["variables"]
    assert job_variables.items() >= SITE_VARIABLES.items()
    assert job_variables.keys().isdisjoint(ALLOCATION_VARIABLES)
    assert os.environ.items() >= variables.items()


def test_sbatch_flags_override_the_default_cpus_and_memory(run_launcher, slurm):
    run_launcher(*SLURM_COMMAND, "--sbatch=--cpus-per-task=3", "--sbatch=--mem-per-gpu=9G")
    job = slurm.wait_for_field("1", "status")
    assert job["cpus"] == 3
    assert job["memory"] is None


def test_preempted_slurm_job_waits_for_the_save(run_launcher, slurm, tmp_path):
    (tmp_path / "mock python.running").touch()
    run_launcher(*SLURM_COMMAND)
    slurm.wait_until(lambda: read_mock_arguments(tmp_path) and "pid" in slurm.get_job("1"))
    slurm.preempt("1")
    assert "requeued" not in slurm.wait_for_field("1", "status")
    assert (tmp_path / "mock python.saved").exists()


@pytest.mark.parametrize("command", [TPU_COMMAND, SLURM_COMMAND], ids=["tpu", "slurm"])
def test_launch_without_output_dir_is_rejected(run_launcher, slurm, tmp_path, command):
    result = run_launcher(*command, train_flags=["--gin_file=a.gin"])
    assert result.returncode == 2
    assert "--output_dir" in result.stderr
    assert not read_mock_arguments(tmp_path)
    assert not slurm.list_job_ids()
