"""What a format's reader receives and yields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sketchax.data.sources.files import WHOLE_FILE, ErrorHandler, Portion, format_line_location
from sketchax.storage import File


class ReadOptions(NamedTuple):
    """How to read a file. A reader may ignore `columns` and `on_error`, and `portion` unless it is divisible.

    Attributes:
        columns: The fields that the caller needs, or None for all.
        portion: Which part of the file to read.
        on_error: Receives the message for an invalid row, which is skipped if it returns.
    """

    columns: Sequence[str] | None
    portion: Portion
    on_error: ErrorHandler


class Record(NamedTuple):
    """One object or row, with its location.

    Attributes:
        fields: Its values by name.
        file: The file that contains it.
        number: Which `unit` of the file it is, counted from 1.
        unit: "row", "item" or "line".
        portion: The portion from whose start a line is counted.
    """

    fields: dict[str, Any]
    file: File
    number: int
    unit: str = "row"
    portion: Portion = WHOLE_FILE

    @property
    def location(self) -> str:
        """The location for a message, such as "chat.csv, row 7"."""
        if self.unit == "line":
            return format_line_location(self.file, self.number, self.portion)
        return f"{self.file}, {self.unit} {self.number}"
