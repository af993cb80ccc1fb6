"""Scripted tokens through a reply: detokenising, stops and ends, with real tokenizers."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from endstop.contract.constraint import Constraint, Literals, Regex
from endstop.contract.events import Logprob
from endstop.contract.request import Request, Stops
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from endstop.worker.decode.choice import Choice
from tests.conftest import SMOL
from tests.contract.test_stops import naive_stop
from tests.tokenizers import sentencepiece_like
from tests.worker.engines import BYTES, EOS, Result, hub_model

BOS = 257


def start(vocabulary=BYTES, shape=None, max_tokens=99, **fields):
    plan = grammar = None
    if shape:
        compiler = Compiler(vocabulary)
        plan = compiler.plans(Constraint(shape))[0]
        grammar = compiler.load(plan, compiler.compile(plan))
    return Choice(Request("test", (0,), max_tokens, plan=plan, **fields), 0, vocabulary, grammar)


def play(script, vocabulary=BYTES, shape=None, **fields):
    reply, result = start(vocabulary, shape, len(script), **fields), Result()
    events = reply.end_if_spent()
    for token in script:
        if not reply.finished:
            assert reply.row().allows(token)
            events += (
                reply.record(reply.accept(token), Logprob(token, -1.0)) + reply.stream_deltas()
            )
    for event in events:
        result.add(event)
    choice = result.choices[0]
    assert choice.tokens == list(script[: choice.end.completion_tokens])
    assert [entry.token for entry in choice.logprobs] == choice.tokens
    return choice


def summary(choice):
    return choice.text, choice.end.reason, choice.end.stop_reason


@st.composite
def split_bytes(draw):
    data = draw(st.text("ab é漢🦔", min_size=1, max_size=16)).encode()
    data += draw(st.sampled_from([b"", b"\xf0\x9f", b"\xffa"]))
    cuts = sorted(draw(st.sets(st.integers(1, len(data)))) | {0, len(data)})
    return tuple(data[a:b] for a, b in pairwise(cuts))


@settings(max_examples=500)
@given(
    split_bytes(), st.lists(st.text("ab é漢🦔", min_size=1, max_size=3), max_size=3), st.booleans()
)
def test_streamed_pieces_join_to_the_whole_reply_and_the_naive_one(tokens, strings, include):
    vocabulary = Vocabulary(tokens, frozenset(), frozenset())
    stops = Stops(tuple(strings), include_in_output=include)
    whole, streamed = (
        play(range(len(tokens)), vocabulary, stops=stops, stream=stream) for stream in (False, True)
    )
    text, match = naive_stop(b"".join(tokens).decode(errors="replace"), strings, include)
    assert summary(whole) == summary(streamed) == (text, "stop" if match else "length", match)
    assert whole.end == streamed.end
    assert len(whole.deltas) <= 1


@cache
def real(name):
    tokenizer = (
        AutoTokenizer.from_pretrained(hub_model(SMOL)) if name == "bytes" else sentencepiece_like()
    )
    return tokenizer, read_vocabulary(tokenizer, frozenset({tokenizer.eos_token_id}))


@pytest.mark.parametrize("name", ["bytes", "sentencepiece"])
@given(
    st.lists(st.sampled_from([" ", "  ", "\n", "the", "é", "漢字", "🧑‍🔧", "𠮷", "."]), min_size=1)
)
def test_text_is_what_the_tokenizer_decodes(name, words):
    tokenizer, vocabulary = real(name)
    script = tokenizer.encode("".join(words), add_special_tokens=False)
    reply = play(script, vocabulary, stream=True)
    assert reply.text == tokenizer.decode(script, clean_up_tokenization_spaces=False)
    assert not any("\ufffd" in delta for delta in reply.deltas)

    prompt = tokenizer.encode("so", add_special_tokens=False)
    carried_on = play(script, vocabulary, continues_prompt=True).text
    assert "so" + carried_on == tokenizer.decode(
        prompt + script, clean_up_tokenization_spaces=False
    )


def test_a_constrained_reply_never_gains_the_space_that_a_tokenizer_puts_first():
    tokenizer, vocabulary = real("sentencepiece")
    script = tokenizer.encode("the end", add_special_tokens=False)
    assert vocabulary.tokens[script[0]].startswith(b" ")
    reply = play(script, vocabulary, Literals(("the end",)), continues_prompt=True)
    assert summary(reply) == ("the end", "stop", None)


def test_logprobs_travel_with_the_text_that_was_held():
    reply = start(stops=Stops(("abc",)), stream=True)
    events = [
        reply.record(reply.accept(token), None) + reply.stream_deltas() for token in "xabé".encode()
    ]
    assert [[(delta.text, bytes(delta.tokens)) for delta in step] for step in events] == [
        [("x", b"x")],
        [],
        [],
        [],
        [("abé", "abé".encode())],
    ]


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        ([*b"a", EOS, *b"b"], {}, ("a", "stop", None)),
        ([*b"a", EOS, *b"b"], {"ignore_eos": True}, ("ab", "length", None)),
        ([*b"a", EOS, *b"b"], {"ignore_eos": True, "token_ids": {EOS}}, ("a", "stop", EOS)),
        (b"a,b", {"token_ids": {44}}, ("a", "stop", 44)),
        (b"a,b", {"token_ids": {44}, "include_in_output": True}, ("a,", "stop", 44)),
        ([*b"ab", EOS], {"strings": ("abc",)}, ("ab", "stop", None)),
        ([*b"a", EOS], {"strings": ("</s>",)}, ("a", "stop", "</s>")),
        ([*b"a", BOS, *b"b"], {"strings": ("<s>",)}, ("a", "stop", "<s>")),
        ([*b"a", BOS, *b"bc"], {"strings": ("<s>b",)}, ("a", "stop", "<s>b")),
        ([*b"a", BOS, *b"cd"], {"strings": ("<s>b",)}, ("acd", "length", None)),
        ([*b"xa", BOS, *b"bc"], {"strings": ("ab", "s")}, ("x", "stop", "ab")),
        (b"a,b,c,d", {"strings": (",",), "min_tokens": 3}, ("a,b", "stop", ",")),
        (b"a,b,c,d", {"strings": (",",), "min_tokens": 4}, ("a,b,c", "stop", ",")),
    ],
)
def test_what_ends_a_free_reply(script, fields, expected):
    stops = replace(Stops(**fields), token_ids=frozenset(fields.get("token_ids", ())))
    for stream in (False, True):
        assert summary(play(script, stops=stops, stream=stream)) == expected


def test_special_tokens_are_shown_on_request_but_the_end_token_is_not():
    assert play([*b"a", BOS, EOS], skip_special_tokens=False).text == "a<s>"


def test_end_tokens_are_banned_until_min_tokens():
    reply = start(stops=Stops(token_ids=frozenset({44}), min_tokens=1))
    assert not reply.row().allows(EOS)
    assert not reply.row().allows(44)
    reply.record(reply.accept(97), None)
    assert reply.row().allows(EOS)


@pytest.mark.parametrize(
    ("stops", "reason"), [(Stops((",",)), ","), (Stops(token_ids=frozenset({44})), 44)]
)
def test_a_stop_counts_only_after_a_complete_match(stops, reason):
    reply = play(b"(a,a),(a)", shape=Regex(r"\([a,]+\)(,\(a\))*"), stops=stops, stream=True)
    assert summary(reply) == ("(a,a)", "stop", reason)
    assert reply.deltas == list("(a,a)")


def test_an_end_token_is_allowed_only_where_the_match_is_complete():
    reply, allowed = start(shape=Regex("(ab)+")), []
    for token in b"abab":
        allowed.append(reply.row().allows(EOS))
        reply.record(reply.accept(token), None)
    assert allowed == [False, False, True, False]


@pytest.mark.parametrize(("token", "text"), [(EOS, "ab</s>"), (44, "ab,")])
def test_a_stop_token_that_is_shown_can_end_an_open_match(token, text):
    stops = Stops(token_ids=frozenset({token}), include_in_output=True)
    reply = play(
        [*b"ab", token, *b"ab"], shape=Regex("(ab)+"), stops=stops, skip_special_tokens=False
    )
    assert summary(reply) == (text, "stop", token)


@pytest.mark.parametrize("close", [False, True])
def test_an_open_match_that_the_budget_ends_counts_as_closed(close):
    reply = play(b"123", shape=Regex("[0-9]+"), close=close)
    assert (reply.text, reply.end.reason, reply.end.closed_early) == ("123", "length", close)


@pytest.mark.parametrize("text", ["", "yes"])
def test_a_grammar_that_can_go_no_further_ends_the_reply_whatever_was_asked(text):
    reply = play(b"yes!", shape=Literals((text,)), stops=Stops(ignore_eos=True, min_tokens=4))
    assert summary(reply) == (text, "stop", None)
