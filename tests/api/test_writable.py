"""/v1/grammars says that the right values can be written, and that their near misses can't."""

import json

import pytest

from tests.api.caller import record

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def check(tiny, schema, right, wrong, **options):
    examples = [json.dumps(value, ensure_ascii=False) for value in (*right, *wrong)]
    body = {"structured_outputs": {"json": schema, **options}, "examples": examples}
    response = tiny.http.post("/v1/grammars", json=body)
    assert response.status_code == 200, response.text
    verdicts = zip(examples, response.json()["examples"], strict=True)
    assert [text for text, each in verdicts if each["writable"]] == examples[: len(right)]


def pet(kind, **fields):
    tag = {"const": kind, "default": kind}
    return {"type": "object", "properties": {"pet": tag, **fields}, "required": list(fields)}


def keyed_by(*names):
    return {"type": "object", "propertyNames": {"enum": names}, "additionalProperties": INTEGER}


SCHEMAS = {
    "keywords-without-a-type": ({"pattern": "^Z[a-f]*$", "maxLength": 3}, ["Zab"], ["Zabc", "ab"]),
    "unanchored-pattern": (STRING | {"pattern": "v[0-9]"}, ["v2", "rev2b"], ["v", "V2"]),
    "nullable-list": (
        {"type": ["array", "null"], "items": INTEGER | {"maximum": 4}, "maxItems": 1},
        [None, [], [4]],
        [[5], [1, 2], ["a"]],
    ),
    "string-keys": (keyed_by("am", "pm"), [{"pm": 1, "am": 2}], [{"noon": 1}]),
    "integer-keys": (keyed_by(10, 20), [{"20": 1, "10": 2}], [{"30": 1}]),
    "discriminator": (
        {
            "$defs": {"Cat": pet("cat", lives=INTEGER), "Dog": pet("dog", tricks=INTEGER)},
            "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
            "discriminator": {"propertyName": "pet"},
        },
        [{"pet": "cat", "lives": 9}, {"pet": "dog", "tricks": 1}],
        [{"pet": "dog", "lives": 9}, {"lives": 9}],
    ),
    "wide-integers": (
        INTEGER | {"minimum": 1 - 2**53, "maximum": 2**63 - 1},
        [1 - 2**53, 2**53 + 1, 2**63 - 1],
        [-(2**53), 2**63],
    ),
    "wide-numbers": ({"type": "number", "minimum": -1e308, "maximum": 1e308}, [2.5, -3e250], []),
    "pydantic-bounds": (INTEGER | {"ge": 10, "le": 12}, [10, 12], [9, 13]),
    "date": (STRING | {"format": "date"}, ["2000-02-29"], ["1900-02-29", "2031-11-31"]),
    "duration": (STRING | {"format": "duration"}, ["P3W", "P2DT45M"], ["P", "45M"]),
    "set": (
        {"type": "array", "items": {"enum": ["r", "g", "b"]}, "uniqueItems": True},
        [["b", "r"], []],
        [["b", "r", "b"]],
    ),
    "tuple": (
        {"type": "array", "prefixItems": [STRING, INTEGER], "minItems": 2, "maxItems": 2},
        [["a", 1]],
        [[1, "a"], ["a"], ["a", 1, 1]],
    ),
}


@pytest.mark.parametrize(("schema", "right", "wrong"), SCHEMAS.values(), ids=SCHEMAS)
def test_a_schema_allows_its_values_and_no_near_miss(tiny, schema, right, wrong):
    check(tiny, schema, right, wrong)


@pytest.mark.parametrize(
    "schema",
    [{"properties": {"x": INTEGER, "y": INTEGER}}, {"additionalProperties": INTEGER}],
    ids=["listed", "unlisted"],
)
def test_a_key_can_be_written_only_once(tiny, schema):
    examples = ['{"x": 1, "y": 2}', '{"x": 1, "y": 2, "x": 3}']
    body = {"guided_json": schema | {"type": "object"}, "examples": examples}
    report = tiny.http.post("/v1/grammars", json=body).json()
    assert [each["writable"] for each in report["examples"]] == [True, False]


def test_a_date_time_needs_a_zone_and_its_author_is_warned(tiny):
    schema = record(due=STRING | {"format": "date-time"})
    check(tiny, schema, [{"due": "2030-01-09T08:00:00Z"}], [{"due": "2030-01-09T08:00:00"}])
    [warning] = tiny.http.post("/v1/grammars", json={"guided_json": schema}).json()["warnings"]
    assert warning["pointer"] == "/properties/due" and "zone" in warning["message"]


QUOTES = {
    "layout": (
        "Ship to Mill\r\n  Road by the ﬁfth, un-\npacked.\fEnd",
        ["Mill\r\n  Road", "Mill Road", "ﬁfth", "un-\npacked.\fEnd"],
        ["Mill by"],
    ),
    "typography": (
        "Luca D’Amico paid 40\u00a0EUR, “in full”.",
        ["Luca D’Amico", "40\u00a0EUR", "40 EUR", "“in full”", "in full"],
        ["\u00a0EUR", "41 EUR", "Luca Amico"],
    ),
    "vowel-signs": ("किताब मेरी है", ["किताब", "मेरी"], ["कि", "मेर", "री"]),
    "combining-accents": ("Zoe\u0308 in Co\u0301rdoba", ["Zoe\u0308"], ["Zoe", "Co", "rdoba"]),
    "escapes": ('A 3" pipe, in D:\\new\\tab', ['3" pipe', "D:\\new\\tab"], ["3 pipe"]),
}


@pytest.mark.parametrize(("source", "right", "wrong"), QUOTES.values(), ids=QUOTES)
def test_a_quote_is_whole_words_of_its_source(tiny, source, right, wrong):
    check(tiny, STRING | {"x-quote": True}, right, wrong, source=source)


NUMBERS = {
    "units": (
        "EUR68 buys 250ml at 12.5%, or €3.49, or Rs.720",
        [68, 250, 12.5, 3.49, 720],
        [6, 25, 49],
    ),
    "minus-signs": ("Lows of −11.5 and –8, a credit of -£6.30", [-11.5, -8, -6.3], [11.5, 6.3]),
    "sign": ("Net: -930.00", [-930], [930]),
    "indian-groups": ("₹4,56,789.25", [456789.25], [456789, 789.25]),
    "european-groups": (
        "51\u202f200,75 € or 8.640,10 € or 2'905.60 or 3’015.45",
        [51200.75, 8640.1, 2905.6, 3015.45],
        [51200.76, 640.1],
    ),
    "plain-space-groups": ("Summa 74 310,20 kr", [74310.2], [74310.3]),
}


@pytest.mark.parametrize(("source", "right", "wrong"), NUMBERS.values(), ids=NUMBERS)
def test_a_quoted_number_is_a_whole_amount_of_its_source(tiny, source, right, wrong):
    check(tiny, {"type": "number", "x-quote": True}, right, wrong, source=source)
