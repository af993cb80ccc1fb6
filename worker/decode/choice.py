"""One choice of one request: what it may say next, and when it ends."""

import math
import secrets
from collections import abc
from copy import copy
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from endstop.contract.events import LOWEST_LOGPROB, Event, Finished, Logprob
from endstop.contract.guide import DraftHint, Grammar, Guide
from endstop.contract.request import Request
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.decode.detokenizer import Detokenizer
from endstop.worker.decode.reasoning import ReasoningState, Undecided, starting_state
from endstop.worker.decode.rows import Row, uniform
from endstop.worker.schedule.sequence import Sequence

_FEW_TOKENS = 16


class _Link(NamedTuple):
    """A list that forks share."""

    last: Logprob
    before: "_Link | None"

    def unrolled(self) -> tuple[Logprob, ...]:
        found, link = [self.last], self.before
        while link:
            found.append(link.last)
            link = link.before
        return tuple(reversed(found))


class Choice(Sequence):
    def __init__(
        self, request: Request, index: int, vocabulary: Vocabulary, grammar: Grammar | None
    ) -> None:
        super().__init__(
            request.prompt, request.cache_salt, request.group or request.id, request.adapter
        )
        self.request = request
        self.finished = False
        self.index = index
        self._seed = (
            secrets.randbits(63) if request.sampling.seed is None else request.sampling.seed
        )
        self.drawn = 0
        self._chunk_credit = 1 + secrets.randbits(8) / 256
        """A chunk costs 1, so the first goes at once. The random part staggers the streams."""
        self._at_end_token = False
        self._first_at = self._last_at = 0.0
        self.overruled = False
        """Whether its last token is a closing's or a marker's, and not the one that was sampled."""

        stops = request.stops
        ends = frozenset[int]() if stops.ignore_eos else vocabulary.eos
        self._end_tokens, self._end_mask = _end_tokens(stops.token_ids, ends, vocabulary.mask_words)
        self._hidden = vocabulary.special if request.skip_special_tokens else frozenset()
        self._grammar = grammar
        self.option_scores: abc.Sequence[float] = ()
        """They may be filled in after it has ended, but before its events are sent."""
        self._constrained_logprobs: _Link | None = None
        self._guide = self._new_guide()
        may_stop_after = grammar.completeness() if grammar and stops.strings else None
        self._detokenizer = Detokenizer(request, vocabulary, may_stop_after)

        shortest = grammar.shortest_tokens if grammar else 0
        self._undecided: Undecided | None = None
        self._held: tuple[tuple[int, Logprob | None], ...] = ()
        """The tokens drawn while it was undecided."""
        self._withheld: tuple[tuple[int, Logprob | None], ...] = ()
        """The tokens of an item that may be a repeat, which the guide would take back."""
        self._reasoning: ReasoningState | None = None
        self._at_marker = False
        self._reasoning_tokens = 0
        self._mask_words = vocabulary.mask_words
        if request.thinking:
            self._decide(starting_state(request.thinking, vocabulary, request.max_tokens, shortest))

    def fork(self) -> Self:
        clone = super().fork()
        clone._guide = self._guide and self._guide.fork()
        clone._detokenizer, clone._reasoning = self._detokenizer.fork(), copy(self._reasoning)
        return clone

    def begin(self) -> list[Event]:
        """End at once if there is nothing to draw."""
        return self._end_if_spent()

    @property
    def hint(self) -> DraftHint | None:
        return self._guide.hint if self._guide else None

    @property
    def is_reasoning(self) -> bool:
        return self._reasoning is not None

    @property
    def starts_answer(self) -> bool:
        """Whether its next token may be the answer's first."""
        return self._answer_start == self.drawn and not self._reasoning and not self._in_header

    def rows(self, draft: list[int], deadline: float = math.inf) -> list[Row]:
        """The next token's row, and one after each draft token, up to the first that is ruled out.

        A clone walks the draft, so a rejected draft leaves nothing here to undo. The rows end at
        the first whose mask isn't ready by the deadline.
        """
        if self._guide and not self._guide.prepare(deadline):
            return []
        rows = [self.row()]
        clone = self.fork() if draft else self
        for token in draft:
            if not rows[-1].allows(token) or clone.accept(token) != token:
                break
            clone.record(token, None)
            if clone.finished or (clone._guide and not clone._guide.prepare(deadline)):
                break
            rows.append(row := clone.row())
            row.history, row.draft = self.tokens, draft[: len(rows) - 1]
        return rows

    def row(self) -> Row:
        request = self.request
        number = uniform(self._seed, self.index, request.attempt, self.drawn)
        row = Row(request.sampling, number, None, (), self.tokens, len(request.prompt))
        opening = self._undecided.next_tokens() if self._undecided else ()
        if self._in_header:
            row.mask = _with_tokens(np.zeros(self._mask_words, np.int32), opening)
        elif self._guide:
            row.mask = self._guide.mask()
            # Reasoning comes before the match and a stop after it, so the mask must allow both.
            if opening:
                row.mask = _with_tokens(row.mask.copy(), opening)
            if self._end_tokens and self._may_end():
                row.mask = row.mask | self._end_mask
        elif not self._may_end():
            if len(self._end_tokens) > _FEW_TOKENS:
                row.mask = ~self._end_mask
            else:
                row.banned = self._end_tokens
        return row

    def accept(self, token: int) -> int | None:
        """Take the sampled token. Return it, a closing token in its place, or None to close."""
        if undecided := self._undecided:
            allowed = not self._guide or int(self._guide.mask()[token // 32]) >> token % 32 & 1
            ends = token in self._end_tokens
            self._decide(None if ends else undecided.after(token, bool(allowed)))
            if self._in_header:
                return token
        if self._reasoning:
            token, self._at_marker = self._reasoning.steer(token, token in self._end_tokens)
            return token
        self._at_end_token = token in self._end_tokens and self._may_end()
        if not self._guide or self._at_end_token:
            return token
        self._guide.retracts = not self._undecided
        return self._guide.advance(token)

    def add_constrained_logprob(self, token: int, odds: Logprob) -> None:
        """Between `accept` and `record`. `odds` is the sampled token's, which may be overruled."""
        if self._guide and self.drawn >= self._answer_start:
            if token != odds.token:
                odds = Logprob(token, dict(odds.top).get(token, LOWEST_LOGPROB), odds.top)
            self._constrained_logprobs = _Link(odds, self._constrained_logprobs)

    def clock(self, now: float) -> float | None:
        """Note when a token was drawn, and return the time since the one before."""
        gap = now - self._last_at if self.drawn else None
        self._first_at, self._last_at = self._first_at or now, now
        return gap

    def record(self, token: int | None, logprob: Logprob | None) -> list[Event]:
        """Add what `accept` returned. Events come only where the reasoning or the choice ends."""
        if token is None:
            return self._end(False)
        ends = self._at_end_token
        self.tokens.append(token)
        self.drawn += 1
        if self._reasoning:
            events = self._record_reasoning(self._reasoning, token, logprob)
        elif self._undecided:
            events, self._held = [], (*self._held, (token, logprob))
        elif self._guide and (self._withheld or self._guide.withheld):
            events = []
            self._release_held()
            self._withhold(self._guide, token, logprob)
            if self._detokenizer.stop_string:
                return self._end(True)
        else:
            events = []
            shown = not (self._held and self._release_held()) and (not ends or self._shows(token))
            self._detokenizer.push(token, logprob, self._armed(), shown)
            if ends or self._detokenizer.stop_string:
                return self._end(
                    True, token if ends and token in self.request.stops.token_ids else None
                )
        return events + self._end_if_spent()

    def stream_deltas(self, credit: float = 1.0) -> list[Event]:
        """For a stream, the text to send now. With a `credit` of 1/n, every nth call sends."""
        self._chunk_credit += credit
        due = self.request.stream and self._chunk_credit >= 1
        if not (due and (delta := self._detokenizer.take(self.index))):
            return []
        self._chunk_credit %= 1
        return [delta]

    @property
    def _in_header(self) -> bool:
        return bool(self._undecided and self._undecided.thinking.header)

    def _new_guide(self) -> Guide | None:
        request, self._answer_start = self.request, self.drawn
        self._constrained_logprobs = None
        budget = request.max_tokens - self.drawn if request.close else None
        return self._grammar.guide(budget, request.stop_repetition) if self._grammar else None

    def _decide(self, state: Undecided | ReasoningState | None) -> None:
        self._undecided = state if isinstance(state, Undecided) else None
        if isinstance(state, ReasoningState):
            self._reasoning, self._guide = state, None
            self._detokenizer.begin(state.thinking.end)
            self._reasoning_tokens = len(self._held)
            self._release_held(shown=False)

    def _release_held(self, shown: bool = True) -> bool:
        """Return whether their text holds a stop."""
        detokenizer = self._detokenizer
        for token, logprob in self._held:
            detokenizer.push(token, logprob, self._armed(), shown and not detokenizer.stop_string)
        self._held = ()
        return detokenizer.stop_string is not None

    def _withhold(self, guide: Guide, token: int, logprob: Logprob | None) -> None:
        """A repeat stays in the model's context, so that it moves on, but leaves the reply."""
        pending = (*self._withheld, (token, logprob))
        if (tokens := guide.rewritten) is not None:
            if link := self._constrained_logprobs:
                odds = list[Logprob | None]()
                while link and len(odds) < len(pending):
                    odds.insert(0, link.last)
                    link = link.before
                for _, each in _respelled(tokens, odds):
                    link = _Link(each, link) if each else link
                self._constrained_logprobs = link
            pending = _respelled(tokens, [each for _, each in pending])
        self._withheld = pending
        self._release_withheld(len(pending) - guide.withheld)

    def _release_withheld(self, count: int) -> None:
        for token, logprob in self._withheld[:count]:
            self._detokenizer.push(token, logprob, self._armed())
        self._withheld = self._withheld[count:]

    def _record_reasoning(
        self, reasoning: ReasoningState, token: int, logprob: Logprob | None
    ) -> list[Event]:
        self._reasoning_tokens += 1
        self._detokenizer.push(token, logprob, armed=True, shown=not self._at_marker)
        if self._detokenizer.stop_string:
            reasoning.note_closed()
        if not reasoning.over:
            return []
        self._reasoning, self._guide = None, self._new_guide()
        delta = self._detokenizer.end_reasoning(self.index)
        return [delta] if delta else []

    def _shows(self, end_token: int) -> bool:
        stops = self.request.stops
        return (
            stops.include_in_output
            and end_token in stops.token_ids
            and end_token not in self._hidden
        )

    def _may_end(self) -> bool:
        return self.drawn >= self.request.stops.min_tokens and (
            self._guide is None or self._guide.complete
        )

    def _armed(self) -> bool:
        # The stop's own token doesn't count towards min_tokens, as an end token doesn't.
        return self.drawn > self.request.stops.min_tokens

    def _end_if_spent(self) -> list[Event]:
        # A grammar that can go no further ends the reply here, without a pass for an end token.
        if self._guide and self._guide.exhausted:
            return self._end(True)
        return self._end(False) if self.drawn >= self.request.max_tokens else []

    def _end(self, stopped: bool, stop_token: int | None = None) -> list[Event]:
        self.finished = True
        self._release_held(shown=not self._in_header)
        self._release_withheld(len(self._withheld))
        self._detokenizer.end(self._armed())
        delta = self._detokenizer.take(self.index)
        stop_string = None if self._reasoning else self._detokenizer.stop_string
        stopped = stopped or stop_string is not None
        # A complete match that could have gone on, such as a number, is closed by the budget.
        closed_early = self._guide is not None and (
            self._guide.closed_early
            or (self.request.close and not stopped and self._guide.complete)
        )
        finished = Finished(
            self.index,
            "stop" if stopped and not closed_early else "length",
            self.drawn,
            self.cached_tokens or 0,
            stop_string or stop_token,
            closed_early,
            *self._detokenizer.leftovers(),
            reasoning_tokens=self._reasoning_tokens,
            decode_seconds=self._last_at - self._first_at,
            closed_at=self._guide.closed_at if self._guide else None,
            loop_ends=self._guide.loop_ends if self._guide else (),
            constrained_logprobs=self._constrained_logprobs.unrolled()
            if self._constrained_logprobs and self._guide
            else (),
            options=self.option_scores,
        )
        return [delta, finished] if delta else [finished]


def _respelled(
    tokens: abc.Sequence[int], logprobs: abc.Sequence[Logprob | None]
) -> tuple[tuple[int, Logprob | None], ...]:
    """Each token, with the logprob of the one that was drawn in its place."""
    drawn = (logprobs[min(index, len(logprobs) - 1)] for index in range(len(tokens)))
    return tuple(
        (token, each and replace(each, token=token))
        for token, each in zip(tokens, drawn, strict=True)
    )


@lru_cache(maxsize=16)
def _end_tokens(
    stops: frozenset[int], ends: frozenset[int], words: int
) -> tuple[frozenset[int], NDArray[np.int32]]:
    """As a set and as a mask. A request's choices share both."""
    bits = np.zeros(32 * words, bool)
    bits[[token for token in stops | ends if token < len(bits)]] = True
    return stops | ends, np.packbits(bits, bitorder="little").view(np.int32)


def _with_tokens(mask: NDArray[np.int32], tokens: abc.Iterable[int]) -> NDArray[np.int32]:
    for token in tokens:
        mask.view(np.uint32)[token // 32] |= 1 << token % 32
    return mask
