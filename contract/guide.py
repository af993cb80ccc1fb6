"""The interface between the worker and a compiled grammar."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol, Self

from endstop.contract.constraint import Plan

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

JSON_LAYOUT = b'{}[]:," \t\r\n'


class DraftHint(Protocol):
    """A position in a grammar, used to propose draft tokens. A hint never decides a token."""

    name: int
    """Two positions have the same name if the rest of the grammar is the same from both."""
    outline: bytes
    """Similar positions share an outline, even across grammars: the end of any key, for example."""
    in_string: bool

    @property
    def forced_token(self) -> int | None:
        """If the grammar forces the next text, a likely first token of that text."""

    def after(self, text: bytes) -> "DraftHint | None":
        """Return the position after the text, or None if the text can't come next."""

    def is_layout(self, text: bytes) -> bool:
        """Whether the text, if it came next, is only punctuation, whitespace and fixed text."""


class Guide(Protocol):
    """Tracks one reply through a grammar, as a matcher does in xgrammar or llguidance.

    A guide runs on the step thread, so every call must be quick. Given a token budget, it also
    *closes* a reply: it overrules the last sampled tokens with ones that complete the match.

    Where the vocabulary drops a leading space, the reply is the tokens' bytes less one leading
    space, and it is that text which obeys the constraint.
    """

    retracts: bool
    """If True, the model may write a repeated item of a set, which the guide then takes back.

    Otherwise the masks forbid the repeat, and the model writes some other value in its place.
    """
    rewritten: tuple[int, ...] | None
    """If the last `advance` took an item back, these replace its token and the withheld ones."""

    @property
    def withheld(self) -> int:
        """How many of the latest tokens may yet be taken back, and so must not be sent."""

    @property
    def complete(self) -> bool:
        """Whether the text so far is a whole match."""

    @property
    def closed_early(self) -> bool:
        """Whether `advance` has overruled a token to stay within the budget."""

    @property
    def closed_at(self) -> int | None:
        """If `closed_early`, the offset of the first byte that the model didn't choose."""

    @property
    def loop_ends(self) -> tuple[int, ...]:
        """The byte offset just past each string or list that was ended because it looped."""

    @property
    def hint(self) -> DraftHint | None:
        """The current position, or None for a Lark grammar, which only its backend can read."""

    @property
    def exhausted(self) -> bool:
        """Whether the text is a whole match that no token can extend."""

    def prepare(self, deadline: float) -> bool:
        """Work on the mask until about `deadline`, a `perf_counter` time. Return True if ready."""

    def mask(self) -> "NDArray[np.int32]":
        """Return a bitmask of the tokens that may come next. Other replies may share the array.

        A special token is set only where a structural tag spells it. An end token is never set:
        the worker allows one where the text is complete, and ends a reply that is `exhausted`.
        """

    def advance(self, token: int) -> int | None:
        """Accept a token that the mask allowed. Return it, or the closing token used instead.

        None means that the reply is cut off here: the token would have made a number too long, or
        the text is complete and the token would have begun something that the budget can't finish.
        """

    def fork(self) -> Self:
        """Return an independent copy of this guide, at the same position."""


class Grammar(Protocol):
    """A compiled plan, shared by every reply that uses it."""

    @property
    def shortest_tokens(self) -> int:
        """The number of tokens in the shortest known match, or 0 if none is known."""

    def guide(self, budget: int | None, stop_repetition: bool = False) -> Guide:
        """Start a reply that must be complete within `budget` tokens. None sets no limit."""

    def completeness(self) -> Callable[[str], bool]:
        """Make a function that reads a reply piece by piece, independently of any guide.

        The function returns whether all the pieces so far are a whole match. A piece may be empty.
        `copy.copy` gives an independent copy of the function.
        """


class GrammarSource(Protocol):
    async def load(self, plan: Plan, source: str = "") -> Grammar:
        """Fetch the plan's grammar by its key, or rebuild it, without blocking the event loop.

        `x-quote` values must come from `source`. Raise `BadRequest` if no document can then match.
        """
