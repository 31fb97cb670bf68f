"""A lock on a directory in a bucket, implemented as one object that its holder keeps rewriting."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from etils import epath

from sketchax.errors import RunError
from sketchax.storage import _errors

LOCK_FILE = ".lock"
RENEWAL_INTERVAL_SECONDS = 3.0
EXPIRY_SECONDS = 15.0
"""Another process takes over a lease that has not been rewritten for this long."""

_held_leases: dict[epath.Path, "_Lease"] = {}


@contextlib.contextmanager
def hold_lease(directory: epath.Path, kvstore_spec: dict[str, Any]) -> Iterator[None]:
    """Acquires the lease on a directory, and renews it in a thread.

    Args:
        directory: A directory in a bucket.
        kvstore_spec: TensorStore's specification of `directory`.

    Raises:
        BlockingIOError: A live process holds the lease.
    """
    lease = _Lease(directory, kvstore_spec)
    lease.acquire()
    is_released = threading.Event()
    renewal_thread = threading.Thread(target=lease.renew_until, args=(is_released,), daemon=True)
    renewal_thread.start()
    _held_leases[directory] = lease
    try:
        yield
    finally:
        del _held_leases[directory]
        is_released.set()
        renewal_thread.join()
        lease.release()


def check_lease(path: os.PathLike[str]) -> None:
    """Raises a `RunError` if this process held the lease on a directory above `path`, stalled, and lost it."""
    for directory, lease in list(_held_leases.items()):
        if directory in epath.Path(path).parents:
            _renew_with_retries(lease)


def check_all_leases() -> None:
    """Raises a `RunError` if this process has lost any of its leases."""
    for lease in list(_held_leases.values()):
        _renew_with_retries(lease)


def _renew_with_retries(lease: "_Lease") -> None:
    deadline = time.monotonic() + _errors.OUTAGE_TIMEOUT_SECONDS
    while True:
        try:
            lease.renew_if_due()
            return
        except ValueError as error:  # TensorStore's type for every failed request.
            if not _errors.is_transient_error(error) or time.monotonic() > deadline:
                raise


class _Lease:
    """The lock object. Every write is conditional on the generation that this process last saw.

    Only the acquiring process times the expiry, so the hosts' clocks need not agree.
    """

    def __init__(self, directory: epath.Path, kvstore_spec: dict[str, Any]) -> None:
        import tensorstore

        self._directory = directory
        # With few retries, a host that has no network fails within seconds.
        retry_options = {"gcs_request_retries": {"max_retries": 4}}
        self._store = tensorstore.KvStore.open(kvstore_spec | retry_options).result()
        self._token = uuid.uuid4().hex.encode()
        self._generation = b""
        self._renewal_time = 0.0
        self._mutex = threading.Lock()

    def acquire(self) -> None:
        """Waits for an existing lease to expire, and raises `BlockingIOError` if it is renewed meanwhile."""
        current = self._read_object()
        deadline = time.monotonic() + EXPIRY_SECONDS
        while current.state == "value" and time.monotonic() < deadline:
            time.sleep(RENEWAL_INTERVAL_SECONDS / 3)
            previous_generation = current.stamp.generation
            current = self._read_object()
            if current.state == "value" and current.stamp.generation != previous_generation:
                raise BlockingIOError
        if not self._write_token(current.stamp.generation):
            raise BlockingIOError

    def release(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # A lease that cannot be deleted expires.
            self._store.write(LOCK_FILE, None, if_equal=self._generation).result()

    def renew_if_due(self) -> None:
        with self._mutex:
            is_due = abs(time.time() - self._renewal_time) >= RENEWAL_INTERVAL_SECONDS
            if is_due and not self._write_token(self._generation):
                raise RunError(f"Another run has taken over {self._directory}.")

    def renew_until(self, is_released: threading.Event) -> None:
        while not is_released.wait(RENEWAL_INTERVAL_SECONDS / 3):
            with contextlib.suppress(RunError, ValueError):  # The next write to the directory raises it again.
                self.renew_if_due()

    def _read_object(self) -> Any:
        return self._store.read(LOCK_FILE).result()

    def _write_token(self, expected_generation: bytes) -> bool:
        """Returns False if the object's generation is no longer `expected_generation`."""
        start_time = time.time()  # Unlike the monotonic clock, this advances while the host is suspended.
        generation = self._store.write(LOCK_FILE, self._token, if_equal=expected_generation).result().generation
        if not generation:
            # If a response was lost, the retry fails its precondition although the first request succeeded.
            current = self._read_object()
            if current.value != self._token:
                return False
            generation = current.stamp.generation
        self._generation = generation
        self._renewal_time = start_time
        return True
