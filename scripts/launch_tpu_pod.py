"""Starts `sketchax train` on every worker of a TPU pod that has Sketchax installed.

    python scripts/launch_tpu_pod.py my-pod --zone=us-central2-b -- --gin_file=F --output_dir=gs://BUCKET/RUN

The run outlives the connection, and appends its output to sketchax.log in each worker's working directory.
The exit status is nonzero if a worker lacks Sketchax, or if its run fails within --watch_seconds.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys

# Every worker passes this check before any starts. Otherwise a started worker would hold its chips and wait.
_CHECK_SCRIPT = """cd -- {workdir} || exit
{python} -c 'import sys; sys.exit(sys.version_info < (3, 14))' || {{
  echo "Sketchax needs Python 3.14, and the Ubuntu 22.04 image has 3.10. Pass --python." >&2; exit 2; }}
{python} -m sketchax --help > /dev/null"""
_START_SCRIPT = """cd -- {workdir} || exit
nohup {train_command} >> sketchax.log 2>&1 < /dev/null &
pid=$! remaining_seconds={watch_seconds}
while kill -0 $pid 2> /dev/null; do
  [ $remaining_seconds -gt 0 ] || exit 0
  sleep 1; remaining_seconds=$((remaining_seconds - 1))
done
wait $pid; status=$?
tail -n 20 sketchax.log
exit $status"""
_GCLOUD_TPUS = ["gcloud", "compute", "tpus"]


def create_parser() -> argparse.ArgumentParser:
    """Returns the parser of the flags before `--`."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="the TPU's name")
    parser.add_argument(
        "--queued_resource", action="store_true", help="`name` is a queued resource: use all its slices"
    )
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project")
    parser.add_argument("--workdir", default=".", help="the workers' working directory, relative to their home")
    parser.add_argument("--python", default="python3", help="the interpreter on the workers")
    parser.add_argument("--watch_seconds", type=int, default=120, help="how long to wait for an early failure")
    parser.add_argument("--dry_run", action="store_true", help="print the commands, and run nothing")
    return parser


def build_target_arguments(options: argparse.Namespace) -> list[str]:
    """Returns the arguments that identify the TPU to gcloud."""
    arguments = [options.name, f"--zone={options.zone}"]
    if options.project:
        arguments.append(f"--project={options.project}")
    return arguments


def build_ssh_commands(options: argparse.Namespace, train_flags: list[str]) -> list[list[str]]:
    """Returns the command that checks every worker, and the command that starts the run on every worker."""
    target = build_target_arguments(options)
    if options.queued_resource:
        # By default gcloud runs 64 workers at a time, and the first would time out while waiting for the last.
        ssh = [*_GCLOUD_TPUS, "queued-resources", "ssh", *target, "--node=all", "--batch-size=all"]
    else:
        ssh = [*_GCLOUD_TPUS, "tpu-vm", "ssh", *target]
    workdir = shlex.quote(options.workdir)
    train_command = shlex.join([options.python, "-m", "sketchax", "train", "--distributed", *train_flags])
    scripts = [
        _CHECK_SCRIPT.format(workdir=workdir, python=shlex.quote(options.python)),
        _START_SCRIPT.format(workdir=workdir, train_command=train_command, watch_seconds=options.watch_seconds),
    ]
    return [[*ssh, "--worker=all", f"--command={script}"] for script in scripts]


def main() -> int:
    parser = create_parser()
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:separator_index])
    train_flags = sys.argv[separator_index + 1 :]
    if not any(flag.partition("=")[0] == "--output_dir" for flag in train_flags):
        parser.error("pass the flags of `sketchax train` after --, with an --output_dir that a restart resumes from")

    commands = build_ssh_commands(options, train_flags)
    if options.dry_run:
        print(" &&\n".join(map(shlex.join, commands)))
        return 0
    if not shutil.which("gcloud"):
        parser.error("gcloud is not on the PATH. --dry_run prints the commands.")
    if not options.queued_resource:
        describe_command = [*_GCLOUD_TPUS, "tpu-vm", "describe", *build_target_arguments(options), "--format=json"]
        result = subprocess.run(describe_command, stdout=subprocess.PIPE)
        if result.returncode:
            return result.returncode
        node = json.loads(result.stdout)
        if node.get("multisliceNode"):
            resource_name = node["queuedResource"].rpartition("/")[2]
            parser.error(
                f"{options.name} is one of several slices. To use all, pass: {resource_name} --queued_resource"
            )
    for command in commands:
        status = subprocess.run(command).returncode
        if status:
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main())
