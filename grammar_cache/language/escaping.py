"""Characters as they are written in a JSON string, with only the escapes that it must have."""

import json
from functools import lru_cache

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr
from endstop.grammar_cache.language.ranges import Ranges, inverted, overlap
from endstop.grammar_cache.language.traversal import rewriter

ESCAPED = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_RAW = inverted(ESCAPED)


def escape(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


@lru_cache(maxsize=256)
def escaped_char(ranges: Ranges) -> Expr:
    codes = (code for low, high in overlap(ranges, ESCAPED) for code in range(low, high + 1))
    return ex.alt(ex.chars(overlap(ranges, _RAW)), ex.words(escape(chr(code)) for code in codes))


def spelled_out(language: Expr) -> Expr:
    """Rewrite `Escaped(language)` with only the operators that backends have."""

    def spell(expr: Expr) -> Expr | None:
        match expr:
            case ex.Text():
                return ex.text(escape(expr.value))
            case ex.Chars():
                return escaped_char(expr.ranges)
            case ex.Not():
                return ex.both(rewrite(ex.ANY_TEXT), ex.negate(rewrite(expr.item)))
        return None

    rewrite = rewriter(spell)
    return rewrite(language)
