"""What a schema says of a document's keys. It shares no code with the grammars that it judges."""

import contextlib
from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, validators


class KeyRules:
    """A key is listed if a subschema that applies to its object names or describes it.

    As for `unevaluatedProperties`, a branch that the object doesn't satisfy doesn't apply.
    """

    def __init__(self, schema: Any) -> None:
        self._root = schema
        self._validator = validators.validator_for(schema, Draft202012Validator)(schema)

    def has_unlisted_key(self, value: Any, schemas: list[Any] | None = None) -> bool:
        parts = self._applying([self._root] if schemas is None else schemas, value)
        if isinstance(value, dict) and not all(_lists(parts, key) for key in value):
            return True
        return any(
            self.has_unlisted_key(value[step], inner) for step, inner in _inside(parts, value)
        )

    def optional_keys_last(self, value: Any, schemas: list[Any] | None = None) -> Any:
        """The value with each object's optional keys moved to its end, in reverse."""
        parts = self._applying([self._root] if schemas is None else schemas, value)
        moved = {
            at: self.optional_keys_last(value[at], inner) for at, inner in _inside(parts, value)
        }
        if isinstance(value, dict):
            required = [key for key in value if any(key in _required(part) for part in parts)]
            optional = [key for key in reversed(value) if key not in required]
            return {key: moved[key] for key in required + optional}
        return list(moved.values()) if isinstance(value, list) else value

    def _applying(self, schemas: list[Any], value: Any) -> list[dict[str, Any]]:
        found: dict[int, dict[str, Any]] = {}
        stack = list(schemas)
        while stack:
            if isinstance(part := stack.pop(), dict) and id(part) not in found:
                found[id(part)] = part
                stack += self._branches(part, value)
                with contextlib.suppress(KeyError, TypeError, ValueError):
                    stack.append(self._target(part["$ref"]))
        return list(found.values())

    def _branches(self, part: dict[str, Any], value: Any) -> Iterator[Any]:
        def holds(schema: Any) -> bool:
            return self._validator.evolve(schema=schema).is_valid(value)

        yield from part.get("allOf", ())
        yield from filter(holds, [*part.get("anyOf", ()), *part.get("oneOf", ())])
        if "if" in part:
            yield part.get("then" if holds(part["if"]) else "else")
        dependent = part.get("dependencies", {}) | part.get("dependentSchemas", {})
        yield from (dependent[key] for key in dependent if isinstance(value, dict) and key in value)

    def _target(self, reference: str) -> Any:
        target = self._root
        for step in reference.partition("#")[2].split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            target = target[int(step) if isinstance(target, list) else step]
        return target


def _required(part: dict[str, Any]) -> list[str]:
    return names if isinstance(names := part.get("required"), list) else []


def _lists(parts: list[dict[str, Any]], key: str) -> bool:
    is_free_form = not any(part.get("properties") for part in parts)
    return is_free_form or any(key in _required(part) or _of_key(part, key) for part in parts)


def _of_key(part: dict[str, Any], key: str) -> list[Any]:
    patterns = (part.get("patternProperties") or {}).items()
    found = [schema for pattern, schema in patterns if regex.search(pattern, key)]
    found += [part["properties"][key]] if key in (part.get("properties") or ()) else []
    others = part.get("additionalProperties")
    return found or ([] if others in (None, False) else [others])


def _of_item(part: dict[str, Any], index: int) -> list[Any]:
    prefix, rest = part.get("prefixItems") or [], part.get("items")
    if isinstance(rest, list):
        prefix, rest = rest, part.get("additionalItems")
    return [prefix[index] if index < len(prefix) else rest, part.get("contains")]


def _inside(parts: list[dict[str, Any]], value: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each key or index of the value, with the subschemas for it."""
    if isinstance(value, dict):
        yield from ((key, [s for p in parts for s in _of_key(p, key)]) for key in value)
    elif isinstance(value, list):
        yield from ((i, [s for p in parts for s in _of_item(p, i)]) for i in range(len(value)))
