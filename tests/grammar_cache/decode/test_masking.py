"""Masks from our own automaton, which stand in wherever a backend gives up or can't be exact."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from endstop.contract.constraint import GrammarText, Regex
from endstop.contract.errors import Unsatisfied
from endstop.grammar_cache.backends import llguidance
from endstop.grammar_cache.backends.interface import GaveUp
from endstop.grammar_cache.decode import masking
from endstop.grammar_cache.decode.guides import Grammar
from endstop.grammar_cache.decode.masking import Masks
from endstop.grammar_cache.language.derivatives import Overworked
from loadtest.replay import allowed_tokens, generate, stubborn, wandering
from tests.grammar_cache.grammars import record, small, smol

INTEGER, STRING = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    "shape",
    [
        record(name=STRING | {"maxLength": 12}, size={"type": "number", "minimum": 2}),
        {"properties": {"é": {"items": {"$ref": "#"}}, "b": {"enum": ["緑", 1]}, "c": INTEGER}},
        Regex(r"[α-ω]{2,5}( \p{Lu}\w*)+\."),
    ],
)
def test_they_equal_llguidances_on_a_real_vocabulary(shape):
    bench = smol()
    theirs = bench.grammar(shape, backend="llguidance")
    ours = Grammar(Masks(theirs.tokens, theirs.tracker), None, 0)
    for seed in range(3):
        choose, guides = wandering(bench.vocabulary)(random.Random(seed)), (theirs, ours)
        guides = [grammar.guide(None) for grammar in guides]
        for _ in range(25):
            assert np.array_equal(*(guide.mask() for guide in guides))
            if not len(allowed := allowed_tokens(guides[0])):
                break
            token = choose(allowed)
            assert [guide.advance(token) for guide in guides] == [token, token]


@pytest.mark.parametrize(
    "schema",
    [
        {"patternProperties": {"[a-z0-9/-]{1,180}": STRING}, "minProperties": 1},
        {"type": "string", "pattern": r"\d.{120}", "maxLength": 900},
    ],
)
def test_a_pattern_that_overwhelms_a_lexer_still_ends_in_a_valid_reply(schema):
    bench = smol()
    choose = wandering(bench.vocabulary)(random.Random(0))
    reply = generate(bench.grammar(schema).guide(70), bench.vocabulary, choose, 70)
    jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize("chooser", [wandering, stubborn])
@pytest.mark.parametrize(
    ("source", "pattern"),
    [
        ('root ::= root root | [a-z0-9 ]+ | "(" root ")"', r"[a-z0-9 ()]+"),
        ('root ::= "<p>" body "</p>" [yn]\nbody ::= .*', r"(?s)<p>.*</p>[yn]"),
        ('root ::= (.* "a")* .* "end"', r"(?s).*end"),
    ],
)
def test_an_ambiguous_grammar_is_followed_and_closed(source, pattern, chooser):
    grammar, vocabulary = small().grammar(GrammarText(source)), small().vocabulary
    for seed in range(3):
        reply = generate(
            grammar.guide(30), vocabulary, chooser(vocabulary)(random.Random(seed)), 30
        )
        assert reply.complete and re.fullmatch(pattern, reply.text)
        assert reply.text.count("(") == reply.text.count(")") or "(?s)" in pattern


def gives_up(*arguments):
    raise GaveUp


def overworked(*arguments):
    raise Overworked


KEYS = {"type": "object", "properties": dict.fromkeys("abcdefg", INTEGER)}
"""xgrammar tracks only five optional keys, so the plan gives these masks to our automaton."""


def after(grammar, text):
    guide = grammar.guide(None)
    for byte in text:
        guide.advance(small().vocabulary.tokens.index(bytes([byte])))
    return guide


def offers(guide, text):
    return small().vocabulary.tokens.index(text) in allowed_tokens(guide)


def test_the_automaton_takes_over_from_a_backend_that_gives_up(monkeypatch):
    guides = [after(small().grammar(KEYS, backend="llguidance"), b'{"a":1,"') for _ in range(2)]
    expected = guides[0].mask()
    monkeypatch.setattr(llguidance._Matcher, "fill_mask", gives_up)
    assert np.array_equal(guides[1].mask(), expected)


def test_a_backend_s_loose_mask_serves_only_the_reply_that_the_automaton_gave_up_on(monkeypatch):
    grammar = small().grammar(KEYS, backend="xgrammar")
    with monkeypatch.context() as patched:
        patched.setattr(masking, "allowed_tokens", overworked)
        guide = after(grammar, b'{"b":1,"')
        assert offers(guide, b"b")
    assert not offers(after(grammar, b'{"b":1,"'), b"b")
    for byte in b'c":1,"':
        guide.advance(small().vocabulary.tokens.index(bytes([byte])))
    assert not offers(guide, b"c")


def test_a_reply_fails_when_both_sources_give_up(monkeypatch):
    guide = after(small().grammar(KEYS, backend="llguidance"), b'{"')
    monkeypatch.setattr(llguidance._Matcher, "fill_mask", gives_up)
    monkeypatch.setattr(masking, "allowed_tokens", overworked)
    with pytest.raises(Unsatisfied) as raised:
        guide.mask()
    assert raised.value.code == "grammar_too_ambiguous"
