"""Runs a prepared request, and hands its events to a writer, for a whole reply or a stream."""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from endstop.contract.errors import Unsatisfied
from endstop.contract.events import Delta, Event, Finished, PromptScores
from endstop.contract.request import Request
from endstop.gateway.generate.merging import Numbered, merged, wait_until_accepted
from endstop.gateway.generate.output_parser import OutputParser
from endstop.gateway.protocol.offloading import offload
from endstop.gateway.protocol.reply_bodies import Json
from endstop.gateway.writers.events import PromptLogprobs, ReplyInfo, ReplyWriter
from endstop.grammar_cache.cache import Prepared


@dataclass(frozen=True)
class Generation(ReplyInfo):
    """A request that is ready to run, whichever API it came from."""

    generate: Callable[[Request[Any]], AsyncGenerator[Event, None]]
    parsers: Sequence[Sequence[OutputParser]]
    """Indexed by prompt, and then by choice."""
    grammar: Prepared | None
    ignored: Sequence[str]
    """The known fields of the request body that have no effect on this reply."""

    async def started(self) -> "Generation":
        """Send the one request now, so that a refusal is raised here. Run the result at once."""
        [request] = self.requests
        events = self.generate(request)
        first = await anext(events)

        async def from_the_start(_: Request[Any]) -> AsyncGenerator[Event, None]:
            async with aclosing(events):
                yield first
                async for event in events:
                    yield event

        return replace(self, generate=from_the_start)


@dataclass(frozen=True)
class Reply:
    """Nothing is generated until `whole` or `stream` is called. Call only one of them."""

    generation: Generation
    writer: ReplyWriter

    @property
    def held(self) -> bool:
        """Whether a stream may be silent, waiting for the final check, beams or its writer."""
        return not self.generation.requests[0].stream or self.writer.buffers

    async def whole(self, encode: Callable[[Json], Any] = lambda choice: choice) -> Json:
        """`encode` is passed to the writer's `add_choice`."""
        usage, writer = self.generation.usage, self.writer
        deltas: dict[tuple[int, int], list[Delta]] = defaultdict(list)

        def add_choice(prompt: int, end: Finished) -> None:
            parser = self.generation.parsers[prompt][end.choice]
            writer.add_choice(parser.whole(deltas.pop((prompt, end.choice), []), end), encode)

        async with self._accepted() as events:
            async for prompt, event in events:
                if isinstance(event, Delta):
                    deltas[prompt, event.choice].append(event)
                elif isinstance(event, Finished):
                    usage.finish(prompt, event)
                    size = self._size(prompt, event.completion_tokens, echoed=True)
                    await offload(partial(add_choice, prompt, event), size)
                elif isinstance(event, PromptScores):
                    write = partial(writer.chunks, PromptLogprobs(prompt, event.logprobs))
                    await offload(write, self._size(prompt, len(event.logprobs)))
        return await writer.whole(usage.totals())

    @asynccontextmanager
    async def stream(self) -> AsyncIterator[AsyncIterator[Json]]:
        """Enters once every prompt is accepted. Leaving cancels whatever still runs."""
        async with self._accepted() as events, aclosing(self._chunks(events)) as chunks:
            yield chunks

    @asynccontextmanager
    async def _accepted(self) -> AsyncIterator[Numbered]:
        streams = [self.generation.generate(request) for request in self.generation.requests]
        async with merged(streams) as events:
            await wait_until_accepted(streams)
            yield events

    async def _chunks(self, events: Numbered) -> AsyncGenerator[Json, None]:
        parsers, usage, write = self.generation.parsers, self.generation.usage, self.writer.chunks
        # A choice starts at once, or with its prompt's logprobs if they are echoed. A beam starts
        # with its first event, since a search may find fewer choices than were asked for.
        request, cut_short = self.generation.requests[0], False
        starting = () if request.beam_search or request.score_prompt else chain(*parsers)
        starts = (start for parser in starting for start in parser.start())
        for chunk in chain(self.writer.first_chunks(), *map(write, starts)):
            yield chunk
        async for prompt, event in events:
            if isinstance(event, Delta):
                usage.stream(prompt, event)
                parsed = parsers[prompt][event.choice].feed(event)
            elif isinstance(event, Finished):
                usage.finish(prompt, event)
                parser = parsers[prompt][event.choice]
                last = parser.finish(event)
                parsed, cut_short = last or parser.start(), cut_short or not last
            else:
                assert isinstance(event, PromptScores)
                parsed = [PromptLogprobs(prompt, event.logprobs)]
                for parser in () if request.beam_search else parsers[prompt]:
                    parsed += parser.start()
            for each in parsed:
                if len(event.logprobs) > 1:
                    size = self._size(prompt, len(event.logprobs))
                    chunks = await offload(partial(write, each), size)
                else:
                    chunks = write(each)
                for chunk in chunks:
                    yield chunk
        if cut_short:
            # Some clients repair partial arguments and run the call, whatever the finish reason.
            raise Unsatisfied(
                "A tool call was cut short by max_tokens or the context's end. Don't run it. "
                "Raise the limit or shorten the prompt, and retry.",
                "max_tokens",
                "tool_call_cut_short",
            )
        for chunk in await self.writer.last_chunks(usage.totals()):
            yield chunk

    def _size(self, prompt: int, tokens: int, echoed: bool = False) -> int:
        """Estimates the bytes of JSON for this many tokens, to decide whether to offload."""
        request = self.generation.requests[prompt]
        if echoed and request.score_prompt and isinstance(request.prompt, tuple):
            tokens += len(request.prompt)
        return tokens * (8 if request.logprobs is None else 64 * (1 + request.logprobs))
