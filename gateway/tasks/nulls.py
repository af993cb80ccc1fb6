"""A fitted model leaves out the keys whose values are null, and the gateway puts them back.

Replies are shorter that way, and a small model decides more easily which keys to write than which
values are absent. Only the root object's keys are left out.
"""

import json
from collections.abc import Iterable
from typing import Any

from endstop.grammar_cache.schema.dialect import subschemas

_PLAIN_OBJECT = {
    *("type", "properties", "required", "additionalProperties", "$defs", "definitions"),
    *("$schema", "$id", "$comment", "title", "description", "examples", "default"),
}
"""With only these keywords, adding a null to a valid object can't make it invalid."""
_UNREAD = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "oneOf", "not", "if", "const"}
"""A field with one of these keywords may refuse null, so the model writes its null itself."""


def omissible_keys(schema: Any) -> list[str]:
    if not (isinstance(schema, dict) and schema.keys() <= _PLAIN_OBJECT):
        return []
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)) or _is_recursive(schema):
        return []
    return [key for key, field in properties.items() if _allows_null(field)]


def with_optional(schema: Any, keys: list[str]) -> Any:
    """The schema that the model writes under."""
    if not keys:
        return schema
    omissible = set(keys)
    required = [key for key in schema.get("required", []) if str(key) not in omissible]
    return schema | {"required": required}


def null_members(keys: Iterable[str], is_empty: bool) -> str:
    """The text that goes before an object's closing brace."""
    members = "".join(f", {json.dumps(key, ensure_ascii=False)}: null" for key in keys)
    return members.removeprefix(", ") if is_empty else members


def _is_recursive(schema: dict[str, Any]) -> bool:
    """Whether an inner object may be held to the root's `required`."""
    return any(
        "$dynamicRef" in each
        or "$recursiveRef" in each
        or not str(each.get("$ref", "#/")).startswith("#/")
        for _, each in subschemas(schema)
    )


def _allows_null(field: Any) -> bool:
    if not isinstance(field, dict) or field.keys() & _UNREAD:
        return False
    types, members, branches = field.get("type", "null"), field.get("enum"), field.get("anyOf")
    return (
        "null" in (types if isinstance(types, list) else [types])
        and (members is None or (isinstance(members, list) and None in members))
        and (branches is None or (isinstance(branches, list) and any(map(_allows_null, branches))))
    )
