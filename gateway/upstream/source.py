"""The `TokenSource` of a sidecar, which sends requests to upstreams and fails over between them."""

import asyncio
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from time import perf_counter

from endstop.contract.errors import BadGateway, BadRequest, EndstopError, Unavailable
from endstop.contract.events import Accepted, Event, Health
from endstop.contract.request import ForwardedChat, ForwardedPrompt, ForwardedText, Request
from endstop.gateway.generate.merging import merged
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.upstream.client.chunks import ChunkStream
from endstop.gateway.upstream.pool.upstream import Upstream
from endstop.gateway.upstream.pool.upstream_pool import UpstreamPool
from endstop.gateway.upstream.proxied_choice import ProxiedChoice, estimate_tokens
from endstop.gateway.upstream.reasoning import with_local_parser, with_upstream_parser
from endstop.grammar_cache.cache import GrammarCache, LoadedGrammar

_Request = Request[ForwardedPrompt]
_Events = AsyncGenerator[Event, None]


class UpstreamSource:
    def __init__(self, pool: UpstreamPool, grammars: GrammarCache, metrics: Metrics) -> None:
        self._pool = pool
        self._grammars = grammars
        self._metrics = metrics
        self._closed = False

    async def generate(self, request: _Request) -> _Events:
        """Each choice is a separate upstream request, so that each can end at its own stop."""
        plan = request.plan
        grammar = await self._grammars.load(plan, request.source) if plan else None
        parts = [request]
        if request.beam_search is None:
            parts = [replace(request, choices=(choice,)) for choice in request.choices]
        async with merged([self._with_failover(part, grammar) for part in parts]) as events:
            accepted = False
            async for _, event in events:
                if not (accepted and isinstance(event, Accepted)):
                    yield event
                accepted = True

    async def health(self) -> Health:
        return Health(alive=True, ready=bool(self._pool.healthy))

    async def aclose(self) -> None:
        """Close the upstreams' connections, which ends running requests with an error."""
        self._closed = True
        await self._pool.aclose()
        await asyncio.sleep(0)

    async def _with_failover(self, request: _Request, grammar: LoadedGrammar | None) -> _Events:
        """On a failure, try another upstream, unless output has reached the caller."""
        tried: list[Upstream] = []
        failure: EndstopError = Unavailable("The server is shutting down.")
        while not self._closed and (
            upstream := self._pool.choose(request.prompt.fields.get("model"), tried)
        ):
            tried.append(upstream)
            held, begun = list[Event](), False
            upstream.busy += 1
            try:
                async with aclosing(self._from_upstream(upstream, request, grammar)) as events:
                    async for event in events:
                        if isinstance(event, Accepted) or request.stream:
                            begun |= not isinstance(event, Accepted)
                            yield event
                        else:
                            held.append(event)
            except EndstopError as error:
                if self._closed:
                    raise Unavailable("The server is shutting down.") from None
                if isinstance(error, Unavailable):
                    self._pool.mark_down(upstream, error)
                if begun or isinstance(error, BadRequest):
                    raise
                failure = error
                continue
            finally:
                upstream.busy -= 1
            for event in held:
                yield event
            return
        raise failure

    async def _from_upstream(
        self, upstream: Upstream, request: _Request, grammar: LoadedGrammar | None
    ) -> _Events:
        choices, chunks = request.choices, await self._chunks(upstream, request, grammar)
        by_index: dict[int, ProxiedChoice] = {}
        usage, last = None, 0.0
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    usage, index = chunk.usage or usage, chunk.index or 0
                    if len(choices) > 1:  # A beam search's usage covers all of its beams.
                        chunk = replace(chunk, usage=None)
                    if not by_index:
                        yield Accepted()
                    if not 0 <= index < len(choices):
                        raise BadGateway("The upstream sent a choice that wasn't asked for.")
                    if index not in by_index:
                        by_index[index] = ProxiedChoice(request, choices[index], grammar)
                    proxied = by_index[index]
                    before, now = proxied.generated, perf_counter()
                    events = proxied.take(chunk)
                    if tokens := proxied.generated - before:
                        if before:
                            seconds = (now - last) / tokens
                            self._metrics.observe("inter_token_latency_seconds", seconds)
                        last = now
                    for event in events:
                        yield event
                    if not proxied.wants_more:
                        break
        finally:
            if usage:
                self._metrics.count("generation_tokens", amount=usage.completion)
                self._metrics.count("prompt_tokens", amount=usage.prompt)
                self._metrics.count("prefix_cache_hits", amount=usage.cached)
        if not by_index or not all(proxied.ended for proxied in by_index.values()):
            raise BadGateway("The upstream broke off its reply.")
        for count, index in enumerate(sorted(by_index), 1):
            end = by_index[index].finished(last=len(choices) > 1 and count == len(by_index))
            if usage and len(choices) > 1:
                share = (usage.completion + count - 1) // len(by_index)
                end = replace(end, completion_tokens=share, prompt_tokens=usage.prompt)
            yield end

    async def _chunks(
        self, upstream: Upstream, request: _Request, grammar: LoadedGrammar | None
    ) -> ChunkStream:
        prompt, first = request.prompt, request.choices[0]
        model = self._pool.named(prompt.fields.get("model"))
        fields = {**prompt.fields, "model": upstream.name_for(model)}
        if (seed := request.sampling.seed) is not None and (first or request.attempt):
            fields["seed"] = zlib.crc32(f"{seed} {first} {request.attempt}".encode()) // 2
        needs_budget = upstream.dialect and upstream.dialect.needs_budget
        if needs_budget and isinstance(prompt, ForwardedText) and "max_tokens" not in fields:
            room = await upstream.room_after(replace(prompt, fields=fields))
            if room is not None:
                fields["max_tokens"] = max(min(room, request.max_tokens), 1)
        if not upstream.dialect:
            raise Unavailable("The upstream was marked down while the request was being prepared.")
        dialect, tracker = upstream.dialect, grammar.replies.tracker if grammar else None
        shortest = estimate_tokens(tracker.shortest or b"") if tracker else 0
        fields = dialect.isolated(fields, request.cache_salt, self._pool.several_keys)
        prompt = replace(prompt, fields=fields)

        def ask(prompt: ForwardedPrompt, constrained: bool) -> ChunkStream:
            source = request.plan.source if request.plan and constrained else None
            return upstream.client.stream(*dialect.request(prompt, source))

        if isinstance(prompt, ForwardedChat) and not request.beam_search:
            return with_upstream_parser(ask, prompt, request.max_tokens, shortest)
        if isinstance(prompt, ForwardedText) and request.thinking and upstream.renderer:
            allowance = request.thinking.allowance(request.max_tokens, shortest)
            return with_local_parser(ask, prompt, request.thinking, allowance, upstream.renderer)
        return ask(prompt, True)
