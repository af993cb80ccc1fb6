"""A pattern means the same to the grammar and to the final check. `re` is the reference."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.contract.constraint import Regex
from endstop.contract.errors import BadRequest
from endstop.grammar_cache.language.automaton import Automaton
from endstop.grammar_cache.patterns.languages import read_pattern
from endstop.grammar_cache.patterns.matching import compile_pattern
from endstop.grammar_cache.validate.checking import find_violation
from tests.grammar_cache.grammars import Reader

SAME_IN_PYTHON = ["a", "B", ".", r"\d", "[^a]", r"[\w-]", r"\W", "[^]]", "[]a]", r"\n", "^", ""]
IN_PYTHON = {"[[:alpha:]]": "[A-Za-z]", "[^[:digit:]-]": r"[^\d-]", "[[:^upper:]]": "[^A-Z]"}
FORMS = [
    *("{}{}", "({}|{})", "({})*{}", "(?:{}){{1,2}}{}", "({})??{}", "(?={}){}", "(?!{}){}"),
    *("(?i:{}){}", "(?s:{}){}", "(?m:{}){}", "(?x: {} # no\n){}", "(?-i:{}){}", "{}${}"),
]
patterns = st.builds(
    str.__add__,
    st.sampled_from(["", "(?i)", "(?s)", "(?m)", "(?is)"]),
    st.recursive(
        st.sampled_from([*SAME_IN_PYTHON, *IN_PYTHON]),
        lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
        max_leaves=6,
    ),
)


@settings(max_examples=400)
@given(patterns, st.lists(st.text("aAb1-]é\n", max_size=4), min_size=10, max_size=10))
def test_the_grammar_and_the_check_find_what_re_finds(source, texts):
    reference, pattern = source, read_pattern(source, anchored=False)
    for ours, theirs in IN_PYTHON.items():
        reference = reference.replace(ours, theirs)
    for text in texts:
        checked = bool(compile_pattern(source).search(text))
        # Python's `$` also matches before a last newline.
        if not ("$" in source and text.endswith("\n")):
            assert checked == bool(re.search(reference, text, re.ASCII)), text
        allowed = Automaton().matches(pattern.language, text)
        assert allowed == checked or (allowed and pattern.loose), text


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("^[[:upper:]][[:lower:]]+$", "Quay", "[:]"),
        ("^[[:xdigit:]]{2}$", "fF", "x]"),
        ("^[[:punct:][:space:]]+$", "?! \t", "a"),
        ("^[^]]+$", "a[b", "a]"),
        ("^[^]$", "\n", "ab"),
        ("(?s)^a.b$", "a\nb", "ab"),
        ("(?i)^straße-é$", "STRAßE-É", "strasse-é"),
        ("(?i)^k$", "K", "\u212a"),
        ("(?m)^b$", "a\nb\nc", "ab"),
        (r"(?x) ^ \d{2} \  [a b]  # a code" "\n$", "12  ", "12a"),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d{0,2}$", "-7.25", "-."),
        (r"^ftp:\/\/[\w\.]+\/$", "ftp://a.b/", "ftp:\\/\\/a/"),
        ("^[\0-\x7f]+$", "a\0", "é"),
        (r"^[\p{L}\p{N} ._-]+$", "Łódź ٣_東", "a/b"),
    ],
)
def test_other_dialects_spellings_mean_what_their_author_meant(pattern, matching, other):
    schema = {"type": "string", "pattern": pattern}
    reader = Reader(schema)
    assert not reader.loosened
    for text, valid in ((matching, True), (other, False)):
        assert reader.allows(text) is valid
        assert (find_violation(json.dumps(schema), json.dumps(text)) is None) is valid
        assert Reader(Regex(pattern)).reads(text) is (valid and "(?m)" not in pattern)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("[:digit:]{3}", "must be inside brackets"),
        ("[[:number:]]", "unknown POSIX class"),
        ("[[=e=]]", "collating"),
        ("(?U)a+", "a flag other than"),
        ("(?>a)", "unknown kind of group"),
        (r"\p{Lettre}", "unknown Unicode property"),
        ("a++", "nothing to repeat"),
    ],
)
def test_a_spelling_with_no_one_meaning_is_refused(pattern, cause):
    for shape in (Regex(pattern), {"pattern": pattern}, {"patternProperties": {pattern: {}}}):
        with pytest.raises(BadRequest, match=cause):
            Reader(shape)
