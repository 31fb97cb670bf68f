"""Writes a run's metrics as TensorBoard event files.

tensorboardX's own writer names files by the clock, which misorders a resume on another host. It also writes from a
thread, where a full disk prints a traceback and the run continues without its events.
"""

import struct
import time
from collections.abc import Mapping
from typing import Any

from etils import epath

from sketchax.storage import LogWriter, list_directory

_FILE_PREFIX = "events.out.tfevents."
_MAX_BUFFERED_BYTES = 1 << 20  # A file in a bucket is uploaded whole at each flush, so a larger one is closed.


class TensorBoardWriter:
    """Starts a new event file, which tells TensorBoard to discard the events after `resumed_step`.

    Args:
        directory: The run's tensorboard/ directory.
        resumed_step: The last step whose events remain valid.
        log_writer: Writes the files.
    """

    def __init__(self, directory: epath.Path, resumed_step: int, log_writer: LogWriter) -> None:
        self._directory = directory
        self._log_writer = log_writer
        # TensorBoard reads the files in the order of their names. A counter keeps that correct if clocks differ.
        suffixes = [name.removeprefix(_FILE_PREFIX) for name in list_directory(directory)]
        self._file_number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=0)
        self._start_file(_serialize_event(step=resumed_step + 1, session_log={"status": "START"}))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Appends one event with the scalar `values` of `step`."""
        if self._file.buffered_bytes > _MAX_BUFFERED_BYTES:
            self._file.flush()
            self._start_file()
        scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._file.append(_serialize_event(step=step, summary={"value": scalars}))

    def flush(self) -> None:
        """Starts to make the events durable."""
        self._file.flush()

    def _start_file(self, events: bytes = b"") -> None:
        self._file_number += 1
        path = self._directory / f"{_FILE_PREFIX}{self._file_number:010d}"
        header = _serialize_event(file_version="brain.Event:2")
        self._file = self._log_writer.create_file(path, header + events)


def _serialize_event(**fields: Any) -> bytes:
    """Returns an event as a TFRecord."""
    # Imported late, as the package takes half a second to import.
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(event))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, event))
