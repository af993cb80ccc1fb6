"""The sequence of one choice of a request: which tokens it may take next, and when it ends."""

import math
import secrets
from collections.abc import Iterable
from copy import copy
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from endstop.contract.events import Event, Finished, Logprob
from endstop.contract.guide import DraftHint, Grammar, Guide
from endstop.contract.request import Request
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.decode.detokenizer import Detokenizer
from endstop.worker.decode.output import ChoiceOutput
from endstop.worker.decode.reasoning import ReasoningState, Undecided, starting_state
from endstop.worker.decode.rows import SamplingRow, mask_without, uniform
from endstop.worker.schedule.sequence import Sequence

_FEW_TOKENS = 16  # More end tokens than this are banned with a mask, and not one by one.


class Choice(Sequence):
    """For each token, call `row` to sample it, `accept` to check it and `record` to append it."""

    def __init__(
        self, request: Request, index: int, vocabulary: Vocabulary, grammar: Grammar | None
    ) -> None:
        group = request.group or request.id
        super().__init__(request.prompt, request.cache_salt, group, request.adapter, request.images)
        self.request = request
        self.index = index
        self.finished = False
        self.generated = 0
        """The number of tokens after the prompt."""
        self.overruled = False
        """True if a closing or a reasoning marker replaced the last sampled token."""
        stops, seed = request.stops, request.sampling.seed
        may_stop_after = grammar.completeness() if grammar and stops.strings else None
        self.output = ChoiceOutput(Detokenizer(request, vocabulary, may_stop_after))

        self._seed = secrets.randbits(63) if seed is None else seed
        ends = frozenset[int]() if stops.ignore_eos else vocabulary.eos
        self._end_tokens, self._end_mask = _end_tokens(stops.token_ids, ends, vocabulary.mask_words)
        self._at_end_token = False
        self._grammar = grammar
        self._guide = self._start_answer()
        self._undecided: Undecided | None = None
        self._reasoning: ReasoningState | None = None
        if request.thinking:
            shortest = grammar.shortest_tokens if grammar else 0
            self._decide(starting_state(request.thinking, vocabulary, request.max_tokens, shortest))

    def fork(self) -> Self:
        clone = super().fork()
        clone._guide = self._guide and self._guide.fork()
        clone._reasoning = self._reasoning and copy(self._reasoning)
        clone.output = self.output.fork()
        return clone

    @property
    def hint(self) -> DraftHint | None:
        return self._guide.hint if self._guide else None

    @property
    def is_reasoning(self) -> bool:
        return self._reasoning is not None

    @property
    def starts_answer(self) -> bool:
        """Whether the next token may be the first of the answer."""
        return self._answer_start == self.generated and not self._reasoning and not self._in_header

    def rows(self, draft: list[int], deadline: float = math.inf) -> list[SamplingRow]:
        """Return a row for the next token, and one after each draft token that is allowed.

        A clone walks the draft, so a rejected draft leaves nothing to undo. The list stops short
        if a mask isn't ready by the deadline, and so may be empty.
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

    def row(self) -> SamplingRow:
        request = self.request
        number = uniform(self._seed, self.index, request.attempt, self.generated)
        row = SamplingRow(request.sampling, number, None, (), self.tokens, len(request.prompt))
        opening = self._undecided.next_tokens() if self._undecided else ()
        if self._in_header:
            row.mask = _with_tokens(np.zeros_like(self._end_mask), opening)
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
        """Return the sampled token, a token that overrules it, or None to end the reply here."""
        if undecided := self._undecided:
            allowed = not self._guide or int(self._guide.mask()[token // 32]) >> token % 32 & 1
            ends = token in self._end_tokens
            self._decide(None if ends else undecided.after(token, bool(allowed)))
            if self._in_header:
                return token
        if self._reasoning:
            return self._reasoning.steer(token, token in self._end_tokens)
        self._at_end_token = token in self._end_tokens and self._may_end()
        if not self._guide or self._at_end_token:
            return token
        self._guide.retracts = not self._undecided
        return self._guide.advance(token)

    def record(
        self, token: int | None, logprob: Logprob | None, constrained: Logprob | None = None
    ) -> list[Event]:
        """Append what `accept` returned. Only the end of the reasoning or the choice has events."""
        if token is None:
            return self._end(False)
        output, events = self.output, []
        self.tokens.append(token)
        self.generated += 1
        if constrained and self._guide:
            output.add_constrained_logprob(token, constrained)
        if self._reasoning:
            events = self._record_reasoning(self._reasoning, token, logprob)
        elif self._undecided:
            output.held += ((token, logprob),)
        elif self._guide and (output.withheld or self._guide.withheld):
            if output.withhold(self._guide, token, logprob, self._armed()):
                return self._end(True)
        elif self._at_end_token:
            output.add(token, logprob, self._armed(), output.detokenizer.shows_end_token(token))
            return self._end(True, token if token in self.request.stops.token_ids else None)
        elif output.add(token, logprob, self._armed(), True):
            return self._end(True)
        return events + self.end_if_spent()

    def stream_deltas(self) -> list[Event]:
        delta = self.output.detokenizer.take(self.index) if self.request.stream else None
        return [delta] if delta else []

    def end_if_spent(self) -> list[Event]:
        """End the choice if `max_tokens` or its grammar allows no more tokens."""
        # Ending an exhausted grammar here saves the pass that would sample an end token.
        if self._guide and self._guide.exhausted:
            return self._end(True)
        return self._end(False) if self.generated >= self.request.max_tokens else []

    @property
    def _in_header(self) -> bool:
        return bool(self._undecided and self._undecided.thinking.header)

    def _start_answer(self) -> Guide | None:
        request, self._answer_start = self.request, self.generated
        budget = request.max_tokens - self.generated if request.close else None
        return self._grammar.guide(budget, request.stop_repetition) if self._grammar else None

    def _decide(self, state: Undecided | ReasoningState | None) -> None:
        self._undecided = state if isinstance(state, Undecided) else None
        if isinstance(state, ReasoningState):
            self._reasoning, self._guide = state, None
            self.output.begin_reasoning(state.thinking.end, self._armed())

    def _record_reasoning(
        self, reasoning: ReasoningState, token: int, logprob: Logprob | None
    ) -> list[Event]:
        self.output.reasoning_tokens += 1
        if self.output.add(token, logprob, True, not reasoning.hides_token):
            reasoning.note_closed()
        if not reasoning.over:
            return []
        self._reasoning, self._guide = None, self._start_answer()
        delta = self.output.detokenizer.end_reasoning(self.index)
        return [delta] if delta else []

    def _may_end(self) -> bool:
        return self.generated >= self.request.stops.min_tokens and (
            self._guide is None or self._guide.complete
        )

    def _armed(self) -> bool:
        # Like an end token, the token that completes a stop doesn't count towards min_tokens.
        return self.generated > self.request.stops.min_tokens

    def _end(self, stopped: bool, stop_token: int | None = None) -> list[Event]:
        self.finished = True
        output, guide = self.output, self._guide
        output.flush(self._armed(), shows_held=not self._in_header)
        delta = output.detokenizer.take(self.index)
        stop_string = None if self._reasoning else output.detokenizer.stop_string
        stopped = stopped or stop_string is not None
        # If the budget ends a match that could have gone on, such as a number, that is a closing.
        closed_early = guide is not None and (
            guide.closed_early or (self.request.close and not stopped and guide.complete)
        )
        finished = Finished(
            self.index,
            "stop" if stopped and not closed_early else "length",
            self.generated,
            self.cached_tokens or 0,
            stop_string or stop_token,
            closed_early,
            *output.detokenizer.leftovers(),
            reasoning_tokens=output.reasoning_tokens,
            decode_seconds=output.last_at - output.first_at,
            closed_at=guide.closed_at if guide else None,
            loop_ends=guide.loop_ends if guide else (),
            constrained_logprobs=output.constrained_logprobs(),
            options=output.option_scores,
        )
        return [delta, finished] if delta else [finished]


@lru_cache(maxsize=16)
def _end_tokens(
    stops: frozenset[int], ends: frozenset[int], words: int
) -> tuple[frozenset[int], NDArray[np.int32]]:
    """Return the end tokens as a set and as a mask. The cache lets choices share both."""
    return stops | ends, ~mask_without(stops | ends, words).view(np.int32)


def _with_tokens(mask: NDArray[np.int32], tokens: Iterable[int]) -> NDArray[np.int32]:
    for token in tokens:
        mask.view(np.uint32)[token // 32] |= 1 << token % 32
    return mask
