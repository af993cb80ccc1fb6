"""Reads CSV as spreadsheets save it. The wanted columns identify the header and the delimiter."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from typing import Self

from endstop.batch.inputs.rows import InputRow, lacking
from endstop.batch.inputs.tabular.headers import (
    HEADER_WITHIN_LINES,
    HeadRow,
    find_header,
    no_header,
    stripped,
)
from endstop.batch.inputs.text_files import LONGEST_TEXT, UNDECODED, TextFile
from endstop.contract.errors import BadRequest

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_LARGEST_CELL = 2**24
_KEPT_SPACE = "\ud800"
"""Stands for a space that the parser must not skip. No decoded text holds this character."""


@dataclass(frozen=True)
class CsvRows:
    text: TextFile
    header: HeadRow

    @classmethod
    def of(cls, text: TextFile, columns: Collection[str]) -> Self:
        rows = _head(text)
        if header := find_header(rows, columns, "line"):
            return cls(text, header)
        if rows and ("\0" in (first := "".join(rows[0].names)) or UNDECODED.search(first)):
            raise BadRequest(text.not_text("The file"))
        raise no_header(rows, columns)

    def check(self, columns: Sequence[str]) -> None:
        self.header.places(columns)

    def rows(self, columns: Sequence[str], required: Sequence[str]) -> Iterator[InputRow]:
        header, places, numbers = self.header, self.header.places(columns), count()
        for line, record, fault in self._records():
            is_empty_line = not fault and len(record) <= 1 and not "".join(record).strip()
            if is_empty_line and record != [""] and len(header.names) > 1:
                continue
            number, names = next(numbers), list(map(stripped, record))
            if not fault and (header.is_repeated_by(names) or not any(names)):
                continue
            cells = {name: record[place] for name, place in places.items() if place < len(record)}
            if any(names[len(header.names) :]):
                fault = (
                    f"The row has {len(record)} cells for {header.width} columns. "
                    f"Put quotation marks around a cell that contains {header.delimiter!r}."
                )
            fault = fault or self.text.fault_in(cells.values()) or lacking(required, cells)
            yield InputRow(number, cells, fault and f"Line {line}: {fault}")

    def had_other_header_in_version_1(self, columns: Sequence[str]) -> bool:
        """Version 1 took the fullest row for the header, and dropped every row that equals it."""
        fullest = max(_head(self.text), key=lambda r: (r.count_of(columns), r.filled, -r.line))
        records = (list(map(stripped, record)) for _, record, _ in self._records())
        return fullest != self.header or (len(fullest.names) == 1 and fullest.names in records)

    def _records(self) -> Iterator[tuple[int, list[str], str | None]]:
        """Yields each record's first line number, its cells, and its fault if it is malformed."""
        csv.field_size_limit(_LARGEST_CELL)
        skipped = self.header.line
        # In a file of one column, a cell may hold any delimiter unquoted, so each line is one cell.
        delimiter = _NO_DELIMITER if len(self.header.names) == 1 else self.header.delimiter
        # Spaces before an opening quotation mark are skipped. Any others belong to the cell.
        space = re.compile(f' (?<![^{delimiter}] )(?! *")')
        lines = (space.sub(_KEPT_SPACE, line) for line in islice(self.text.lines(), skipped, None))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        while True:
            line = skipped + reader.line_num + 1
            try:
                record = [cell.replace(_KEPT_SPACE, " ") for cell in next(reader)]
            except StopIteration:
                return
            except csv.Error as error:
                advice = 'A quoted cell ends with ", and has "" for a quotation mark inside it.'
                if skipped + reader.line_num > line:  # The next row's start is now unknown.
                    raise BadRequest(f"The row at line {line}: {error}. {advice}") from None
                yield line, [], f"{error}. {advice}"
            else:
                yield line, record, None


def is_table(text: TextFile, columns: Collection[str]) -> bool:
    """Tells a table from prose, in which a column's name may also stand between commas."""
    rows = _head(text)
    for row in rows:
        if row.filled and row.count_of(columns) == len(columns):
            below = row.rows_below(rows)
            if len(row.names) > 1:
                if 2 * sum(len(each.names) == len(row.names) for each in below) > len(below):
                    return True
            elif not any(each.filled for each in rows if each.line < row.line):
                return True
    return False


def _head(text: TextFile) -> list[HeadRow]:
    csv.field_size_limit(_LARGEST_CELL)
    lines, size, rows = [], 0, []
    for line in islice(text.lines(), HEADER_WITHIN_LINES):
        lines.append(line)
        if (size := size + len(line)) > LONGEST_TEXT // 8:
            break
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            for record in reader:
                rows.append(HeadRow(reader.line_num, list(map(stripped, record)), delimiter))
    return rows
