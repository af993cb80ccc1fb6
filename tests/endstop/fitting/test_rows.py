"""Holding rows out, checking labels, and making new rows from them."""

import asyncio
import json
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from endstop.contract.constraint import Constraint, JsonSchema, Literals
from endstop.fitting.adapter.swapping import Swapper
from endstop.fitting.examples import choose_examples
from endstop.fitting.labels.nearest_quote import nearest_quote
from endstop.fitting.labels.rows import Row, hold_out
from endstop.fitting.labels.targets import Targets
from endstop.gateway.tasks.chats import with_nulls_omitted
from endstop.grammar_cache.cache import GrammarCache
from endstop.grammar_cache.compile.for_upstreams import BYTES
from endstop.grammar_cache.options import CacheOptions
from tests.api.caller import record

QUOTE = {"anyOf": [{"type": "string", "x-quote": True}, {"type": "null"}]}
ITEM = record(name={"type": "string", "x-quote": True}, count={"type": "integer", "x-quote": True})
SCHEMA = record(
    who=QUOTE,
    where=QUOTE,
    mood={"enum": ["glad", "sad", None]},
    items={"type": ["array", "null"], "items": ITEM},
)


@pytest.fixture(scope="module")
def check():
    def check(*rows, shape=None):
        """Each row is a text, or several, and its label."""
        whole = Constraint(shape or JsonSchema(json.dumps(SCHEMA)))
        checker = Targets(grammars, whole, *with_nulls_omitted(replace(whole, whitespace=None)))
        nulls = dict.fromkeys(SCHEMA["properties"])
        made = [
            Row(at, tuple(texts), label if shape else nulls | label)
            for at, (*texts, label) in enumerate(rows)
        ]
        return runner.run(checker.check(made))

    with asyncio.Runner() as runner:
        grammars = GrammarCache(BYTES, CacheOptions())
        yield check
        runner.run(grammars.aclose())


def test_a_reply_has_no_nulls_the_texts_order_and_the_texts_spelling(check):
    checked = check(
        ("In Oslo,\nÅsa  Berg is glad", {"who": "åsa berg", "where": "Oslo", "mood": "glad"}),
        ("2 pens", {"items": [{"count": 2, "name": "pens"}]}),
        ("Nothing", {}),
    )
    assert [each.reply for each in checked.targets] == [
        '{"where": "Oslo", "who": "Åsa Berg", "mood": "glad"}',
        '{"items": [{"name": "pens", "count": 2}]}',
        "{}",
    ]
    assert not checked.invalid and not checked.unquotable


def test_labels_that_break_the_schema_or_that_no_quote_gives_are_named(check):
    checked = check(
        ("Ada", {"mood": "cross"}),
        ("Ada", {"age": 3}),
        ("Ada", {"who": "Bo"}),
        ("3 pens", {"items": [{"name": "pens", "count": 4}]}),
        ("At 12 Harbour Stret, today", {"where": "12 Harbour Street"}),
    )
    assert "`enum` at /mood" in checked.invalid[0] and "disable_additional" in checked.invalid[1]
    assert checked.unquotable == {
        2: "No quote gives the label at /who.",
        3: "No quote gives the label at /items/0/count.",
        4: "No quote gives the label at /where. The nearest quote stands in for it.",
    }
    assert [each.reply for each in checked.targets] == ['{"where": "12 Harbour Stret"}']


def test_a_choice_is_its_own_reply(check):
    checked = check(("a", "yes"), ("b", "maybe"), shape=Literals(("yes", "no")))
    assert ([each.reply for each in checked.targets], [*checked.invalid]) == (["yes"], [1])


@pytest.mark.parametrize(
    ("label", "text", "quote"),
    [
        (
            "NO. 1, JALAN AIR HITAM.",
            "(8-M)\nNO.1, JALAN\nAIR HITAM. (GST",
            "NO.1, JALAN AIR HITAM.",
        ),
        ("istanbul", "İİ to İSTANBUL now", "İSTANBUL"),
        ("12.50", "Total 12.60", None),
        ("art", "a party", None),
        ("", "text", None),
        ("text", "", None),
    ],
)
def test_the_nearest_quote(label, text, quote):
    assert nearest_quote(label, text) == quote


def test_swapped_rows_keep_each_value_in_its_place(check):
    names, towns = ["Ada", "Bo Li", "Cy"], ["Oslo", "San José", "Ur"]
    rows = [
        (f"{a} left", f"for {b}.", {"who": a, "where": b})
        for a, b in zip(names, towns, strict=True)
    ]
    fixed = [("Di, Di left", "", {"who": "Di"}), ("Ed is sad", "", {"who": "Ed", "mood": "sad"})]
    targets = check(*rows, *fixed).targets
    swapper, seen = Swapper(targets, Random(0)), set()
    for target in targets[:3] * 40:
        row = swapper.swapped(target)
        assert row.texts == (f"{row.label['who']} left", f"for {row.label['where']}.")
        seen.add((row.label["who"], row.label["where"]))
    assert seen == {(name, town) for name in names for town in towns}
    assert all(swapper.swapped(each) == each.row for each in targets[3:] * 10)


def test_examples_cover_the_fields_within_their_room(check):
    rows = [("Ada", {"who": "Ada"})] * 3 + [("Ur", {"where": "Ur"}), ("x" * 99, {"mood": "sad"})]
    chosen = choose_examples(check(*rows).targets, 40, len)
    assert [each.texts for each in chosen] == [("Ada",), ("Ur",)]


def test_held_out_rows_are_spread_over_the_labels_and_are_no_copies():
    rows = [
        Row(at, (f"Text {at % 100}".upper() if at > 99 else f"text  {at}",), at % 10)
        for at in range(150)
    ]
    held = hold_out(rows)
    assert len({row.key for row in held}) == 20
    assert set(Counter(row.label for row in held).values()) == {2}


@pytest.mark.parametrize(("own", "are_all_own"), [(3, False), (16, True), (50, True)])
def test_the_users_labels_are_held_out_before_a_teachers(own, are_all_own):
    held = hold_out([Row(at, (str(at),), at, by_teacher=at >= own) for at in range(200)])
    assert all(row.number < own for row in held) == are_all_own
