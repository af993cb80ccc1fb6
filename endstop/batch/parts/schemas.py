"""What a schema says about each value of a document, and the looser schema that a part gets."""

import copy
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from endstop.grammar_cache.schema.dialect import QUOTE, subschemas
from endstop.grammar_cache.schema.formats import TEMPORAL
from endstop.grammar_cache.schema.implied import Json, branches_of, parts_of, properties_of

_UNIONS = ("anyOf", "oneOf")
EVERY_BRANCH = ("allOf", *_UNIONS)
_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_FIT_DEPTH = 6
_OF_THE_WHOLE = ("minItems", "minProperties", "contains", "minContains", "maxContains")


class Outline:
    """The subschemas that all apply to one value.

    An outline only guides the merge, whose result is then validated. It never runs a `pattern`.
    """

    def __init__(self, root: Any, schemas: Sequence[Any], branch: tuple[Any, ...] = ()) -> None:
        self._root, self._schemas = root, schemas
        self._parts = [part for schema in schemas for part in parts_of(root, schema)]
        self._derived: dict[Any, Outline] = {}
        self.branch = branch
        """Identifies the branch of each union that was taken."""

    def narrowed(self, value: Any) -> "Outline":
        """Adds the branches that the value belongs to."""
        parts, taken = list(self._parts), dict[int, Json]()
        for part in parts:
            for union in _UNIONS:
                fitting = [b for b in branches_of(part, union) if self._fits(b, value, _FIT_DEPTH)]
                best = max(fitting, key=lambda each: self._keys_named(each, value), default=None)
                if best is not None and id(best) not in taken:
                    taken[id(best)] = best
                    parts += parts_of(self._root, best)
        names = (each.get("propertyName") for each in self._given("discriminator", dict))
        tags = [repr(value.get(name)) for name in names] if isinstance(value, dict) else []
        if (branch := (*taken, *tags)) not in self._derived:
            self._derived[branch] = Outline(self._root, [*self._schemas, *taken.values()], branch)
        return self._derived[branch]

    def inside(self, step: str | int) -> "Outline":
        step = step if isinstance(step, str) else min(step, self.tuple_length)
        if step not in self._derived:
            inner = [each for part in self._parts for each in schemas_inside(part, step)]
            self._derived[step] = Outline(self._root, inner)
        return self._derived[step]

    @cached_property
    def allows_null(self) -> bool:
        return all(self._fits(each, None, _FIT_DEPTH) for each in self._schemas)

    @cached_property
    def is_enum(self) -> bool:
        return any("enum" in part or "const" in part for part in self._parts)

    @cached_property
    def text_kind(self) -> str:
        """The kind of index in which a string is looked up."""
        return next(filter(None, map(TEMPORAL.get, self._given("format", str))), "text")

    @cached_property
    def required(self) -> set[str]:
        return {name for names in self._given("required", list) for name in names}

    @cached_property
    def field_names(self) -> list[str]:
        return list({name: None for part in self._parts for name in properties_of(part)})

    @cached_property
    def tuple_length(self) -> int:
        return max((len(_tuple_of(part)) for part in self._parts), default=0)

    @property
    def is_set(self) -> bool:
        return any(self._given("uniqueItems", bool))

    @property
    def min_items(self) -> int:
        return max(self._given("minItems", int), default=0)

    @property
    def max_items(self) -> int | None:
        return min(self._given("maxItems", int), default=None)

    def _given(self, keyword: str, kind: type) -> list[Any]:
        return [part[keyword] for part in self._parts if isinstance(part.get(keyword), kind)]

    def _fits(self, schema: Any, value: Any, depth: int) -> bool:
        if not (depth and isinstance(schema, dict)):
            return schema is not False
        for part in parts_of(self._root, schema):
            if value is None and part.get("nullable") is True:
                return True
            unions = filter(None, (branches_of(part, union) for union in _UNIONS))
            # A part's reply may have null for any required value.
            inner = (
                (each, member)
                for step, member in _sample(value)
                if member is not None
                for each in schemas_inside(part, step)
            )
            if not (
                _allows(part, value)
                and all(any(self._fits(b, value, depth - 1) for b in each) for each in unions)
                and all(self._fits(each, member, depth // 2) for each, member in inner)
            ):
                return False
        return True

    def _keys_named(self, schema: Json, value: Any) -> int:
        named = {
            key
            for part in parts_of(self._root, schema, EVERY_BRANCH)
            for key in properties_of(part)
        }
        return len(named.intersection(value)) if isinstance(value, dict) else 0


def _sample(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value[:8])) if isinstance(value, list) else []


def _allows(part: Json, value: Any) -> bool:
    kind, types = _TYPES.get(type(value), "number"), part.get("type")
    types = [types] if isinstance(types, str) else types or [kind]
    members = [part["const"]] if "const" in part else part.get("enum") or [value]
    required = part.get("required") if isinstance(value, dict) else None
    return (
        (kind in types or (kind == "number" and "integer" in types and value == int(value)))
        and value in members
        and not (isinstance(required, list) and set(required) - set(value))
    )


def _tuple_of(part: Json) -> list[Any]:
    given = (part.get("items"), part.get("prefixItems"))
    return next((each for each in given if isinstance(each, list)), [])


def schemas_inside(part: Json, step: str | int) -> list[Any]:
    if isinstance(step, int):
        rest = part.get("additionalItems" if isinstance(part.get("items"), list) else "items")
        return _tuple_of(part)[step : step + 1] or [rest]
    if step in properties_of(part):
        return [properties_of(part)[step]]
    patterns = part.get("patternProperties")
    if isinstance(patterns, dict) and patterns:
        return list(patterns.values()) if len(patterns) == 1 else []
    return [part.get("additionalProperties")]


def for_part(schema: Any, refusals: Sequence[str] = (), lenient: bool = False) -> Any:
    """The schema without what only the whole document has to hold.

    A required quote may be null if one of `refusals`, the messages of `nothing_to_quote` errors,
    names it. An object that can be left out causes no such error, and would vanish with its other
    facts. So with `lenient`, a quote in such an object may be null too, unless any word would do.

    A list may be shorter than its `minItems`. Without `lenient`, a part that has a match for the
    pattern of such a list's quote must give one item. The items of a list stay as they are.
    """
    root, seen = copy.deepcopy(schema), set[tuple[int, bool]]()
    said = "".join(refusals).replace(" could quote", ", ")
    named = {id(each) for pointer, each in subschemas(root) if f"#{pointer}, " in said}

    def loosen(value: Any, is_required: bool, is_avoidable: bool) -> None:
        parts = list(parts_of(root, value, EVERY_BRANCH))
        may_lack = lenient and is_required and is_avoidable and _is_selective(parts)
        if any(each.get(QUOTE) and (may_lack or id(each) in named) for each in parts):
            value["nullable"] = True
        walk(value, is_avoidable or not is_required)

    def walk(value: Any, is_avoidable: bool) -> None:
        required = Outline(root, [value]).required
        for part in parts_of(root, value):
            if (id(part), is_avoidable) in seen:
                continue
            seen.add((id(part), is_avoidable))
            has_minimum = bool(part.get("minItems")) and not _tuple_of(part)
            for keyword in () if _tuple_of(part) else _OF_THE_WHOLE:
                part.pop(keyword, None)
            if has_minimum and not lenient:
                quotes = _item_quotes(root, part)
                if any("pattern" in each for each in quotes) and named.isdisjoint(map(id, quotes)):
                    part["minItems"] = 1
            for inner, is_required in _members(part, required):
                loosen(inner, is_required, is_avoidable)
            for branch in (branch for union in _UNIONS for branch in branches_of(part, union)):
                walk(branch, True)

    loosen(root, True, False)
    return root


def for_no_text(schema: Any) -> Any:
    """A schema that gets the same notes in the prompt, but can do without a source."""
    return schema | {"nullable": True} if isinstance(schema, dict) else schema


def _members(part: Json, required: set[str]) -> Iterator[tuple[Any, bool]]:
    yield from ((inner, name in required) for name, inner in properties_of(part).items())
    yield from ((inner, True) for inner in _tuple_of(part))


def _item_quotes(root: Any, part: Json) -> list[Json]:
    item = list(parts_of(root, part.get("items"), EVERY_BRANCH))
    members = (member for each in item for member in properties_of(each).values())
    parts = [*item, *(each for member in members for each in parts_of(root, member, EVERY_BRANCH))]
    return [each for each in parts if each.get(QUOTE)]


def _is_selective(parts: Sequence[Json]) -> bool:
    """Whether a text may have nothing that this quote could be."""
    return any(
        part.keys() & {"pattern", "format", "enum", "const"}
        or part.get("type") in ("number", "integer")
        for part in parts
    )
