import random

import pytest

from endstop.evaluation.comparing import Comparison, compare, unanswered
from endstop.evaluation.labels import Labels
from tests.api.caller import record

TEXT, NUMBER = {"type": "string"}, {"type": "number"}
DATE, TIME, INSTANT = (TEXT | {"format": name} for name in ("date", "time", "date-time"))
ITEMS = {"type": "array", "items": record(name=TEXT, price=NUMBER)}


def is_right(schema, expected, answered):
    return all(each.right for each in compare(expected, answered, schema))


@pytest.mark.parametrize(
    ("schema", "expected", "answered"),
    [
        (TEXT, "Ada  Okafor\n", "ada okafor"),
        (TEXT, "No.5, Jalan O’Neil", "NO. 5,JALAN O'NEIL"),
        (TEXT, "$8.70", "8.7"),
        (TEXT, "RM 1,249.50", "1249.50"),
        (TEXT, "13/03/2017", "March 13, 2017"),
        (TEXT, None, ""),
        (TEXT | {"format": "decimal"}, "8.70", "8.7"),
        (NUMBER, 7, 7.0),
        ({}, "$8.70", 8.7),
        (DATE, "13 mars 2017", "2017-03-13"),
        (TIME, "2:30 pm", "14:30:00Z"),
        (INSTANT, "2017-03-13T14:30:00+01:00", "2017-03-13T13:30:00Z"),
        ({}, {"a": None, "b": []}, {"b": None, "c": {"d": None}}),
        ({}, ["a", "b", "a"], ["B", "a", "A"]),
    ],
)
def test_other_spellings_of_a_value_are_right(schema, expected, answered):
    assert is_right(schema, expected, answered)
    assert is_right(schema, answered, expected)


@pytest.mark.parametrize(
    ("schema", "expected", "answered"),
    [
        (TEXT, "007", "7"),
        ({}, "007", 7),
        (TEXT, "1.10", "1.1"),
        (TEXT, "1 2", "12"),
        (TEXT, "1, 250", "1,250"),
        (TEXT, "$8.70", "€8.70"),
        (TEXT, "$8.70", "-8.70"),
        (TEXT, "INV 12", "12"),
        (TEXT, "José", "Jose"),
        (TEXT, "13.3.17", "13.03.17"),
        (TEXT, "Ada", "Ada Okafor"),
        (NUMBER, 8.7, 8.71),
        (NUMBER, 0, None),
        ({}, True, 1),
        ({}, False, None),
        ({"enum": ["a", "A"]}, "a", "A"),
        (None, "a", "A"),
        (DATE, "04/03/2017", "2017-03-04"),
        (DATE, "13/03/2017 or later", "2017-03-13"),
        (TIME, "2:30", "14:30:00"),
        (TIME, "14:30:00", "14:30:00+01:00"),
        ({}, ["a", "a"], ["a"]),
        ({}, ["a"], "a"),
        ({"prefixItems": [NUMBER, NUMBER]}, [1, 2], [2, 1]),
    ],
)
def test_a_wrong_value_is_never_right(schema, expected, answered):
    assert not is_right(schema, expected, answered)
    assert not is_right(schema, answered, expected)


def test_a_spreadsheets_number_matches_its_text_with_the_zeros_that_it_dropped():
    label = Labels("label", TEXT).read({"label": 8.7})
    assert [is_right(TEXT, label, each) for each in ("8.70", "8.71", "08.7")] == [
        True,
        False,
        False,
    ]


def test_objects_in_a_list_are_paired_by_their_best_match():
    expected = [{"name": "tea", "price": 1}, {"name": "jam", "price": 2}, {"name": "oil"}]
    answered = [{"name": "Jam", "price": 3}, {"name": "tea", "price": 1}]
    assert compare(expected, answered, ITEMS) == [
        Comparison("/*/name", "/0/name", "jam", "Jam", True),
        Comparison("/*/price", "/0/price", 2, 3, False),
        Comparison("/*/name", "/1/name", "tea", "tea", True),
        Comparison("/*/price", "/1/price", 1, 1, True),
        Comparison("/*/name", None, "oil", None, False),
    ]


def test_a_null_in_place_of_an_object_is_wrong_at_its_own_pointer():
    assert compare({"a/b": {"c": 1}}, {"a/b": None}, {}) == [
        Comparison("/a~1b", "/a~1b", {"c": 1}, None, False),
        Comparison("/a~1b/c", None, 1, None, False),
    ]


@pytest.mark.parametrize("label", [None, [], {"a": None}, {"a": 1}])
def test_a_failed_row_has_no_place_and_is_never_wholly_right(label):
    found = unanswered(label, {})
    assert {each.pointer for each in found} == {None}
    assert not all(each.right for each in found)


def document(rng, depth=3):
    kind = rng.randrange(3 if depth else 1)
    if kind == 0:
        return rng.choice([None, "a", "b", 1, 2.5, True])
    members = [document(rng, depth - 1) for _ in range(rng.randrange(4))]
    return members if kind == 1 else dict(zip("xyz", members, strict=False))


def scalars(value, pointer=""):
    if not isinstance(value, dict | list):
        return {pointer: value}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for step, each in members for k, v in scalars(each, f"{pointer}/{step}").items()}


def test_each_scalar_of_either_side_is_compared_once():
    rng = random.Random(0)
    for _ in range(500):
        expected, answered = document(rng), document(rng)
        found = compare(expected, answered, {})
        placed = [(each.pointer, each.answered) for each in found if each.pointer is not None]
        assert len(placed) == len(dict(placed))
        assert dict(placed) == scalars(answered)
        labelled = [e.expected for e in found if not isinstance(e.expected, dict | list | None)]
        values = [each for each in scalars(expected).values() if each is not None]
        assert sorted(map(repr, labelled)) == sorted(map(repr, values))
