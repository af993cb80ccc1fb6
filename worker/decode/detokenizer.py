"""Incremental detokenisation, with stop strings."""

import codecs
from collections import deque
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Self

from endstop.contract.events import Delta, Logprob
from endstop.contract.request import Request
from endstop.contract.stops import StopMatcher
from endstop.contract.vocabulary import Vocabulary


@dataclass(eq=False)
class Detokenizer:
    """Decodes the same bytes that the masks were made from, in constant time per token."""

    _request: Request
    _vocabulary: Vocabulary
    _may_stop_after: Callable[[str], bool] | None

    def __post_init__(self) -> None:
        self._partial = b""  # the first bytes of an unfinished character
        self.begin(None)
        self._decoded = 0  # characters
        self._sent = 0
        self._ready: list[str] = []
        # (characters, token, logprob): a token is sent once that many characters have been sent.
        self._unsent: deque[tuple[int, int, Logprob | None]] = deque()

    @property
    def stop_string(self) -> str | None:
        """The stop string that matched. During reasoning, it is the closing marker."""
        return self._stops.match

    def begin(self, reasoning_end: str | None) -> None:
        """Start the reasoning, which ends at `reasoning_end`. None starts the answer."""
        request, stops = self._request, self._request.stops
        self._reasoning = reasoning_end is not None
        self._strings = stops.strings if reasoning_end is None else (reasoning_end,)
        self._stops = (
            StopMatcher(self._strings)
            if self._reasoning
            else StopMatcher(self._strings, stops.include_in_output, copy(self._may_stop_after))
        )
        constrained = request.plan is not None and not self._reasoning
        self._drop_space = self._vocabulary.drops_leading_space and (
            (constrained and not request.match_prefix) or not request.continues_prompt
        )
        # A special token that a grammar allowed is part of its match.
        self._skips_special = self._reasoning or (request.skip_special_tokens and not constrained)

    def end_reasoning(self, choice: int) -> Delta | None:
        self.end(armed=True)
        delta = self.take(choice)
        self._partial, self._sent = b"", self._decoded
        self.begin(None)
        return delta

    def fork(self) -> Self:
        clone = copy(self)
        clone._stops = self._stops.fork()
        clone._ready, clone._unsent = self._ready.copy(), self._unsent.copy()
        return clone

    def shows_end_token(self, token: int) -> bool:
        request = self._request
        hidden = request.skip_special_tokens and token in self._vocabulary.special
        return request.stops.include_in_output and token in request.stops.token_ids and not hidden

    def push(self, token: int, logprob: Logprob | None, armed: bool, shown: bool = True) -> None:
        """Add a token. A stop string that it completes counts only if `armed`."""
        data = self._vocabulary.tokens[token]
        text = ""
        special = token in self._vocabulary.special
        if special and (self._skips_special or not shown):
            # Unless a stop names it, a hidden token must not split a stop in the visible text.
            name = data.decode(errors="replace")
            if any(name in stop for stop in self._strings):
                self._ready.append(self._stops.feed(name, armed=armed, shown=False))
        elif shown:
            text = self._feed(self._decode(data), armed)
        waits = not text or bool(self._partial)  # for the rest of a character
        self._unsent.append((self._decoded + waits, token, logprob))

    def end(self, armed: bool) -> None:
        """Release the held text. A character that was cut short becomes U+FFFD."""
        if self.stop_string is None:
            self._feed(self._decode(b"", final=True), armed)
            self._ready.append(self._stops.flush())

    def take(self, choice: int) -> Delta | None:
        text = "".join(self._ready)
        self._ready.clear()
        if not text:
            return None
        self._sent += len(text)
        return Delta(choice, text, *self._pop_tokens(self._sent), self._reasoning)

    def leftovers(self) -> tuple[tuple[int, ...], tuple[Logprob, ...]]:
        """After the last `take`, return the tokens whose text was hidden or cut by a stop."""
        return self._pop_tokens(self._decoded + 1)

    def _decode(self, data: bytes, final: bool = False) -> str:
        data = self._partial + data
        text, used = codecs.utf_8_decode(data, "replace", final)
        self._partial = data[used:]
        return text

    def _feed(self, text: str, armed: bool) -> str:
        if text and self._drop_space:
            self._drop_space = False
            text = text.removeprefix(" ")
        self._decoded += len(text)
        self._ready.append(self._stops.feed(text, armed=armed))
        return text

    def _pop_tokens(self, sent: int) -> tuple[tuple[int, ...], tuple[Logprob, ...]]:
        tokens, logprobs = [], []
        while self._unsent and self._unsent[0][0] <= sent:
            _, token, logprob = self._unsent.popleft()
            tokens.append(token)
            if logprob:
                logprobs.append(logprob)
        return tuple(tokens), tuple(logprobs)
