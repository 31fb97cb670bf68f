"""Transfers an exception between processes as JSON."""

import json
import traceback

from sketchax.errors import DiskFullError, RunError, StorageUnavailableError, UserError

# Subclasses precede their bases, since an error is transferred as the first type that matches.
_ERROR_TYPES = {
    error_type.__name__: error_type for error_type in (UserError, StorageUnavailableError, DiskFullError, RunError)
}


def serialize_error(error: Exception) -> str:
    """Returns `error` as JSON. An unexpected exception becomes a `RunError` whose message is the traceback."""
    for name, error_type in _ERROR_TYPES.items():
        if isinstance(error, error_type):
            return json.dumps([name, str(error)])
    message = "".join(traceback.format_exception(error)).strip()
    return json.dumps([RunError.__name__, message])


def deserialize_error(text: str) -> Exception:
    """Returns the exception that `serialize_error` wrote as `text`."""
    name, message = json.loads(text)
    return _ERROR_TYPES[name](message)
