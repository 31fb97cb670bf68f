"""Log files that grow during a run. A bucket cannot append, so there they are buffered and uploaded whole."""

import abc
import queue
import sys
import threading
import time

from etils import epath

from sketchax.errors import RunError
from sketchax.storage._directories import sync_to_disk, write_atomically
from sketchax.storage._errors import wrap_storage_errors
from sketchax.storage._paths import is_remote

UPLOAD_INTERVAL_SECONDS = 60.0
MIN_REPLACE_INTERVAL_SECONDS = 1.0  # Google Cloud Storage allows one write to an object per second.


class LogFile(abc.ABC):
    """A file that is open for appending."""

    @property
    def buffered_bytes(self) -> int:
        """The size of the content that is held in memory, and is uploaded again at each flush."""
        return 0

    @abc.abstractmethod
    def append(self, content: bytes) -> None:
        """Adds `content` to the end of the file."""

    @abc.abstractmethod
    def flush(self) -> None:
        """Starts to make the content durable. `LogWriter.wait_for_writes` waits for that."""


class LogWriter:
    """Writes the logs of a local directory. Its writes are synchronous, so it has nothing to wait for."""

    def replace_file(self, path: epath.Path, content: bytes) -> None:
        """Replaces the file at `path` with `content`, atomically."""
        write_atomically(path, content)

    def create_file(self, path: epath.Path, content: bytes) -> LogFile:
        """Replaces a file and opens it for appending.

        Args:
            path: The file.
            content: Its initial content.

        Returns:
            The open file.
        """
        self.replace_file(path, content)
        return _LocalLogFile(path)

    def wait_for_writes(self, timeout: float | None = None) -> None:
        """Returns once every pending write has been attempted, or after `timeout` seconds."""

    def finish_writes(self) -> None:
        """Returns once every pending write has succeeded, or raises a `RunError`."""

    def close(self) -> None:
        """Discards any pending writes."""


class UploadingLogWriter(LogWriter):
    """Uploads logs from a thread, so that an outage neither blocks nor ends the run.

    Only the newest content of each file is sent. A failure is reported once on stderr, and `finish_writes` retries it.
    """

    def __init__(self) -> None:
        self._pending: dict[epath.Path, bytes] = {}
        self._failures: dict[epath.Path, tuple[bytes, RunError]] = {}
        self._upload_times: dict[epath.Path, float] = {}
        self._queue: queue.SimpleQueue[epath.Path | threading.Event | None] = queue.SimpleQueue()
        threading.Thread(target=self._process_queue, daemon=True).start()

    def replace_file(self, path: epath.Path, content: bytes) -> None:
        self._pending[path] = content
        self._queue.put(path)

    def create_file(self, path: epath.Path, content: bytes) -> LogFile:
        self.replace_file(path, content)
        return _BufferedLogFile(path, content, self)

    def wait_for_writes(self, timeout: float | None = None) -> None:
        is_drained = threading.Event()
        self._queue.put(is_drained)
        is_drained.wait(timeout)

    def finish_writes(self) -> None:
        self.wait_for_writes()
        for path, (content, _) in list(self._failures.items()):
            self.replace_file(path, content)
        self.wait_for_writes()
        for _, error in self._failures.values():
            raise error

    def close(self) -> None:
        self._pending.clear()
        self._queue.put(None)

    def _process_queue(self) -> None:
        while (item := self._queue.get()) is not None:
            if isinstance(item, threading.Event):
                item.set()
                continue
            content = self._pending.pop(item, None)
            if content is not None:
                self._upload_file(item, content)

    def _upload_file(self, path: epath.Path, content: bytes) -> None:
        if path in self._upload_times:
            earliest_time = self._upload_times[path] + MIN_REPLACE_INTERVAL_SECONDS
            time.sleep(max(0.0, earliest_time - time.monotonic()))
        try:
            write_atomically(path, content)
            self._failures.pop(path, None)
        except RunError as error:
            if not self._failures:
                print(f"warning: {error} The run continues, and retries the upload.", file=sys.stderr, flush=True)
            self._failures[path] = (content, error)
        self._upload_times[path] = time.monotonic()


def create_log_writer(directory: epath.Path) -> LogWriter:
    """Returns the writer for the logs below `directory`. The caller closes it."""
    if is_remote(directory):
        return UploadingLogWriter()
    return LogWriter()


class _LocalLogFile(LogFile):
    def __init__(self, path: epath.Path) -> None:
        self._path = path
        self._is_dirty = False

    def append(self, content: bytes) -> None:
        self._is_dirty = True
        with wrap_storage_errors(f"Cannot write to {self._path}"), self._path.open("ab") as stream:
            stream.write(content)

    def flush(self) -> None:
        if self._is_dirty:
            with wrap_storage_errors(f"Cannot write to {self._path}"):
                sync_to_disk(self._path)
            self._is_dirty = False


class _BufferedLogFile(LogFile):
    def __init__(self, path: epath.Path, content: bytes, writer: LogWriter) -> None:
        self._path = path
        self._buffer = bytearray(content)
        self._writer = writer
        self._flush_time = time.monotonic()
        self._is_dirty = False

    @property
    def buffered_bytes(self) -> int:
        return len(self._buffer)

    def append(self, content: bytes) -> None:
        self._is_dirty = True
        self._buffer += content
        if time.monotonic() - self._flush_time >= UPLOAD_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._is_dirty:
            self._writer.replace_file(self._path, bytes(self._buffer))
            self._flush_time = time.monotonic()
            self._is_dirty = False
