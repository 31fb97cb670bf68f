"""The protocols behind `sketchax sample` and a run's preview, and the input and output that samplers share."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, runtime_checkable

from jax import Array

from sketchax.data.sources.files import read_lines
from sketchax.errors import UserError
from sketchax.models.decoding import Sampler
from sketchax.storage import write_atomically
from sketchax.tasks._types import Weights
from sketchax.tasks.base import Task

_MAX_SAMPLE_COUNT = 10**6


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    """The flags of `sketchax sample`. Where a value is None, the task chooses its default."""

    prompts: tuple[str, ...] = ()
    input: Path | None = None
    output: Path | None = None
    length: int | None = None
    count: int | None = None
    seed: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    beams: int | None = None
    system: str | None = None
    raw: bool | None = None

    def reject_flags(self, context: str, *names: str) -> None:
        """Raises a `UserError` if an unsupported flag is set.

        Args:
            context: What the flags do not apply to, such as "a policy".
            *names: The unsupported fields of this class.
        """
        for name in names:
            if getattr(self, name) not in (None, ()):
                flag = name.replace("prompts", "prompt")
                raise UserError(f"--{flag} does not apply to {context}.")


@runtime_checkable
class SupportsSampling(Protocol):
    """A task that `sketchax sample` can run."""

    def sample(self, weights: Weights, request: SampleRequest) -> str:
        """Generates outputs, and writes them to `request.output` if that is set.

        Args:
            weights: The whole weights.
            request: The command's flags.

        Returns:
            The text to print.
        """
        ...


@runtime_checkable
class SupportsPreview(Protocol):
    """A task that shows an example of its outputs at the end of a run."""

    def generate_preview(self, weights: Weights, key: Array) -> str:
        """Generates the example.

        Args:
            weights: The whole weights.
            key: A PRNG key.

        Returns:
            The text to print, or "" for none.
        """
        ...


def sample_task(task: Task, weights: Weights, request: SampleRequest) -> str:
    """Samples from a task.

    Args:
        task: The task.
        weights: Its weights.
        request: The flags of `sketchax sample`.

    Returns:
        The text to print.

    Raises:
        UserError: The task does not implement `SupportsSampling`.
    """
    if not isinstance(task, SupportsSampling):
        raise UserError(f"There is nothing to sample from a run of {type(task).__name__}. Try `sketchax eval`.")
    return task.sample(weights, request)


def preview_task(task: Task, weights: Weights, key: Array) -> str:
    """Generates a task's preview.

    Args:
        task: The task.
        weights: Its weights.
        key: A PRNG key.

    Returns:
        The text to print. It is "" if the task does not implement `SupportsPreview`.
    """
    if not isinstance(task, SupportsPreview):
        return ""
    return task.generate_preview(weights, key)


def check_prompt(prompt: str) -> None:
    """Raises a `UserError` if `prompt` has a NUL, or a surrogate, which is how Python decodes invalid bytes."""
    if re.search("[\0\ud800-\udfff]", prompt):
        raise UserError("A prompt is not UTF-8.")


def read_prompts(request: SampleRequest) -> list[str]:
    """Reads the prompts, and validates the request so that it cannot fail after the generation.

    Args:
        request: The flags of `sketchax sample`.

    Returns:
        `request.prompts`, followed by each line of `request.input`.
    """
    for prompt in (*request.prompts, request.system or ""):
        check_prompt(prompt)
    prompts = list(request.prompts)
    if request.input is not None:
        lines = list(read_lines(request.input))
        if not lines:
            raise UserError(f"{request.input} is empty.")
        prompts += lines
    count = request.count or 1
    if count > 1 and count * max(1, len(prompts)) > _MAX_SAMPLE_COUNT:
        raise UserError(f"--count is limited to {_MAX_SAMPLE_COUNT:,} samples over all prompts.")
    if request.output is not None:
        _check_writable(request.output)
    return prompts


def create_requested_sampler(request: SampleRequest) -> Sampler | None:
    """Creates the sampler of a task whose default is the most likely output.

    Args:
        request: The flags of `sketchax sample`.

    Returns:
        A sampler, or None unless the request sets a temperature, `top_k`, `top_p` or a count above 1.
    """
    options = (request.temperature, request.top_k, request.top_p)
    if all(option is None for option in options) and (request.count or 1) == 1:
        return None
    temperature = 1.0 if request.temperature is None else request.temperature
    return Sampler(temperature, request.top_k, request.top_p)


def replace_control_characters(text: str) -> str:
    """Returns `text` with U+FFFD for each control character. A model may emit terminal escape sequences."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", "\ufffd", text)


def write_or_format(text: str, output: Path | None) -> str:
    """Writes a result to a file, or formats it for the terminal.

    Args:
        text: The result.
        output: The file, or None for the terminal.

    Returns:
        The text to print.
    """
    if output is None:
        return replace_control_characters(text)
    try:
        if output.exists() and not output.is_file():  # A pipe or a device.
            output.write_text(text + "\n", encoding="utf-8")
        else:
            write_atomically(output.resolve(), text + "\n")
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}.") from None
    return f"Wrote {output}"


@contextlib.contextmanager
def guard_output_file(path: Path, *input_paths: Path | None) -> Iterator[None]:
    """Creates the parent directory of an output file, and converts an `OSError` in the block to a `UserError`.

    Args:
        path: The file that the block writes.
        *input_paths: The files that it must not overwrite.
    """
    existing_inputs = [input_path for input_path in input_paths if input_path and input_path.exists()]
    if path.exists() and any(map(path.samefile, existing_inputs)):
        raise UserError(f"Writing {path} would overwrite the data. Choose another --output.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from None


def _check_writable(output: Path) -> None:
    path = output.absolute()
    nearest = next(candidate for candidate in (path, *path.parents) if os.access(candidate, os.F_OK))
    must_be_directory = nearest != path
    if nearest.is_dir() != must_be_directory or not os.access(nearest, os.W_OK):
        raise UserError(f"Cannot write {output}: --output must name a file in a writable directory.")
