"""A schema's draft and older spellings mean the same to the grammar and to the final check."""

import json

import pytest

from endstop.grammar_cache.validate.checking import find_violation
from tests.grammar_cache.grammars import Reader

DRAFT_3, DRAFT_4, DRAFT_7 = (
    {"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in "347"
)
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
SHORT = {"$defs": {"s": STRING}, "$ref": "#/$defs/s", "maxLength": 1}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (DRAFT_7 | {"prefixItems": [INTEGER]}, [1, "a"], ["a"]),
        (DRAFT_7 | {"prefixItems": [INTEGER], "items": STRING}, ["a"], [1]),
        ({"prefixItems": [INTEGER], "items": STRING}, [1, "a"], ["a"]),
        ({"items": [INTEGER], "additionalItems": STRING}, [1, "a"], [1, 1]),
        (
            {"dependentRequired": {"items": ["total"]}, "prefixItems": [INTEGER], "items": False},
            [1],
            [1, 2],
        ),
        ({"default": {"items": []}, "prefixItems": [INTEGER], "items": False}, [1], ["a"]),
        ({"dependentRequired": {"items": ["total"]}}, {"items": 1, "total": 1}, {"items": 1}),
        (SHORT, "a", "ab"),
        (DRAFT_7 | SHORT, "ab", 1),
        (DRAFT_7 | SHORT | {"nullable": True}, None, 1),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, 1.5, 1),
        (DRAFT_3 | {"properties": {"a": INTEGER | {"required": True}}}, {"a": 1}, {}),
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"type": "array", "items": None, "enum": None}, [1], {}),
        ({"type": "object", "properties": [], "required": None}, {"a": 1}, []),
        ({"properties": {"nullable": {"const": None}}}, {"nullable": None}, {"nullable": 1}),
    ],
)
def test_the_grammar_and_the_check_give_one_verdict(schema, valid, invalid):
    reader = Reader(schema)
    assert reader.allows(valid) and not reader.allows(invalid)
    assert find_violation(json.dumps(schema), json.dumps(valid)) is None
    assert find_violation(json.dumps(schema), json.dumps(invalid))
