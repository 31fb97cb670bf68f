"""Raw records from TFRecord and ArrayRecord files, with their checksums verified."""

import contextlib
import dataclasses
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from sketchax.errors import UserError
from sketchax.storage import wrap_read_errors

FILE_FORMATS = ("array_record", "tfrecord")

_HEADER = struct.Struct("<QI")  # A TFRecord's length, and the checksum of that length.
_CHECKSUM = struct.Struct("<I")
_RECORDS_PER_READ = 1024


@dataclasses.dataclass(frozen=True)
class Shard:
    """A record file.

    Attributes:
        path: The file.
        file_format: One of `FILE_FORMATS`.
        length: The number of records that the data set declares for it.
    """

    path: Path
    file_format: str
    length: int

    def read(self, start: int, stop: int) -> Iterator[bytes]:
        """Yields the records from `start` up to `stop`. A read to the end also checks that no more follow."""
        if self.file_format == "array_record":
            with _open_array_record(self.path) as reader:
                self._check_length(reader.num_records())
                for batch_start in range(start, stop, _RECORDS_PER_READ):
                    yield from reader.read(batch_start, min(batch_start + _RECORDS_PER_READ, stop))
            return
        record_count = 0
        for record_count, record in enumerate(_read_tfrecords(self.path), 1):
            if start < record_count <= stop:
                yield record
            if record_count == stop and stop < self.length:
                return
        self._check_length(record_count)

    def _check_length(self, record_count: int) -> None:
        if record_count != self.length:
            raise UserError(
                f"{self.path} has {record_count:,} records, but dataset_info.json declares {self.length:,}. "
                "Copy or prepare the data set again, or correct its shardLengths."
            )


def count_records(path: Path, file_format: str) -> int:
    """Returns the number of records in the file `path`, whose `file_format` is one of `FILE_FORMATS`."""
    if file_format == "tfrecord":
        return sum(1 for _ in _read_tfrecords(path))
    with _open_array_record(path) as reader:
        return reader.num_records()


def _create_corruption_error(path: Path, reason: str) -> UserError:
    return UserError(f"{path} is corrupt: {reason}. Copy or prepare it again.")


def _compute_masked_crc(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _read_tfrecords(path: Path) -> Iterator[bytes]:
    with wrap_read_errors(path), path.open("rb", buffering=2**20) as stream:
        remaining_bytes = os.fstat(stream.fileno()).st_size
        record_number = 0
        while remaining_bytes:
            record_number += 1
            if remaining_bytes < _HEADER.size:
                raise _create_corruption_error(path, f"it is truncated in record {record_number:,}")
            header = stream.read(_HEADER.size)
            size, expected_crc = _HEADER.unpack(header)
            if _compute_masked_crc(header[:8]) != expected_crc:
                raise _create_corruption_error(path, f"the length of record {record_number:,} fails its checksum")

            remaining_bytes -= _HEADER.size + size + _CHECKSUM.size
            if remaining_bytes < 0:
                raise _create_corruption_error(path, f"it is truncated in record {record_number:,}")
            record = stream.read(size)
            if _CHECKSUM.pack(_compute_masked_crc(record)) != stream.read(_CHECKSUM.size):
                raise _create_corruption_error(path, f"record {record_number:,} fails its checksum")
            yield record


@contextlib.contextmanager
def _open_array_record(path: Path) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        reader = ArrayRecordReader(str(path.absolute()), "readahead_buffer_size:0,max_parallelism:0")
        if not reader.ok():
            reader.close()  # Opening never raises. Closing raises the cause.
        yield reader
        reader.close()
    except RuntimeError as error:
        reason = re.split("[;\n]", str(error))[0]
        raise _create_corruption_error(path, reason or "its index cannot be read") from None
