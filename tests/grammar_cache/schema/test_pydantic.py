"""What Pydantic's schemas mean, against the classes themselves."""

import datetime as dt
import json
import operator
import re
from decimal import Decimal
from typing import Annotated

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import (
    AfterValidator,
    AnyUrl,
    AwareDatetime,
    Field,
    HttpUrl,
    NaiveDatetime,
    ValidationError,
    create_model,
)

from endstop.class_schemas import full_schema
from endstop.grammar_cache.schema.pydantic.comparisons import (
    BOUNDS,
    decimal_lookahead,
    temporal_lookahead,
)
from endstop.grammar_cache.validate.checking import find_violation
from tests.grammar_cache.grammars import Reader, record
from tests.grammar_cache.random_classes import Grade, Rate

KEPT = AfterValidator(lambda value: value)
NOON, ZONED = "2031-07-09T12:00:00", "2031-07-09T12:00:00+02:00"
PRICES = ["12.50", "-0.5", "999.99", "1000", "1.005", "12.50 EUR", "", 12.5, 1.005, 1000, 0]
IN_ITS_OWN_SCHEMA = [
    (Annotated[Decimal | None, Field(gt=0, lt=1000)], PRICES),
    (Annotated[float, Field(gt=0)] | str, PRICES),
    (Annotated[int, KEPT, Field(gt=1, le=9, multiple_of=3)], [0, 3, 4, 9, 12]),
    (Annotated[int | float, Field(ge=0.5, lt=2)], [0, 0.5, 1, 2]),
    (Annotated[Grade, Field(ge=2)], [-1, 2, 10]),
    (Annotated[Decimal, KEPT, Field(gt=Decimal("-0.5"), le=999.99)], PRICES),
    (Annotated[Decimal, KEPT, Field(max_digits=5, decimal_places=2)], PRICES),
    (Annotated[dt.date, KEPT, Field(lt=dt.date(2031, 7, 9))], ["2031-07-08", "2031-07-09"]),
    (Annotated[set[int], KEPT, Field(min_length=1, max_length=2)], [[], [1, 2], [1, 2, 3]]),
    (Annotated[dict[str, int], KEPT, Field(max_length=1)], [{"a": 1}, {"a": 1, "b": 2}]),
    (Annotated[bytes, Field(max_length=2)], ["ab", "éé"]),
    (dict[Grade, int], [{"-1": 1, "10": 2}, {"3": 1}, {"low": 1}]),
    (dict[Rate, int], [{"0.5": 1, "2.0": 2}, {"1": 1}]),
    (dict[Annotated[str, Field(pattern="^a")], int], [{"ab": 1}, {"b": 1}]),
    (dt.datetime, [NOON, ZONED, "2031-02-30T12:00:00"]),
    (dt.time, ["08:30:00", "08:30:00.5Z", "25:00:00"]),
    (dt.timedelta, ["P2DT3H", "-PT1.5S", "P99999999Y", "P"]),
    (HttpUrl, ["https://a.example:8443/b?c#d", "ftp://a.example", "http://a.1", "http://a:70000"]),
    (AnyUrl, ["mailto:a@b.example", "file:///a/b", "s3://a/b", "http://", "https:"]),
]
IN_ITS_FULL_SCHEMA = [
    (Decimal, PRICES),
    (Annotated[Decimal, Field(max_digits=4, ge=0)], PRICES),
    (Annotated[dt.date, Field(ge=dt.date(2031, 7, 9))], ["2031-07-08", "2031-07-09"]),
    (Annotated[str, KEPT, Field(pattern="^a")], ["ab", "b"]),
    (AwareDatetime, [NOON, ZONED]),
    (NaiveDatetime, [NOON, ZONED]),
    (dict[Annotated[int, Field(gt=-2)], int], [{"-1": 1, "30": 2}, {"-2": 1}, {"a": 1}]),
    (dict[bool, int], [{"true": 1}, {"a": 1}]),
]


@pytest.mark.parametrize(
    ("kind", "values", "is_full"),
    [(*row, False) for row in IN_ITS_OWN_SCHEMA] + [(*row, True) for row in IN_ITS_FULL_SCHEMA],
)
def test_the_grammar_and_the_check_allow_what_the_class_accepts(kind, values, is_full):
    model = create_model("Form", some_field=(kind, ...))
    schema = full_schema(model) if is_full else model.model_json_schema()
    reader, accepted = Reader(schema), set()
    for text in (json.dumps({"some_field": each}, ensure_ascii=False) for each in values):
        try:
            is_valid = bool(model.model_validate_json(text))
        except ValidationError:
            is_valid = False
        assert reader.reads(text) == is_valid, text
        assert (find_violation(json.dumps(schema), text) is None) == is_valid, text
        accepted.add(is_valid)
    assert accepted == {True, False}


def test_the_unanchored_pattern_of_an_older_decimal_is_read_as_its_digits():
    pattern = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
    arms = [{"type": "number", "minimum": 0}, {"type": "string", "pattern": pattern}]
    assert list(filter(Reader({"anyOf": arms}).allows, PRICES)) == ["12.50", "999.99", 12.5, 0]


@pytest.mark.parametrize(
    ("field", "valid", "invalid"),
    [
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "12.50 EUR", None),
        ({"type": "string", "format": "date-time"}, ZONED, NOON),
        ({"type": "string", "format": "date-time", "x-quote": True}, NOON, "noon"),
        ({"type": "string", "format": "uri"}, "http:", "a b"),
        ({"type": "array", "maxLength": 1}, [1, 2], "a"),
        ({"type": "object", "patternProperties": {"^a": False}}, {"b": 1}, {"a": 1}),
        ({"type": "object", "propertyNames": {"enum": [1, "a"]}}, {"a": 1}, {"1": 1}),
        ({"type": "integer", "ge": "many", "le": [], "multiple_of": 0}, 5, "5"),
    ],
)
def test_a_plain_schema_keeps_its_meaning(field, valid, invalid):
    schema = json.dumps(record(a=field))
    assert not find_violation(schema, json.dumps({"a": valid}))
    assert find_violation(schema, json.dumps({"a": invalid}))


_decimals = st.builds(Decimal.scaleb, st.integers(-120, 120).map(Decimal), st.integers(-3, 1))
_moments = st.builds(
    dt.time, *[st.sampled_from([0, 9, 10])] * 3, st.sampled_from([0, 1, 500_000, 500_001])
)


@given(st.sampled_from(list(BOUNDS)), _decimals, _decimals, _moments, _moments)
def test_a_pattern_compares_as_python_does(name, limit, number, deadline, time):
    compare = getattr(operator, name)
    for value in (number, limit, Decimal(0)):
        matches = re.match(decimal_lookahead(name, limit), f"{value + 0:f}")
        assert bool(matches) == compare(value, limit)
    for value in (time, deadline):
        schema = json.dumps({"pattern": "^" + temporal_lookahead(name, str(deadline))})
        assert (not find_violation(schema, f'"{value}"')) == compare(value, deadline)
