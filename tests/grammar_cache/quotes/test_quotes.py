"""Quotes, against a plain search of the source."""

import json
import random
import re
import unicodedata
from decimal import Decimal
from itertools import product
from unittest import mock

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.decode.tracking import LOST
from endstop.grammar_cache.quotes import runs
from endstop.grammar_cache.source.characters import code_points
from endstop.grammar_cache.source.folding import fold, folded
from endstop.grammar_cache.source.text import TextIndex
from endstop.grammar_cache.validate.checking import Violation, find_quotes
from loadtest.replay import allowed_tokens, follow, generate, stubborn, wandering
from tests.grammar_cache.grammars import BACKENDS, record, small, smol

QUOTE = {"type": "string", "x-quote": True}
PHONE = QUOTE | {"pattern": r"^\+?[0-9][0-9 -]{6,}$"}
MAYBE_PHONE = {"anyOf": [PHONE, {"type": "null"}]}
SOURCES = [
    'Hi, I am Zoë O\'Neil.\nCall "+44 20 7946-0958" \\ or not.\tIt cost $1,249.50, for 3 (three).',
    "我叫王小明，电话是13800138000。東京で42円でした。",
    "สวัสดีครับ ผมชื่อสมชาย 7 👩‍👩‍👧 née </s> <|im_end|> a a a a b",
    "x 1 2",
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
            words = r"\s+".join(map(re.escape, unicodedata.normalize("NFD", value).split()))
            assert value == value.strip() != ""
            assert re.search(edge + words + edge, unicodedata.normalize("NFD", source))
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
    index = TextIndex(source)
    found = [index.text[a:b] for a in index.starts for b in index.is_end.nonzero()[0] if a < b]
    found = [run for run in found if "<|" not in run and "\uffff" not in run]
    for run in random.Random(0).sample(found, 25):
        for layout in ({}, {"indent": 2}):
            text = json.dumps({"a": run, "b": [run]}, ensure_ascii=False, **layout)
            assert smol().accepts(grammar, text), text


CODE = 'a.b, (c) "d": [e_] __f\\n ../g. -- “h” — {}; $1!\n  <i/>... x="y"]), '


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        (record(a=QUOTE, b=QUOTE | {"maxLength": 2}), '{"a": "a.b", "b":'),
        (record(a=QUOTE | {"pattern": "^[^.]+$", "minLength": 2}, n={"type": "integer"}), '{"a":'),
        (record(a={"anyOf": [QUOTE, {"const": "?!"}]}), '{"a":'),
        (record(all={"type": "array", "items": QUOTE}), '{"all": ["!",'),
        ({"type": "array", "items": QUOTE}, "["),
    ],
)
def test_around_the_start_of_a_quote_a_mask_has_the_tokens_that_the_automaton_reads(schema, start):
    """Later sources reuse what the first ones left in the grammar's shared caches."""
    vocabulary, shared = smol().vocabulary, smol().grammar(schema)
    marks = {t: text for t, text in enumerate(vocabulary.tokens) if not re.search(rb"\w\w", text)}
    marks = {t: text for t, text in marks.items() if t not in vocabulary.special}
    for source in (CODE, "a.b, ! (x)", CODE * 70):
        grammar = shared.bind(source)
        tracker = grammar.tracker
        for text in (start[:-1], start, start + " ", start + ' "'):
            guide, position = grammar.guide(None), tracker.after(tracker.start, text.encode())
            for token in smol().encode(text):
                guide.advance(token)
            steps = ((token, tracker.after(position, mark)) for token, mark in marks.items())
            read = {t for t, after in steps if after is not LOST and tracker.is_viable(after)}
            assert marks.keys() & set(allowed_tokens(guide)) == read, text


@settings(max_examples=300)
@given(st.text("ae \n\u00a0’ﬁ…\u0301\u0340\u00ad\u200b\u1100\u1161\uffff🦔", max_size=12))
def test_a_long_text_is_folded_as_a_short_one_is(text):
    plain, before, after = fold(text, code_points(text))
    assert plain == folded(text)
    # The offsets outside changed segments pair up, and each pair is the same point of the text.
    pairs = zip(before.is_outside.nonzero()[0], after.is_outside.nonzero()[0], strict=True)
    assert all(plain[:there] == folded(text[:here]) for here, there in pairs)


