"""Reads the rows of one sheet of an Excel workbook, with their types."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self

from endstop.batch.exact_numbers import finite
from endstop.batch.inputs.archives import check_office_file
from endstop.batch.inputs.rows import InputRow, require
from endstop.batch.inputs.tabular.headers import (
    HEADER_WITHIN_LINES,
    HeadRow,
    find_header,
    no_header,
    stripped,
)
from endstop.contract.errors import BadRequest

_MOST_XML = 2**32
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f]|005[Ff])_")
"""Excel writes a carriage return as _x000D_, which openpyxl leaves as it is."""


@dataclass(frozen=True)
class WorkbookRows:
    path: Path
    sheet: str
    header: HeadRow

    @classmethod
    def of(cls, path: Path, columns: Collection[str], sheet: str | None) -> Self:
        require("openpyxl", "A workbook")
        check_office_file(path, _MOST_XML)
        with _sheets(path) as sheets:
            if sheet is not None and sheet not in sheets:
                raise BadRequest(f"The workbook has no sheet {sheet!r}. It has {_listed(sheets)}.")
            heads = {name: _head(each) for name, each in sheets.items() if sheet in (None, name)}
        headers = {
            name: header
            for name, rows in heads.items()
            if (header := find_header(rows, columns, "row"))
        }
        if len(headers) > 1:
            raise BadRequest(f"The sheets {_listed(headers)} all have the columns. Give --sheet.")
        if not headers:
            raise no_header([row for rows in heads.values() for row in rows], columns)
        return cls(path, *headers.popitem())

    def check(self, columns: Sequence[str]) -> None:
        self.header.places(columns)

    def rows(self, columns: Sequence[str], required: Sequence[str]) -> Iterator[InputRow]:
        places = self.header.places(columns)
        with _sheets(self.path) as sheets:
            for number, record in enumerate(
                islice(sheets[self.sheet].rows, self.header.line, None)
            ):
                names = _names(record)
                if names and not self.header.is_repeated_by(names):
                    cells = {
                        name: _value(record[at]) if at < len(record) else None
                        for name, at in places.items()
                    }
                    yield InputRow(number, cells, None)


@contextmanager
def _sheets(path: Path) -> Iterator[dict[str, Any]]:
    from endstop.batch.inputs.tabular.shared_strings import SpoolingReader

    # Its warnings are about features that it would lose if it saved the workbook.
    warnings.filterwarnings("ignore", module="openpyxl")
    with path.open("rb") as data, TemporaryFile() as spool:
        (reader := SpoolingReader(data, spool)).read()
        sheets = reader.wb.worksheets
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs state too small a size, which would hide rows.
        yield {sheet.title: sheet for sheet in sheets}


def _head(sheet: Any) -> list[HeadRow]:
    rows = islice(sheet.rows, HEADER_WITHIN_LINES)
    return [HeadRow(line, _names(record)) for line, record in enumerate(rows, 1)]


def _names(record: Sequence[Any]) -> list[str]:
    """Returns a row's cells as text, up to the last that isn't empty."""
    names = ["" if cell.value is None else stripped(str(cell.value)) for cell in record]
    while names and not names[-1]:
        names.pop()
    return names


def _value(cell: Any) -> Any:
    from openpyxl.styles.numbers import is_datetime

    value = cell.value
    if cell.data_type == "e":  # An error, such as #N/A, is a missing value.
        return None
    if isinstance(value, str):
        return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value)
    if isinstance(value, datetime) and value.time() == time():
        return value.date() if is_datetime(cell.number_format.lower()) == "date" else value
    return finite(value)


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names))
