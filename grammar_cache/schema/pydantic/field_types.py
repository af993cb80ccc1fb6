"""Recognises a schema that Pydantic wrote, where some keywords mean other limits than usual."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from endstop.grammar_cache.schema.implied import Json, branches_of, imply, properties_of
from endstop.grammar_cache.schema.pydantic.bounds import LIMIT_KEYWORDS, NUMERAL, NUMERIC

HTTP_URL_LENGTH = 2083
"""Only this `maxLength` tells an `HttpUrl` from any other URL."""


def is_from_pydantic(root: Any, schemas: Iterable[Json]) -> bool:
    """Pydantic omits `$schema`, and titles each field but a `$ref`, by default with its name."""
    fields = [pair for schema in schemas for pair in properties_of(schema).items()]
    return (
        isinstance(root, dict)
        and "$schema" not in root
        and all(isinstance(field, dict) and _is_titled(field) for _, field in fields)
        and any(field.get("title") == n.title().replace("_", " ").strip() for n, field in fields)
    )


def _is_titled(field: Json) -> bool:
    branches = (field, *branches_of(field, "anyOf"), *branches_of(field, "allOf"))
    return "title" in field or any("$ref" in branch for branch in branches)


def _evident_decimal(schema: Json) -> Json | None:
    """The string branch of a union, if the union is evidently a `Decimal` and not `float | str`.

    Pydantic writes a Decimal's bounds as floats even when they are whole, and its default as text.
    """
    branches = [branch for branch in branches_of(schema, "anyOf") if branch != {"type": "null"}]
    if [branch.get("type") for branch in branches] != ["number", "string"] or len(branches[1]) > 1:
        return None
    bounds = [branches[0][keyword] for keyword in NUMERIC.values() if keyword in branches[0]]
    has_floats = bounds and all(isinstance(bound, Decimal) for bound in bounds)
    has_text_default = isinstance(text := schema.get("default"), str) and NUMERAL.fullmatch(text)
    return branches[1] if has_floats or has_text_default else None


def read_types(schema: Json) -> None:
    if string := _evident_decimal(schema):
        string["format"] = "decimal"
    match schema.get("format"):
        case "date-time" | "time" as name:
            schema["format"] = f"iso-{name}"
        case "duration":
            schema["format"] = "timedelta"
        case "uri":
            is_http = schema.get("maxLength") == HTTP_URL_LENGTH
            schema["format"] = "whatwg-http-url" if is_http else "whatwg-url"
        case "binary" if "maxLength" in schema:
            imply(schema, "format", {"pattern": r"^[\x00-\x7f]*$"})  # The length is in bytes.
    # After a validator, Pydantic writes a container's size as `minLength` and `maxLength`.
    for end in ("min", "max"):
        if (count := schema.get(f"{end}Length")) is not None and schema.get("type") != "string":
            imply(schema, f"{end}Length", {f"{end}Items": count, f"{end}Properties": count})
    patterns = schema.get("patternProperties")
    if isinstance(patterns, dict) and len(patterns) == 1 and "properties" not in schema:
        imply(schema, "patternProperties", {"propertyNames": {"pattern": next(iter(patterns))}})


def ambiguity(schema: Json) -> str | None:
    """A warning, if Pydantic writes this same schema for types that accept different values."""
    form, has_pattern = schema.get("format"), "pattern" in schema
    branches = branches_of(schema, "anyOf")
    has_number = any(branch.get("type") == "number" for branch in branches)
    is_decimal = _evident_decimal(schema) or schema.keys() & LIMIT_KEYWORDS
    if has_number and {"type": "string"} in branches and not is_decimal:
        allows, kind = "any string", "a `Decimal`"
    elif form in ("date-time", "time") and not has_pattern:
        allows, kind = "a time with or without a zone", "bounded, or must be aware or naive"
    elif form == "uri" and not has_pattern and schema.get("maxLength") != HTTP_URL_LENGTH:
        allows, kind = "any scheme", "a URL type that limits its schemes"
    elif "additionalProperties" in schema and not schema.keys() & {"properties", "propertyNames"}:
        allows, kind = "any key", "a dict whose keys aren't `str`"
    else:
        return None
    return (
        f"Pydantic's schema allows {allows} here. If the field is {kind}, its class may refuse a "
        "reply. Make the schema with `model_json_schema(schema_generator=endstop.FullSchema)`."
    )
