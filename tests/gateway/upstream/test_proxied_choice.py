"""Properties of text-level closing and of the GBNF that is sent, with no server."""

import json

import jsonschema
import pytest
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.contract.constraint import Constraint, JsonSchema, Regex
from endstop.contract.errors import BadRequest
from endstop.contract.events import Delta
from endstop.contract.request import ForwardedText, Request, Stops
from endstop.gateway.upstream.client.chunks import TokenCounts, UpstreamChunk
from endstop.gateway.upstream.proxied_choice import ProxiedChoice, estimate_tokens
from endstop.grammar_cache.compile.for_upstreams import BYTES, TextCompiler
from tests.api.caller import record

PROMPT = ForwardedText("Hi", {})
COMPILER = TextCompiler(BYTES)
TAGS = {"items": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 4}, "maxItems": 3}
SCHEMA = record(name={"type": "string", "maxLength": 40}, tags=TAGS, size={"type": "integer"})
documents = st.tuples(
    st.text(max_size=45), st.lists(st.text("abC", max_size=5), max_size=4), st.integers(-999, 999)
).map(lambda values: dict(zip(SCHEMA["properties"], values, strict=True)))


def compiled(shape):
    [plan] = COMPILER.plans(Constraint(shape))
    return plan, COMPILER.load(plan, COMPILER.compile(plan))


PLAN, GRAMMAR = compiled(JsonSchema(json.dumps(SCHEMA)))


def is_valid(document):
    return jsonschema.Draft202012Validator(SCHEMA).is_valid(document)


@pytest.fixture(scope="module")
def sent():
    return xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([])).compile_grammar(PLAN.source)


@given(documents, st.sampled_from([None, 2]))
def test_the_grammar_that_is_sent_takes_just_the_valid_documents(sent, document, indent):
    matcher = xgrammar.GrammarMatcher(sent, terminate_without_stop_token=True)
    text = json.dumps(document, indent=indent, ensure_ascii=False)
    assert (matcher.accept_string(text) and matcher.is_terminated()) == is_valid(document)


@settings(max_examples=200)
@given(documents.filter(is_valid), st.integers(1, 5), st.integers(0, 60))
def test_at_any_budget_a_reply_validates_fits_and_is_unchanged_if_it_has_room(
    document, size, spare
):
    text, budget = json.dumps(document), estimate_tokens(GRAMMAR.tracker.shortest) + spare
    request = Request("", PROMPT, budget, plan=PLAN, close=True, stops=Stops(('"', ",")))
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    proxied, deltas = ProxiedChoice(request, 0, GRAMMAR), []
    for piece in pieces[:budget]:
        deltas += proxied.take(UpstreamChunk(0, None, piece)) if proxied.wants_more else []
    if proxied.wants_more:
        deltas += proxied.take(
            UpstreamChunk(0, None, finish="length" if len(pieces) >= budget else "stop")
        )
    reply, end = "".join(delta.text for delta in deltas), proxied.finished(False)
    assert all(isinstance(delta, Delta) and delta.text for delta in deltas)
    assert is_valid(json.loads(reply))
    assert end.completion_tokens <= budget
    assert end.closed_early or (reply, end.reason) == (text, "stop")
    assert not end.closed_early or len(pieces) + 20 > budget


def test_of_a_piece_of_many_tokens_those_that_fit_are_kept():
    plan, grammar = compiled(JsonSchema('{"type": "string"}'))
    proxied = ProxiedChoice(Request("", PROMPT, 6, plan=plan, close=True), 0, grammar)
    deltas = proxied.take(UpstreamChunk(0, TokenCounts(6, 1, 0), '"abcde', finish="length"))
    assert ("".join(delta.text for delta in deltas), proxied.generated) == ('"abcd"', 6)


def test_what_is_too_large_to_write_is_left_to_the_check_or_refused():
    long = {"type": "string", "pattern": "^a[a-z]*$", "maxLength": 5000}
    assert compiled(JsonSchema(json.dumps(long)))[0].loosened
    with pytest.raises(BadRequest, match="too large"):
        compiled(Regex("a{1,5000}"))
