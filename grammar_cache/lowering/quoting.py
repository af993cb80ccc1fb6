"""From a set of strings to their spellings in JSON."""

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr
from endstop.grammar_cache.patterns.languages import language_of
from endstop.grammar_cache.schema.forms import Strings

_QUOTE = ex.text('"')
_HEX = "[0-9a-fA-F]"
_ANY_SPELLING = language_of(
    rf'[^"\\\x00-\x1f]|\\(["\\/bfnrt]|u([0-9a-cA-CefEF]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}}'
    rf"|[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}))"
)


def quoted(form: Strings) -> Expr:
    """The strings as JSON literals.

    Free text may use any escape. Other strings have one spelling, so no escape can disguise a key.
    """
    if form.language is ex.ANY_TEXT:
        content = ex.repeat(_ANY_SPELLING, form.count.least, form.count.most)
    else:
        content = ex.escaped(form.whole)
    return ex.cat(_QUOTE, content, _QUOTE)
