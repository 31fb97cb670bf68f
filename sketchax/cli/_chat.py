"""The conversation loop of `sketchax sample --chat`."""

import contextlib
import itertools
import sys
from collections.abc import Iterator

import numpy as np

from sketchax.errors import UserError
from sketchax.tasks import LanguageModel, SampleRequest, Weights
from sketchax.tasks.sampling import check_prompt, read_prompts, replace_control_characters


def run_conversation(task: LanguageModel, weights: Weights, request: SampleRequest) -> None:
    """Answers the prompts of `request`, and then each line of standard input, as the turns of one conversation."""
    rng = np.random.default_rng(request.seed)
    prompts = read_prompts(request)
    system_messages = []
    if request.system is not None:
        system_messages.append({"role": "system", "content": request.system})
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives `input` line editing
        print("A line is a turn. /clear starts again, and Ctrl-D ends.", file=sys.stderr)

    messages = list(system_messages)
    has_answered = False
    for line in itertools.chain(prompts, _read_input_lines("> " if is_interactive else "")):
        if line.strip() == "/clear":
            messages = list(system_messages)
        elif line.strip():
            check_prompt(line)
            messages.append({"role": "user", "content": line.removeprefix("\ufeff").rstrip("\r")})
            printer = _AnswerPrinter()
            answer = task.generate_answer(weights, messages, request, rng, printer.print_partial)
            printer.print_final(answer)
            messages.append({"role": "assistant", "content": answer})
            has_answered = True
    if is_interactive:
        print()
    elif not has_answered:
        raise UserError("There is nothing to answer. Give --prompt, or a line for each turn on standard input.")


def _read_input_lines(prompt: str) -> Iterator[str]:
    while True:
        try:
            yield input(prompt)
        except EOFError:
            return
        except UnicodeDecodeError:
            raise UserError("Standard input is not UTF-8.") from None


class _AnswerPrinter:
    """Prints an answer as it is generated. Each call receives the whole text so far."""

    def __init__(self) -> None:
        self._printed_length = 0

    def print_partial(self, text: str) -> None:
        text = text.rstrip("\ufffd")  # The next token may complete that character.
        print(replace_control_characters(text[self._printed_length :]), end="", flush=True)
        self._printed_length = max(self._printed_length, len(text))

    def print_final(self, text: str) -> None:
        print(replace_control_characters(text[self._printed_length :]), flush=True)
