"""Finds a table's header, which may lie under a title, by the columns that a job wants."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from endstop.batch.inputs.rows import missing_columns
from endstop.contract.errors import BadRequest

HEADER_WITHIN_LINES = 100


class HeadRow(NamedTuple):
    """One of a table's first rows. A CSV file's lines are split by each delimiter in turn."""

    line: int
    """The number of the row's last line."""
    names: list[str]
    delimiter: str = ""

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @property
    def width(self) -> int:
        return max((at + 1 for at, name in enumerate(self.names) if name), default=0)

    def count_of(self, columns: Collection[str]) -> int:
        return sum(bool(self._places(name)) for name in columns)

    def places(self, columns: Collection[str]) -> dict[str, int]:
        places = {name: self._places(name) for name in columns}
        if lacking := [name for name in columns if not places[name]]:
            raise missing_columns(lacking, self.names)
        if doubled := [name for name in columns if places[name][1:]]:
            message = f"The file has more than one column {doubled[0]!r}. Rename all but one."
            raise BadRequest(message)
        return {name: places[name][0] for name in columns}

    def is_repeated_by(self, names: list[str]) -> bool:
        """Joined files repeat their header. In a single column, such a row may well be data."""
        return len(self.names) > 1 and names == self.names

    def rows_below(self, rows: Sequence["HeadRow"]) -> list["HeadRow"]:
        return [
            r for r in rows if r.line > self.line and r.delimiter == self.delimiter and r.filled
        ]

    def _places(self, name: str) -> list[int]:
        exact = [at for at, each in enumerate(self.names) if each == name]
        folded = name.casefold()
        return exact or [at for at, each in enumerate(self.names) if each.casefold() == folded]


def stripped(cell: str) -> str:
    return cell.replace("\ufeff", "").strip()


def find_header(rows: Sequence[HeadRow], columns: Collection[str], unit: str) -> HeadRow | None:
    """Returns the first row that has the columns, unless that row is a title over a wider table."""
    matches = [row for row in rows if row.filled and row.count_of(columns) == len(columns)]
    if not matches:
        return None
    header, *others = sorted(matches, key=lambda row: (row.line, -row.filled))
    for row in others:
        if row.line > header.line and _starts_another_table(row, header, rows):
            if not _is_title(header, row, rows):
                raise BadRequest(
                    f"The header is ambiguous: {unit} {header.line} and {unit} {row.line} both "
                    "have the columns. Delete any rows above the header, or name one more of its "
                    "columns with --id."
                )
            header = row
    return header


def no_header(rows: Sequence[HeadRow], columns: Collection[str]) -> BadRequest:
    """Lists the names in the row that is most like a header."""
    if not any(row.count_of(columns) for row in rows):
        rows = [row for row in rows if row.filled > 1 and row.line <= 5] or rows
        first = min((row.line for row in rows if row.filled), default=0)
        rows = [row for row in rows if row.line == first]
    best = max(rows, key=lambda r: (r.count_of(columns), -r.line, r.filled), default=HeadRow(0, []))
    return missing_columns([name for name in columns if not best.count_of([name])], best.names)


def _starts_another_table(row: HeadRow, header: HeadRow, rows: Sequence[HeadRow]) -> bool:
    """Whether `row` and most rows under it have a shape that rows under `header` can't have."""
    too_wide = header.width + 1 if row.delimiter == header.delimiter else 2
    below = row.rows_below(rows)
    return row.width >= too_wide and 2 * sum(len(r.names) >= too_wide for r in below) > len(below)


def _is_title(title: HeadRow, header: HeadRow, rows: Sequence[HeadRow]) -> bool:
    above = [
        r for r in rows if title.line <= r.line < header.line and r.delimiter == header.delimiter
    ]
    if above and not above[-1].filled:
        return True
    # A spreadsheet pads a title and its subtitles with empty cells. Unpadded lines of one cell
    # might be the rows of a single column.
    return all(row.filled <= 1 for row in above) and (len(above) == 1 or len(title.names) > 1)
