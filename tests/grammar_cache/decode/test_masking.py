"""Masks from our own automaton, which stand in wherever a backend gives up or can't be exact."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from endstop.contract.constraint import GrammarText, Regex
from endstop.grammar_cache.decode.guides import Grammar
from endstop.grammar_cache.decode.masking import Masks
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
