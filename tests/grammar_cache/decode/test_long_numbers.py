"""A number is written whole, or its reply is cut off. It is never shortened."""

import json

import pytest

from endstop.contract.constraint import Constraint, JsonSchema, Regex
from endstop.contract.request import ForwardedText, Request
from endstop.gateway.upstream.client.chunks import UpstreamChunk
from endstop.gateway.upstream.proxied_choice import ProxiedChoice
from endstop.grammar_cache.compile.explaining import explain
from endstop.grammar_cache.compile.for_upstreams import BYTES, TextCompiler
from endstop.grammar_cache.validate.checking import find_violation
from endstop.worker.decode.choice import Choice
from tests.grammar_cache.grammars import record, small

SIDECAR = TextCompiler(BYTES)
INTEGER, NUMBER = {"type": "integer"}, {"type": "number"}
WHOLE = [
    (INTEGER, "-" + "8" * 100),
    (INTEGER | {"minimum": 1, "multipleOf": 7}, "14" * 45),
    (INTEGER | {"multipleOf": 13}, "26" * 45),
    (INTEGER | {"minimum": 10**150}, "4" * 152),
    (NUMBER, "3" * 100 + "." + "4" * 100),
    (NUMBER, "6.02e+123"),
    (NUMBER | {"multipleOf": 0.03}, "9" * 85 + ".06"),
    (NUMBER | {"minimum": 0.5, "maximum": 2}, "1." + "7" * 100),
    ({"type": "string", "pattern": r"^\d+$"}, '"' + "5" * 150 + '"'),
    ({"type": "string"}, '"a: 1e999"'),
    ({"format": "time"}, '"10:00:00.' + "1" * 12 + 'Z"'),
    ({"format": "duration"}, '"PT3000000000S"'),
]
CUT = [
    (INTEGER, "8" * 100, "8"),
    (INTEGER | {"multipleOf": 7}, "7" * 100, "7"),
    (INTEGER | {"multipleOf": 13}, "13" * 50, "13"),
    (INTEGER | {"multipleOf": 50, "maximum": 1e300}, "5" * 100, "50"),
    (NUMBER | {"exclusiveMinimum": 0, "maximum": 1}, "0." + "0" * 100, "1"),
    (NUMBER | {"multipleOf": 0.5}, "0.5" + "0" * 99, "0"),
    (NUMBER, "1e99", "9"),
    (NUMBER | {"minimum": 1}, "1.8e30", "8"),
    (NUMBER, "1e-100", "0"),
    ({"format": "time"}, '"10:00:00.' + "1" * 100, '1Z"'),
]


def from_worker(schema, text, close):
    """The reply of a model that writes the text, and then the first token that it may."""
    request = Request("", (1,), 400, close=close)
    choice = Choice(request, 0, small().vocabulary, small().grammar(schema))
    script = iter(small().compiler.tokens.speller.tokens(text.encode()))
    while not choice.finished:
        row, wanted = choice.row(), next(script, 0)
        assert close or row.allows(wanted)
        token = next(filter(row.allows, (wanted, *range(len(small().vocabulary)))))
        events = choice.record(choice.accept(token), None)
    return events[0].text, events[1].reason


def from_sidecar(schema, text, close):
    [plan] = SIDECAR.plans(Constraint(JsonSchema(json.dumps(schema))))
    request = Request("", ForwardedText("Hi", {}), 400, plan=plan, close=close)
    proxied, deltas = ProxiedChoice(request, 0, SIDECAR.load(plan, SIDECAR.compile(plan))), []
    for piece in (
        *(UpstreamChunk(0, None, char) for char in text),
        UpstreamChunk(0, None, finish="stop"),
    ):
        deltas += proxied.take(piece) if proxied.wants_more else []
    return "".join(delta.text for delta in deltas), proxied.finished(False).reason


both_ways = pytest.mark.parametrize("reply", [from_worker, from_sidecar])


@both_ways
@pytest.mark.parametrize(("field", "value"), WHOLE, ids=lambda value: str(value)[:40])
def test_a_long_value_comes_whole(reply, field, value):
    schema, text = record(n=field), f'{{"n": {value}}}'
    assert reply(schema, text, False) == (text, "stop")
    assert not find_violation(json.dumps(schema), text)


@both_ways
@pytest.mark.parametrize(("field", "kept", "lost"), CUT, ids=lambda value: str(value)[:40])
def test_a_reply_is_cut_off_at_the_digit_that_is_too_many(reply, field, kept, lost):
    text, reason = reply(record(n=field), f'{{"n": {kept}{lost}}}', False)
    assert (text, reason) == ('{"n": ' + kept, "length")


@both_ways
@pytest.mark.parametrize("index", [1, 4, 6])
def test_a_closing_starts_at_that_digit_for_those_who_ask(reply, index):
    field, kept, lost = CUT[index]
    schema = record(n=field, m=INTEGER)
    text, reason = reply(schema, f'{{"n": {kept}{lost}, "m": 1}}', True)
    assert reason == "length"
    assert text.startswith('{"n": ' + kept)
    assert not find_violation(json.dumps(schema), text)


def test_a_regex_has_as_many_digits_as_it_says():
    assert small().accepts(small().grammar(Regex(r"\d+e\d+")), "1" * 120 + "e9999")


def test_an_example_with_too_many_digits_is_not_writable():
    tried = explain(small().compiler, small().plan(NUMBER), ["1" * 100, "1" * 101, "2e308"])
    assert [each.get("offset") for each in tried["examples"]] == [None, 100, 4]
    assert "cut off" in tried["examples"][1]["reason"]


@pytest.mark.parametrize("document", ["1e999", '{"a": [-1.8e308]}'])
def test_the_check_refuses_what_a_program_would_read_as_infinity(document):
    assert "infinity" in find_violation("{}", document).message
