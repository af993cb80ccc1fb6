"""Keeps an upstream's reasoning apart from the answer, and leaves the answer room.

A reply may take two requests: one for the reasoning, and one for the answer under the grammar.
"""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from endstop.contract.request import ForwardedChat, ForwardedPrompt, ForwardedText, Thinking
from endstop.contract.stops import StopMatcher
from endstop.gateway.prepare.chat.renderer import ChatRenderer
from endstop.gateway.upstream.client.chunks import ChunkStream, TokenCounts, UpstreamChunk
from endstop.gateway.upstream.client.dialects import NO_THINKING

Ask = Callable[[ForwardedPrompt, bool], ChunkStream]
"""Sends a prompt upstream, with the request's grammar if the second argument is True."""

_NO_MARKERS = Thinking((), "", (), ())
_FOR_THE_ANSWER = ("min_tokens", "stop_token_ids", "ignore_eos")


async def with_upstream_parser(
    ask: Ask, prompt: ForwardedChat, budget: int, shortest: int
) -> ChunkStream:
    """Let the upstream split off the reasoning. If that runs long, retry with thinking off."""
    allowance, answering = _NO_MARKERS.allowance(budget, shortest) or 0, False
    async with aclosing(ask(prompt, True)) as chunks:
        async for chunk in chunks:
            answering = answering or bool(chunk.text)
            usage = chunk.usage
            if chunk.reasoning and not answering and usage and usage.completion >= allowance:
                yield replace(chunk, finish=None)
                break
            yield chunk
        else:
            return
    variables = {**prompt.fields.get("chat_template_kwargs", {}), **NO_THINKING}
    again = replace(prompt, fields={**prompt.fields, "chat_template_kwargs": variables})
    async with aclosing(_answer(ask, again, usage)) as chunks:
        async for chunk in chunks:
            yield chunk


async def with_local_parser(
    ask: Ask,
    prompt: ForwardedText,
    thinking: Thinking,
    allowance: int | None,
    renderer: ChatRenderer,
) -> ChunkStream:
    """Generate the reasoning, append it and its markers to the prompt's ids, and then answer."""
    opening = b"".join(renderer.vocabulary.tokens[t] for t in thinking.opening).decode().lstrip()
    ids, cached, start, said = list(map(int, prompt.text)), 0, "", list[str]()
    began = allowance is not None and (allowance <= 0 or not opening)
    if allowance and allowance > 0:
        fields = {name: v for name, v in prompt.fields.items() if name not in _FOR_THE_ANSWER}
        fields["max_tokens"] = len(thinking.opening) + allowance
        end, vocabulary = StopMatcher([thinking.end]), renderer.vocabulary
        special = {vocabulary.tokens[token] for token in vocabulary.special}
        async with aclosing(ask(replace(prompt, fields=fields, stop_tokens={}), False)) as chunks:
            async for chunk in chunks:
                text, cached = chunk.text, chunk.usage.cached if chunk.usage else cached
                if not began:
                    start = (start + text).lstrip()
                    began, text = start.startswith(opening), start[len(opening) :]
                    if not (began or opening.startswith(start)):
                        break
                said.append(
                    end.feed(text, shown=text.encode() not in special)
                    + (end.flush() if chunk.finish else "")
                )
                yield UpstreamChunk(0, chunk.usage, reasoning=said[-1], logprobs=chunk.logprobs)
                if end.match:
                    break
    added = list(thinking.header)
    if began:
        words = await renderer.tokenizer.encode("".join(said), add_special_tokens=False)
        added = [*thinking.opening, *words, *thinking.closing, *thinking.gap]
    before = TokenCounts(len(added), len(ids), cached)
    async with aclosing(_answer(ask, replace(prompt, text=ids + added), before)) as chunks:
        async for chunk in chunks:
            yield chunk


async def _answer(ask: Ask, prompt: ForwardedPrompt, before: TokenCounts) -> ChunkStream:
    """Generate the answer. Its budget and usage continue from the reasoning's, in `before`."""
    fields = dict(prompt.fields)
    for name, least in (("max_tokens", 1), ("min_tokens", 0)):
        if name in fields:
            fields[name] = max(fields[name] - before.completion, least)
    async with aclosing(ask(replace(prompt, fields=fields), True)) as chunks:
        async for chunk in chunks:
            if chunk.usage:
                chunk.usage = replace(before, completion=before.completion + chunk.usage.completion)
            yield chunk
