"""Enforces a non-standard keyword, by attaching the standard schema that it implies."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Json = dict[str, Any]

IMPLIED = "x-endstop-implied"
"""An internal keyword, which maps each non-standard keyword to the schema that it implies."""


def imply(schema: Json, keyword: str, implied: Json) -> None:
    known = schema.setdefault(IMPLIED, {})
    known[keyword] = {"allOf": [known[keyword], implied]} if keyword in known else implied


def parts_of(root: Any, schema: Any, keywords: tuple[str, ...] = ("allOf",)) -> Iterator[Json]:
    """The schema, and those that it brings in by a local `$ref` or by one of the keywords."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(part := pending.pop(), dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending.append(_target(root, part.get("$ref")))
            pending += (each for keyword in keywords for each in branches_of(part, keyword))


def branches_of(schema: Json, keyword: str) -> list[Json]:
    """The subschemas of a keyword such as `anyOf`, whose value may still be malformed."""
    value = schema.get(keyword)
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def properties_of(schema: Json) -> Json:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def _target(root: Any, reference: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#")):
        return None
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        root = root.get(name) if isinstance(root, dict) else None
    return root
