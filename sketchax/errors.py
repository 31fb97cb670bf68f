"""The errors that the command line reports as a short message, and the checks of arguments that raise them."""

import difflib
import numbers
from collections.abc import Iterable


class UserError(ValueError):
    """The user's input is invalid. The command exits with status 2."""

    exit_status = 2


class RunError(RuntimeError):
    """The run failed for a known reason. The command exits with status 1."""

    exit_status = 1


class StorageUnavailableError(RunError):
    """Storage did not respond before its timeout. The command exits with EX_TEMPFAIL, so that a scheduler can retry."""

    exit_status = 75


class DiskFullError(RunError):
    """A write failed for lack of space."""


class DivergenceError(RunError):
    """The run's loss or state is no longer finite."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The run diverged: {reason}. Try a lower LEARNING_RATE.")


class RunInterrupted(Exception):
    """A signal ended the run after it had saved. The command exits with 128 plus the signal's number."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


def format_suggestion(name: str, known: Iterable[str]) -> str:
    """Suggests a correction for a misspelled name.

    Args:
        name: The name that the user gave.
        known: The valid names.

    Returns:
        " Did you mean 'x'?" for the closest valid name, or "" if none is close.
    """
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    closest = difflib.get_close_matches(name.lower(), by_lowercase, n=1)
    if not closest:
        return ""
    return f" Did you mean {by_lowercase[closest[0]]!r}?"


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Checks that a parameter has one of several values.

    Args:
        name: The parameter's name, for the message.
        value: Its value.
        choices: The valid values.

    Raises:
        UserError: `value` is not in `choices`.
    """
    choices = list(choices)
    if value not in choices:
        suggestion = format_suggestion(str(value), choices)
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}.{suggestion}")


def check_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> None:
    """Checks that a parameter is an integer in a range.

    Args:
        name: The parameter's name, for the message.
        value: Its value.
        minimum: The smallest valid value.
        maximum: The largest valid value, or None for no limit.

    Raises:
        UserError: `value` is not an integer, or is out of range.
    """
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise UserError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise UserError(f"{name} is {int(value):,}, over the limit of {maximum:,}.")
