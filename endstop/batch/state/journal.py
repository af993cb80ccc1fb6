"""A job's JSON Lines, which are also its record of the rows that are done.

Each line is one write, so a kill can cut only the last line.
"""

import os
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from endstop.batch import exact_numbers
from endstop.batch.files import has_content, replace_with, reporting_os_errors
from endstop.batch.operations import Line, Operation
from endstop.contract.errors import StartupError

Revise = Callable[[Line], Line | None]
"""Brings an earlier run's line up to date, or returns None to have its row done again."""
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
"""These characters are legal in JSON, but some readers split lines at them."""


class RowSet:
    """A set of row numbers, which takes one bit for each row."""

    def __init__(self) -> None:
        self._bits, self._size = bytearray(), 0

    def __len__(self) -> int:
        return self._size

    def __contains__(self, row: int) -> bool:
        return 0 <= row // 8 < len(self._bits) and bool(self._bits[row // 8] >> row % 8 & 1)

    def add(self, row: int) -> None:
        self._size += row not in self
        self._bits += bytes(max(0, row // 8 + 1 - len(self._bits)))
        self._bits[row // 8] |= 1 << row % 8


@dataclass
class Tally:
    done: RowSet = field(default_factory=RowSet)
    failed: int = 0
    review: int = 0
    first_error: str | None = None

    def add(self, line: Line, operation: Operation) -> None:
        self.done.add(operation.row_of(line))
        self.review += bool(line.get("review"))
        if (error := operation.error_in(line)) is not None:
            self.failed += 1
            self.first_error = self.first_error or error


class Journal:
    def __init__(self, path: Path, operation: Operation, rows: RowSet) -> None:
        self.path, self._operation, self._rows = path, operation, rows
        self.tally = Tally()

    def resume(self, revise: Revise) -> None:
        """Leaves one line for each row that is done. An answer wins over a failure."""
        answered, is_stale = RowSet(), False
        for earlier, line in self._revised_lines(revise):
            if line is None or self._operation.row_of(line) in self.tally.done:
                is_stale = True
            else:
                is_stale |= line != earlier
                self.tally.add(line, self._operation)
            if line is not None and self._operation.error_in(line) is None:
                answered.add(self._operation.row_of(line))

        def kept() -> Iterator[bytes]:
            for _, line in self._revised_lines(revise):
                if line is None or (row := self._operation.row_of(line)) in self.tally.done:
                    continue
                if row not in answered or self._operation.error_in(line) is None:
                    self.tally.add(line, self._operation)
                    yield encoded(line)

        if is_stale:
            self.tally = Tally()
            replace_with(self.path, kept())

    @contextmanager
    def appending(self) -> Iterator[Callable[[Line], None]]:
        def write(line: Line) -> None:
            """A row that was computed twice, as after the loss of a worker, is written once."""
            if self._operation.row_of(line) not in self.tally.done:
                data = encoded(line)
                with reporting_os_errors(self.path):
                    while data:
                        data = data[file.write(data) :]
                self.tally.add(line, self._operation)

        with reporting_os_errors(self.path):
            file = self.path.open("ab", buffering=0)
        try:
            yield write
        finally:
            with reporting_os_errors(self.path), file:
                os.fsync(file.fileno())

    @contextmanager
    def by_row(self) -> Iterator[Callable[[int], Line]]:
        """Yields a function that reads a row's line. Only the lines' offsets are in memory."""
        offsets = array("q")
        for offset, line in read_lines(self.path, self._operation):
            row = self._operation.row_of(line)
            offsets.extend([-1] * (row + 1 - len(offsets)))
            offsets[row] = offset

        def line_of(row: int) -> Line:
            file.seek(offsets[row])
            found: Line = exact_numbers.loads(file.readline())
            return found

        with self.path.open("rb") as file:
            yield line_of

    def _revised_lines(self, revise: Revise) -> Iterator[tuple[Line, Line | None]]:
        for _, earlier in read_lines(self.path, self._operation):
            line = revise(earlier)
            if line is not None and (row := self._operation.row_of(line)) not in self._rows:
                raise no_such_row(self.path, row)
            yield earlier, line


def read_lines(path: Path, operation: Operation) -> Iterator[tuple[int, Line]]:
    """Yields each line with its offset.

    This also repairs the last line, if it is half written or an editor removed its newline.
    """
    if not has_content(path):
        return
    with reporting_os_errors(path), path.open("r+b") as file:
        for number, data in enumerate(iter(file.readline, b""), 1):
            offset = file.tell() - len(data)
            try:
                operation.row_of(line := exact_numbers.loads(data))
                operation.error_in(line)
            except (ValueError, KeyError, TypeError, AttributeError):
                if not data.endswith(b"\n"):
                    file.truncate(offset)
                elif data.strip():
                    raise StartupError(
                        f"Line {number} of {path} is not a row of this job. "
                        "Delete that line, and any row that it held is done again."
                    ) from None
                continue
            if not data.endswith(b"\n"):
                file.write(b"\n")
            yield offset, line


def no_such_row(path: Path, row: int) -> StartupError:
    return StartupError(f"{path} has a line for row {row}, which the input lacks. Delete it.")


def encoded(line: Line) -> bytes:
    text = exact_numbers.dumps(line)
    escaped = _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"{escaped}\n".encode(errors="backslashreplace")
