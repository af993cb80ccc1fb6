"""Test requests that an upstream must pass, since servers silently ignore unknown fields."""

import secrets
from collections.abc import Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from endstop.contract.errors import BadGateway, BadRequest
from endstop.contract.request import ForwardedChat, ForwardedPrompt, ForwardedText
from endstop.gateway.prepare.chat.renderer import ChatRenderer
from endstop.gateway.protocol.request_bodies import ChatBody
from endstop.gateway.tools.syntax import Syntax
from endstop.gateway.upstream.client.chunks import ChunkStream
from endstop.gateway.upstream.client.dialects import NO_THINKING, Dialect, marks_in
from endstop.gateway.upstream.client.errors import ToolCallIntercepted
from endstop.gateway.upstream.client.http import Client
from endstop.grammar_cache.gbnf.writer import literal

_HI = [{"role": "user", "content": "Hi"}]
# Any two vocabularies are unlikely to spell this in the same number of tokens.
_MIXED = [{"role": "user", "content": "Say 12345678: naïve 潮汐 приливы 🦔 {'a': [0.5]}\n\t\tend"}]
_SALTED_NUMBERS = 70
"""This many numbers fill a KV page of 64 tokens, which a prefix cache needs for a hit."""


class Incompatible(BadGateway):
    """The upstream responds, but can't be used, and retrying soon won't help."""


@dataclass(frozen=True)
class Probes:
    client: Client
    dialect: Dialect
    model: str

    async def check_grammars(self) -> None:
        """Force a random number with a grammar, and raise `Incompatible` on any other reply."""
        number, name = f"{secrets.randbelow(10**6):06d}", self.dialect.name
        chat = {"max_tokens": 16, "chat_template_kwargs": NO_THINKING}
        # A reasoning model may need the larger budget, and one with no template can't chat.
        for prompt in (
            ForwardedChat(_HI, chat),
            ForwardedChat(_HI, chat | {"max_tokens": 2000}),
            ForwardedText("Hi", {"max_tokens": 16}),
        ):
            try:
                if (text := await self._forced(prompt, number)) == number:
                    return
            except BadRequest as error:
                refusal = error.message
                continue
            if not number.startswith(text):
                raise Incompatible(f"The server ignores a grammar in the dialect of {name}.")
            refusal = "The reply was empty or cut short."
        raise Incompatible(f"The server refused a grammar in the dialect of {name}: {refusal}")

    async def check_cache_salt(self) -> None:
        """Raise `Incompatible` if a prompt hits the prefix cache under another salt."""
        text = " ".join(f"{secrets.randbelow(100)}" for _ in range(_SALTED_NUMBERS))
        if await self._cached_tokens(text) < await self._cached_tokens(text):
            raise Incompatible(
                "The server ignores cache_salt, so one API key could confirm a guess at another's "
                "prompt. Upgrade the server, or turn its prefix cache off."
            )

    async def returns_tool_calls(
        self, syntax: Syntax, tokens: Iterable[int], as_chat: bool
    ) -> bool:
        """Whether a forced tool call comes back as text, past the upstream's own tool parser.

        Some parsers look only for the markers' own `tokens`, so a bias favours those.
        """
        call = syntax.write([("f", '{"a": "b"}')])
        bias = dict.fromkeys(map(str, tokens), 100)
        fields = {"max_tokens": len(call.encode()) + 100, "logit_bias": bias}
        prompt: ForwardedPrompt = ForwardedText("Hi", fields)
        if as_chat:
            prompt = ForwardedChat(_HI, fields | {"chat_template_kwargs": NO_THINKING})
        try:
            return await self._forced(replace(prompt, marks=marks_in(call)), call) == call
        except (BadRequest, ToolCallIntercepted):
            return False

    async def matches_template(self, renderer: ChatRenderer) -> bool:
        """Whether the upstream's prompt for a chat has as many tokens as ours."""
        try:
            ours = await renderer.encode(ChatBody.model_validate({"messages": _MIXED}))
            reply = self._ask(ForwardedChat(_MIXED, {"max_tokens": 1}), None)
            counts = [chunk.usage.prompt async for chunk in reply if chunk.usage]
        except BadRequest:
            return False
        return counts[-1:] == [len(ours)]

    async def _cached_tokens(self, text: str) -> int:
        """Send a prompt under a new salt, and return how many of its tokens were cached."""
        fields = self.dialect.isolated({"max_tokens": 1}, secrets.token_hex(32), several_keys=True)
        cached = 0
        with suppress(BadRequest):  # The context is tiny, or a proxy forwards only chats.
            async for chunk in self._ask(ForwardedText(text, fields), None):
                cached = max(cached, chunk.usage.cached if chunk.usage else 0)
        return cached

    async def _forced(self, prompt: ForwardedPrompt, wanted: str) -> str:
        text = ""
        async with aclosing(self._ask(prompt, f"root ::= {literal(wanted)}")) as reply:
            async for chunk in reply:
                if not wanted.startswith(text := text + chunk.text):
                    break
        return text

    def _ask(self, prompt: ForwardedPrompt, grammar: str | None) -> ChunkStream:
        prompt = replace(prompt, fields={"model": self.model, **prompt.fields})
        return self.client.stream(*self.dialect.request(prompt, grammar))
