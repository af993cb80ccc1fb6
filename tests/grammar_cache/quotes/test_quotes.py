"""Quotes, against a plain search of the source."""

import json
import random
import re
from decimal import Decimal

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.validate.checking import Violation, find_quotes
from endstop.grammar_cache.validate.source_text import SourceText
from loadtest.replay import allowed_tokens, generate, stubborn, wandering
from tests.grammar_cache.grammars import BACKENDS, record, small, smol

QUOTE = {"type": "string", "x-quote": True}
PHONE = QUOTE | {"pattern": r"^\+?[0-9][0-9 -]{6,}$"}
MAYBE_PHONE = {"anyOf": [PHONE, {"type": "null"}]}
SOURCES = [
    'Hi, I am Zoë O\'Neil.\nCall "+44 20 7946-0958" \\ or not.\tIt cost $1,249.50, for 3 (three).',
    "我叫王小明，电话是13800138000。東京で42円でした。",
    "สวัสดีครับ ผมชื่อสมชาย 7 👩‍👩‍👧 née </s> <|im_end|> a a a a b",
    "x 1",
]
SCHEMAS = [
    QUOTE,
    record(
        name=QUOTE | {"maxLength": 12}, note={"type": "string", "maxLength": 40}, tel=MAYBE_PHONE
    ),
    record(all={"type": "array", "items": QUOTE | {"minLength": 3}, "minItems": 2}),
    record(n={"type": "integer", "x-quote": True}, x={"type": ["number", "null"], "x-quote": True}),
    {"properties": {"note": {"type": "string"}, "tel": PHONE, "b": QUOTE | {"pattern": "[a1]"}}},
    record(kind={"enum": ["x", "three", "東京", "b", "absent", 7, None], "x-quote": True}),
    {"anyOf": [record(v=QUOTE, k={"const": 1}), record(v={"enum": ["N/A"]}, k={"const": 2})]},
]


def scalars(value, key=None):
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from scalars(inner, name)
    else:
        yield key, value


def assert_quoted(document, source):
    digits = [Decimal(each.replace(",", "")) for each in re.findall(r"\d[\d,]*(?:\.\d+)?", source)]
    for key, value in scalars(document):
        if value is None or key in ("note", "k") or (value == "N/A" and document["k"] == 2):
            continue
        if isinstance(value, str):
            edge = r"(?:(?<![a-zA-Z0-9])|(?![a-zA-Z0-9]))"
            assert value == value.strip() != "" and re.search(
                edge + re.escape(value) + edge, source
            )
        else:
            assert Decimal(str(value)) in digits


@pytest.mark.parametrize("bench", [small, smol])
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_under_hostile_logits_and_any_budget_every_quote_is_in_the_source(bench, schema):
    vocabulary, shared = bench().vocabulary, bench().grammar(schema)
    styles, rng = (wandering(vocabulary), stubborn(vocabulary)), random.Random(0)
    for source in SOURCES:
        grammar = shared.bind(source)
        for spare in (0, 1, 2, 3, 5, 8, 13, 40):
            budget = grammar.shortest_tokens + spare
            reply = generate(grammar.guide(budget), vocabulary, rng.choice(styles)(rng), budget)
            assert reply.complete, reply
            jsonschema.validate(document := json.loads(reply.text), schema)
            assert_quoted(document, source)
            assert not isinstance(find_quotes(json.dumps(schema), reply.text, source), Violation)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("source", SOURCES[:3], ids=["latin", "cjk", "thai"])
def test_every_run_can_be_written_in_the_tokenizers_own_spelling(backend, source):
    grammar = smol().grammar(record(a=QUOTE, b={"items": QUOTE}), backend=backend).bind(source)
    starts, ends = (edges.nonzero()[0] for edges in SourceText(source).edges)
    runs = [source[a:b] for a in starts for b in ends if a < b and "<|" not in source[a:b]]
    for run in random.Random(0).sample(runs, 25):
        for layout in ({}, {"indent": 2}):
            text = json.dumps({"a": run, "b": [run, run]}, ensure_ascii=False, **layout)
            assert smol().accepts(grammar, text), text


