"""With the defaults that users get, no right answer is forbidden."""

import json
from decimal import Decimal
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from endstop.contract.errors import BadRequest
from loadtest.instances import KeyRules
from tests.grammar_cache.grammars import Reader, orderings, record
from tests.grammar_cache.random_schemas import numbers, schemas, values

INTEGER, STRING, NUMBER = {"type": "integer"}, {"type": "string"}, {"type": "number"}
TYPES = ["null", "boolean", "string", "number", "array", "object"]
_MAPS = ("properties", "patternProperties")
_INNER = ("items", "contains", "additionalProperties", "unevaluatedProperties")
_INNER += ("not", "if", "then", "else")
_LISTS = ("prefixItems", "allOf", "anyOf", "oneOf")


def typed(schema):
    """The same schema with its types stated, since keywords alone would narrow them."""
    if not isinstance(schema, dict) or "$ref" in schema:
        return schema
    inner = {key: typed(schema[key]) for key in _INNER if key in schema}
    inner |= {key: list(map(typed, schema[key])) for key in _LISTS if key in schema}
    inner |= {k: {n: typed(s) for n, s in schema[k].items()} for k in _MAPS if k in schema}
    return {"type": TYPES} | schema | inner


@settings(max_examples=200)
@given(schemas.map(typed), st.lists(values, min_size=15, max_size=15))
def test_a_valid_value_with_no_unlisted_key_can_be_written(schema, candidates):
    is_valid, rules = Draft202012Validator(schema).is_valid, KeyRules(schema)
    try:
        reader = Reader(schema)
    except BadRequest:
        assert not any(map(is_valid, candidates))
        return
    for value in candidates:
        allowed = [each for each in orderings(value) if reader.allows(each)]
        if not is_valid(value):
            assert not allowed or reader.loosened, value
        elif not rules.has_unlisted_key(value):
            assert allowed, value
            assert any(reader.allows(rules.optional_keys_last(each)) for each in allowed), value


@given(st.lists(st.booleans(), min_size=1, max_size=5), st.booleans(), st.booleans())
def test_a_key_may_come_anywhere_but_ahead_of_a_required_one_listed_first(needed, strict, is_open):
    names = "edcba"[: len(needed)]
    required = [name for name, flag in zip(names, needed, strict=True) if flag]
    schema = {"properties": dict.fromkeys(names, INTEGER), "required": required[::-1]}
    reader = Reader(schema | {"additionalProperties": is_open}, strict_property_order=strict)
    for keys in (keys for size in range(6) for keys in permutations(names, size)):
        expected = set(required) <= set(keys) and not any(
            names.index(later) < names.index(key) and (strict or later in required)
            for index, key in enumerate(keys)
            for later in keys[index + 1 :]
        )
        assert reader.allows(dict.fromkeys(keys, 1)) == expected, keys
        if keys:
            assert not reader.reads(json.dumps(dict.fromkeys(keys, 1))[:-1] + f', "{keys[0]}": 1}}')


def spellings(value, shifts):
    yield from (f"{value:f}", f"{value:f}" + ("00" if "." in f"{value:f}" else ".0"))
    for shift in shifts:
        exponent = value.adjusted() - shift
        mantissa = f"{value.scaleb(-exponent).normalize():f}"
        yield from (f"{mantissa}{mark}" for mark in (f"e{exponent}", f"E{exponent:+03}"))


_decimals = st.builds(
    lambda digits, exponent: Decimal(digits).scaleb(exponent).normalize(),
    st.integers(-999, 999).filter(bool),
    st.integers(-9, 9),
)


@given(st.lists(_decimals, min_size=5, max_size=5), st.sampled_from([None, "0.01", "5"]), st.data())
def test_a_number_may_be_spelled_in_any_usual_way(samples, step, data):
    keywords = st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
    bounds = data.draw(st.dictionaries(keywords, st.sampled_from(samples), max_size=2))
    bounds |= {"multipleOf": Decimal(step)} if step else {}
    is_valid = Draft202012Validator(NUMBER | bounds).is_valid
    try:
        reader = Reader(NUMBER | {keyword: float(bound) for keyword, bound in bounds.items()})
    except BadRequest:
        assert not any(map(is_valid, samples))
        return
    for value in samples:
        for text in spellings(value, [0] if step else range(-2, 3)):
            assert reader.reads(text) == is_valid(value), text


