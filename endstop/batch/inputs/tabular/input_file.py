"""A file that holds a job's rows, in any format of table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

from endstop.batch.inputs.rows import InputRow
from endstop.batch.inputs.stamps import StampedFile, naming_input
from endstop.batch.inputs.tabular.csv_rows import CsvRows


class RowReader(Protocol):
    """A format's reader. Which rows it yields, and their numbers, don't depend on the columns."""

    def check(self, columns: Sequence[str]) -> None:
        """Raises `BadRequest` if the file lacks one of the columns."""

    def rows(self, columns: Sequence[str], required: Sequence[str]) -> Iterator[InputRow]:
        """A row that lacks a required column has a fault."""


@dataclass(frozen=True)
class InputFile:
    file: StampedFile
    reader: RowReader
    columns: Sequence[str]
    """The columns to read."""
    encoding: str | None
    """The encoding that was given or detected, such as utf-8, or None if the file isn't text."""
    optional: Sequence[str] = ()
    """The columns that a row may lack."""

    @property
    def path(self) -> Path:
        return Path(self.file.name)

    def __iter__(self) -> Iterator[InputRow]:
        """A fault that leaves the later rows unreadable is a `StartupError`."""
        required = [name for name in self.columns if name not in self.optional]
        with self._reading():
            for row in self.reader.rows(self.columns, required):
                self.check_unchanged()
                yield row

    def with_columns(self, columns: Sequence[str]) -> Self:
        with self._reading():
            self.reader.check(columns)
        return replace(self, columns=tuple(columns))

    def check_unchanged(self) -> None:
        self.file.check_unchanged()

    def digest(self) -> str:
        with naming_input(self.file.name):
            return self.file.digest()

    def had_other_header_in_version_1(self) -> bool:
        """Whether a job of format version 1 read other rows from this file than are read now."""
        with self._reading():
            reader = self.reader
            return isinstance(reader, CsvRows) and reader.had_other_header_in_version_1(
                self.columns
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with naming_input(self.file.name), self.file.reading():
            yield
