"""Reports a run that does not fit in memory as a short message."""

import contextlib
from collections.abc import Iterator

import jax
import psutil

from sketchax.errors import RunError
from sketchax.planning.memory import get_peak_bytes
from sketchax.step import Trainer

_HOST_BATCH_COUNT = 2  # The next batch is read while the current one is still in memory.
_PLAN_ADVICE = "`sketchax plan` with the same flags shows where the memory goes, without allocating it."


def check_program_fits(trainer: Trainer, program: jax.stages.Compiled) -> None:
    """Checks a program against this machine's memory, as the operating system would kill it with no message.

    Args:
        trainer: Its batches take host memory too.
        program: One of its programs, which takes host memory only on the CPU.

    Raises:
        RunError: They do not fit.
    """
    example = next(trainer.task.data.eval_batches(1, 1))
    example_bytes = sum(array.nbytes for array in example.values())
    batch_bytes = example_bytes * trainer.batch_size // jax.process_count()
    needed_bytes = _HOST_BATCH_COUNT * batch_bytes
    if jax.default_backend() == "cpu":
        needed_bytes += get_peak_bytes(program) * len(trainer.mesh.local_devices)
    total_bytes = psutil.virtual_memory().total
    if needed_bytes > total_bytes:
        raise RunError(
            f"Out of memory: a step needs {needed_bytes / 1e9:,.1f} GB of this machine's {total_bytes / 1e9:.1f}. "
            + _PLAN_ADVICE
        )


@contextlib.contextmanager
def wrap_out_of_memory_errors() -> Iterator[None]:
    """Converts an accelerator's out-of-memory error to a short `RunError`."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise RunError(f"Out of memory: {str(error).splitlines()[0]}\n{_PLAN_ADVICE}") from error
