import json
import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from endstop.contract.constraint import Regex
from endstop.contract.errors import BadRequest
from endstop.grammar_cache.decode.spelling import Speller
from endstop.grammar_cache.validate.checking import find_violation
from loadtest.replay import allowed_tokens, follow, generate, stubborn, wandering
from tests.grammar_cache.grammars import BACKENDS, record, small, smol
from tests.grammar_cache.random_schemas import schemas

ORDER = record(
    gate={"type": "string", "pattern": "G[1-4]"},
    day={"type": "string", "format": "date"},
    lines={
        "type": "array",
        "minItems": 1,
        "items": record(
            name={"type": "string", "minLength": 2},
            share={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        ),
    },
)


def replies(bench, plan, extra_budgets, seed=0):
    """Hostile replies at budgets from the shortest known document up, each checked to fit."""
    grammar, rng = bench.load(plan), random.Random(seed)
    shortest = grammar.shortest_tokens
    for kind in (stubborn(bench.vocabulary), wandering(bench.vocabulary)):
        for budget in (shortest + extra for extra in extra_budgets):
            reply = generate(grammar.guide(budget), bench.vocabulary, kind(rng), budget)
            assert reply.complete, (budget, reply.text)
            yield reply


@settings(max_examples=80)
@given(schemas, st.sampled_from(["auto", "auto", "xgrammar"]), st.booleans(), st.integers())
def test_every_budget_gives_a_valid_document(schema, backend, narrow, seed):
    try:
        plan = small().plan(schema, backend=backend, disable_additional_properties=narrow)
    except BadRequest as error:
        assert "unsatisfiable" in error.message
        assume(False)
    for reply in replies(small(), plan, [*range(10), 40], seed):
        json.loads(reply.text)
        assert plan.loosened or not find_violation(json.dumps(schema), reply.text), reply.text


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_backend_closes(backend):
    found = list(replies(small(), small().plan(ORDER, backend=backend), range(40)))
    assert any(reply.closed_early for reply in found)
    for reply in found:
        Draft202012Validator(ORDER).validate(json.loads(reply.text))


def test_a_real_vocabulary_closes():
    for reply in replies(smol(), smol().plan(ORDER), range(0, 60, 6)):
        Draft202012Validator(ORDER).validate(json.loads(reply.text))


@pytest.mark.parametrize(
    "keywords",
    [
        {"pattern": r"^(?=.*[A-Z])(?=.*\d)(?=.*[!@])(?!.*--).{12,64}$"},
        {
            "pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*\W).+$",
            "minLength": 8,
            "maxLength": 255,
        },
        {
            "format": "email",
            "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
            r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        },
        {"format": "uri", "pattern": "^https://", "minLength": 20, "maxLength": 2083},
        {"pattern": r"^(\w+\s?){1,50}$"},
        {"pattern": r"^[^/]+\.(rtf|pdf)$", "maxLength": 12},
        *(
            {"format": name}
            for name in [
                "date-time",
                "time",
                "duration",
                "email",
                "hostname",
                "ipv4",
                "ipv6",
                "uri",
                "uuid",
            ]
        ),
    ],
    ids=str,
)
def test_a_reply_closes_from_inside_any_string(keywords):
    schema = {"type": "string", **keywords}
    for reply in replies(small(), small().plan(schema), [0, 1, 3, 9, 30]):
        assert find_violation(json.dumps(schema), reply.text) is None


def test_a_reply_that_just_fits_is_unchanged():
    text = '{"gate": "by G2", "day": "2024-02-29", "lines": [{"name": "rye", "share": 0.5}]}'
    tokens = smol().encode(text)
    guide = smol().grammar(ORDER).guide(len(tokens) + 2)
    assert follow(guide, tokens, [])
    assert not guide.closed_early


def test_a_budget_that_no_document_fits_runs_as_truncate():
    vocabulary = small().vocabulary
    guide = small().grammar(ORDER).guide(8)
    reply = generate(guide, vocabulary, wandering(vocabulary)(random.Random(0)), 8)
    assert (reply.tokens, reply.complete, reply.closed_early) == (8, False, False)


def test_a_document_too_long_to_plan_for_still_starts():
    guide = small().grammar({"type": "string", "minLength": 100_000}).guide(1_000_000)
    assert len(allowed_tokens(guide))


def test_a_complete_reply_ends_rather_than_start_what_it_cannot_finish():
    one, point = (small().vocabulary.tokens.index(text) for text in (b"1", b"."))
    guide = small().grammar(Regex(r"\d(\.\d)?")).guide(2)
    assert [guide.advance(one), guide.advance(point)] == [one, None]
    assert guide.complete
    assert guide.closed_early


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"type": "string"}, "minItems": 40, "uniqueItems": True},
        {
            "type": "array",
            "items": {"type": "integer", "minimum": 5},
            "minItems": 12,
            "uniqueItems": True,
        },
        {"type": "object", "additionalProperties": {"type": "null"}, "minProperties": 3},
    ],
)
def test_a_closing_keeps_its_own_fillers_distinct(schema):
    shortest = small().grammar(schema).tracker.shortest.decode()
    Draft202012Validator(schema).validate(json.loads(shortest))


@given(st.text('{"name": Ad}é', max_size=30), st.text('{"name": Ad}é', max_size=30))
def test_a_spelling_is_no_longer_than_the_tokenizers_whatever_came_before(text, other):
    speller, data = Speller(small().vocabulary), f" x{text}".encode()
    tokens = speller.tokens(data)
    assert b"".join(small().vocabulary.tokens[token] for token in tokens) == data
    assert len(tokens) <= len(small().encode(f"x{text}"))
    assert len(speller.spell(data, like=speller.spell(other.encode()))) == len(tokens)
