"""The interface that each backend implements."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from endstop.grammar_cache.language.expressions import AnyOrder, Expr, Rules

Mask = NDArray[np.int32]
LARK_MARK = "\n// A caller's Lark grammar."
"""It ends the source of a grammar that we didn't write."""


class GaveUp(Exception):
    """A matcher has hit its library's work limit, and is of no further use."""


class Matcher(Protocol):
    """One reply's state in a grammar."""

    @property
    def complete(self) -> bool: ...

    def fill_mask(self, mask: Mask) -> None:
        """Write the tokens that may come next. Special tokens may be among them.

        Raises `GaveUp`.
        """

    def accept(self, token: int) -> bool:
        """Take the token, or return False. The matcher is then of no further use."""

    def fork(self) -> "Matcher": ...


class LoadedMatcher(NamedTuple):
    start: Matcher | None
    """None if the grammar is too large for the library."""
    size_bytes: int


class GrammarBackend(Protocol):
    """A backend, set up for one vocabulary. It raises `Inexpressible` for what it can't do.

    If the vocabulary drops a leading space, a loaded grammar expects that space first.
    """

    lexes_greedily: bool
    """It always takes a lexeme's longest match, so it can miss where one ends."""
    recurses: bool
    """If not, it is given a grammar in which a value of any type nests only one level."""

    def tracks(self, items: AnyOrder) -> bool:
        """Whether it can remember which of the items have come. If not, it allows too much."""

    def write(self, root: Expr, rules: Rules) -> str:
        """One of our grammars, in the backend's syntax."""

    def compile(self, source: str) -> bytes: ...

    def load(self, source: str, compiled: bytes) -> LoadedMatcher: ...
