"""What a model can't learn from the masks, in plain words: descriptions, forms and members."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from endstop.grammar_cache.schema.dialect import QUOTE, subschemas
from endstop.grammar_cache.schema.pydantic_types import is_pydantics

_ZONE = ", then Z or an offset"
_DATE_FORMS = {
    "date": "YYYY-MM-DD",
    **dict.fromkeys(("iso-date-time", "date-time-local"), "YYYY-MM-DDTHH:MM:SS"),
    "date-time": "YYYY-MM-DDTHH:MM:SS" + _ZONE,
}
_FORMS = {
    **dict.fromkeys(("iso-time", "time-local"), "24-hour HH:MM:SS"),
    "time": "24-hour HH:MM:SS" + _ZONE,
    "duration": "an ISO 8601 duration",
    "email": "an email address",
    "hostname": "a host name",
    "ipv4": "an IPv4 address",
    "ipv6": "an IPv6 address",
    "uri": "a URL, with its scheme",
    "uuid": "a UUID",
}
_LONGEST_PATTERN = 80
"""A longer one was written by a library, and tells a model nothing."""
_MOST_MEMBERS = 256
_MOST_WORK = 20_000
"""Subschemas, members and lines of description. References can multiply them without end."""
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "then", "else", "items", "prefixItems")


@dataclass
class FieldFacts:
    """All that the schema says of the values at one path. A list shares its items' path."""

    path: str
    descriptions: dict[str, None] = field(default_factory=dict)
    formats: dict[str, None] = field(default_factory=dict)
    patterns: dict[str, None] = field(default_factory=dict)
    members: dict[str, None] = field(default_factory=dict)
    types: set[str] = field(default_factory=set)
    """The JSON types that the field may have apart from its `enum` or `const`."""

    def add(self, schema: dict[str, Any], zone_is_optional: bool) -> int:
        """Returns the work that it took."""
        description, form, pattern = map(schema.get, ("description", "format", "pattern"))
        members = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(description, str) and description.strip():
            text = " ".join(description.split())
            is_label = isinstance(members, list) and len(members) == 1 and "const" in schema
            self.descriptions[f"{_plain(schema['const'])}: {text}" if is_label else text] = None
        if form in ("time", "date-time") and (zone_is_optional or schema.get(QUOTE)):
            form = f"iso-{form}"
        if isinstance(form, str) and (form in _FORMS or form in _DATE_FORMS):
            self.formats[form] = None
        elif isinstance(pattern, str) and len(pattern) <= _LONGEST_PATTERN:
            self.patterns[pattern] = None
        if isinstance(members, list):
            del members[_MOST_MEMBERS + 2 :]  # That is still too many to list.
            self.members |= {_plain(each): None for each in members if each is not None}
        else:
            types = schema.get("type")
            self.types.update(map(str, types if isinstance(types, list) else [types]))
        return 1 + len(str((description, members, schema.get("type")))) // 32

    def note(self, known: str) -> str:
        """The field's note, less what `known`, the caller's own instructions, already says."""
        said = [_sentence(each) for each in self.descriptions if each not in known]
        said += self._form(_FORMS)
        # Pydantic's Decimal is a number, or a string with a pattern for one.
        if "number" not in self.types and (new := [p for p in self.patterns if p not in known]):
            said.append(f"It matches {' or '.join(new)}")
        members = self.members
        if 1 < len(members) <= _MOST_MEMBERS and not all(each in known for each in members):
            lead = "Such as" if self.types & {"string", "number", "integer"} else "One of"
            said.append(f"{lead}: {', '.join(members)}.")
        return self._line(said)

    @property
    def date_form(self) -> str:
        """The note on how to write a date, which goes apart from the rest."""
        return self._line(self._form(_DATE_FORMS))

    def _form(self, words: dict[str, str]) -> list[str]:
        forms = [words[each] for each in self.formats if each in words]
        return [f"Write it as {' or '.join(forms)}."] if forms else []

    def _line(self, said: list[str]) -> str:
        return f"{self.path}: {' '.join(said)}" if said and self.path else " ".join(said)


def fields_of(schema: str) -> tuple[FieldFacts, ...]:
    """A schema's fields. Any JSON is accepted, since the compiler refuses a wrong schema."""
    try:
        return _remembered(schema) if len(schema) <= 16_384 else _fields_of(schema)
    except RecursionError:
        return ()


def _fields_of(schema: str) -> tuple[FieldFacts, ...]:
    root, fields = json.loads(schema), dict[str, FieldFacts]()
    # The compiler's own reading of a schema can take any amount of time, so it isn't used here.
    zone_is_optional = is_pydantics(root, (each for _, each in subschemas(root)))
    waiting: list[tuple[str, Any, frozenset[str]]] = [("", root, frozenset())]
    work = 0
    while waiting and work < _MOST_WORK:
        path, subschema, followed = waiting.pop()
        if isinstance(subschema, dict):
            inner = list(_inner(root, path, subschema, followed))
            waiting += reversed(inner)
            facts = fields.setdefault(path, FieldFacts(path))
            work += len(inner) + facts.add(subschema, zone_is_optional)
    return tuple(fields.values())


_remembered = lru_cache(maxsize=256)(_fields_of)


def _inner(
    root: Any, path: str, schema: dict[str, Any], followed: frozenset[str]
) -> Iterator[tuple[str, Any, frozenset[str]]]:
    """`followed` has the references that led here, so that recursion ends."""
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference.startswith("#/") and reference not in followed:
        yield path, _resolve(root, reference), followed | {reference}
    for keyword in _SAME_VALUE:
        if inner := schema.get(keyword):
            for each in inner if isinstance(inner, list) else [inner]:
                yield path, each, followed
    named = dict(given) if isinstance(given := schema.get("properties"), dict) else {}
    for name, keyword in (("(key)", "propertyNames"), ("(value)", "additionalProperties")):
        if isinstance(schema.get(keyword), dict):
            named.setdefault(name, schema[keyword])
    for name, inner in named.items():
        yield (f"{path}.{name}" if path else name)[-200:], inner, followed


def _resolve(root: Any, reference: str) -> Any:
    for step in unquote(reference).split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(root, list):
            root = {str(index): each for index, each in enumerate(root)}
        root = root.get(step) if isinstance(root, dict) else None
    return root


def _plain(member: Any) -> str:
    is_plain = isinstance(member, str) and member.isprintable() and member and "," not in member
    return member if is_plain else json.dumps(member, ensure_ascii=False)


def _sentence(text: str) -> str:
    return text if text[-1] in ".?!。" else text + "."