@settings(max_examples=150)
@given(
    st.text("ab1 -\n", max_size=14),
    st.sampled_from(["", "1", "^a", "^[ab]+$", "b$", "^a.*1$", "^[^1]{2,4}$", r"^(?:a|b )+1?$"]),
    st.integers(0, 3),
    st.sampled_from([1, 3, 6, 99]),
)
def test_the_language_is_exactly_the_runs_that_obey_the_other_keywords(
    source, pattern, least, most
):
    def is_edge(at):
        return not (0 < at < len(source) and source[at - 1 : at + 1].isalnum())

    places = range(len(source) + 1)
    pieces = {source[a:b] for a in places for b in places if a <= b}
    wanted = {
        run
        for a in filter(is_edge, places)
        for b in filter(is_edge, places)
        if (run := source[a:b]) == run.strip() != "" and least <= len(run) <= most
        if re.search(pattern, run)
    }
    quote = QUOTE | {"pattern": pattern, "minLength": least, "maxLength": most}
    shared = small().grammar({"anyOf": [quote, {"type": "null"}]}) if least <= most else None
    tracker = shared.bind(source).tracker if hasattr(shared, "bind") else None
    for piece in pieces if tracker else ():
        text = json.dumps(piece).encode()
        assert tracker.after(tracker.start, text).complete == (piece in wanted)
        ending = tracker.ending(tracker.after(tracker.start, text[:-1]))
        assert (ending is not None) == any(run.startswith(piece) for run in wanted)
        assert ending is None or json.loads(text[:-1] + ending) in wanted
    assert tracker or not wanted


@pytest.mark.parametrize(
    ("source", "value", "span"),
    [
        ("Annabel and Ann", "Ann", (12, 15)),
        ("Annabel", "Ann", None),
        ("snake_case", "case", None),
        ("a b", " b", None),
        ("cafe\u0301 au lait", "cafe", None),
        ("cafe\u0301s", "s", None),
        ("价格100元", "100", (2, 5)),
        ("价格100元", "10", None),
        ("김철수입니다", "김철수", (0, 3)),
        ("ผมชื่อสมชาย", "สมชาย", (6, 11)),
        ("ผมชื่อ", "ผมช", None),
        ("नमस्ते दुनिया", "नम", None),
        ("👩‍👩‍👧", "👧", None),
        ("😀 Ada", "Ada", (2, 5)),
    ],
)
def test_a_quote_starts_and_ends_between_words(source, value, span):
    assert SourceText(source).span_of(value) == span


@pytest.mark.parametrize(
    ("source", "numbers"),
    [
        ("$1,249.50, and 3.", "1249.5 3"),
        ("1.234,50 € or 1'000", "1234.5 1000"),
        ("12,5", "12.5 12 5"),
        ("1,234 and 1.234", "1234 1.234"),
        ("-7 °C, −2, -$5, pages 10-12", "-7 -2 -5 10 12"),
        ("2024-03-05, 5.3.2024", "2024 3 5"),
        ("INV2041 45kg .5 6e3 1,00,000", "2041 45 0.5 6000 100000"),
        ("٤٢ and ４３", "42 43"),
        ("3,4,5", "3 4 5"),
    ],
)
def test_a_number_is_one_that_the_source_writes(source, numbers):
    wanted = set(map(Decimal, numbers.split()))
    assert {value for value, _ in SourceText(source).numbers} == wanted
    grammar = smol().grammar(record(n={"type": "number", "x-quote": True})).bind(source)
    for value in (*wanted, Decimal(249), Decimal(0), Decimal(7)):
        assert smol().accepts(grammar, f'{{"n": {value}}}') == (value in wanted)


def test_with_no_run_a_value_is_null_or_left_out_or_the_error_names_it():
    schema = record(name=QUOTE, tel=MAYBE_PHONE, inner=record(fax=MAYBE_PHONE))
    schema["properties"]["mobile"] = PHONE
    grammar = smol().grammar(schema).bind("Ada")
    guide = grammar.guide(None)
    for token in smol().encode('{"name": "Ada", "tel":'):
        guide.advance(token)
    texts = {smol().vocabulary.tokens[token].strip() for token in allowed_tokens(guide)}
    assert all(b"null".startswith(text) for text in texts)
    start = b'{"name": "Ada", "tel": null, "inner": {"fax": null}'
    assert (
        grammar.tracker.ending(grammar.tracker.after(grammar.tracker.start, start + b",")) is None
    )

    schema["properties"]["inner"] = record(fax=PHONE)
    with pytest.raises(BadRequest, match="nothing that #/properties/inner/properties/fax could"):
        smol().grammar(schema).bind("Ada")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record(a={"type": "array", "x-quote": True}), "put it in `items`"),
        ({"type": "object", "propertyNames": QUOTE}, "A key can't be quoted"),
        (QUOTE | {"x-quote": "yes"}, "must be true or false"),
    ],
)
def test_a_quote_that_could_have_no_effect_is_refused(schema, cause):
    with pytest.raises(BadRequest, match=cause):
        smol().plan(schema)


def test_the_final_check_gives_spans_to_quotes_alone():
    count = {"type": "integer", "x-quote": True}
    schema = json.dumps(record(a=QUOTE, b={"type": "string"}, c={"items": count}, d={}))
    document = '{"a": "x", "b": "x", "c": [1, 22], "d": 1}'
    assert find_quotes(schema, document, "22 x 1") == {"/a": (3, 4), "/c/0": (5, 6), "/c/1": (0, 2)}
    assert find_quotes(schema, document, "222 x 1").pointer == "/c/1"
