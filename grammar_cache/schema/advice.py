"""Warnings for a schema's author: what is allowed, but is unlikely to do what they want."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypedDict

from endstop.grammar_cache.schema.dialect import QUOTE, parse_json, subschemas
from endstop.grammar_cache.schema.document import KEYWORDS, REFERENCES, TYPES, Origin
from endstop.grammar_cache.schema.formats import FORMATS
from endstop.grammar_cache.schema.pydantic_bounds import LIMIT_KEYWORDS
from endstop.grammar_cache.schema.pydantic_types import ambiguity, is_pydantics

MAY_REFUSE = "class_may_refuse"

_ANYTHING = "No keyword here limits a value, so any JSON is valid."
_PROPERTIES = 'List an object\'s keys as in {"properties": {"name": {"type": "string"}}}.'
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$comment"),
    *("$defs", "definitions", "title", "description", "default", "example", "examples"),
    *("deprecated", "readOnly", "writeOnly", "discriminator", "enumNames"),
}
_SPELLINGS = {name.lower(): name for name in (*KEYWORDS, *_ANNOTATIONS)} | {
    "min": "minimum",
    "max": "maximum",
    "regex": "pattern",
}
_STRING_BOUNDS = {"maxLength", "enum", "const", "pattern", QUOTE, *REFERENCES}
_LIST_BOUNDS = {"maxItems", "enum", "const", *REFERENCES}


class Advice(TypedDict):
    code: str
    pointer: str
    message: str


def advice(
    text: str, enforced: Mapping[Origin, str], unsatisfiable: Iterable[str]
) -> Iterator[Advice]:
    """`enforced` says how each keyword in use is enforced. `unsatisfiable` has pointers."""
    in_use = {origin.pointer for origin in enforced}
    found = dict(subschemas(root := parse_json(text)))
    by_pydantic = is_pydantics(root, found.values())
    if all(how == "annotation" for how in enforced.values()):
        yield Advice(code="allows_anything", pointer="", message=f"{_ANYTHING} {_PROPERTIES}")
    for pointer, schema in found.items():
        if pointer in in_use:
            given = {keyword: value for keyword, value in schema.items() if value is not None}
            ignored = [k for k in given if enforced.get(Origin(pointer, k)) in ("annotation", None)]
            warnings = [*_ignored_keywords(given, ignored), *_unbounded_values(given)]
            # The root has had its warning if nothing in it is enforced.
            if pointer or len(ignored) < len(given):
                warnings += _misplaced_properties(given, ignored)
            if not by_pydantic:
                warnings += _required_time_zones(given)
            elif message := ambiguity(given):
                warnings.append((MAY_REFUSE, message))
            for code, message in warnings:
                yield Advice(code=code, pointer=pointer, message=message)
    for pointer in unsatisfiable:
        message = "No value satisfies this, so a reply always leaves it out."
        yield Advice(code="unsatisfiable_property", pointer=pointer, message=message)


def _ignored_keywords(schema: dict[str, Any], ignored: list[str]) -> Iterator[tuple[str, str]]:
    for keyword in ignored:
        if keyword in LIMIT_KEYWORDS:
            yield (
                "ignored_keyword",
                f"`{keyword}` is enforced only on a number, a date or a local time.",
            )
        elif keyword == "contentSchema":
            yield "ignored_keyword", "`contentSchema` isn't enforced, so any string is valid."
        elif keyword in KEYWORDS and "$ref" in schema:
            yield "ignored_keyword", f"Up to draft 7, `{keyword}` has no effect beside `$ref`."
        elif keyword == "required" and schema[keyword] is True:
            yield "ignored_keyword", "`required: true` has no effect. List the key in its object's."
        elif keyword == "format":
            near = difflib.get_close_matches(str(schema[keyword]), FORMATS, 1, 0.65)
            guess = f" Did you mean `{near[0]}`?" if near else ""
            yield "ignored_keyword", f"The format `{schema[keyword]}` isn't enforced.{guess}"
        elif keyword not in KEYWORDS and keyword not in _ANNOTATIONS:
            known = [QUOTE] if keyword[:2] == "x-" else _SPELLINGS
            for meant in difflib.get_close_matches(keyword.lower(), known, 1, 0.75):
                message = f"`{keyword}` is not a keyword. Did you mean `{_SPELLINGS[meant]}`?"
                yield "misspelt_keyword", message


def _unbounded_values(schema: dict[str, Any]) -> Iterator[tuple[str, str]]:
    kind, form = schema.get("type"), str(schema.get("format"))
    kinds = kind if isinstance(kind, list) else [kind]
    if "string" in kinds and _STRING_BOUNDS.isdisjoint(schema) and form not in FORMATS:
        yield "unbounded_string", "A string with no `maxLength` can run on until `max_tokens`."
    closed = schema.get("items") is False or schema.get("additionalItems") is False
    if "array" in kinds and _LIST_BOUNDS.isdisjoint(schema) and not closed:
        yield "unbounded_list", "A list with no `maxItems` can run on until `max_tokens`."


def _misplaced_properties(schema: dict[str, Any], ignored: list[str]) -> Iterator[tuple[str, str]]:
    """An author may write an object's keys as if they were keywords."""
    if "properties" not in schema and (
        len(ignored) == len(schema) or schema.get("type") == "object"
    ):
        for key in ignored:
            value = schema[key]
            is_type = (value.get("type") if isinstance(value, dict) else value) in TYPES
            if is_type and key not in KEYWORDS and key not in _ANNOTATIONS and key[:2] != "x-":
                yield (
                    "allows_anything",
                    f"`{key}` is not a keyword, so it limits nothing. {_PROPERTIES}",
                )


def _required_time_zones(schema: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if (form := schema.get("format")) in ("date-time", "time") and schema.get(QUOTE) is not True:
        yield (
            "invented_time_zone",
            f"The format `{form}` requires a time zone, even if the text gives none. Use "
            f"`iso-{form}`, where the zone is optional, or `{form}-local`, which has none.",
        )
