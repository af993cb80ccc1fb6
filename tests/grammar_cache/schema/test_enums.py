"""The members that a schema allows in each place of a document."""

import json
from enum import Enum, IntEnum
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from endstop.grammar_cache.schema.enums import MOST_ENUM_VALUES, find_enums
from tests.api.caller import record

ABC = {"enum": ["c", "a", "b"]}


def keys(schema, document):
    found = find_enums(json.dumps(schema), json.dumps(document), narrow=True, most=8)
    return {pointer: list(members) for pointer, members in found.items()}


class Colour(Enum):
    RED = "red"
    GREEN = "green"


class Rank(IntEnum):
    HIGH = 10
    LOW = 1


class Cat(BaseModel):
    kind: Literal["cat"]
    says: Literal["purr", "hiss"]


class Dog(BaseModel):
    kind: Literal["dog"]
    says: Literal["woof", "growl"] | None


class Home(BaseModel):
    colour: Colour | None
    rank: Rank
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    rooms: dict[str, Colour]
    name: str
    is_let: bool | None
    version: Literal[1]


def test_a_class_has_its_enums_and_each_branch_only_its_own_members():
    pets = [{"kind": "dog", "says": None}, {"kind": "cat", "says": "purr"}]
    document = {"colour": None, "rank": 1, "pets": pets, "rooms": {"a/b": "red"}}
    assert keys(
        Home.model_json_schema(), document | {"name": "", "is_let": True, "version": 1}
    ) == {
        "/colour": ["red", "green", "null"],
        "/rank": ["10", "1"],
        "/pets/0/kind": ["cat", "dog"],
        "/pets/0/says": ["woof", "growl", "null"],
        "/pets/1/kind": ["cat", "dog"],
        "/pets/1/says": ["purr", "hiss"],
        "/rooms/a~1b": ["red", "green"],
    }


@pytest.mark.parametrize(
    "schema",
    [
        ABC,
        {"enum": ["a"]},
        {"enum": [True, False]},
        {"enum": ["a", "bb", 1, 7, None], "maxLength": 1, "minimum": 2},
        {"enum": ["a", "b", 1], "type": "string"},
        {"allOf": [ABC, {"enum": ["b", "a", "z"]}]},
        ABC | {"not": {"const": "c"}},
        {"oneOf": [ABC, {"enum": ["c", "z"]}]},
        {"anyOf": [{"const": "a"}, {"const": "b"}, {"type": "boolean"}]},
    ],
)
def test_the_members_are_those_that_jsonschema_accepts(schema):
    candidates = ["a", "b", "c", "bb", "z", 1, 7, None, True, False]
    valid = list(filter(jsonschema.Draft202012Validator(schema).is_valid, candidates))
    [members] = find_enums(json.dumps(schema), json.dumps(valid[0]), narrow=True, most=8).values()
    assert sorted(texts[0] for texts in members.values()) == sorted(map(json.dumps, valid))


def test_a_condition_counts_once_what_it_tests_has_been_written():
    schema = record(n={"type": "integer"}, x=ABC) | {
        "if": {"properties": {"n": {"minimum": 5}}},
        "then": {"properties": {"x": {"enum": ["a", "b"]}}},
    }
    assert keys(schema, {"n": 9, "x": "a"}) == {"/x": ["a", "b"]}
    assert keys(schema, {"n": 1, "x": "a"}) == keys(schema, {"x": "a", "n": 9}) == {"/x": [*"cab"]}


def test_a_set_s_earlier_items_are_left_out_and_a_tuple_s_items_differ():
    found = keys({"type": "array", "items": ABC, "uniqueItems": True}, ["a", "b", "c"])
    assert found == {"/0": ["c", "a", "b"], "/1": ["c", "b"], "/2": ["c"]}
    schema = {"prefixItems": [{"enum": [1, 2]}, {"type": "string"}], "items": ABC}
    assert keys(schema, [1, "a", "a"]) == {"/0": ["1", "2"], "/2": ["c", "a", "b"]}


def test_every_key_is_json_if_two_would_be_the_same():
    assert keys({"enum": ["a", 1, 2.5, True, None]}, 1) == {"": ["a", "1", "2.5", "true", "null"]}
    assert keys({"enum": ["1", 1, '"1"']}, 1) == {"": ['"1"', "1", r'"\"1\""']}
    found = keys({"items": {"enum": ["null", None, "a"]}, "uniqueItems": True}, [None, "a"])
    assert found["/1"] == ['"null"', '"a"']


def test_a_whole_number_among_fractions_may_have_a_point():
    found = find_enums('{"enum": [0.5, 1.0]}', "1.00", narrow=True, most=8)
    assert found == {"": {"0.5": ("0.5",), "1": ("1", "1.0")}}


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [ABC, {"type": "string"}]},
        {"enum": ["a", ["b"]]},
        ABC | {"x-quote": True},
        {"const": "a"},
        {"enum": ["a", *range(8)]},
        True,
    ],
)
def test_some_values_have_no_members(schema):
    assert keys(record(x=schema), {"x": "a"}) == {}


def test_only_the_first_values_of_a_long_list_have_members():
    found = keys({"items": ABC}, ["a"] * 5000)
    assert list(found) == [f"/{index}" for index in range(MOST_ENUM_VALUES)]
