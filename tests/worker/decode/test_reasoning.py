"""Scripted models that reason, through a reply."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop.contract.constraint import GrammarText, JsonSchema, Regex
from endstop.contract.events import Delta, Logprob
from endstop.contract.request import Stops, Thinking
from endstop.contract.vocabulary import Vocabulary
from tests.worker.decode.test_choice import start
from tests.worker.engines import BYTES, EOS

OPEN, CLOSE = 258, 259
OBJECT = JsonSchema('{"properties":{"a":{"type":"string"}},"required":["a"]}')


def marked(special):
    tokens = (*BYTES.tokens, b"<think>", b"</think>")
    return Vocabulary(tokens, BYTES.special | ({OPEN, CLOSE} if special else set()), BYTES.eos)


STYLES = {
    "ordinary tokens": (marked(False), (OPEN,), (CLOSE,)),
    "special tokens": (marked(True), (OPEN,), (CLOSE,)),
    "spelled out": (BYTES, tuple(b"<think>"), tuple(b"</think>")),
}
every_style = pytest.mark.parametrize("style", STYLES)


def think(style, wishes, opened=False, budget=None, **fields):
    """The model says `wishes` where it may, then "z" or the lowest token allowed."""
    vocabulary, opening, closing = STYLES[style]
    thinking = Thinking(() if opened else opening, "</think>", closing, (10,), budget)
    reply = start(vocabulary, thinking=thinking, **fields)
    markers = {"<": opening, ">": closing, "$": [EOS], "(": b"<", ")": b">"}
    script = iter([token for char in wishes for token in markers.get(char, char.encode())])
    events = reply.end_if_spent()
    while not reply.finished:
        row, wish = reply.row(), next(script, ord("z"))
        token = reply.accept(next(t for t in (wish, *range(258)) if row.allows(t)))
        events += reply.record(token, Logprob(token, -1.0)) + reply.stream_deltas()
    *deltas, end = events
    assert all(isinstance(delta, Delta) and delta.text for delta in deltas)
    assert [token for event in events for token in event.tokens] == reply.tokens[1:]
    kinds = [delta.reasoning for delta in deltas]
    assert kinds == sorted(kinds, reverse=True)
    reasoning, answer = ("".join(d.text for d in deltas if d.reasoning == k) for k in (True, False))
    return reasoning, answer, end


@every_style
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("wishes", "fields", "reasoning", "answer"),
    [
        ("<hm é>\nyes$", {}, "hm é", "yes"),
        ("hm>\nyes$", {"opened": True}, "hm", "yes"),
        ("yes$", {}, "", "yes"),
        ("<a, b>\nc, d$", {"stops": Stops((",",))}, "a, b", "c"),
        ("<not json>\n12", {"shape": Regex("[0-9]{2}")}, "not json", "12"),
        ("12", {"shape": Regex("[0-9]{2}")}, "", "12"),
        ("<hm>\nb", {"shape": GrammarText('root ::= "a" | "b"')}, "hm", "b"),
    ],
)
def test_reasoning_is_free_and_apart(style, stream, wishes, fields, reasoning, answer):
    *texts, end = think(style, wishes, stream=stream, **fields)
    assert (*texts, end.reason) == (reasoning, answer, "stop")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("said", "fields", "answer"),
    [
        ("<table>", {}, "<table>"),
        ("<thin", {}, "<thin"),
        ("\n<b>", {}, "\n<b>"),
        ("<thin air", {"max_tokens": 3}, "<th"),
        ("<this>", {"stops": Stops(("th",))}, "<"),
        ("<tr>", {"shape": Regex("<[a-z]+>")}, "<tr>"),
    ],
)
def test_an_answer_may_start_as_the_opening_does(stream, said, fields, answer):
    wishes = said.replace("<", "(").replace(">", ")") + "$"
    assert think("spelled out", wishes, stream=stream, **fields)[:2] == ("", answer)


@every_style
@pytest.mark.parametrize("budget", [0, 1, 5])
def test_reasoning_is_ended_at_its_budget(style, budget):
    reasoning, answer, end = think(style, "<", budget=budget, shape=Regex("ok"))
    _, opening, closing = STYLES[style]
    assert (reasoning, answer, end.reason) == ("z" * budget, "ok", "stop")
    assert end.reasoning_tokens == len(opening) + budget + len(closing) + 1


@every_style
def test_an_end_token_ends_the_reasoning_and_not_the_reply(style):
    assert think(style, "<hm$", shape=Regex("ok"))[:2] == ("hm", "ok")


@given(st.sampled_from(list(STYLES)), st.booleans(), st.integers(8, 80))
def test_endless_reasoning_leaves_room_for_a_valid_answer(style, opened, max_tokens):
    max_tokens += opened * (len(STYLES[style][2]) + 1)
    fields = {"shape": OBJECT, "close": True, "max_tokens": max_tokens}
    _, answer, end = think(style, "" if opened else "<", opened, **fields)
    assert isinstance(json.loads(answer)["a"], str)
    assert end.completion_tokens <= max_tokens


@every_style
@pytest.mark.parametrize("start", ["\n<", "\n\n<", "\n(t<", "(think)"])
def test_the_thought_pays_for_every_token_before_it(style, start):
    shape = Regex(r"[\n<think]*a{20}")
    for max_tokens in range(20, 50):
        _, answer, end = think(style, start, shape=shape, close=True, max_tokens=max_tokens)
        assert answer.endswith("a" * 20), max_tokens
        assert end.completion_tokens <= max_tokens


@every_style
def test_line_breaks_before_the_opening_take_nothing_from_a_budget(style):
    assert think(style, "\n\n<", budget=5, max_tokens=80)[0] == "zzzzz"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("budget", range(2, 11))
def test_a_budget_that_ends_inside_the_models_own_mark_finishes_it(budget, stream):
    fields = {"opened": True, "budget": budget, "shape": Regex("ok"), "stream": stream}
    reasoning, answer, end = think("spelled out", "hm>", **fields)
    assert (reasoning, answer, end.reasoning_tokens) == ("hm", "ok", len("hm</think>\n"))


@every_style
def test_endless_reasoning_leaves_half_of_the_budget_for_free_text(style):
    reasoning, answer, end = think(style, "<", max_tokens=80)
    assert (bool(reasoning), answer, end.reason) == (True, "z" * 40, "length")
