"""Leaving nulls out and filling them in, against `jsonschema`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from endstop.gateway.tasks.nulls import null_members, omissible_keys, with_optional
from tests.api.caller import record

NULLABLE = {"type": ["string", "null"]}
FIELDS = [
    *({}, NULLABLE, {"type": "string"}, {"type": "null"}, {"enum": ["a", None]}, {"const": "a"}),
    *(NULLABLE | {"enum": ["a"]}, NULLABLE | {"not": {"type": "null"}}, True, False),
    {"anyOf": [{"$ref": "#/$defs/text"}, {"type": "null"}]},
    {"anyOf": [{"type": "null"}, {"type": "string"}], "type": "string"},
    {"oneOf": [{"type": "null"}, {}]},
    {"$ref": "#/$defs/text"},
    {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
]
EXTRAS = [{}, {}, {"maxProperties": 1}, {"dependentRequired": {"a": ["b"]}}, {"title": "T"}]
KEYS = st.sampled_from(["a", "b", 'é"/'])


@given(
    st.dictionaries(KEYS, st.sampled_from(FIELDS)),
    st.lists(KEYS, unique=True),
    st.sampled_from(EXTRAS),
    st.lists(st.dictionaries(KEYS, st.sampled_from(["a", None, {}])), min_size=8, max_size=8),
)
def test_whatever_the_model_may_write_is_valid_once_filled(properties, required, extra, replies):
    schema = {"properties": properties, "required": required, "$defs": {"text": {"type": "string"}}}
    keys = omissible_keys(schema := schema | extra)
    for reply in filter(Draft202012Validator(with_optional(schema, keys)).is_valid, replies):
        nulls = null_members([key for key in keys if key not in reply], is_empty=not reply)
        Draft202012Validator(schema).validate(
            whole := json.loads(f"{json.dumps(reply)[:-1]}{nulls}}}")
        )
        assert whole == dict.fromkeys(keys) | reply


@pytest.mark.parametrize("field", [NULLABLE, {"anyOf": [{"$ref": "#/$defs/a"}, {"type": "null"}]}])
def test_the_usual_spellings_of_a_nullable_field_may_be_left_out(field):
    schema = record(a=field, b={"type": "string"}) | {"title": "T", "$defs": {"a": {}}}
    assert omissible_keys(schema) == ["a"]
    assert with_optional(schema, ["a"])["required"] == ["b"]