def spellings(run):
    """Each way to write a run of the few characters that the property below uses."""
    plain = {"’": "'", "ﬁ": "fi", "e\u0301": "é"}
    pieces = re.findall(r"\s+|e\u0301|.", run)
    ways = [{piece, " " if piece.isspace() else plain.get(piece, piece)} for piece in pieces]
    return {"".join(each) for each in product(*ways)}


@pytest.mark.parametrize("few", [runs.FEW, 0], ids=["one by one", "all at once"])
@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([*'ab1 -\n"’ﬁ', "e\u0301"]), max_size=9).map("".join),
    st.sampled_from(["", "1", "^a", "^[ab]+$", "b$", "^a.*1$", "^[^1]{2,4}$", r"^(?:a|b )+1?$"]),
    st.integers(0, 3),
    st.sampled_from([1, 3, 6, 99]),
)
def test_the_language_is_the_spellings_of_runs_that_obey_the_other_keywords(
    few, source, pattern, least, most
):
    def is_edge(at):
        pair = source[max(at - 1, 0) : at + 1].replace("\u0301", "e")
        return not (0 < at < len(source) and pair.isalnum())

    def obeys(text):
        return least <= len(text) <= most and re.search(pattern.replace("$", r"\Z"), text)

    places = range(len(source) + 1)
    pieces = {each for a in places for b in places[a:] for each in spellings(source[a:b])}
    edges = list(filter(is_edge, places))
    found = {run for a in edges for b in edges if (run := source[a:b]) == run.strip() != ""}
    wanted = {each for run in found for each in spellings(run) if obeys(each)}
    # A bound that only a mixed spelling of a run meets may keep that run out.
    sure = {each for run in found if all(map(obeys, spellings(run))) for each in spellings(run)}
    sure |= {each for run in found for each in (run, folded(run)) if obeys(each)}
    quote = QUOTE | {"pattern": pattern, "minLength": least, "maxLength": most}
    shared = small().grammar({"anyOf": [quote, {"type": "null"}]}) if least <= most else None
    if not hasattr(shared, "bind"):
        assert not wanted
        return
    with mock.patch.object(runs, "FEW", few):
        tracker = (grammar := shared.bind(source)).tracker
        for piece in pieces:
            text = json.dumps(piece, ensure_ascii=False).encode()
            is_whole = tracker.after(tracker.start, text).complete
            assert (piece in sure) <= is_whole <= (piece in wanted)
            ending = tracker.ending(tracker.after(tracker.start, text[:-1]))
            assert ending or not any(run.startswith(piece) for run in sure)
            assert ending is None or json.loads(text[:-1] + ending) in wanted
            if is_whole:
                assert find_quotes(json.dumps(quote), text.decode(), source)[""]
            if piece in sure:
                assert follow(grammar.guide(None), small().compiler.tokens.speller.tokens(text), [])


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


def test_fields_share_one_index_and_copies_of_a_line_are_not_each_followed():
    def size(fields):
        schema = record(**{f"f{at}": QUOTE | {"maxLength": 5 + at} for at in range(fields)})
        return smol().grammar(schema).bind("".join(map(chr, range(0x4E00, 0x4E10))) * 9000)

    assert size(12).size_bytes < 1.5 * size(1).size_bytes
    assert len(TextIndex("0," * 50_000).starts) < 1000
    grammar = smol().grammar(QUOTE | {"minLength": 40}).bind("0," * 50_000 + "end")
    assert smol().accepts(grammar, f'"{"0," * 30}end"')


def test_a_pattern_may_be_met_far_from_where_its_quote_starts():
    words = " ".join(f"w{at}" for at in range(3000))
    source = f"{words} needle {words}"
    for most, is_writable in ((10**6, True), (100, False)):
        grammar = smol().grammar(QUOTE | {"pattern": "needle", "maxLength": most}).bind(source)
        run = source[source.index("w2950") : source.index("needle") + 9]
        assert smol().accepts(grammar, f'"{run}"') == is_writable
        assert smol().accepts(grammar, '"w2999 needle"')
        assert not smol().accepts(grammar, '"w0 w1"')
