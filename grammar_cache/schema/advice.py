"""Warnings for a schema's author: what is allowed, but is unlikely to do what they want."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any, TypedDict

from endstop.grammar_cache.schema.dialect import QUOTE, parse_json, subschemas
from endstop.grammar_cache.schema.document import KEYWORDS, REFERENCES, Origin
from endstop.grammar_cache.schema.formats import FORMATS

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


def advice(text: str, enforced: Mapping[Origin, str]) -> Iterator[Advice]:
    """`enforced` says how each keyword in use is enforced."""
    in_use = {origin.pointer for origin in enforced}
    for pointer, schema in subschemas(parse_json(text)):
        if pointer in in_use:
            given = {keyword: value for keyword, value in schema.items() if value is not None}
            inert = [k for k in given if enforced.get(Origin(pointer, k)) in ("annotation", None)]
            for code, message in (*_on_inert(given, inert), *_on_values(given)):
                yield Advice(code=code, pointer=pointer, message=message)


def _on_inert(schema: dict[str, Any], inert: list[str]) -> Iterator[tuple[str, str]]:
    for keyword in inert:
        if keyword == "description":
            yield (
                "unseen_description",
                "The model doesn't see a schema's descriptions. Set `show_schema`, or put them "
                "in the prompt.",
            )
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


def _on_values(schema: dict[str, Any]) -> Iterator[tuple[str, str]]:
    kind, form = schema.get("type"), str(schema.get("format"))
    kinds = kind if isinstance(kind, list) else [kind]
    if "string" in kinds and _STRING_BOUNDS.isdisjoint(schema) and form not in FORMATS:
        yield "unbounded_string", "A string with no `maxLength` can run on until `max_tokens`."
    closed = schema.get("items") is False or schema.get("additionalItems") is False
    if "array" in kinds and _LIST_BOUNDS.isdisjoint(schema) and not closed:
        yield "unbounded_list", "A list with no `maxItems` can run on until `max_tokens`."
    if form in ("date-time", "time"):
        yield (
            "invented_time_zone",
            f"The format `{form}` needs a time zone, so the model invents one if the text has "
            "none. For a local time, use a `pattern`.",
        )
