"""The outlines-core backend. It indexes the states of one regex, so it can't do recursion."""

from collections import defaultdict
from dataclasses import dataclass, field

import outlines_core

from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.backends.interface import LARK_MARK, Mask, Matcher
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.any_order import free_items
from endstop.grammar_cache.language.expansion import expanded
from endstop.grammar_cache.language.expressions import AnyOrder, Expr, Rules
from endstop.grammar_cache.language.notation import Inexpressible, to_regex, without_intersections
from endstop.grammar_cache.language.ranges import inverted, overlap
from endstop.grammar_cache.language.traversal import rewriter

# The library wrongly masks a token that goes one byte past a whole match, such as the point of
# "1.5". So each regex gets this end mark, and no text is a whole match before it. NULs are doubled
# in tokens and in the regex, so that no real token can spell the mark.
_END_MARK = b"\0\1"
_NUL = ((0, 0),)
_MAX_FREE_ITEMS = 2  # The regex spells out every order of the free items.


class Outlines:
    lexes_greedily = False
    recurses = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spaced = vocabulary.drops_leading_space
        self._end = min(vocabulary.special)
        ids = defaultdict(list, {_END_MARK: [self._end]})
        for token, text in enumerate(vocabulary.tokens):
            if text and token not in vocabulary.special:
                ids[text.replace(b"\0", b"\0\0")].append(token)
        self._vocabulary = outlines_core.Vocabulary(len(vocabulary), dict(ids))

    def tracks(self, items: AnyOrder) -> bool:
        # Unlisted items would need recursive rules.
        return free_items(items) <= _MAX_FREE_ITEMS and items.other is ex.NOTHING

    def write(self, root: Expr, rules: Rules) -> str:
        root, rules = expanded(root, rules, self.tracks)
        entered = set()

        def inline(expr: Expr) -> Expr | None:
            if not isinstance(expr, ex.Ref):
                return _doubling_nul(expr)
            if expr in entered:
                raise Inexpressible("the grammar is recursive. Use llguidance or xgrammar.")
            entered.add(expr)
            return rewrite(rules[expr.rule])

        rewrite = rewriter(inline)
        return to_regex(rewrite(root))

    def compile(self, source: str) -> bytes:
        if source.endswith(LARK_MARK):
            raise Inexpressible("outlines doesn't support Lark. Use llguidance or xgrammar.")
        pattern = f"{' ' * self._spaced}(?:{source})\\x00\\x01"
        try:
            index = outlines_core.Index(pattern, self._vocabulary)
        except ValueError as error:
            raise Inexpressible(str(error)[:200]) from None
        # These bytes are the library's own encoding, which `from_binary` reads, and not a pickle.
        return bytes(index.__reduce__()[1][0])

    def load(self, source: str, compiled: bytes) -> tuple[Matcher, int]:
        index = outlines_core.Index.from_binary(compiled)
        return _Matcher(index, self._end, outlines_core.Guide(index, 0)), 4 * len(compiled)


def _doubling_nul(expr: Expr) -> Expr | None:
    match expr:
        case ex.Text():
            return ex.text(expr.value.replace("\0", "\0\0"))
        case ex.Chars() if overlap(expr.ranges, _NUL):
            return ex.alt(ex.text("\0\0"), ex.chars(overlap(expr.ranges, inverted(_NUL))))
        case ex.Lexeme() if not expr.plain:
            return rewriter(_doubling_nul)(without_intersections(expr.item))
    return None


@dataclass(frozen=True)
class _Matcher:
    index: outlines_core.Index
    end: int
    inner: outlines_core.Guide
    taken: list[int] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        return bool(self.inner.accepts_tokens([self.end]))

    def fill_mask(self, mask: Mask) -> None:
        self.inner.write_mask_into(mask.ctypes.data, mask.size, mask.itemsize)

    def accept(self, token: int) -> bool:
        allowed = bool(self.inner.accepts_tokens([token]))
        if allowed:
            self.inner.advance(token, return_tokens=False)
            self.taken.append(token)
        return allowed

    def fork(self) -> "_Matcher":
        # Copying the library's guide would copy its whole table, so replay the tokens instead.
        forked = _Matcher(self.index, self.end, outlines_core.Guide(self.index, 0))
        for token in self.taken:
            forked.accept(token)
        return forked
