"""The tokens that a model had read before each value of its answer."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from endstop.contract.events import Finished
from endstop.contract.request import Request
from endstop.contract.vocabulary import Vocabulary
from endstop.gateway.generate.reports.answer_tokens import SPACE
from endstop.gateway.generate.reports.field_reports import ReplyValue

_LONGEST_GAP = 256
"""The whitespace before a value is tokenised with each member, so its bytes are bounded."""


class WrittenTokens:
    def __init__(
        self, request: Request, streamed: Sequence[int], end: Finished, vocabulary: Vocabulary
    ) -> None:
        """`streamed` has the tokens of the choice's deltas, including its reasoning."""
        self.tokens = (*request.prompt, *streamed, *end.tokens)
        prefix = request.match_prefix
        sampled = len(end.constrained_logprobs) - len(prefix.tokens if prefix else ())
        first_sampled = len(self.tokens) - sampled
        begun = len(prefix.text.encode()) if prefix else 0
        # A continued message has the answer's start in the prompt, in tokens of a byte or more.
        self._first = max(first_sampled - begun, 0)
        pieces = [vocabulary.tokens[token] for token in self.tokens[self._first :]]
        self._text = b"".join(pieces)
        self._offsets = list(accumulate(map(len, pieces), initial=0))
        self._answer_start = self._offsets[first_sampled - self._first] - begun
        if vocabulary.drops_leading_space and not prefix:
            self._answer_start += self._text.startswith(b" ")

    def before(self, value: ReplyValue) -> tuple[int, str] | None:
        """A number of tokens and the text from there to the value, or None if it has no place.

        The text starts with the token that holds the colon, comma or bracket before the value.
        How that token goes on depends on the value, so each member has to start from before it.
        """
        start, end = self._answer_start + value.start, self._answer_start + value.end
        written = self._text[start:end]
        if start < 0 or (written[:1], written[-1:]) != (value.text[:1], value.text[-1:]):
            return None
        lead = len(self._text[:start].rstrip(SPACE)) - bool(value.pointer)
        if lead < max(start - _LONGEST_GAP, 0):
            return None
        step = bisect_right(self._offsets, lead) - 1
        while step and 0x80 <= self._text[self._offsets[step]] < 0xC0:
            step -= 1  # This token starts in the middle of a character.
        if not self._first + step:
            return None
        return self._first + step, self._text[self._offsets[step] : start].decode(errors="replace")
