"""Conversion of storage libraries' exceptions to short `RunError`s."""

import contextlib
import errno
import os
import re
import sys
from collections.abc import Iterator

from sketchax.errors import DiskFullError, RunError, StorageUnavailableError, UserError

OUTAGE_TIMEOUT_SECONDS = 600.0
"""How long a request is retried, provided that the service has responded to this process before."""

_DISK_FULL_MESSAGES = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
_ACCESS_DENIED = re.compile(r"^(UNAUTHENTICATED|Forbidden:)|http_response_code='40[13]'|, 401$")
_TRANSIENT_TENSORSTORE_ERROR = re.compile(r"(UNAVAILABLE|DEADLINE_EXCEEDED)\b|ABORTED: All \d+ retry")
_START_OF_DETAILS = re.compile(r"\n| \[[a-z_ ]+=")  # TensorStore appends its whole specification in brackets.
_MAX_REASON_LENGTH = 240


@contextlib.contextmanager
def wrap_storage_errors(message_prefix: str) -> Iterator[None]:
    """Converts every exception to a `RunError`. Storage libraries often raise a bare `Exception` of many lines.

    Args:
        message_prefix: The operation that failed, such as "Cannot write to PATH".
    """
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        raise convert_storage_error(message_prefix, error) from error


@contextlib.contextmanager
def wrap_disk_full_errors() -> Iterator[None]:
    """Converts any library's out-of-space exception to `DiskFullError`. Other exceptions propagate unchanged."""
    try:
        yield
    except (UserError, RunError):
        raise
    except Exception as error:
        filename = getattr(error, "filename", None) or "a file"
        converted_error = convert_storage_error(f"Cannot write to {filename}", error)
        if isinstance(converted_error, DiskFullError):
            raise converted_error from error
        raise


def convert_storage_error(message_prefix: str, error: BaseException) -> RunError:
    """Classifies an exception by its root cause.

    Args:
        message_prefix: The operation that failed.
        error: The library's exception.

    Returns:
        A `DiskFullError`, a `StorageUnavailableError` if a retry may succeed, or else a `RunError`.
    """
    while error.__cause__ is not None:
        error = error.__cause__
    for disk_full_message in _DISK_FULL_MESSAGES:
        if disk_full_message in str(error):
            return DiskFullError(f"{message_prefix}: {disk_full_message}. Make room, and run the same command again.")

    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if _ACCESS_DENIED.search(reason):
        advice = "Check the bucket's name and your credentials (gcloud auth application-default login)."
        return RunError(f"{message_prefix}: access is denied. {advice}")

    message = f"{message_prefix}: {_shorten_reason(reason)}."
    if is_transient_error(error):
        return StorageUnavailableError(message)
    return RunError(message)


def is_transient_error(error: BaseException) -> bool:
    """Returns whether the request that raised `error`, in gcsfs or TensorStore, may succeed if it is retried."""
    if _TRANSIENT_TENSORSTORE_ERROR.match(str(error)):
        return True
    gcsfs_retry = sys.modules.get("gcsfs.retry")
    if gcsfs_retry is None:
        return False
    return bool(gcsfs_retry.is_retriable(error)) or isinstance(error, TimeoutError)


def _shorten_reason(reason: str) -> str:
    reason = _START_OF_DETAILS.split(reason, maxsplit=1)[0].rstrip(".")
    if len(reason) <= _MAX_REASON_LENGTH:
        return reason
    half_length = _MAX_REASON_LENGTH // 2
    return f"{reason[:half_length]} ... {reason[-half_length:]}"
