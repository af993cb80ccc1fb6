"""An answer as the tokens that wrote it, with their logprobs and their byte offsets."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from endstop.contract.events import Logprob
from endstop.contract.vocabulary import Vocabulary

SPACE = b" \t\r\n"
ValueSpan = tuple[int, int] | None
"""A JSON value's byte offsets in the answer. None is the whole answer to a choice or a regex."""


class AnswerTokens:
    def __init__(self, logprobs: Sequence[Logprob], vocabulary: Vocabulary) -> None:
        """`logprobs` has an entry for each token of the answer."""
        self.logprobs = logprobs
        self.vocabulary = vocabulary
        pieces = [self.piece(each.token, step) for step, each in enumerate(logprobs)]
        self.text = b"".join(pieces)
        self.offsets = list(accumulate(map(len, pieces), initial=0))

    def lead(self, start: int) -> int:
        """The start of the whitespace before a value. A number's first token often includes it."""
        while start and self.text[start - 1] in SPACE:
            start -= 1
        return start

    def steps(self, first: int, last: int) -> range:
        """The positions of the tokens that wrote the bytes from `first` to `last`, inclusive."""
        end = min(bisect_right(self.offsets, last), len(self.logprobs))
        return range(bisect_right(self.offsets, first) - 1, end)

    def piece(self, token: int | bytes, step: int) -> bytes:
        vocabulary = self.vocabulary
        if isinstance(token, bytes) or token in vocabulary.eos:
            return b""
        piece = vocabulary.tokens[token]
        return piece.removeprefix(b" ") if vocabulary.drops_leading_space and not step else piece
