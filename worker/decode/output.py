"""What a choice sends to its caller: text, logprobs, scores and timings."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple, Self

from endstop.contract.events import LOWEST_LOGPROB, Logprob
from endstop.contract.guide import Guide
from endstop.worker.decode.detokenizer import Detokenizer

_Tokens = tuple[tuple[int, Logprob | None], ...]


class _Link(NamedTuple):
    """A linked list, so that a fork copies nothing."""

    last: Logprob
    before: "_Link | None"


class ChoiceOutput:
    """Holds tokens back until their place in the reply is known, and then detokenises them.

    In these methods, `armed` says whether a stop string counts, which it does past `min_tokens`.
    """

    def __init__(self, detokenizer: Detokenizer) -> None:
        self.detokenizer = detokenizer
        self.option_scores: Sequence[float] = ()
        """The scores may be filled in after the choice ends, but before its events are sent."""
        self.reasoning_tokens = 0
        self.first_at = self.last_at = 0.0
        self.held: _Tokens = ()
        """Tokens that may turn out to open the reasoning, or to start the answer."""
        self.withheld: _Tokens = ()
        """The tokens of an item that the guide will take back if it is a repeat."""
        self._constrained: _Link | None = None

    def fork(self) -> Self:
        clone = copy(self)
        clone.detokenizer = self.detokenizer.fork()
        return clone

    def clock(self, now: float) -> float | None:
        """Note when a token was generated, and return the time since the one before."""
        gap = now - self.last_at if self.first_at else None
        self.first_at, self.last_at = self.first_at or now, now
        return gap

    def add(self, token: int, logprob: Logprob | None, armed: bool, shown: bool) -> bool:
        """Add a token of the answer. Return whether a stop string has matched."""
        if self.held:
            self._release_held(armed)
            shown = shown and not self.detokenizer.stop_string
        self.detokenizer.push(token, logprob, armed, shown)
        return self.detokenizer.stop_string is not None

    def withhold(self, guide: Guide, token: int, logprob: Logprob | None, armed: bool) -> bool:
        """Like `add`, while the guide may take tokens back.

        A repeat leaves the reply but stays in the model's context, so that the model moves on.
        """
        self._release_held(armed)
        pending = (*self.withheld, (token, logprob))
        if (tokens := guide.rewritten) is not None:
            if link := self._constrained:
                taken_back = list[Logprob]()
                while link and len(taken_back) < len(pending):
                    taken_back.insert(0, link.last)
                    link = link.before
                for _, each in _respelled(tokens, taken_back):
                    link = _Link(each, link) if each else link
                self._constrained = link
            pending = _respelled(tokens, [each for _, each in pending])
        self.withheld = pending
        self._release_withheld(len(pending) - guide.withheld, armed)
        return self.detokenizer.stop_string is not None

    def begin_reasoning(self, end_marker: str, armed: bool) -> None:
        """The held tokens opened the reasoning, so they are hidden."""
        self.detokenizer.begin(end_marker)
        self.reasoning_tokens, self._constrained = len(self.held), None
        self._release_held(armed, shown=False)

    def add_constrained_logprob(self, token: int, sampled: Logprob) -> None:
        """If a closing put `token` in the sampled token's place, look it up in the alternatives."""
        if token != sampled.token:
            sampled = Logprob(token, dict(sampled.top).get(token, LOWEST_LOGPROB), sampled.top)
        self._constrained = _Link(sampled, self._constrained)

    def constrained_logprobs(self) -> tuple[Logprob, ...]:
        found, link = [], self._constrained
        while link:
            found.append(link.last)
            link = link.before
        return tuple(reversed(found))

    def flush(self, armed: bool, shows_held: bool) -> None:
        """Detokenise all that was held back, because the choice has ended."""
        self._release_held(armed, shows_held)
        self._release_withheld(len(self.withheld), armed)
        self.detokenizer.end(armed)

    def _release_held(self, armed: bool, shown: bool = True) -> None:
        for token, logprob in self.held:
            self.detokenizer.push(token, logprob, armed, shown and not self.detokenizer.stop_string)
        self.held = ()

    def _release_withheld(self, count: int, armed: bool) -> None:
        for token, logprob in self.withheld[:count]:
            self.detokenizer.push(token, logprob, armed)
        self.withheld = self.withheld[count:]


def _respelled(tokens: Sequence[int], logprobs: Sequence[Logprob | None]) -> _Tokens:
    """Pair each token with the logprob of the token that was sampled in its place."""
    sampled = (logprobs[min(index, len(logprobs) - 1)] for index in range(len(tokens)))
    return tuple(
        (token, each and replace(each, token=token))
        for token, each in zip(tokens, sampled, strict=True)
    )
