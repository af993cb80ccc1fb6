"""From tokens to the text that a caller may see: detokenising, then stops."""

import codecs
from collections import deque
from collections.abc import Callable

from contract.events import Delta, Logprob
from contract.request import Request
from contract.stops import StopMatcher
from contract.vocabulary import Vocabulary


class ReplyText:
    """Decodes the same bytes that the masks were made from, in constant time a token."""

    def __init__(
        self,
        request: Request,
        vocabulary: Vocabulary,
        may_stop_after: Callable[[str], bool] | None = None,
    ) -> None:
        self._request = request
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        stops = request.stops
        self._stops = StopMatcher(stops.strings, stops.include_in_output, may_stop_after)
        self._drop_space = vocabulary.drops_leading_space and (
            request.plan is not None or not request.continues_prompt
        )
        self._decoded = 0  # characters
        self._sent = 0
        self._ready: list[str] = []
        # Each unsent token, after the number of characters that must be sent for it to go.
        self._unsent: deque[tuple[int, int, Logprob | None]] = deque()

    @property
    def stop_string(self) -> str | None:
        return self._stops.match

    def push(self, token: int, logprob: Logprob | None, armed: bool, shown: bool = True) -> None:
        """Add a token. A stop string that it completes counts only if `armed`."""
        data = self._vocabulary.tokens[token]
        text = ""
        special = token in self._vocabulary.special
        if special and (self._request.skip_special_tokens or not shown):
            # Unless a stop names it, a hidden token must not split a stop in the visible text.
            name = data.decode(errors="replace")
            if any(name in stop for stop in self._request.stops.strings):
                self._ready.append(self._stops.feed(name, armed=armed, shown=False))
        elif shown:
            text = self._feed(self._decoder.decode(data), armed)
        waits = not text or bool(self._decoder.getstate()[0])  # for the rest of a character
        self._unsent.append((self._decoded + waits, token, logprob))

    def end(self, armed: bool) -> None:
        """Let go of what is held. A character that was cut short becomes U+FFFD."""
        if self.stop_string is None:
            self._feed(self._decoder.decode(b"", final=True), armed)
            self._ready.append(self._stops.flush())

    def take(self, choice: int) -> Delta | None:
        text = "".join(self._ready)
        self._ready.clear()
        if not text:
            return None
        self._sent += len(text)
        return Delta(choice, text, *self._pop_tokens(self._sent))

    def leftovers(self) -> tuple[tuple[int, ...], tuple[Logprob, ...]]:
        """After the last `take`: the tokens whose text was hidden or cut by a stop."""
        return self._pop_tokens(self._decoded + 1)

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
