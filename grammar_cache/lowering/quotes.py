"""The grammar of an `x-quote` value, which can be matched only once it is bound to a source."""

import json
from collections.abc import Iterator
from dataclasses import replace

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import ANY_TEXT, Expr, QuoteRule
from endstop.grammar_cache.schema.formats import TEMPORAL, format_language
from endstop.grammar_cache.schema.forms import Count, Form, Strings, Values, is_number


def by_type(form: Form) -> Iterator[Form]:
    """Split a quoted `enum` into its strings, its numbers, and the rest, which aren't quoted."""
    if not (isinstance(form, Values) and form.quote):
        yield form
        return
    strings = {text for text in form.texts if text[0] == '"'}
    numbers = frozenset(filter(is_number, form.texts))
    if strings:
        yield Strings(ex.words(map(json.loads, strings)), quote=form.quote)
    if numbers:
        yield replace(form, texts=numbers)
    if rest := form.texts - strings - numbers:
        yield Values(rest)


def string_run(form: Strings, end: str | None = None) -> Expr:
    """A quoted string's content, which is JSON-escaped, or raw if the delimiter `end` is given."""
    assert form.quote
    language, count = form.language, form.count & Count(1)
    # Keeping the length out of the pattern keeps the pattern's automaton small.
    if isinstance(language, ex.Repeat) and isinstance(language.item, ex.Chars):
        count &= Count(language.least, language.most)
        language = ex.repeat(language.item)
    if end:
        language = ex.both(language, ex.negate(ex.cat(ANY_TEXT, ex.text(end.strip()), ANY_TEXT)))
    spelling, follower = ("raw", end[0]) if end else ("json", '"')
    spelling = _temporal_format(form.language) or spelling
    rule = QuoteRule(form.quote.pointer, spelling, follower, count.least, count.most)
    return ex.source_run(language, rule)


def _temporal_format(language: Expr) -> str | None:
    """A date or time is written in its standard form, which needs no escapes."""
    parts = language.parts if isinstance(language, ex.And) else (language,)
    return next((kind for name, kind in TEMPORAL.items() if format_language(name) in parts), None)
