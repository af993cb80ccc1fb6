"""The interface that each backend implements."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from endstop.grammar_cache.language.expressions import AnyOrder, Expr, Rules

Mask = NDArray[np.int32]
LARK_MARK = "\n// A caller's Lark grammar."
"""This comment ends the source of a caller's own Lark grammar, and tells it from one of ours."""


class GaveUp(Exception):
    """A matcher has hit its library's work limit, and can't be used again."""


class Matcher(Protocol):
    """One reply's state in a grammar."""

    @property
    def complete(self) -> bool: ...

    def fill_mask(self, mask: Mask) -> None:
        """Set a bit for each allowed token, perhaps special ones too. May raise `GaveUp`."""

    def accept(self, token: int) -> bool:
        """Advance by the token. If it is refused, return False, and the matcher is unusable."""

    def fork(self) -> "Matcher": ...


class GrammarBackend(Protocol):
    """A mask library, set up for one vocabulary. It raises `Inexpressible` for what it can't do.

    If the vocabulary drops a leading space, a loaded grammar expects that space first.
    """

    lexes_greedily: bool
    """Whether the lexer always takes the longest match, and so can miss where a lexeme ends."""
    recurses: bool
    """Whether rules may be recursive. If not, an untyped value is given one level of nesting."""

    def tracks(self, items: AnyOrder) -> bool:
        """Whether the backend can track which items were written. If not, its masks are loose."""

    def write(self, root: Expr, rules: Rules) -> str:
        """Write one of our grammars in the backend's syntax."""

    def compile(self, source: str) -> bytes: ...

    def load(self, source: str, compiled: bytes) -> tuple[Matcher | None, int]:
        """A matcher at the start, or None if the grammar is too large, and its size in bytes."""
