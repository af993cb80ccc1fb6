"""What a schema allows at one place in a document, in any of its branches."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from endstop.batch.parts.schemas import EVERY_BRANCH, Outline, schemas_inside
from endstop.batch.tables.shapes import types_of
from endstop.grammar_cache.schema.implied import parts_of, properties_of

TEMPORAL = ("date-time", "date", "time")
TEXT_TYPES = frozenset({"string", "decimal", *TEMPORAL})
NUMBER_TYPES = frozenset({"number", "integer"})


class Allowed:
    """A label is read before it fits any branch of a union, so every branch counts."""

    def __init__(self, root: Any, schemas: Sequence[Any]) -> None:
        self._root = root
        self._parts = [part for each in schemas for part in parts_of(root, each, EVERY_BRANCH)]
        self._inside: dict[str | int, Allowed] = {}

    @classmethod
    def by(cls, schema: Any) -> "Allowed":
        """A `schema` of None stands for a choice or a regex, whose replies are plain text."""
        return cls(schema, [{"type": "string"} if schema is None else schema])

    def inside(self, step: str | int) -> "Allowed":
        step = step if isinstance(step, str) else min(step, self.tuple_length)
        if step not in self._inside:
            inner = [each for part in self._parts for each in schemas_inside(part, step)]
            self._inside[step] = Allowed(self._root, inner)
        return self._inside[step]

    @cached_property
    def types(self) -> set[str]:
        """As in a table's `Shape`. The set is empty if the schema names no type."""
        types = {name for part in self._parts for name in types_of(part)}
        return types or ({"object"} if self.field_names else set())

    @cached_property
    def temporal(self) -> str | None:
        return next((kind for kind in TEMPORAL if kind in self.types), None)

    @cached_property
    def members(self) -> list[Any]:
        """The values that an `enum` or a `const` lists."""
        listed = [each for part in self._parts for each in part.get("enum") or ()]
        return listed + [part["const"] for part in self._parts if "const" in part]

    @cached_property
    def field_names(self) -> list[str]:
        return list({name: None for part in self._parts for name in properties_of(part)})

    @cached_property
    def tuple_length(self) -> int:
        return Outline(self._root, self._parts).tuple_length
