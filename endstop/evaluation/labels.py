"""Reads a row's label, which is the reply that would be right."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any, Final

from endstop.batch.parts.schemas import Outline
from endstop.batch.prompts import Cells
from endstop.contract.errors import StartupError
from endstop.evaluation.allowed import TEXT_TYPES, Allowed
from endstop.evaluation.conversion import (
    BadLabel,
    Conventions,
    Converter,
    is_blank,
    parsed,
    with_nulls,
)

__all__ = ["UNLABELLED", "BadLabel", "Labels"]

FieldPath = tuple[str, ...]
_MOST_NESTING = 4
_FORMULA_GUARD = re.compile(r"\A'(?=[=+\-@])")
"""A bulk job's CSV has an apostrophe before a text that could be taken for a formula."""


class _Missing(Enum):
    UNLABELLED = "unlabelled"


UNLABELLED: Final = _Missing.UNLABELLED


class Labels:
    """The labels are in `column`, or else in the columns that are named like the schema's fields.

    `schema` is None for a choice or a regex. The keywords say what is known of the file:
    `present` lists the columns that it has, and `is_json` that its nulls aren't blank cells.
    """

    def __init__(
        self,
        column: str | None,
        schema: Any,
        *,
        present: Sequence[str] | None = None,
        is_json: bool = False,
        conventions: Conventions | None = None,
    ) -> None:
        self.column, self.schema, self._is_json = column, schema, is_json
        self._allowed, self._outline = Allowed.by(schema), Outline(schema, [schema])
        self._converter = Converter(conventions or Conventions())
        if column is None and not self._allowed.field_names:
            raise StartupError("The schema names no fields. Give the labels' column as --labels.")
        self._paths = {} if column is not None else dict(_columns(self._allowed, (), present))

    @property
    def columns(self) -> list[str]:
        return list(self._paths) if self.column is None else [self.column]

    @property
    def possible_columns(self) -> list[str]:
        """Includes the columns of nested fields, such as shop.city, as a job's table names them."""
        return list(_names(self._allowed, ())) if self.column is None else [self.column]

    @property
    def fields_without_column(self) -> list[str]:
        if self.column is not None:
            return []
        return list(_uncovered(self._allowed, (), list(self._paths.values())))

    @property
    def conventions_shown(self) -> Conventions:
        return self._converter.conventions_shown

    def read(self, cells: Cells) -> Any:
        """Returns `UNLABELLED` for a row with no label. Raises `BadLabel` for an unreadable one."""
        label = self._in_fields(cells) if self.column is None else self._in(cells.get(self.column))
        if label is UNLABELLED:
            return UNLABELLED
        converted = self._converter.convert(label, self._allowed)
        return self.labelled_part(with_nulls(converted, self._allowed, self._outline))

    def labelled_part(self, document: Any) -> Any:
        """Returns the document without the fields that no column labels."""
        return document if self.column is not None else _only(document, list(self._paths.values()))

    def _in(self, cell: Any) -> Any:
        if is_blank(cell):
            return UNLABELLED
        allowed, names = self._allowed, self._allowed.field_names
        if len(names) != 1 or allowed.types != {"object"}:
            return self._json_value(cell, allowed)
        if isinstance(cell, str) and cell.lstrip().startswith("{"):
            cell = parsed(cell)
        inner = allowed.inside(names[0])
        if isinstance(cell, dict) and (names[0] in cell or not cell or "object" not in inner.types):
            return cell
        return {names[0]: self._json_value(cell, inner)}

    def _json_value(self, cell: Any, allowed: Allowed) -> Any:
        """A cell is read as JSON text, except for a bare word that the schema has a use for."""
        if not isinstance(cell, str):
            return cell
        text, types = cell.strip(), allowed.types
        may_be_container = not types or types & {"object", "array"}
        if may_be_container and text.startswith(("{", "[")):
            return parsed(text)
        if not self._is_json and (text.startswith('"') or not types):
            with suppress(BadLabel):
                return parsed(text)
        if self.schema is not None and self._is_null(text, allowed):
            return None
        return parsed(text) if types == {"object"} else text

    def _in_fields(self, cells: Cells) -> Any:
        found = {name: cells[name] for name in self._paths if name in cells}
        if all(map(is_blank, found.values())) and not self._are_nulls(found):
            return UNLABELLED
        label: dict[str, Any] = {}
        for name, cell in found.items():
            *outer, last = self._paths[name]
            place, allowed = label, self._allowed
            for step in (*outer, last):
                allowed = allowed.inside(step)
            if is_blank(cell) or self._is_null(cell, allowed):
                continue
            for step in outer:
                place = place.setdefault(step, {})
            place[last] = _FORMULA_GUARD.sub("", cell.strip()) if isinstance(cell, str) else cell
        return label

    def _are_nulls(self, cells: Cells) -> bool:
        """JSON can tell a null from a missing key, so its nulls are a label if they may be."""
        may_be = all(self._outline.inside(self._paths[name][0]).allows_null for name in cells)
        return self._is_json and may_be and None in cells.values()

    def _is_null(self, cell: Any, allowed: Allowed) -> bool:
        if not isinstance(cell, str) or (self._is_json and allowed.types & TEXT_TYPES):
            return False
        return cell.strip() in ("null", "NULL") and cell.strip() not in allowed.members


def _names(allowed: Allowed, path: FieldPath) -> Iterator[str]:
    for name in allowed.field_names if len(path) < _MOST_NESTING else ():
        yield ".".join((*path, name))
        yield from _names(allowed.inside(name), (*path, name))


def _columns(
    allowed: Allowed, path: FieldPath, present: Sequence[str] | None
) -> Iterator[tuple[str, FieldPath]]:
    for name in allowed.field_names if len(path) < _MOST_NESTING else ():
        column = ".".join(own := (*path, name))
        inner = [] if present is None else list(_columns(allowed.inside(name), own, present))
        yield from inner or [(column, own)] * (present is None or column in present)


def _under(name: str, paths: Sequence[FieldPath]) -> list[FieldPath]:
    return [path[1:] for path in paths if path[0] == name]


def _uncovered(allowed: Allowed, path: FieldPath, paths: Sequence[FieldPath]) -> Iterator[str]:
    for name in allowed.field_names:
        if not (inner := _under(name, paths)):
            yield ".".join((*path, name))
        elif () not in inner:
            yield from _uncovered(allowed.inside(name), (*path, name), inner)


def _only(value: Any, paths: Sequence[FieldPath]) -> Any:
    if () in paths or not isinstance(value, dict):
        return value
    return {key: _only(each, inner) for key, each in value.items() if (inner := _under(key, paths))}
