"""The command line. Each command is a module with `add_flags(parser)` and `run_command(options, args)`.

Those modules import JAX only inside `run_command`, so that `--help` and a mistyped flag return quickly.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence

from sketchax import hosts
from sketchax.config import flags
from sketchax.cpu.allocator import keep_freed_memory
from sketchax.errors import RunError, RunInterrupted, UserError
from sketchax.storage import enable_compilation_cache, wrap_disk_full_errors

_COMMANDS = {
    "train": "train a model, or resume a run",
    "prepare": "build the data ahead of a run, as token shards or in the cache",
    "eval": "score a run's checkpoint on held-out data",
    "sample": "continue text, translate or forecast with a run's checkpoint",
    "export": "write a run's weights as safetensors",
    "inspect": "show a run's checkpoints, slots and sketches",
    "plan": "show a run's memory without allocating it",
    "sweep": "run trials over a grid or a search, and report on them",
    "report": "compare runs in a table, a CSV file and a web page",
}


def _parse_and_run(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="sketchax", description="Memory-efficient optimizers for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if argv and argv[0] == name:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_flags(command)
            command.set_defaults(run_command=module.run_command)
    options, args = flags.parse_arguments(parser, argv)
    keep_freed_memory()
    enable_compilation_cache()
    if options.command != "train":
        hosts.isolate_tpu_host()
    with wrap_disk_full_errors():
        options.run_command(options, args)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command.

    Args:
        argv: The arguments, without the program's name. The default is `sys.argv[1:]`.

    Returns:
        The exit status.
    """
    if argv is None:
        argv = sys.argv[1:]
    try:
        _parse_and_run(argv)
    except (UserError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except RunInterrupted as interruption:
        print(interruption, file=sys.stderr)
        return interruption.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0
