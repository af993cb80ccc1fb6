"""GBNF means what llama.cpp says that it does."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.contract.constraint import GrammarText
from endstop.contract.errors import BadRequest
from endstop.grammar_cache.gbnf.writer import PortableGbnf
from tests.grammar_cache.grammars import Reader

LONGEST = 4
TEXTS = ["".join(chars) for size in range(LONGEST + 1) for chars in product("ab", repeat=size)]
RULES = ("root", "x", "y-2")
LEAVES = {'"a"': {"a"}, '"ba"': {"ba"}, '""': {""}, "[^a]": {"b"}, ".": {"a", "b"}}
COUNTS = {"*": (0, LONGEST), "+": (1, LONGEST), "?": (0, 1), "{2}": (2, 2), "{1,2}": (1, 2)}
bodies = st.recursive(
    st.sampled_from([*LEAVES, *RULES]),
    lambda inner: (
        st.tuples(st.sampled_from(" |"), inner, inner)
        | st.tuples(st.sampled_from([*COUNTS]), inner)
    ),
    max_leaves=5,
)


def written(body):
    if isinstance(body, str):
        return body
    sign, *parts = body
    return f"({sign.join(map(written, parts))})" + (sign if sign in COUNTS else "")


def joined(firsts, seconds):
    return {a + b for a in firsts for b in seconds if len(a + b) <= LONGEST}


def texts_of(body, known):
    """The body's texts, given those known for each rule."""
    if isinstance(body, str):
        return (LEAVES | known)[body]
    sign, *parts = body
    sets = [texts_of(part, known) for part in parts]
    if sign not in COUNTS:
        return joined(*sets) if sign == " " else set.union(*sets)
    powers = [{""}]
    while len(powers) <= COUNTS[sign][1]:
        powers.append(joined(powers[-1], *sets))
    return set.union(*powers[COUNTS[sign][0] :])


@settings(max_examples=300)
@given(st.fixed_dictionaries(dict.fromkeys(RULES, bodies)))
def test_a_grammar_has_the_texts_that_its_rules_derive_and_keeps_them_when_written(rules):
    known = {name: set() for name in rules}
    while known != (more := {name: texts_of(body, known) for name, body in rules.items()}):
        known = more
    source = "\n".join(f"{name} ::= {written(body)}" for name, body in rules.items())
    try:
        reader = Reader(GrammarText(source))
    except BadRequest as error:
        assert "unsatisfiable" in error.message and not known["root"]
        return
    again = Reader(GrammarText(PortableGbnf(reader.language.root, reader.language.rules).text))
    assert set(filter(reader.reads, TEXTS)) == known["root"] == set(filter(again.reads, TEXTS))


@pytest.mark.parametrize(
    ("source", "text", "other"),
    [
        (r'root ::= "\x3cbad\x3e"', "<bad>", "\u3cba"),
        (r'root ::= "\u00e9a" [\U0001F994-\U0001F995]', "éa🦔", "éa"),
        (r'root ::= [\]\\\-^] "\"\t"', '-"\t', 'a"\t'),
        ("root ::= [a-] [^]", "-\n", "b\n"),
        ('root ::= "#" # a comment\n  "x"', "#x", "#"),
        ('\ufeffroot ::=\r\n  | "a"\r\n  | b_1\r\nb_1 ::= "b"\r\n', "b", "ab"),
        ('root ::= "a"{2,} "b" { 0, 1 }', "aaab", "ab"),
        ('first ::= "a"\nroot ::= first first', "aa", "a"),
    ],
)
def test_each_piece_of_the_syntax(source, text, other):
    reader = Reader(GrammarText(source))
    assert reader.reads(text) and not reader.reads(other)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('root ::= "a"\nb ::= ("b" | ', "line 2, column 14: expected \\)"),
        ("root ::= word", "no rule named word"),
        ('start ::= "a"', "no rule named root"),
        (r'root ::= "\x2"', "two hex digits"),
        ('root ::= "a', "isn't closed"),
        ("root ::= [z-a]", "out of order"),
        ('root ::= "a"{3,2}', "counts"),
        ('root ::= <think> "a"', "a token"),
        ('root ::= "a" root', "unsatisfiable"),
    ],
)
def test_a_broken_grammar_is_refused_with_its_place_or_cause(source, cause):
    with pytest.raises(BadRequest, match=cause):
        Reader(GrammarText(source))
