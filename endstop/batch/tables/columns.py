"""Which columns a table has, and which part of a job's line goes in each, in any format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple

from endstop.batch.operations import Line
from endstop.batch.tables.shapes import Shape
from endstop.batch.tables.values import cell_text

JobRows = Callable[[], Iterator[tuple[Mapping[str, Any], Line]]]
"""Yields each row's copied cells and its line, from the start at each call."""
Place = tuple[str, ...]
"""The steps of a JSON pointer."""
_LONGEST_NAME = 255


@dataclass(eq=False)
class Column:
    name: str
    shape: Shape
    place: Place = ()

    @property
    def is_remainder(self) -> bool:
        """An object's fields have their own columns. Its column holds only what they don't.

        That is the keys that the schema doesn't name, or a value that is no object. A table leaves
        the column out if it is empty.
        """
        return bool(self.shape.fields)


class TableRow(NamedTuple):
    cells: dict[Column, Any]
    """The values that aren't null."""
    to_review: set[Column]
    failed: bool = False


class Names:
    """Gives out names that differ even in lower case, since Excel and SQL ignore case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.casefold() for name in taken}

    def claim(self, name: str) -> bool:
        is_free = bool(name.strip()) and name.casefold() not in self._taken
        self._taken.add(name.casefold())
        return is_free

    def unique(self, name: str) -> str:
        return next(filter(self.claim, chain([name], (f"{name} ({n})" for n in count(2)))))


class Grid:
    """The columns for the job's lines, or for the items of the list in the column `parent`."""

    def __init__(self, shape: Shape, copied: Sequence[str], parent: Column | None = None) -> None:
        self.parent = parent
        self._row, self._item = (Column(name, Shape({"integer"})) for name in ("row", "item"))
        self.review = Column("review", Shape({"array"}, items=Shape({"string"})))
        self._error = Column("error", Shape({"string"}))
        self._copied = {name: Column(name, Shape()) for name in copied}
        self._fields = {column.place: column for column in _flattened(shape, ())}
        item, error = ([self._item], []) if parent else ([], [self._error])
        inputs, fields = list(self._copied.values()), list(self._fields.values())
        self.columns = [self._row, *inputs, *item, *fields, self.review, *error]
        _name_apart([self._row, *item, self.review, *error], inputs, fields)

    def lists_of_objects(self) -> Iterator["Grid"]:
        for column in self._fields.values():
            if (items := column.shape.items) and items.fields:
                yield Grid(items, list(self._copied), column)

    def row(self, copied: Mapping[str, Any], line: Line) -> TableRow:
        row = self._filled(copied, line, line.get("output"), _places(line))
        if error := line.get("error"):
            row.cells[self._error] = error.get("message") or cell_text(error)
        return row._replace(failed=bool(error))

    def item_rows(self, copied: Mapping[str, Any], line: Line, items: Any) -> Iterator[TableRow]:
        assert self.parent
        depth, places = len(self.parent.place), dict[str, list[Place]]()
        for place in _places(line):
            if len(place) > depth and place[:depth] == self.parent.place:
                places.setdefault(place[depth], []).append(place[depth + 1 :])
        for index, item in enumerate(items if isinstance(items, list) else ()):
            row = self._filled(copied, line, item, places.get(str(index), []))
            row.cells[self._item] = index
            yield row

    def _filled(
        self, copied: Mapping[str, Any], line: Line, value: Any, places: list[Place]
    ) -> TableRow:
        cells = {column: copied.get(name) for name, column in self._copied.items()}
        cells[self._row] = line["row"]
        cells.update(self._split(value, ()))
        names, to_review = list[str](), set[Column]()
        for place in places:
            known = next(place[:n] for n in range(len(place), -1, -1) if place[:n] in self._fields)
            column, steps = self._fields[known], place[len(known) :]
            inside = "".join(f"[{step}]" if step.isdecimal() else f".{step}" for step in steps)
            names.append(column.name + inside)
            to_review.update([column] if steps else self._columns_under(column))
        if "output" in line:
            cells[self.review] = names
        return TableRow({key: cell for key, cell in cells.items() if cell is not None}, to_review)

    def _split(self, value: Any, place: Place) -> Iterator[tuple[Column, Any]]:
        column = self._fields[place]
        if (named := column.shape.fields) and isinstance(value, dict):
            for key in named.keys() & value.keys():
                yield from self._split(value[key], (*place, key))
            value = {key: inner for key, inner in value.items() if key not in named} or None
        yield column, value

    def _columns_under(self, column: Column) -> Iterator[Column]:
        yield column
        for key in column.shape.fields:
            yield from self._columns_under(self._fields[*column.place, key])


def _flattened(shape: Shape, place: Place) -> Iterator[Column]:
    for key, inner in shape.fields.items():
        yield from _flattened(inner, (*place, key))
    yield Column(".".join(place) if place else "output", shape, place)


def _name_apart(own: list[Column], inputs: list[Column], fields: list[Column]) -> None:
    """A column whose name is taken gets a prefix, but only after the others have their names."""
    names, renamed = Names(column.name for column in own), []
    fields = sorted(fields, key=lambda column: (not column.place, len(column.place)))
    for prefix, columns in (("input", inputs), ("output", fields)):
        for column in columns:
            column.name = cell_text(column.name)[:_LONGEST_NAME]
            if not names.claim(column.name):
                is_root = columns is fields and not column.place
                renamed.append((column, column.name if is_root else f"{prefix}.{column.name}"))
    for column, name in renamed:
        column.name = names.unique(name)


def _places(line: Line) -> list[Place]:
    return [
        tuple(step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:])
        for pointer in line.get("review", ())
    ]
