"""Constraints that leave one right reply, which a model with random weights must therefore give."""

import math

import pytest

from tests.api.caller import record, strict_json
from tests.gateway.wire import collected, refusal

SEVEN = {"type": "integer", "exclusiveMinimum": 6, "exclusiveMaximum": 8}
RANDOM = {"temperature": 1.5, "seed": 5, "n": 3, "max_tokens": 120}

ONLY_VALUES = {
    "item-bounds": ({"type": "array", "items": SEVEN, "minItems": 4, "maxItems": 4}, [7] * 4),
    "pattern-and-length": (
        {"type": "string", "pattern": "^(mi)+$", "minLength": 3, "maxLength": 5},
        "mimi",
    ),
    "all-of": (
        {"allOf": [{"$ref": "#/$defs/Seven"}, record(side={"const": "left"})]},
        {"floor": 7, "side": "left"},
    ),
    "type-list": (
        {"type": ["array", "null"], "items": SEVEN, "minItems": 1, "maxItems": 1}
        | {"not": {"type": "null"}},
        [7],
    ),
    "type-list-and-enum": ({"type": ["string", "null"], "enum": [3, None]}, None),
    "non-ascii-enum": ({"enum": ["Ærø 大阪 🚲", 1], "type": "string"}, "Ærø 大阪 🚲"),
    "lookahead": ({"type": "string", "pattern": "^(?!a)(?!.*bb)[ab]{2}$"}, "ba"),
    "annotations": (
        {"$ref": "#/$defs/Seven", "title": "Stop", "description": "Where.", "default": None},
        {"floor": 7},
    ),
}


@pytest.mark.parametrize(("schema", "value"), ONLY_VALUES.values(), ids=ONLY_VALUES)
def test_every_sample_is_the_only_value_that_the_schema_allows(tiny, schema, value):
    root = record(v=schema) | {"$defs": {"Seven": record(floor=SEVEN)}}
    wrapper = {"type": "json_schema", "json_schema": {"name": "a", "schema": root, "strict": True}}
    choices = collected(tiny.chat("Go.", response_format=wrapper, **RANDOM))
    assert [strict_json(each["text"]) for each in choices] == [{"v": value}] * 3


def test_a_set_that_needs_every_member_has_each_once_whatever_the_model_favours(tiny):
    schema = {"type": "array", "items": {"enum": [4, 5, 6]}, "minItems": 3, "uniqueItems": True}
    choice = tiny.choice("Go.", guided_json=schema, logit_bias=tiny.favouring("5"))
    first, *others = strict_json(choice["text"])
    assert (first, sorted(others)) == (5, [4, 6])


def fallback(tiny):
    """A weaker bias, which writes a string of z's wherever the favoured tokens are masked."""
    return dict.fromkeys([*tiny.tokens('"'), *tiny.tokens("z")], 50)


@pytest.mark.parametrize("favoured", ["\t", "\n"], ids=ascii)
def test_a_string_of_bounded_length_takes_no_raw_control_character(tiny, favoured):
    schema = {"type": "string", "minLength": 5, "maxLength": 5}
    bias = tiny.favouring(favoured) | fallback(tiny)
    assert tiny.choice("Go.", guided_json=schema, logit_bias=bias)["text"] == '"zzzzz"'


def test_a_choice_may_hold_line_breaks_quotes_and_backslashes(tiny):
    text = 'one\r\n"two"\n\\three'
    assert tiny.choice("Go.", guided_choice=[text])["text"] == text


def test_top_logprobs_are_finite_where_the_mask_allows_fewer_tokens(tiny):
    fields = {"logprobs": True, "top_logprobs": 6, "logit_bias": tiny.favouring("7")}
    [choice] = strict_json(tiny.chat("Go.", guided_choice=["3", "7"], **fields).text)["choices"]
    [entry] = choice["logprobs"]["content"]
    assert choice["message"]["content"] == entry["token"] == "7"
    assert entry["top_logprobs"]
    assert all(math.isfinite(each["logprob"]) for each in (entry, *entry["top_logprobs"]))


def test_a_document_ends_cleanly_before_min_tokens(tiny):
    choice = tiny.choice("Go.", guided_json=record(floor=SEVEN), min_tokens=55)
    assert (strict_json(choice["text"]), choice["finish_reason"]) == ({"floor": 7}, "stop")


def test_a_favoured_stop_token_does_not_end_a_value(tiny):
    bias = tiny.favouring("<|im_start|>", "<|im_end|>") | fallback(tiny)
    fields = {"stop_token_ids": tiny.tokens("<|im_start|>"), "logit_bias": bias}
    choice = tiny.choice(
        "Go.", guided_json={"type": "string", "minLength": 3, "maxLength": 3}, **fields
    )
    assert (choice["text"], choice["finish_reason"]) == ('"zzz"', "stop")


@pytest.mark.parametrize(
    "idle",
    [
        {"tools": [], "tool_choice": "auto"},
        {"stop": [], "logit_bias": {}},
        {"reasoning_effort": "none"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_asks_for_nothing_leaves_the_reply_as_it_is(tiny, idle):
    plain = tiny.choice("Go.", guided_json=record(floor=SEVEN))
    assert strict_json(plain["text"]) == {"floor": 7}
    assert tiny.choice("Go.", guided_json=record(floor=SEVEN), **idle) == plain


@pytest.mark.parametrize(
    ("param", "broken", "cause"),
    [
        ("guided_json", record(crate={"$ref": "#/$defs/Crate"}), "#/$defs/Crate"),
        ("guided_json", record(code={"type": "string", "pattern": "(x[0-9]"}), "pattern"),
        ("guided_grammar", 'root ::= "a" (', "line 1"),
        ("stop", ["end", ""], "stop"),
    ],
    ids=["reference", "pattern", "grammar", "stop"],
)
def test_a_broken_field_is_named_and_the_next_request_is_served(tiny, param, broken, cause):
    error = refusal(tiny.chat("Go.", **{param: broken}))
    assert error["param"].startswith(param) and cause in error["message"]
    assert tiny.choice("Go.", guided_json=SEVEN)["text"] == "7"
