"""Normalises a schema, so that the grammar and the final check interpret it in the same way.

Real schemas mix drafts, so a keyword of any draft is enforced under every other, unless that would
allow what the declared draft forbids.
"""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, Self

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.schema.discriminators import read_discriminator
from endstop.grammar_cache.schema.implied import IMPLIED, branches_of
from endstop.grammar_cache.schema.pydantic import bounds, field_types

DRAFTS = {
    "draft-03": "http://json-schema.org/draft-04/schema",  # `_normalise` rewrites it as draft 4.
    "draft-04": "http://json-schema.org/draft-04/schema",
    "draft-06": "http://json-schema.org/draft-06/schema",
    "draft-07": "http://json-schema.org/draft-07/schema",
    "2019-09": "https://json-schema.org/draft/2019-09/schema",
    "2020-12": "https://json-schema.org/draft/2020-12/schema",
}
"""The URI by which `jsonschema` and `referencing` know each draft."""
QUOTE = "x-quote"

_DATA = {"const", "default", "enum", "example", "examples", "dependentRequired"}
_DATA |= {"discriminator", IMPLIED}
_MAPS_OF_SCHEMAS = {
    *("properties", "patternProperties", "dependencies", "dependentSchemas"),
    *("$defs", "definitions"),
}
_NULL_MEANS_SOMETHING = {"const", "default", "type"}


class Number(Decimal):
    """A JSON number that has a point or an exponent, read exactly."""

    def __repr__(self) -> str:
        return str(self)


class Double(Number):
    """A number rounded to a double, as most programs read it."""

    exact: Decimal

    def __new__(cls, text: str) -> Self:
        if math.isinf(value := float(text)):
            raise ValueError(f"most programs would read the number {text[:40]} as infinity")
        rounded = super().__new__(cls, repr(value))
        rounded.exact = Decimal(text)
        return rounded


def applicable(subschema: dict[str, Any], draft: str) -> dict[str, Any]:
    """The keywords that apply. Up to draft 7, the siblings of `$ref` are annotations."""
    if "$ref" in subschema and draft.startswith("draft-"):
        kept = ("$ref", "nullable", QUOTE, IMPLIED)
        return {key: subschema[key] for key in kept if key in subschema}
    return subschema


def read_schema(text: str) -> tuple[dict[str, Any] | bool, str]:
    """The normalised schema, and the name of the draft to interpret it by."""
    try:
        root = parse_json(text)
    except ValueError as error:
        raise BadRequest(f"The schema isn't valid JSON: {error}.") from None
    if not isinstance(root, dict | bool):
        raise BadRequest("A schema must be a JSON object or a boolean.")
    uri = str(root.get("$schema")) if isinstance(root, dict) else ""
    declared = next((name for name in DRAFTS if name in uri), "2020-12")
    found = [each for _, each in subschemas(root)]
    for subschema in found:
        _normalise(subschema, declared)
    by_pydantic = field_types.is_from_pydantic(root, found)
    for subschema in found:
        read_discriminator(root, subschema)
        if by_pydantic:
            field_types.read_types(subschema)
        bounds.read_bounds(subschema)
        bounds.read_keys(root, subschema)
        if subschema.get(QUOTE) is True:
            _make_zone_optional(subschema)
    # Draft 2020-12 doesn't allow a tuple to be written as `"items": [...]`.
    older = any(isinstance(subschema.get("items"), list) for subschema in found)
    return root, "2019-09" if older and declared == "2020-12" else declared


def subschemas(value: Any, pointer: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object that may be a schema, with its pointer. A `$ref` can point under any keyword."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from subschemas(item, f"{pointer}/{index}")
    elif isinstance(value, dict):
        yield pointer, value
        for keyword, inner in value.items():
            here = f"{pointer}/{pointer_step(keyword)}"
            if keyword in _MAPS_OF_SCHEMAS and isinstance(inner, dict):
                for name, item in inner.items():
                    yield from subschemas(item, f"{here}/{pointer_step(name)}")
            elif keyword not in _DATA and isinstance(inner, dict | list):
                yield from subschemas(inner, here)


def _make_zone_optional(quoted: dict[str, Any]) -> None:
    """A quoted time has a zone only if its source gives one."""
    for branch in (quoted, *branches_of(quoted, "anyOf"), *branches_of(quoted, "oneOf")):
        if branch.get("format") in ("date-time", "time"):
            branch["format"] = f"iso-{branch['format']}"


def _normalise(schema: dict[str, Any], draft: str) -> None:
    schema.pop(IMPLIED, None)
    for keyword in [k for k, v in schema.items() if v is None and k not in _NULL_MEANS_SOMETHING]:
        del schema[keyword]
    if schema.get("properties") == []:
        schema["properties"] = {}
    # Draft 3's `"required": true` lingers in later schemas, where it means nothing.
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    if draft == "draft-03":
        _normalise_draft_3(schema)
    if isinstance(schema.get("items"), list) or ("items" in schema and draft != "2020-12"):
        schema.pop("prefixItems", None)
    if schema.get("minContains") == 0 and draft.startswith("draft-"):
        del schema["minContains"]


def _normalise_draft_3(schema: dict[str, Any]) -> None:
    if isinstance(properties := schema.get("properties"), dict):
        flags = {k: v.get("required") for k, v in properties.items() if isinstance(v, dict)}
        schema.setdefault("required", [name for name, flag in flags.items() if flag is True])
    if "divisibleBy" in schema:
        schema.setdefault("multipleOf", schema["divisibleBy"])
    if bases := schema.get("extends"):
        schema.setdefault("allOf", bases if isinstance(bases, list) else [bases])


def parse_json(text: str) -> Any:
    """Parse JSON, reading fractions as exact decimals."""
    return json.loads(text, parse_float=_number, parse_constant=_number)


def _number(text: str) -> Number:
    value = Number(text)
    if not value.is_finite() or abs(value.adjusted()) > 400:
        raise ValueError(f"the number {text[:40]} is out of range: its exponent may be at most 400")
    return value


def pointer_step(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")
