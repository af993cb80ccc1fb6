"""Turns a subschema's own keywords into cases. `walk.py` handles `allOf`, `$ref` and the like."""

from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.patterns.languages import read_pattern
from endstop.grammar_cache.schema import forms
from endstop.grammar_cache.schema.dialect import QUOTE
from endstop.grammar_cache.schema.document import TYPES, Subschema
from endstop.grammar_cache.schema.formats import format_language
from endstop.grammar_cache.schema.forms import Case, Count, Form, Intent, Node

NodeOf = Callable[[Any], Node]

_KEYWORDS_OF = {
    "string": {"pattern", "format", "minLength", "maxLength", QUOTE},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        "properties",
        "patternProperties",
        "additionalProperties",
        "required",
        "propertyNames",
        "minProperties",
        "maxProperties",
    },
}


def own_cases(subschema: Subschema, node_of: NodeOf) -> list[Case]:
    stated = subschema.keywords.get("type", TYPES)
    types = [stated] if isinstance(stated, str) else list(dict.fromkeys(stated))
    hinted = [name for name, own in _KEYWORDS_OF.items() if not own.isdisjoint(subschema.keywords)]
    cases = []
    for name in types:
        if name == "integer" and "number" in types:
            continue
        named = "type" in subschema.keywords or name in hinted
        intent = Intent.NAMED if named else Intent.INCIDENTAL if hinted else Intent.NONE
        case = Case(_form(name, subschema, node_of), intent)
        keyword = {"string": "pattern", "object": "patternProperties"}.get(name, "")
        found = subschema.keywords.get(keyword, ())
        sources = [found] if isinstance(found, str) else found
        if any(read_pattern(source, anchored=False).loose for source in sources):
            case = case.loosening(subschema.origin(keyword))
        cases.append(case)
    return cases


def literal_cases(values: list[Any], stated_type: Any = ()) -> list[Case]:
    """The cases of an `enum`. Its numbers are integers, unless `type` or a member has fractions."""
    integer = "number" not in stated_type and not any(isinstance(v, Decimal) for v in values)
    scalars = frozenset(forms.canonical_json(v) for v in values if not isinstance(v, list | dict))
    found: list[Form] = [forms.Values(scalars, integer)] if scalars else []
    for value in values:
        if isinstance(value, list):
            items = tuple((forms.Exactly(item),) for item in value)
            found.append(forms.Arrays(items, forms.NEVER, Count(len(items), len(items))))
        elif isinstance(value, dict):
            members: dict[str, Node] = {key: (forms.Exactly(item),) for key, item in value.items()}
            found.append(forms.Objects((forms.Clause(members, (), forms.NEVER),), tuple(value)))
    return [Case(form, Intent.NAMED) for form in found]


def _form(name: str, subschema: Subschema, node_of: NodeOf) -> Form:
    quote = subschema.origin(QUOTE) if QUOTE in subschema.keywords else None
    match name:
        case "string":
            return replace(_strings(subschema.keywords), quote=quote)
        case "number" | "integer":
            return replace(_numbers(subschema, integer=name == "integer"), quote=quote)
        case "array":
            return _arrays(subschema, node_of)
        case "object":
            return _objects(subschema, node_of)
    return forms.NULL if name == "null" else forms.BOOLEANS


def _count(keywords: dict[str, Any], noun: str, least: int = 0) -> Count:
    most = keywords.get(f"max{noun}")
    return Count(int(keywords.get(f"min{noun}", least)), None if most is None else int(most))


def _strings(keywords: dict[str, Any]) -> forms.Strings:
    language = ex.ANY_TEXT
    if "pattern" in keywords:
        language = read_pattern(keywords["pattern"], anchored=False).language
    if "format" in keywords:
        language = ex.both(language, format_language(keywords["format"]))
    return forms.Strings(language, _count(keywords, "Length"))


def _numbers(subschema: Subschema, integer: bool) -> forms.Numbers:
    keywords = subschema.keywords

    def bounds(name: str, offset: int) -> list[forms.Bound]:
        exclusive = keywords.get(f"exclusive{name.title()}", False)
        shift = offset if exclusive is True else 0
        found = [(Fraction(keywords[name]), shift)] if name in keywords else []
        return found if isinstance(exclusive, bool) else [*found, (Fraction(exclusive), offset)]

    step = Fraction(keywords["multipleOf"]) if "multipleOf" in keywords else None
    return forms.Numbers(
        low=max(bounds("minimum", 1), default=None),
        high=min(bounds("maximum", -1), default=None),
        step=Fraction(step.numerator if step else 1) if integer else step,
        integer=integer,
        step_origin=subschema.origin("multipleOf") if step else None,
    )


def _arrays(subschema: Subschema, node_of: NodeOf) -> Form:
    keywords = subschema.keywords
    prefix, rest = keywords.get("prefixItems", ()), keywords.get("items")
    if isinstance(rest, list):
        prefix, rest = rest, keywords.get("additionalItems")
    contains = []
    if "contains" in keywords:
        node, count = node_of(keywords["contains"]), _count(keywords, "Contains", least=1)
        contains.append(forms.Contains(node, count, subschema.origin("contains")))
    return forms.Arrays(
        prefix=tuple(map(node_of, prefix)),
        rest=None if rest is None else node_of(rest),
        count=_count(keywords, "Items"),
        unique=subschema.origin("uniqueItems") if keywords.get("uniqueItems") else None,
        contains=tuple(contains),
    )


def _objects(subschema: Subschema, node_of: NodeOf) -> Form:
    keywords = subschema.keywords
    other = keywords.get("additionalProperties")
    clause = forms.Clause(
        {name: node_of(schema) for name, schema in keywords.get("properties", {}).items()},
        tuple(
            # A loose pattern matches extra keys, to which its schema must not apply.
            (pattern.language, forms.ANYTHING if pattern.loose else node_of(schema))
            for source, schema in keywords.get("patternProperties", {}).items()
            for pattern in [read_pattern(source, anchored=False)]
        ),
        None if other is None else node_of(other),
    )
    counted = [name for name in ("minProperties", "maxProperties") if name in keywords]
    return forms.Objects(
        clauses=(clause,) if clause.properties or clause.patterns or other is not None else (),
        required=tuple(dict.fromkeys(keywords.get("required", ()))),
        keys=node_of(keywords.get("propertyNames", True)),
        count=_count(keywords, "Properties"),
        lists_properties=bool(clause.properties),
        gates=frozenset(keywords.get("required", ())),
        count_origin=subschema.origin(counted[0]) if counted else None,
    )
