"""Finds a document's values that are members of an enum, with the members allowed in each place.

A member is allowed if some branch of the schema has it there, and fits what was written before it.
"""

import functools
import json
from collections.abc import Iterator, Set
from contextlib import suppress
from typing import Any

from endstop.grammar_cache.schema import forms
from endstop.grammar_cache.schema.dialect import parse_json, pointer_step
from endstop.grammar_cache.schema.document import REFERENCES, Document, Subschema
from endstop.grammar_cache.schema.forms import Arrays, Form, Node, Objects, Values, canonical_json
from endstop.grammar_cache.schema.walk import Walk

MOST_ENUM_VALUES = 256

Members = dict[str, tuple[str, ...]]
"""Each member's usual JSON texts, by its key in a report. The first text is the canonical one."""


def find_enums(schema: str, document: str, narrow: bool, most: int) -> dict[str, Members]:
    """The members for the first `MOST_ENUM_VALUES` such values, by their JSON pointers.

    An enum of more than `most` members is passed over. `narrow` is as in `Walk.cases`.
    """
    reader = _Reader(*_walk(schema), narrow, most)
    # A document that was cut off has had no check, so it may be too deep, or its numbers too large.
    with suppress(RecursionError, ValueError):
        reader.read_root(parse_json(document))
    return reader.found


@functools.lru_cache(maxsize=16)
def _walk(schema: str) -> tuple[Document, Walk]:
    return (document := Document(schema)), Walk(document)


class _Reader:
    def __init__(self, schema: Document, walk: Walk, narrow: bool, most: int) -> None:
        self.found: dict[str, Members] = {}
        self._schema, self._walk, self._narrow, self._most = schema, walk, narrow, most
        self._forms = functools.cache(self._possible_forms)
        self._members = functools.cache(self._find_members)

    def read_root(self, value: Any) -> None:
        self._read(value, "", [self._walk.root()])

    def _read(
        self, value: Any, pointer: str, given: list[Node], taken: Set[str] = frozenset()
    ) -> set[Node]:
        """Returns the nodes that allow the value. `taken` has the earlier items of a set."""
        nodes = tuple(dict.fromkeys(given))
        if not any(nodes) or len(self.found) == MOST_ENUM_VALUES:
            return set(nodes)
        if isinstance(value, dict):
            return self._read_object(value, pointer, nodes)
        if isinstance(value, list):
            return self._read_array(value, pointer, nodes)
        members = self._members(nodes)
        if left := {key: texts for key, texts in members.items() if texts[0] not in taken}:
            self.found[pointer] = left
        if len(nodes) == 1:
            return set(nodes)
        own = Values(frozenset({canonical_json(value)}))
        return {node for node in nodes if any(forms.allowed(own, f) for f in self._forms(node))}

    def _read_object(
        self, value: dict[str, Any], pointer: str, nodes: tuple[Node, ...]
    ) -> set[Node]:
        branches = [(n, f) for n in nodes for f in self._forms(n) if isinstance(f, Objects)]
        for key, member in value.items():
            inner = [form.value(key) for _, form in branches]
            fitting = self._read(member, f"{pointer}/{pointer_step(key)}", inner)
            branches = [each for each, node in zip(branches, inner, strict=True) if node in fitting]
        return {n for n, f in branches if len(value) in f.count and value.keys() >= {*f.required}}

    def _read_array(self, value: list[Any], pointer: str, nodes: tuple[Node, ...]) -> set[Node]:
        branches = [(n, f) for n in nodes for f in self._forms(n) if isinstance(f, Arrays)]
        earlier = set[str]()
        for index, item in enumerate(value):
            branches = [(node, form) for node, form in branches if form.count.reaches(index + 1)]
            inner = [form.item(index) for _, form in branches]
            taken = earlier if all(form.unique for _, form in branches) else set()
            fitting = self._read(item, f"{pointer}/{index}", inner, taken)
            branches = [each for each, node in zip(branches, inner, strict=True) if node in fitting]
            if not isinstance(item, dict | list):
                earlier.add(canonical_json(item))
        return {node for node, form in branches if len(value) in form.count}

    def _possible_forms(self, node: Node) -> list[Form]:
        found = (case.form for case in self._walk.cases(node, self._narrow))
        return [f for f in found if not any(map(self._walk.is_empty, forms.required_nodes(f)))]

    def _find_members(self, nodes: tuple[Node, ...]) -> Members:
        """The members in the schema's order, or none unless all that the nodes allow is listed."""
        allowed = [form for node in nodes for form in self._forms(node)]
        # Which members a quote may be depends on the request's source.
        values = [form for form in allowed if isinstance(form, Values) and not form.quote]
        texts = set[str]().union(*(form.texts for form in values))
        if len(values) < len(allowed) or len(texts) > self._most:
            return {}
        terms = [term for node in nodes for term in node if isinstance(term, Subschema)]
        listed = list(self._listed(terms, set()))
        if not any(keyword == "enum" or len(texts) > 1 for keyword, _ in listed):
            return {}
        order = dict.fromkeys((*(text for _, text in listed if text in texts), *sorted(texts)))
        keys = [json.loads(text) if text[0] == '"' else text for text in order]
        if len(set(keys)) < len(keys):
            keys = list(order)
        whole = {t for form in values if not form.integer for t in form.texts if _is_whole(t)}
        return {
            key: (text, f"{text}.0") if text in whole else (text,)
            for key, text in zip(keys, order, strict=True)
        }

    def _listed(self, terms: list[Subschema], seen: set[Subschema]) -> Iterator[tuple[str, str]]:
        """The keyword and the text of each scalar that an `enum` or a `const` lists."""
        for term in (each for each in terms if each not in seen):
            seen.add(term)
            for keyword, value in term.keywords.items():
                if keyword in ("enum", "const"):
                    members = value if keyword == "enum" else [value]
                    scalars = (each for each in members if not isinstance(each, dict | list))
                    yield from ((keyword, canonical_json(each)) for each in scalars)
                elif keyword in REFERENCES:
                    yield from self._listed([self._schema.follow(term, keyword)], seen)
                elif keyword in ("allOf", "anyOf", "oneOf"):
                    yield from self._listed([self._schema.inside(term, s) for s in value], seen)


def _is_whole(text: str) -> bool:
    return text.removeprefix("-").isdigit()
