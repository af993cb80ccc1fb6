"""A reply's reasoning: whether it begins, and how it is brought to an end."""

from dataclasses import dataclass, replace
from typing import Self

from endstop.contract.request import Thinking
from endstop.contract.vocabulary import Vocabulary


@dataclass
class ReasoningState:
    """Reasoning that has begun."""

    thinking: Thinking
    allowance: int
    """The tokens that it may still take, besides its markers."""
    ending: bool = False
    forced: tuple[int, ...] = ()
    """Marker tokens that replace the next tokens drawn."""

    @property
    def over(self) -> bool:
        return self.ending and not self.forced

    def steer(self, token: int, ends_reply: bool) -> tuple[int, bool]:
        """Return the token to take, and whether it is a marker. An end token ends the reasoning."""
        if not self.forced and (ends_reply or self.allowance <= 0):
            self.ending, self.forced = True, self.thinking.closing + self.thinking.gap
        if not self.forced:
            self.allowance -= 1
            return token, False
        token, self.forced = self.forced[0], self.forced[1:]
        return token, True

    def note_closed(self) -> None:
        """The model has written the closing marker itself."""
        if not self.ending:
            self.ending, self.forced = True, self.thinking.gap


@dataclass(frozen=True)
class Undecided:
    """A reply's start, for as long as it could be either an answer or the opening of reasoning."""

    thinking: Thinking
    allowance: int
    vocabulary: Vocabulary
    seen: bytes = b""

    def next_tokens(self) -> set[int]:
        """Those that go on with a marker, in the tokenizer's own spelling of it."""
        return {rest[0] for rest in (*self._rests(False), *self._rests(True))}

    def after(self, token: int, may_answer: bool) -> Self | ReasoningState | None:
        """None if it is an answer. Reasoning has `token` as the first of its forced markers."""
        thinking, tokens = self.thinking, self.vocabulary.tokens
        moved = replace(self, seen=self.seen + tokens[token])
        opening, seen = b"".join(tokens[each] for each in thinking.opening), moved.seen.lstrip()
        if seen.startswith(opening.lstrip()):
            return ReasoningState(thinking, self.allowance, forced=(token,))
        if may_answer and not thinking.header:
            # A model may start with a line break or two.
            still = opening.lstrip().startswith(seen) and len(moved.seen) - len(seen) <= 2
            return moved if still and tokens[token] else None
        reasons, answers = ([r for r in self._rests(h) if r[0] == token] for h in (False, True))
        if reasons and answers:
            return moved
        forced = next(iter(reasons + answers), thinking.opening)
        return ReasoningState(thinking, self.allowance, ending=bool(answers), forced=forced)

    def _rests(self, of_header: bool) -> list[tuple[int, ...]]:
        marker, text, rests = self.thinking.header if of_header else self.thinking.opening, b"", []
        for index, token in enumerate(marker):
            if text.lstrip() == self.seen.lstrip():
                rests.append(marker[index:])
            text += self.vocabulary.tokens[token]
        return rests


def starting_state(
    thinking: Thinking, vocabulary: Vocabulary, max_tokens: int, shortest_answer: int
) -> Undecided | ReasoningState | None:
    allowance = thinking.allowance(max_tokens, shortest_answer)
    if allowance is None:
        return ReasoningState(thinking, 0, True, thinking.header) if thinking.header else None
    if thinking.opening:
        return Undecided(thinking, allowance, vocabulary)
    return ReasoningState(thinking, allowance)
