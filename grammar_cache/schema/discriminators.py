"""OpenAPI's `discriminator`: a required property, whose value (the tag) picks a union's branch."""

import re
from collections import defaultdict
from typing import Any

from endstop.grammar_cache.schema.implied import Json, branches_of, imply, parts_of, properties_of

_UNIONS = ("oneOf", "anyOf")
_LITERALS = {"true": True, "false": False, "null": None}
_LITERALS |= {"True": True, "False": False, "None": None}  # Pydantic up to 2.12 writes these.
_INTEGER = re.compile(r"-?\d{1,100}")


def read_discriminator(root: Any, schema: Json) -> None:
    given = schema.get("discriminator")
    # Swagger 2 gives only the property's name.
    fields: Json = given if isinstance(given, dict) else {"propertyName": given}
    if not isinstance(name := fields.get("propertyName"), str):
        return
    imply(schema, "discriminator", {"required": [name]})
    mapping = fields["mapping"] if isinstance(fields.get("mapping"), dict) else {}
    tags_of: dict[str, list[Any]] = defaultdict(list)
    for tag, target in mapping.items():
        if isinstance(target, str):
            tags_of[_last_step(target)] += _tag_values(tag)
    for branch in (branch for union in _UNIONS for branch in branches_of(schema, union)):
        # An inline branch has no name, so only its own schema can limit the tag.
        if isinstance(reference := branch.get("$ref"), str):
            own = _last_step(reference)
            tags = tags_of[own] or ([] if _states_tags(root, branch, name) else [own])
            if tags:
                imply(branch, "discriminator", {"properties": {name: {"enum": tags}}})


def _last_step(reference: str) -> str:
    """A mapping may give a schema's bare name or an outdated path, so only names are compared."""
    return reference.rpartition("/")[2]


def _tag_values(tag: str) -> list[Any]:
    """A mapping's keys are strings, whatever the property's type."""
    if tag in _LITERALS:
        return [tag, _LITERALS[tag]]
    return [tag, int(tag)] if _INTEGER.fullmatch(tag) else [tag]


def _states_tags(root: Any, branch: Json, name: str) -> bool:
    """Whether the branch limits its own tag. If it doesn't, its tag is the schema's name."""
    every = ("allOf", *_UNIONS)
    parts = list(parts_of(root, branch, every))
    tags = (tag for part in parts for tag in parts_of(root, properties_of(part).get(name), every))
    is_union = any(
        branches_of(part, union) for part in parts if "discriminator" in part for union in _UNIONS
    )
    return is_union or any(
        tag.keys() & {"const", "enum", "pattern"} or tag.get("type", "string") != "string"
        for tag in tags
    )
