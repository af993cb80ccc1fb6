"""Follows one choice from an upstream: matches stops, checks the grammar and closes documents."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter

from endstop.contract.constraint import StructuralTag
from endstop.contract.errors import BadGateway, Unsatisfied
from endstop.contract.events import UNKNOWN_TOKEN, Delta, Event, Finished, Logprob
from endstop.contract.request import ForwardedPrompt, Request
from endstop.contract.stops import StopMatcher
from endstop.gateway.upstream.client.chunks import TokenCounts, UpstreamChunk
from endstop.gateway.upstream.client.errors import ToolCallIntercepted
from endstop.grammar_cache.cache import LoadedGrammar
from endstop.grammar_cache.decode.long_numbers import numeral_after
from endstop.grammar_cache.decode.tracking import LOST

_MAX_HIDDEN_TOKENS = 8
"""More textless tokens than this at a constrained reply's end mean that a parser took a call."""
_TOKEN = re.compile(rb'[A-Za-z]{1,4}|[{}\[\]:,"]{1,2}|.', re.DOTALL)


def estimate_tokens(text: bytes) -> int:
    """Estimate a closing's length in tokens, with no tokenizer. It errs on the high side."""
    return len(_TOKEN.findall(text))


def _by_token(chunk: UpstreamChunk, before: TokenCounts, generated: int) -> Iterator[UpstreamChunk]:
    """Split a chunk evenly into one for each token, so that the tokens that fit can be kept."""
    count, size = generated - before.completion, len(chunk.text)
    for index in range(count):
        yield replace(
            chunk,
            usage=replace(before, completion=before.completion + index + 1),
            text=chunk.text[size * index // count : size * (index + 1) // count],
            logprobs=chunk.logprobs[index : index + 1],
            finish=chunk.finish if index == count - 1 else None,
        )


class ProxiedChoice:
    def __init__(
        self, request: Request[ForwardedPrompt], choice: int, grammar: LoadedGrammar | None
    ) -> None:
        self.generated = 0
        self.ended = False
        self.wants_more = True
        """False once we have ended the reply ourselves, and should disconnect from the upstream."""
        self._request = request
        self._choice = choice
        self._usage = TokenCounts(0, 0, 0)
        self._stopped = self._closed = False
        self._stop_token: int | None = None
        self._began = self._last = 0.0
        self._reasoning_tokens = self._read = self._sent = 0
        self._followed = 0  # The bytes of text that the tracker has read.
        self._numeral = b""
        self._unsent: deque[tuple[int, int, tuple[Logprob, ...]]] = deque()
        """Each (offset, tokens, logprobs) entry waits until the text up to its offset is sent."""

        stops = request.stops
        self._reader = grammar.completeness() if grammar else None
        may_stop_after = grammar.completeness() if grammar and stops.strings else None
        self._stops = StopMatcher(stops.strings, stops.include_in_output, may_stop_after)
        self._tracker = tracker = grammar.replies.tracker if grammar else None
        self._position = tracker.start if tracker else LOST
        shortest = tracker.shortest if tracker and request.close else None
        self._closes = shortest is not None and estimate_tokens(shortest) <= request.max_tokens
        self._ending = shortest if self._closes else None
        """Text that would finish the document from here within the budget, if there is any."""

    def take(self, chunk: UpstreamChunk) -> list[Event]:
        request, events = self._request, list[Event]()
        self._usage = chunk.usage or self._usage
        if isinstance(token := chunk.stop_reason, int) and token in request.prompt.stop_tokens:
            stop = request.prompt.stop_tokens[token]
            chunk.text = chunk.text.removesuffix(stop) + stop
        has_text = bool(chunk.text or chunk.reasoning)
        generated = chunk.usage.completion if chunk.usage else self.generated + has_text
        if self.ended:  # A last event may still count the end token.
            self.generated = max(generated, self.generated)
            return events
        if not self._advance(chunk.text, generated):
            if generated - self.generated < 2 or chunk.reasoning:
                return self._close()
            parts = _by_token(chunk, replace(self._usage, completion=self.generated), generated)
            return [event for part in parts if not self.ended for event in self.take(part)]
        if not has_text and not chunk.finish and not chunk.logprobs:
            return events
        tokens, self.generated = max(generated - self.generated, 0), max(generated, self.generated)
        if chunk.finish and request.plan and tokens > _MAX_HIDDEN_TOKENS and not has_text:
            raise ToolCallIntercepted
        self._last = perf_counter()
        self._began = self._began or self._last
        if chunk.reasoning:
            self._reasoning_tokens += tokens
            counted = (UNKNOWN_TOKEN,) * tokens
            events.append(Delta(self._choice, chunk.reasoning, counted, chunk.logprobs, True))
        self._read += len(chunk.text)
        if not chunk.reasoning:
            self._unsent.append((self._read, tokens, chunk.logprobs))
        text = self._stops.feed(chunk.text, armed=generated > request.stops.min_tokens)
        if self._stops.match:
            self.ended, self.wants_more = True, False
            return events + self._send(text)
        self._follow(chunk)
        return events + self._send(text) + self._end_if_over(chunk)

    def finished(self, last: bool) -> Finished:
        stopped = self._stopped or self._stops.match is not None
        return Finished(
            self._choice,
            "stop" if stopped and not self._closed else "length",
            self.generated,
            self._usage.cached,
            self._stops.match or self._stop_token,
            self._closed,
            logprobs=tuple(each for _, _, logprobs in self._unsent for each in logprobs),
            reasoning_tokens=self._reasoning_tokens,
            prompt_tokens=self._usage.prompt,
            last=last,
            decode_seconds=self._last - self._began,
            closed_at=self._followed if self._closed else None,
        )

    def _advance(self, text: str, generated: int) -> bool:
        """Track `text`, or return False if a number would get too long or no closing would fit."""
        if not self._tracker:
            return True
        numeral = numeral_after(self._numeral, text.encode(), self._tracker, self._position)
        if numeral is None:
            return False
        position = self._tracker.after(self._position, text.encode())
        if self._closes:
            ending, left = self._tracker.ending(position), self._request.max_tokens - generated
            fits = ending is not None and (len(ending) <= left or estimate_tokens(ending) <= left)
            if not fits and ending is not None and self._ending is not None:
                return False
            self._ending = ending if fits else None
        self._position, self._followed = position, self._followed + len(text.encode())
        self._numeral = numeral
        return True

    def _follow(self, chunk: UpstreamChunk) -> None:
        """Check the text against the grammar. Some servers silently drop one they can't parse."""
        if self._reader and self._request.plan:
            complete = self._reader(chunk.text)
            broken = self._reader.lost or (chunk.finish == "stop" and not complete)
            if broken and not self._request.plan.loosened:
                raise BadGateway("The upstream ignored the grammar.", code="grammar_ignored")
            # An upstream's grammar allows duplicate keys, and a caller's tag has no final check.
            shape, repeats = self._request.plan.constraint.shape, self._position is LOST
            if repeats and not broken and isinstance(shape, StructuralTag) and not shape.checked:
                raise Unsatisfied("The reply has the same key twice.", code="schema_unsatisfied")

    def _end_if_over(self, chunk: UpstreamChunk) -> list[Event]:
        request, stops = self._request, self._request.stops
        spent = chunk.finish == "length" or self.generated > request.max_tokens
        # When the grammar is used up and the end token is forbidden, no token can be sampled.
        stuck = stops.ignore_eos or self.generated < stops.min_tokens
        at_end = bool((spent or stuck) and self._reader and self._reader.exhausted)
        if not (at_end or spent or chunk.finish):
            return []
        if spent and not at_end and self._ending is not None:
            return self._close()
        self.ended, self.wants_more, self._stopped = True, bool(chunk.finish), at_end or not spent
        if isinstance(chunk.stop_reason, int) and chunk.stop_reason in stops.token_ids:
            self._stop_token = chunk.stop_reason
        return self._send(self._stops.flush())

    def _close(self) -> list[Event]:
        """End the reply with its closing, or cut it off if there is none."""
        ending = self._ending or b""
        self.ended, self.wants_more, self._closed = True, False, self._ending is not None
        self.generated += estimate_tokens(ending)
        return self._send(self._stops.flush() + ending.decode())

    def _send(self, text: str) -> list[Event]:
        if not text:
            return []
        self._sent += len(text)
        count, scores = 0, list[Logprob]()
        while self._unsent and self._unsent[0][0] <= self._sent:
            _, tokens, logprobs = self._unsent.popleft()
            count += tokens
            scores += logprobs
        return [Delta(self._choice, text, (UNKNOWN_TOKEN,) * count, tuple(scores))]
