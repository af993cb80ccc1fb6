"""An answer as the tokens that wrote it, with their logprobs and their byte offsets."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from endstop.contract.events import Logprob
from endstop.contract.vocabulary import Vocabulary

SPACE = b" \t\r\n"


class AnswerTokens:
    def __init__(self, logprobs: Sequence[Logprob], vocabulary: Vocabulary) -> None:
        """`logprobs` has an entry for each token of the answer."""
        self._logprobs = logprobs
        self._vocabulary = vocabulary
        pieces = [self._piece(each.token, step) for step, each in enumerate(logprobs)]
        self._text = b"".join(pieces)
        self._offsets = list(accumulate(map(len, pieces), initial=0))

    def _lead(self, start: int) -> int:
        """The start of the whitespace before a value. A number's first token often includes it."""
        while start and self._text[start - 1] in SPACE:
            start -= 1
        return start

    def _steps(self, first: int, last: int) -> range:
        """The positions of the tokens that wrote the bytes from `first` to `last`, inclusive."""
        end = min(bisect_right(self._offsets, last), len(self._logprobs))
        return range(bisect_right(self._offsets, first) - 1, end)

    def _piece(self, token: int | bytes, step: int) -> bytes:
        vocabulary = self._vocabulary
        if isinstance(token, bytes) or token in vocabulary.eos:
            return b""
        piece = vocabulary.tokens[token]
        return piece.removeprefix(b" ") if vocabulary.drops_leading_space and not step else piece