_whole = st.integers(-30, 130)
_conditions = st.fixed_dictionaries(
    {},
    optional={
        "multipleOf": st.sampled_from([2, 3, 7, 10]),
        "minimum": _whole,
        "exclusiveMaximum": numbers,
        "enum": st.lists(_whole, min_size=1, max_size=40),
    },
)


@given(st.dictionaries(st.sampled_from(["not", "if", "then", "else"]), _conditions, min_size=1))
def test_a_subtraction_of_integers_is_exact_or_loosened(keywords):
    schema = INTEGER | {"minimum": -20, "maximum": 100} | keywords
    valid = set(filter(Draft202012Validator(schema).is_valid, range(-25, 105)))
    try:
        reader = Reader(schema)
    except BadRequest:
        assert not valid
        return
    allowed = set(filter(reader.allows, range(-25, 105)))
    assert allowed == valid or (allowed > valid and reader.loosened)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (NUMBER | {"minimum": 1e-7, "maximum": 1}, ["3e-4", "1.0", "1E0"], ["3e-8", "2e0"]),
        (NUMBER | {"minimum": 2}, ["6.02e23", "1.989e+30", "2.50"], ["1.9", "5e-1"]),
        ({"enum": [1.0, 2.5]}, ["1.0", "1", "2.50", "25e-1"], ["2"]),
        (INTEGER, ["1"], ["1.0"]),
        (INTEGER | {"not": {"enum": list(range(2, 80, 2))}}, ["77", "90", "-4"], ["2", "78"]),
        (INTEGER | {"not": {"multipleOf": 9}}, ["4", "100"], []),
        (
            INTEGER | {"if": {"multipleOf": 3, "minimum": 6}, "then": {"maximum": 12}},
            ["7", "12", "3", "100"],
            [],
        ),
        (INTEGER | {"nullable": True}, ["null", "4"], ['"4"']),
        ({"enum": ["a"], "nullable": True}, ["null", '"a"'], ['"b"']),
        (INTEGER | {"nullable": False}, ["4"], ["null"]),
        ({"type": "object", "properties": {}}, ['{"host": "a"}', "{}"], ["1"]),
        ({"type": "object", "properties": [], "required": None}, ['{"host": "a"}'], ["1"]),
        ({"type": "object", "properties": None}, ['{"host": "a"}'], ["1"]),
        ({"type": "array", "items": None, "enum": None}, ['[1, "a"]'], ["1"]),
        (
            {"type": "object", "properties": {}, "additionalProperties": False},
            ["{}"],
            ['{"a": 1}'],
        ),
        (
            {"anyOf": [record(mail=STRING), record(phone=INTEGER)]},
            ['{"mail": "a"}', '{"phone": 1, "mail": "a"}', '{"mail": "a", "phone": 1}'],
            ['{"mail": "a", "fax": 1}'],
        ),
        (
            {"anyOf": [record(kind={"const": 1}, a=STRING), record(kind={"const": 2}, b=STRING)]},
            ['{"kind": 2, "b": ""}'],
            ['{"kind": 2, "b": "", "a": ""}'],
        ),
        (
            {"properties": {f"k{n}": INTEGER for n in range(200)}},
            ['{"k199": 1, "k0": 2, "k70": 3}'],
            ['{"k199": 1, "k0": 2, "k199": 3}'],
        ),
    ],
)
def test_the_right_answer_can_be_written(schema, valid, invalid):
    reader = Reader(schema)
    assert [text for text in valid if not reader.reads(text)] == []
    assert [text for text in invalid if reader.reads(text)] == []


def test_the_survey_tells_listed_keys_from_unlisted_ones():
    inner = {"properties": {"x": {}, "y": {}}}
    branches = [{"properties": {"b": INTEGER}}, {"properties": {"c": inner}}]
    rules = KeyRules(record(a=INTEGER) | {"anyOf": branches})
    assert not rules.has_unlisted_key({"a": 1, "b": 2, "c": {"x": {"free": 1}}})
    assert rules.has_unlisted_key({"a": 1, "c": {"z": 1}})
    assert rules.has_unlisted_key({"a": 1, "b": "not an integer"})
    moved = rules.optional_keys_last({"b": 2, "a": 1, "c": {"x": 1, "y": 2}})
    assert json.dumps(moved) == '{"a": 1, "c": {"y": 2, "x": 1}, "b": 2}'
