"""Joins a cluster, and makes all of its processes exit if one fails or is signalled outside the training loop."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from sketchax.errors import RunError, RunInterrupted, UserError
from sketchax.hosts._agreement import is_primary_host, wait_for_all_hosts
from sketchax.hosts._cluster import Cluster, connect_processes, initialize_devices
from sketchax.hosts._devices import isolate_tpu_host
from sketchax.hosts._jax_private import get_distributed_state
from sketchax.hosts._signals import POLL_SECONDS, early_signals, handle_signals, signals_deferred

_CLEANUP_SECONDS = 3.0  # For process 0 to close its files after another process has failed.
_SHUTDOWN_TIMEOUT_SECONDS = 12.0
_CONNECT_TIMEOUT_SECONDS = 20.0  # A signal waits this long for the other processes to connect, to notify them.
_FAILURES_KEY = "sketchax/failures"
_SIGNAL_EXIT_STATUS = 128

_exit_lock = threading.Lock()


@contextlib.contextmanager
def join_cluster(cluster: Cluster | None) -> Iterator[None]:
    """Connects the processes for the duration of the context. Only process 0 prints, and an error in one ends all.

    A signal outside `StopSignals` finds nothing to save, and ends the processes at once.

    Args:
        cluster: How to connect, or None for a single process.
    """
    with _Watchdog(is_distributed=cluster is not None).run_in_background() as watchdog:
        if cluster is None:
            isolate_tpu_host()
            yield
            return
        connect_processes(cluster)
        watchdog.connected.set()
        with _exit_all_on_error():
            initialize_devices()
            with _silence_secondary_hosts():
                yield
            wait_for_all_hosts()
    import jax

    jax.distributed.shutdown()


@contextlib.contextmanager
def _silence_secondary_hosts() -> Iterator[None]:
    if is_primary_host():
        yield
        return
    with Path(os.devnull).open("w") as null_file, contextlib.redirect_stdout(null_file):
        yield


@contextlib.contextmanager
def _exit_all_on_error() -> Iterator[None]:
    from sketchax.storage import wrap_disk_full_errors

    try:
        with wrap_disk_full_errors():
            yield
    except RunInterrupted as stop:  # Every process raises this at the same step, so none needs to be notified.
        _exit_process(stop.exit_status, str(stop), notify_peers=False)
    except KeyboardInterrupt:
        _exit_process(_SIGNAL_EXIT_STATUS + signal.SIGINT, "Interrupted.")
    except (UserError, RunError) as error:
        _exit_process(error.exit_status, f"error: {error}")
    except Exception:
        _exit_process(1, traceback.format_exc().rstrip())


class _Watchdog:
    """Exits on a signal outside `StopSignals`, or on the failure of another process.

    It runs in a thread, because the main thread may be compiling, or waiting for a process that will never connect.
    """

    def __init__(self, is_distributed: bool) -> None:
        self.connected = threading.Event()
        self._stopped = threading.Event()
        self._signal_numbers = [signal.SIGTERM]
        self._connect_timeout_seconds = 0.0
        if is_distributed:
            self._signal_numbers.append(signal.SIGINT)
            self._connect_timeout_seconds = _CONNECT_TIMEOUT_SECONDS

    @contextlib.contextmanager
    def run_in_background(self) -> Iterator["_Watchdog"]:
        with contextlib.ExitStack() as stack:
            reader, writer = map(stack.enter_context, socket.socketpair())
            writer.setblocking(False)
            if threading.current_thread() is threading.main_thread():
                previous_descriptor = signal.set_wakeup_fd(writer.fileno())
                stack.callback(signal.set_wakeup_fd, previous_descriptor)
            stack.enter_context(handle_signals(self._signal_numbers, lambda number, _: early_signals.append(number)))
            stack.callback(early_signals.clear)
            thread = threading.Thread(target=self._poll_until_stopped, args=(reader,), daemon=True)
            thread.start()
            try:
                yield self
            finally:
                self._stopped.set()
                writer.send(b"\0")  # Wakes the thread.
                thread.join()

    def _poll_until_stopped(self, wakeup_socket: socket.socket) -> None:
        pending_signals: list[int] = []
        deadline = 0.0
        while not self._stopped.is_set():
            pending_signals += self._receive_signals(wakeup_socket)
            is_connected = self.connected.is_set()
            if pending_signals:
                deadline = deadline or time.monotonic() + self._connect_timeout_seconds
                if is_connected or time.monotonic() >= deadline or pending_signals.count(signal.SIGINT) > 1:
                    exit_status = _SIGNAL_EXIT_STATUS + pending_signals[0]
                    _exit_process(exit_status, "Stopped, with no steps to save.", is_connected=is_connected)
            if is_connected:
                _exit_if_peer_failed()

    def _receive_signals(self, wakeup_socket: socket.socket) -> list[int]:
        """Waits for one polling interval, and returns the signals that `StopSignals` does not handle."""
        readable, _, _ = select.select([wakeup_socket], [], [], POLL_SECONDS)
        if not readable:
            return []
        received = wakeup_socket.recv(64)
        if signals_deferred.is_set():
            return []
        return [number for number in received if number in self._signal_numbers]


def _exit_if_peer_failed() -> None:
    try:
        failures = list(get_distributed_state().client.key_value_dir_get(_FAILURES_KEY))
    except Exception:
        if _exit_lock.locked():  # The client raises once this process has begun to shut it down.
            return
        raise
    if not failures:
        return
    process_index, exit_status, message = json.loads(failures[0][1])
    if is_primary_host() and exit_status < _SIGNAL_EXIT_STATUS:
        time.sleep(_CLEANUP_SECONDS)
    _exit_process(exit_status, f"{message} (process {process_index})", notify_peers=False)


def _exit_process(exit_status: int, message: str, is_connected: bool = True, notify_peers: bool = True) -> NoReturn:
    """Prints `message` and calls `os._exit`, since Python's own exit would wait for the devices."""
    _exit_lock.acquire()
    try:
        print(message, file=sys.stderr, flush=True)
        threading.Timer(_SHUTDOWN_TIMEOUT_SECONDS, os._exit, [exit_status]).start()
        if is_connected:
            state = get_distributed_state()
            if notify_peers:
                failure = json.dumps([state.process_id, exit_status, message])
                state.client.key_value_set(f"{_FAILURES_KEY}/{state.process_id}", failure)
            state.client.shutdown()  # A barrier. Without it, JAX would abort the remaining processes.
            if state.service:
                state.service.shutdown()
        sys.stdout.flush()
    finally:
        os._exit(exit_status)
