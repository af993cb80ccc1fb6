"""What a source's text, numbers, dates and times may be quoted as, and from where."""

import json
import unicodedata
from datetime import datetime
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.contract.request import SOURCE_BREAK
from endstop.grammar_cache.source.indexing import build_index
from endstop.grammar_cache.validate.checking import Violation, find_quotes
from tests.grammar_cache.grammars import record, smol

QUOTE = {"type": "string", "x-quote": True}


def span_of(value, source, schema=QUOTE):
    found = find_quotes(json.dumps(schema), json.dumps(value), source)
    return None if isinstance(found, Violation) else found[""]


def values(kind, source):
    index = build_index(source, kind)
    return {index.key(line) for line in index.text.split(SOURCE_BREAK) if line}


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
        ("to 4 Mill\r\n\t Lane,\u00a0Hull", "4 Mill Lane, Hull", (3, 23)),
        ("a b", "a\nb", None),
        ("a\n\nb", "a\nb", None),
        ("the ﬂoor—“raw”…", 'floor-"raw"...', (4, 15)),
        ("ﬂ", "f", None),
        ("D’Arcy\nLtd", "D’Arcy Ltd", (0, 10)),
        ("D'Arcy", "D’Arcy", None),
        ("at cafe\u0301", "café", (3, 8)),
        ("ﬁ\u0301", "fí", (0, 2)),
        ("at café", "cafe", None),
        (unicodedata.normalize("NFD", "서울 시"), "서울", (0, 5)),
        ("hy\u00adphen", "hyphen", (0, 7)),
        ("hy\u00adphen", "hy", None),
        (f"one{SOURCE_BREAK}two", "one two", None),
        (f"one{SOURCE_BREAK}two", "two", (4, 7)),
    ],
)
def test_a_quote_lies_between_words_and_may_be_spelt_plainly(source, value, span):
    assert span_of(value, source) == span
    grammar = smol().grammar(QUOTE).bind(source)
    assert smol().accepts(grammar, json.dumps(value, ensure_ascii=False)) == bool(span)


@pytest.mark.parametrize(
    ("source", "numbers"),
    [
        ("$1,249.50, and 3.", "1249.5 3"),
        ("1.234,50 € or 1'000", "1234.5 1000"),
        ("7,12", "7.12 7 12"),
        ("7,12 €", "7.12"),
        ("bolt,100,250,steel", "100250 100.25 100 250"),
        ("1,234 and 8.500", "1234 1.234 8500 8.5"),
        ("0.250", "0.25"),
        ("1,00,000 or 12,34,567.5", "100000 1234567.5"),
        ("9 100,5", "9100.5 9 100.5 100 5"),
        ("9\u202f100,50", "9100.5"),
        ("-7 °C, −2, –4.5, -$5, $-6, -EUR 8, RM-1.73", "-7 -2 -4.5 -5 -6 -8 -1.73"),
        ("-1 200", "-1200 -1 200"),
        ("owed 41.20- and 3.10 CR", "-41.2 3.1 -3.1"),
        ("(9.90) (£1,000.00) (3 pages)", "9.9 -9.9 1000 -1000 3"),
        ("- 4 eggs", "4 -4"),
        ("pages 10-12, 5%–6%, AB-77", "10 12 5 6 77"),
        ("2024-03-05, 5.3.2024", "2024 3 5"),
        ("INV2041 45kg .5 6e3 4e999 Rs.45", "2041 45 0.5 6000 4"),
        ("٤٢ and ４３", "42 43"),
        ("-0.00", "0"),
        ("3,4,5", "3 4 5"),
        ("1234567890123456789012345", "1234567890123456789012345"),
    ],
)
def test_a_number_takes_each_plausible_reading_and_no_other(source, numbers):
    wanted = set(map(Decimal, numbers.split()))
    assert set(map(Decimal, values("number", source))) == wanted
    grammar = smol().grammar(record(n={"type": "number", "x-quote": True})).bind(source)
    for value in (*wanted, Decimal(249), Decimal(0), Decimal(7), Decimal("4.5")):
        assert smol().accepts(grammar, f'{{"n": {value}}}') == (value in wanted)


def test_a_number_may_end_in_zeros_and_its_span_has_its_sign():
    number = {"type": "number", "x-quote": True}
    grammar = smol().grammar(record(n=number)).bind("(€12,5) 100 2.5E-7")
    for text in ("-12.5", "12.50", "100", "100.0", "100.00", "2.5e-7", "0.00000025"):
        assert smol().accepts(grammar, f'{{"n": {text}}}'), text
    assert not any(smol().accepts(grammar, f'{{"n": {n}}}') for n in ("12", "10", "1", "2.5"))
    assert (span_of(-12.5, "(€12,5)", number), span_of(12.5, "(€12,5)", number)) == ((0, 7), (2, 6))


