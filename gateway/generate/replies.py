"""A request that is ready to run, and its events written as a whole reply or as chunks."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from endstop.contract.errors import Unsatisfied
from endstop.contract.events import Delta, Event, Finished, PromptScores
from endstop.contract.request import Prompt, Request
from endstop.gateway.generate.field_reports import Reported
from endstop.gateway.generate.merging import Numbered, merge, wait_until_accepted
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.prepare.encoder import Room
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.reply_bodies import Ending, Envelope, ValueReports
from endstop.gateway.protocol.request_bodies import StreamOptions
from endstop.gateway.writers.completion import ChoiceWriter
from endstop.grammar_cache.cache import Prepared


@dataclass(frozen=True)
class Reply:
    """Nothing is generated until `whole` or `stream` is called. Call only one of them."""

    id: str
    model: str
    requests: Sequence[Request[Prompt]]
    """One for each prompt."""
    writers: Sequence[Sequence[ChoiceWriter]]
    """By prompt, then by choice."""
    generate: Callable[[Request[Any]], AsyncGenerator[Event, None]]
    grammar: Prepared | None
    usage: UsageCounter
    close_as_stop: bool
    stream_options: StreamOptions | None
    """None unless the caller asked for a stream."""
    ignored: tuple[str, ...] = ()
    """The fields that the body's type takes, and that have no effect on this reply."""
    room: Room | None = None
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def held(self) -> bool:
        """Whether a stream's text waits for the final check, or for a search to end."""
        return not self.requests[0].stream

    async def started(self) -> "Reply":
        """Sends its one request now, so that a refusal is raised here. Run the result at once."""
        [request] = self.requests
        events = self.generate(request)
        first = await anext(events)

        async def from_the_start(_: Request[Any]) -> AsyncGenerator[Event, None]:
            async with aclosing(events):
                yield first
                async for event in events:
                    yield event

        return replace(self, generate=from_the_start)

    async def whole(
        self, finish: Callable[[Ending], Ending] = lambda choice: choice
    ) -> Envelope[Ending]:
        """`finish` is applied to each choice as it ends."""
        usage = self.usage
        deltas: dict[tuple[int, int], list[Delta]] = {}
        choices: dict[tuple[int, int], Ending] = {}
        async with self._accepted() as events:
            async for prompt, event in events:
                if isinstance(event, Delta):
                    deltas.setdefault((prompt, event.choice), []).append(event)
                elif isinstance(event, Finished):
                    usage.finish(prompt, event)
                    drawn = deltas.pop((prompt, event.choice), [])
                    writer, ending = self.writers[prompt][event.choice], self._ending(event)
                    work = partial(_whole, writer, drawn, event, ending, finish)
                    size = self._size(prompt, event.completion_tokens, echoed=True)
                    choices[prompt, event.choice] = await offload(work, size)
                elif isinstance(event, PromptScores):
                    await self._scored_prompt(prompt, event)
        return {
            **self._envelope(self.writers[0][0].whole_object),
            "choices": [choices[place] for place in sorted(choices)],
            "usage": usage.totals(),
        }

    @asynccontextmanager
    async def stream(self) -> AsyncIterator[AsyncIterator[Envelope[Ending]]]:
        """Enters once every prompt is accepted. Leaving cancels whatever still runs."""
        async with self._accepted() as events, aclosing(self._chunks(events)) as chunks:
            yield chunks

    @asynccontextmanager
    async def _accepted(self) -> AsyncIterator[Numbered]:
        async with AsyncExitStack() as stack:
            streams = [self.generate(request) for request in self.requests]
            for stream in streams:
                stack.push_async_callback(stream.aclose)
            await wait_until_accepted(streams)
            yield await stack.enter_async_context(aclosing(merge(streams)))

    async def _chunks(self, events: Numbered) -> AsyncGenerator[Envelope[Ending], None]:
        options = self.stream_options or StreamOptions()
        usage = self.usage
        envelope = self._envelope(self.writers[0][0].chunk_object)
        if options.include_usage:
            envelope["usage"] = None

        def chunk(choice: Ending) -> Envelope[Ending]:
            if options.continuous_usage_stats:
                envelope["usage"] = usage.totals()
            return {**envelope, "choices": [choice]}

        # A beam search may find fewer choices than were asked for, so a beam's opening chunks
        # wait for its first event.
        searching = self.requests[0].beam_search is not None
        prefaces: dict[ChoiceWriter, list[Ending]] = {}
        for writer in chain(*self.writers):
            prefaces[writer] = writer.opening()
            for choice in () if searching else prefaces.pop(writer):
                yield chunk(choice)
        failure = None
        async for prompt, event in events:
            writers, choices = self.writers[prompt], []
            if isinstance(event, Delta):
                usage.stream(prompt, event)
                writer = writers[event.choice]
                if len(event.logprobs) > 1:
                    size = self._size(prompt, len(event.logprobs))
                    choices = await offload(partial(writer.chunks, event), size)
                else:
                    choices = writer.chunks(event)
                choices = prefaces.pop(writer, []) + choices
            elif isinstance(event, Finished):
                usage.finish(prompt, event)
                writer = writers[event.choice]
                choices = prefaces.pop(writer, [])
                try:
                    choices += writer.last_chunks(event.logprobs, self._ending(event))
                except Unsatisfied as error:
                    failure = error  # The other choices may finish first.
            elif isinstance(event, PromptScores):
                for writer, opening in zip(
                    writers, await self._scored_prompt(prompt, event), strict=True
                ):
                    prefaces.get(writer, choices).extend(opening)
            for choice in choices:
                yield chunk(choice)
        if failure:
            raise failure
        if options.include_usage:
            yield {**envelope, "usage": usage.totals()}

    async def _scored_prompt(self, prompt: int, event: PromptScores) -> list[list[Ending]]:
        """Each choice's chunks. The scores are written once for them all."""
        writers = self.writers[prompt]
        work = partial(writers[0].prompt_logprobs, event.logprobs)
        scores = await offload(work, self._size(prompt, len(event.logprobs)))
        return [writer.scored_prompt(scores) for writer in writers]

    def _size(self, prompt: int, tokens: int, echoed: bool = False) -> int:
        """About the bytes of a choice, or of some of its tokens."""
        request = self.requests[prompt]
        if echoed and request.score_prompt and isinstance(request.prompt, tuple):
            tokens += len(request.prompt)
        return tokens * (8 if request.logprobs is None else 64 * (1 + request.logprobs))

    def _envelope(self, kind: str) -> Envelope[Ending]:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": [],
        }

    def _ending(self, end: Finished) -> Ending:
        return {
            "finish_reason": "stop" if end.closed_early and self.close_as_stop else end.reason,
            "stop_reason": end.stop_reason,
            "closed_early": end.closed_early,
            **(end.reports if isinstance(end, Reported) else ValueReports()),
        }


def _whole(
    writer: ChoiceWriter,
    drawn: list[Delta],
    end: Finished,
    ending: Ending,
    finish: Callable[[Ending], Ending],
) -> Ending:
    logprobs = [*(each for delta in drawn for each in delta.logprobs), *end.logprobs]
    return finish(writer.whole(drawn, logprobs, ending))
