"""Detects whether a reply opens with reasoning, and ends the reasoning within its budget."""

from dataclasses import dataclass, replace
from typing import Self

from endstop.contract.request import Thinking
from endstop.contract.vocabulary import Vocabulary

_TAIL_BYTES = 64
"""How much of the reasoning's end is kept: more than any model's end marker."""


@dataclass
class ReasoningState:
    """Reasoning that has begun."""

    thinking: Thinking
    vocabulary: Vocabulary
    allowance: int
    """How many more tokens the reasoning may take, besides its markers."""
    ending: bool = False
    forced: tuple[int, ...] = ()
    """Marker tokens that replace the next sampled tokens."""
    hides_token: bool = False
    """True if the token that `steer` last returned is hidden from the caller."""
    _tail: bytes = b""
    """The last bytes of the reasoning."""
    _completes_mark: bool = False
    """True if `forced` finishes an end marker that the model began."""

    @property
    def over(self) -> bool:
        return self.ending and not self.forced

    def steer(self, token: int, ends_reply: bool) -> int:
        """Return the token, or a marker's token in its place. An end token ends the reasoning."""
        thinking = self.thinking
        if not self.forced:
            text = self._tail + self.vocabulary.tokens[token]
            must_end = ends_reply or self.allowance <= 0
            if must_end or thinking.end.encode() in text:
                rest, self._completes_mark = self._rest_of_closing()
                # The model's last token of a marker may run on into the answer, as ">{" does.
                if must_end or self._completes_mark:
                    self.ending, self.forced = True, rest + thinking.gap
            if not self.forced:
                self.allowance, self._tail = self.allowance - 1, text[-_TAIL_BYTES:]
                self.hides_token = False
                return token
        # The detokenizer holds the start of the marker, and drops it once it sees the rest.
        self.hides_token = not self._completes_mark or len(self.forced) <= len(thinking.gap)
        token, self.forced = self.forced[0], self.forced[1:]
        return token

    def note_closed(self) -> None:
        """The model has written the closing marker itself."""
        if not self.ending:
            self.ending, self.forced = True, self.thinking.gap

    def _rest_of_closing(self) -> tuple[tuple[int, ...], bool]:
        """Return the closing tokens not yet written, and whether the marker itself has begun."""
        closing = self.thinking.closing
        for count in range(len(closing) - 1, 0, -1):
            written = _text(closing[:count], self.vocabulary)
            if mark := written.lstrip():
                if self._tail.endswith(mark):
                    return closing[count:], True
            # If the reasoning is only a line break, that break belongs to the opening.
            elif self._tail.endswith(written) and self._tail != written:
                return closing[count:], False
        return closing, False


@dataclass(frozen=True)
class Undecided:
    """A reply's start, for as long as it could be either an answer or the opening of reasoning."""

    thinking: Thinking
    vocabulary: Vocabulary
    max_tokens: int
    shortest_answer: int
    seen: bytes = b""
    generated: int = 0

    def next_tokens(self) -> set[int]:
        """Return the tokens that continue the opening or the header, as usually tokenised."""
        return {rest[0] for rest in (*self._rests(False), *self._rests(True))}

    def after(self, token: int, may_answer: bool) -> Self | ReasoningState | None:
        """Return the next state, or None for an answer. New reasoning has yet to steer `token`."""
        thinking, text = self.thinking, self.vocabulary.tokens[token]
        moved = replace(self, seen=self.seen + text, generated=self.generated + 1)
        opening, seen = _text(thinking.opening, self.vocabulary).lstrip(), moved.seen.lstrip()
        if seen.startswith(opening):
            # A marker isn't shown, so a token such as ">The" would lose the reasoning's first word.
            respelled = self._rests(False) if seen[len(opening) :].strip() else []
            return self._reasoning(respelled[-1] if respelled else (token,))
        if may_answer and not thinking.header:
            # A model may start with a line break or two.
            still = text and opening.startswith(seen) and len(moved.seen) - len(seen) <= 2
            rest = next(iter(moved._rests(False)), thinking.opening)
            return moved if still and moved._allowance(rest) is not None else None
        reasons, answers = ([r for r in self._rests(h) if r[0] == token] for h in (False, True))
        if reasons and answers:
            return moved
        return self._reasoning(next(iter(reasons + answers), thinking.opening), bool(answers))

    def _reasoning(self, forced: tuple[int, ...], ending: bool = False) -> ReasoningState:
        allowance = self._allowance(forced) or 0
        return ReasoningState(self.thinking, self.vocabulary, allowance, ending, forced)

    def _allowance(self, rest: tuple[int, ...]) -> int | None:
        """Line breaks before the opening, or extra tokens in it, count against the allowance."""
        extra = max(self.generated + len(rest) - len(self.thinking.opening), 0)
        return self.thinking.allowance(self.max_tokens - extra, self.shortest_answer)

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
        header = thinking.header
        return ReasoningState(thinking, vocabulary, 0, True, header) if header else None
    if thinking.opening:
        return Undecided(thinking, vocabulary, max_tokens, shortest_answer)
    return ReasoningState(thinking, vocabulary, allowance)


def _text(tokens: tuple[int, ...], vocabulary: Vocabulary) -> bytes:
    return b"".join(vocabulary.tokens[token] for token in tokens)
