"""The entry point of a worker process. It serves requests on a socket, and exits when the other end closes.

The first message is a function that creates the handler. Each later one is `(method_name, arguments)`. Every message
is answered with `(value, serialized_error)`.
"""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from sketchax.jobs._errors import serialize_error


def _serve_requests(connection: Connection) -> None:
    # A task that can checkpoint installs its own handlers. The pool repeats its signal until the task has returned.
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signal_number, lambda *_: None)
    faulthandler.enable()
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_receive_requests, args=(connection, requests), daemon=True).start()

    handler = None
    while True:
        value = None
        serialized_error = None
        try:
            request = pickle.loads(requests.get())
            if handler is None:
                handler = request()
            else:
                value = _call_method(handler, *request)
        except Exception as error:
            serialized_error = serialize_error(error)
        with contextlib.suppress(OSError):  # The receiving thread is about to exit the process.
            connection.send((value, serialized_error))


def _call_method(handler: object, method_name: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(handler, method_name)(*arguments)


def _receive_requests(connection: Connection, requests: queue.SimpleQueue[bytes]) -> None:
    """Runs in a thread, so that the process exits with its parent even in the middle of a task."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            requests.put(connection.recv_bytes())
    os._exit(0)


if __name__ == "__main__":
    file_descriptor = int(sys.argv[1])
    os.set_inheritable(file_descriptor, False)
    _serve_requests(Connection(file_descriptor))
