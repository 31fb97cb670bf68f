"""Submits `sketchax train` to Slurm, with one process for each GPU.

    python scripts/launch_slurm.py --nodes=4 --gpus_per_node=8 --time=12:00:00 -- --gin_file=F --output_dir=RUN

Shortly before the time limit the run saves a checkpoint and the job is requeued, until the run has finished.
Each process gets 8 CPUs and 32 GB, unless an --sbatch flag requests CPUs or memory.
"""

# This file uses only the standard library, because it may run where Sketchax is not installed.
import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys

CPUS_PER_TASK = 8  # Slurm's own default is 1.
MEMORY_GB_PER_TASK = 32

# The variables of an allocation, if this script runs inside one. The new job's srun would read them as its options.
_ALLOCATION_VARIABLE = re.compile(r"(SLURM_(?!CONF|CLUSTERS|JWT)|SLURMD_|SRUN_)")
_MEMORY_FLAG = re.compile(r"--mem(=|-per)")

# The warning before the time limit signals only the tasks. scancel and preemption also signal this shell, which must
# then outlive the save and leave any requeue to Slurm. Status 143 is a run that has saved, and 75 is a run whose
# storage is unavailable. Some versions of srun do not inherit the number of CPUs.
_BATCH_SCRIPT = """#!/bin/sh
terminated=
trap 'terminated=yes' TERM
srun ${{SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK}} {train_command}
status=$?
case "$status$terminated" in 143 | 75) scontrol requeue "$SLURM_JOB_ID" ;; esac
exit "$status"
"""


def create_parser() -> argparse.ArgumentParser:
    """Returns the parser of the flags before `--`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, required=True)
    parser.add_argument("--gpus_per_node", type=int, required=True, help="0 for one CPU process on each node")
    parser.add_argument("--time", required=True, help="the time limit of each job, in sbatch's format")
    parser.add_argument("--warning_seconds", type=int, default=300, help="time for a step, an evaluation and a save")
    parser.add_argument("--sbatch", action="append", default=[], metavar="FLAG", help="as in --sbatch=--partition=gpu")
    parser.add_argument("--python", default=sys.executable, help="the interpreter on the nodes (default: this one)")
    parser.add_argument("--dry_run", action="store_true", help="print the command, and submit nothing")
    return parser


def build_sbatch_command(options: argparse.Namespace) -> list[str]:
    """Returns the command that submits the batch script on its standard input."""
    tasks_per_node = options.gpus_per_node or 1
    command = [
        "sbatch",
        "--job-name=sketchax",
        f"--nodes={options.nodes}",
        f"--time={options.time}",
        f"--ntasks-per-node={tasks_per_node}",
    ]
    if not any(flag.startswith(("--cpus-per", "-c")) for flag in options.sbatch):
        command.append(f"--cpus-per-task={CPUS_PER_TASK}")
    if not any(_MEMORY_FLAG.match(flag) for flag in options.sbatch):
        command.append(f"--mem={MEMORY_GB_PER_TASK * tasks_per_node}G")
    if options.gpus_per_node:
        command.append(f"--gpus-per-node={options.gpus_per_node}")
    command += ["--requeue", "--open-mode=append", f"--signal=TERM@{options.warning_seconds}", *options.sbatch]

    unset_flags = []
    for name in sorted(os.environ):
        if _ALLOCATION_VARIABLE.match(name):
            unset_flags += ["-u", name]
    if unset_flags:
        return ["env", *unset_flags, *command]
    return command


def main() -> int:
    parser = create_parser()
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:separator_index])
    train_flags = sys.argv[separator_index + 1 :]
    if not any(flag.partition("=")[0] == "--output_dir" for flag in train_flags):
        parser.error(
            "pass the flags of `sketchax train` after --, with an --output_dir that a requeued job resumes from"
        )

    train_command = shlex.join([options.python, "-m", "sketchax", "train", "--distributed", *train_flags])
    batch_script = _BATCH_SCRIPT.format(train_command=train_command)
    command = build_sbatch_command(options)
    if options.dry_run:
        print(f"printf %s {shlex.quote(batch_script)} | {shlex.join(command)}")
        return 0
    if not shutil.which("sbatch"):
        parser.error("sbatch is not on the PATH. --dry_run prints the command.")
    return subprocess.run(command, input=batch_script, text=True).returncode


if __name__ == "__main__":
    sys.exit(main())
