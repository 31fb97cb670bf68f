"""Mocks of Slurm's commands, which run each job on this machine.

Like the real ones: a task gets one CPU unless `srun` itself is told otherwise, preemption sends only SIGTERM, a job
leaves `squeue` when it ends, and `sacct` keeps reporting a preempted job as PREEMPTED.
"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path


class MockSlurm:
    """Puts the commands on the PATH, and shortens the polling intervals of `sketchax.jobs`."""

    def __init__(self, directory, monkeypatch):
        self.directory = directory
        directory.mkdir()
        for name in ("sbatch", "srun", "squeue", "sacct", "scancel", "scontrol"):
            (directory / name).write_text(
                f'#!/bin/sh\nexec "{sys.executable}" -S "{__file__}" "{directory}" {name} "$@"\n'
            )
            (directory / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
        monkeypatch.setattr("sketchax.jobs._slurm.POLL_SECONDS", 0)
        monkeypatch.setattr("sketchax.jobs._cluster_pool.POLL_SECONDS", 0.2)

    def list_job_ids(self):
        return sorted(path.stem for path in self.directory.glob("*.job"))

    def get_job(self, job_id):
        """Returns its "flags", "memory", "variables" and "pid", and later "cpus", "status" and "requeued"."""
        return _read_job(self.directory, job_id)

    def set_state(self, job_id, state):
        _update_job(self.directory, job_id, state=state)

    def preempt(self, job_id):
        """Preempts a job as Slurm does under PreemptMode=CANCEL."""
        self.set_state(job_id, "PREEMPTED")
        os.killpg(self.get_job(job_id)["pid"], signal.SIGTERM)

    def wait_for_field(self, job_id, key):
        self.wait_until(lambda: key in self.get_job(job_id))
        return self.get_job(job_id)

    def wait_for_queries(self, count):
        initial_count = (self.directory / "queries").stat().st_size
        self.wait_until(lambda: (self.directory / "queries").stat().st_size >= initial_count + count)

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


def _update_job(directory, job_id, **fields):
    with (directory / f"{job_id}.job").open("a") as file:
        file.write(json.dumps(fields) + "\n")


def _read_job(directory, job_id):
    lines = (directory / f"{job_id}.job").read_text().splitlines()
    return {key: value for line in lines for key, value in json.loads(line).items()}


def _run_sbatch(directory, arguments):
    is_file = arguments and not arguments[-1].startswith("-")
    script = Path(arguments[-1]).read_text() if is_file else sys.stdin.read()
    flags = [*re.findall(r"^#SBATCH (.*)", script.partition("\nsrun")[0], re.MULTILINE), *arguments]
    options = dict(flag.partition("=")[::2] for flag in flags)
    job_id = str(len(list(directory.glob("*.job"))) + 1)
    variables = {name: value for name, value in os.environ.items() if name.startswith(("SLURM", "SRUN", "SBATCH"))}
    _update_job(directory, job_id, flags=flags, memory=options.get("--mem"), variables=variables, state="RUNNING")
    print(f"Submitted batch job {job_id}", flush=True)
    if os.fork():
        return
    with (directory / f"{job_id}.out").open("w") as out:
        for stream in (1, 2):
            os.dup2(out.fileno(), stream)
    job_variables = {"SLURM_JOB_ID": job_id} | (
        {"SLURM_CPUS_PER_TASK": n} if (n := options.get("--cpus-per-task")) else {}
    )
    shell = subprocess.Popen(["sh", "-c", script], env=os.environ | job_variables, start_new_session=True)
    _update_job(directory, job_id, pid=shell.pid)
    _update_job(directory, job_id, status=shell.wait())


def _run_srun(directory, arguments):
    cpus = 1
    while arguments[0].startswith("-"):
        flag, _, value = arguments.pop(0).partition("=")
        cpus = int(value) if flag == "--cpus-per-task" else cpus
        if flag in ("--output", "--error"):
            arguments.pop(0)
    _update_job(directory, os.environ["SLURM_JOB_ID"], cpus=cpus)
    os.execvp(arguments[0], arguments)


def _run_command(directory, command, arguments):
    jobs = {path.stem: _read_job(directory, path.stem) for path in directory.glob("*.job")}
    if command in ("sbatch", "srun"):
        {"sbatch": _run_sbatch, "srun": _run_srun}[command](directory, arguments)
    elif command == "squeue":
        with (directory / "queries").open("a") as file:
            file.write("?")
        for job_id, job in jobs.items():
            if "status" not in job:
                print(job_id, job["state"].replace("PREEMPTED", "COMPLETING"))
    elif command == "sacct":
        print("JobID|State|NodeList")
        for job_id, job in jobs.items():
            has_ended = job["state"] == "RUNNING" and "status" in job
            print(f"{job_id}|{('FAILED' if job['status'] else 'COMPLETED') if has_ended else job['state']}|here")
    elif command == "scancel" and "status" not in jobs[arguments[0]]:
        os.killpg(jobs[arguments[0]]["pid"], signal.SIGTERM)
    elif command == "scontrol":
        _update_job(directory, arguments[1], requeued=arguments[0] == "requeue")


if __name__ == "__main__":
    _run_command(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