@settings(max_examples=25)
@given(st.datetimes(datetime(1970, 1, 1), datetime(2060, 1, 1)))
def test_each_spelling_of_a_moment_gives_its_standard_form(moment):
    moment = moment.replace(second=0, microsecond=0)
    days = "%d/%m/%Y|%m/%d/%y|%-d.%-m.%Y|%Y-%m-%d|%y/%m/%d|%Y%m%d|%d%m%Y|%d %b %y|%d-%b-%Y|%d%b%Y"
    days += "|%B %-d, %Y|%a, %-dth of %B %Y|%Y %b %d|%Y年%-m月%-d日|%d %m %Y"
    clocks = "%H:%M|%-I:%M %p|%I:%M:%S%p|%-I.%M %P|%Hh%M|%H : %M : %S|%H%M hrs|%-H時%M分"
    for day, clock in zip(days.split("|"), 2 * clocks.split("|"), strict=False):
        source = f"Sold {moment.strftime(day)} {moment.strftime(clock)}, paid"
        assert moment.date().isoformat() in values("date", source), source
        assert moment.time().isoformat() in values("time", source), source
        assert moment.isoformat() in values("date-time", source), source


@pytest.mark.parametrize(
    ("kind", "source", "wanted"),
    [
        ("date", "13/03/2017", "2017-03-13"),
        ("date", "04/03/2017", "2017-03-04 2017-04-03"),
        ("date", "31/02/2017, 12.50, tel. 555-0199, v1.2.3", ""),
        ("date", "born 2 June 55", "1955-06-02 2055-06-02"),
        ("date", "07 MAY 2018 18:21", "2018-05-07"),
        ("date", "le 1er août 2021, am 3. März 2020", "2021-08-01 2020-03-03"),
        ("date", "3–5 May 2024", "2024-05-03 2024-05-05"),
        ("date", "the twenty-first of May, 2020", "2020-05-21"),
        ("date", "Mon Jan 5 14:03:02 2015", "2015-01-05"),
        ("date", "due 3 May", ""),
        ("date", "no. 120318 of 25/12/2018", "2018-12-25"),
        ("time", "at 12 AM, or noon", "00:00:00 12:00:00"),
        ("time", "open 09:00-17:30", "09:00:00 17:30:00"),
        ("time", "25:00, 1:5, 3.50", ""),
        ("time", "14:30 CET", "14:30:00+01:00 14:30:00"),
        ("date-time", "2024-05-13T14:30:05-07:00", "2024-05-13T14:30:05-07:00"),
        ("date-time", "20240513T143005Z", "2024-05-13T14:30:05Z 2024-05-13T14:30:05+00:00"),
        ("date-time", "13 May 2024", "2024-05-13T00:00:00"),
    ],
)
def test_a_date_or_time_has_only_the_readings_that_the_source_allows(kind, source, wanted):
    assert values(kind, source) == set(wanted.split())


def test_a_quoted_date_is_written_in_its_standard_form_and_found_in_the_sources():
    date = {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}], "x-quote": True}
    schema, source = record(due=date, said=QUOTE), "Due on 13 Mar 17."
    grammar = smol().grammar(schema).bind(source)
    for due, said, is_right in [
        ("2017-03-13", "13 Mar 17", True),
        ("2017-03-14", "13 Mar 17", False),
        ("2017-03-13", "2017-03-13", False),
    ]:
        text = json.dumps({"due": due, "said": said})
        assert smol().accepts(grammar, text) == is_right
        found = find_quotes(json.dumps(schema), text, source)
        assert found == {"/due": (7, 16), "/said": (7, 16)} if is_right else found.keyword


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("time", "14:05:00", "14:05:00Z"),
        ("date-time", "2021-08-19T14:05:00", "2021-08-19T02:05:00"),
    ],
)
def test_a_quoted_time_has_no_zone_that_the_source_does_not_give(name, right, wrong):
    schema, source = QUOTE | {"format": name}, "Left on Aug. 19, 2021 at 2:05 p.m."
    grammar = smol().grammar(schema).bind(source)
    for value in (right, wrong):
        assert smol().accepts(grammar, f'"{value}"') == bool(span_of(value, source, schema))
        assert bool(span_of(value, source, schema)) == (value == right)


def test_a_long_source_is_read_as_its_parts_are():
    line = "Paid -1,204.50 on 3 May 2020 to “Zoe\u0308”" + " " * 700 + "\n"
    for kind, key in (("number", "-1204.5"), ("date", "2020-05-03"), ("text", '"Zoë"')):
        [(start, end)] = build_index(line, kind).occurrences(key)
        wanted = [(start + at * len(line), end + at * len(line)) for at in range(100)]
        assert list(build_index(line * 100, kind).occurrences(key)) == wanted
