"""A string's length limits mean the same in an upstream's GBNF, and suit xgrammar."""

import json

import pytest
import xgrammar

from endstop.contract.constraint import Constraint, GrammarText, JsonSchema
from endstop.grammar_cache.compile.for_upstreams import BYTES, TextCompiler
from endstop.grammar_cache.gbnf.counting import BLOCK
from tests.grammar_cache.grammars import Reader

WORD = b" word"
TOKENS = [*BYTES.tokens, WORD]


def gbnf(schema):
    return TextCompiler(BYTES).plans(Constraint(JsonSchema(json.dumps(schema))))[0].source


def compiled(source):
    tokenizer = xgrammar.TokenizerInfo(TOKENS, stop_token_ids=list(BYTES.eos))
    return xgrammar.GrammarCompiler(tokenizer, max_threads=1).compile_grammar(source)


def reads(grammar, text):
    matcher = xgrammar.GrammarMatcher(grammar)
    return matcher.accept_string(text) and matcher.is_completed()


@pytest.mark.parametrize(
    ("least", "most"),
    [
        *((0, most) for most in (60, BLOCK, BLOCK + 1, 2 * BLOCK, 1000)),
        *((least, None) for least in (20, BLOCK, 2 * BLOCK + 1)),
        *((1, 255), (40, 40), (BLOCK + 2, 3 * BLOCK)),
    ],
)
@pytest.mark.parametrize("extra", [{}, {"type": ["string", "null"]}])
def test_a_string_may_have_just_the_lengths_that_its_schema_allows(least, most, extra):
    limits = {"minLength": least} | ({} if most is None else {"maxLength": most})
    grammar = compiled(gbnf({"type": "string"} | limits | extra))
    edges = (0, least, most or 1500, BLOCK, 2 * BLOCK, least + BLOCK)
    for length in {max(edge + step, 0) for edge in edges for step in (-1, 0, 1)}:
        fits = least <= length <= (most or length)
        for ascii_only in (False, True):
            text = json.dumps(('a"é\n🦔' * length)[:length], ensure_ascii=ascii_only)
            assert reads(grammar, text) == fits, length
    assert reads(grammar, "null") == bool(extra)


def test_what_follows_a_counted_part_of_a_pattern_must_come_too():
    source = gbnf({"type": "string", "pattern": "^x.{2,200}-[0-9].{0,30}!$"})
    grammar, ours = compiled(source), Reader(GrammarText(source))
    for first, second, end, fits in [
        (2, 0, "!", True),
        (200, 30, "!", True),
        (1, 0, "!", False),
        (201, 0, "!", False),
        (150, 31, "!", False),
        (150, 3, "", False),
    ]:
        text = json.dumps("x" + '"' * first + "-7" + "b" * second + end)
        assert reads(grammar, text) == ours.reads(text) == fits


@pytest.mark.parametrize("limits", [{"maxLength": 60}, {"minLength": 20}, {"maxLength": 4000}])
def test_xgrammar_leaves_no_word_of_a_string_to_be_tried_at_each_mask(limits):
    grammar = compiled(gbnf({"type": "string"} | limits))
    masks = [mask for _, mask in json.loads(grammar.serialize_json())["adaptive_token_mask_cache"]]
    # xgrammar numbers the tokens in their sorted order, without the end token.
    word = sorted(text for text in TOKENS if text != b"</s>").index(WORD)
    assert masks and not any(word in mask["uncertain_indices"] for mask in masks)
