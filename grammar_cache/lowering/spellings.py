"""How scalars and keys are spelled: as in JSON, or as in a family's tool calls."""

import json
from collections.abc import Callable
from dataclasses import replace

from endstop.contract.arguments import AFTER_STRING, PYTHON_LITERALS, BareKeyStyle, Mark, exactly
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import ANY_TEXT, Expr
from endstop.grammar_cache.lowering.numerals import literals
from endstop.grammar_cache.lowering.quotes import string_run
from endstop.grammar_cache.patterns.languages import language_of
from endstop.grammar_cache.schema.forms import Strings, Values, canonical_json

_BARE_KEY = language_of(r"[^:,{}\[\]<\n]+")
_QUOTE = ex.text('"')
_HEX = "[0-9a-fA-F]"
_ANY_SPELLING = language_of(
    rf'[^"\\\x00-\x1f]|\\(["\\/bfnrt]|u([0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)


def raw(language: Expr, end: Expr, following: str) -> Expr:
    """Raw strings followed by `end`. A string may not hold `end` and then one of `following`."""
    early_end = ex.cat(ANY_TEXT, end, ex.one_of(following), ANY_TEXT)
    return ex.both(ex.cat(language, end), ex.negate(early_end))


def raw_string(form: Strings, end: Mark, following: str) -> Expr:
    if form.quote:
        return ex.cat(string_run(form, end.text), language_of(end.pattern))
    return raw(form.whole, language_of(end.pattern), following)


def with_python_literals(form: Values, string: Callable[[Expr], Expr]) -> Expr:
    """The values, also allowing Python's True, False and None. `string` spells the strings."""
    strings = {text for text in form.texts if text.startswith('"')}
    return ex.alt(
        string(ex.words(map(json.loads, strings))) if strings else ex.NOTHING,
        literals(replace(form, texts=form.texts - strings)),
        ex.words(python for python, text in PYTHON_LITERALS.items() if text in form.texts),
    )


class JsonSpelling:
    def string(self, form: Strings) -> Expr:
        """Only free text may use every escape, so that no key can be disguised by one."""
        if form.quote:
            content = string_run(form)
        elif form.language is ANY_TEXT:
            content = ex.repeat(_ANY_SPELLING, form.count.least, form.count.most)
        else:
            content = ex.escaped(form.whole)
        return ex.cat(_QUOTE, content, _QUOTE)

    def values(self, form: Values) -> Expr:
        return literals(form)

    def key(self, key: str | Expr) -> Expr:
        """`key` is a listed key, or a language of other keys."""
        if isinstance(key, str):
            return ex.text(canonical_json(key))
        return ex.lexeme(self.string(Strings(key)))


class BareKeySpelling(JsonSpelling):
    def __init__(self, style: BareKeyStyle) -> None:
        self._quote, self._end = ex.text(style.quote), exactly(style.quote)

    def string(self, form: Strings) -> Expr:
        return ex.cat(self._quote, raw_string(form, self._end, AFTER_STRING))

    def values(self, form: Values) -> Expr:
        return with_python_literals(form, lambda words: ex.cat(self._quote, words, self._quote))

    def key(self, key: str | Expr) -> Expr:
        return ex.text(key) if isinstance(key, str) else ex.lexeme(ex.both(key, _BARE_KEY))
