"""outlines-core: a table of tokens for each state of one regular expression, so no recursion."""

from collections import defaultdict
from dataclasses import dataclass

import outlines_core

from contract.vocabulary import Vocabulary
from grammar_cache.backends.interface import ForeignGrammar, Mask
from grammar_cache.language import expressions as ex
from grammar_cache.language.expressions import Expr, Rules
from grammar_cache.language.notation import Inexpressible, to_regex


class Outlines:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spaced = vocabulary.drops_leading_space
        ids = defaultdict(list)
        for token, text in enumerate(vocabulary.tokens):
            if text and token not in vocabulary.special:
                ids[text].append(token)
        self._vocabulary = outlines_core.Vocabulary(min(vocabulary.special), dict(ids))

    def write(self, root: Expr, rules: Rules) -> str:
        entered = set()

        def inline(expr: Expr) -> Expr | None:
            if not isinstance(expr, ex.Ref):
                return expr if expr.regular else None
            if expr in entered:
                raise Inexpressible("it is recursive")
            entered.add(expr)
            return rewrite(rules[expr.rule])

        rewrite = ex.rewriter(inline)
        return to_regex(rewrite(root))

    def adopt(self, grammar: ForeignGrammar) -> str:
        raise Inexpressible("it reads no GBNF or Lark")

    def compile(self, source: str) -> bytes:
        try:
            index = outlines_core.Index(f"{' ' * self._spaced}(?:{source})", self._vocabulary)
        except ValueError as error:
            raise Inexpressible(str(error)[:200]) from None
        # The argument of `from_binary`: the library's own encoding of the table, not a pickle.
        return bytes(index.__reduce__()[1][0])

    def load(self, source: str, compiled: bytes) -> "_Loaded":
        return _Loaded(outlines_core.Index.from_binary(compiled), size_bytes=4 * len(compiled))


@dataclass(frozen=True)
class _Loaded:
    index: outlines_core.Index
    size_bytes: int

    def matcher(self) -> "_Matcher":
        return _Matcher(outlines_core.Guide(self.index, 0))


@dataclass(frozen=True)
class _Matcher:
    inner: outlines_core.Guide

    @property
    def complete(self) -> bool:
        return bool(self.inner.is_finished())

    def fill_mask(self, mask: Mask) -> None:
        self.inner.write_mask_into(mask.ctypes.data, mask.size, mask.itemsize)

    def accept(self, token: int) -> bool:
        allowed = bool(self.inner.accepts_tokens([token]))
        if allowed:
            self.inner.advance(token, return_tokens=False)
        return allowed
