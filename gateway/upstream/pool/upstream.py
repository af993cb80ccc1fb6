"""One upstream, and what is known of it: its models, its tokenizer and its settings."""

import asyncio
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from endstop.contract.errors import BadGateway, BadRequest, EndstopError
from endstop.contract.request import ForwardedChat, ForwardedPrompt
from endstop.gateway.prepare.chat.renderer import ChatRenderer
from endstop.gateway.protocol.callers import caller
from endstop.gateway.tools.syntax import Syntax
from endstop.gateway.upstream.client.dialects import Dialect
from endstop.gateway.upstream.client.errors import translate_errors
from endstop.gateway.upstream.client.http import Client

ANSWER_SECONDS = 10.0
"""The timeout of a call that generates no tokens."""
_MAX_CACHED_MARKS = 1024
_PROMPT_FIELDS = (
    *("model", "add_special_tokens", "add_generation_prompt", "continue_final_message"),
    *("chat_template", "chat_template_kwargs", "reasoning_effort"),
)

T = TypeVar("T")
Card = dict[str, Any]


class Upstream:
    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.client = Client(url, key, timeout)
        self.name = self.client.name
        self.dialect: Dialect | None = None
        """None while the upstream is down."""
        self.models: list[Card] = []
        """The cards from the latest /v1/models."""
        self.renderer: ChatRenderer | None = None
        self.syntax: Syntax | None = None
        """The model's syntax for tool calls, if its tokenizer has been loaded."""
        self.lost_tokenizer = False
        """True if the model's tokenizer was looked for, and failed to load."""
        self.intercepts_chat_calls = False
        self.chat_sampling: dict[str, Any] = {}
        """The sampling defaults that the server applies to chats and not to /v1/completions."""
        self.most_tokens: int | None = None
        """The tokens that one request may hold, which may be fewer than the context."""
        self.busy = 0
        self.fault: EndstopError | None = None
        self._mark_ids: dict[tuple[str, str], list[int]] = {}
        """The token ids of special-token texts, by (tenant, text)."""
        self._listing = asyncio.Lock()
        self._listed_at = 0.0

    def use(self, renderer: ChatRenderer | None, syntax: Syntax | None) -> None:
        self.renderer, self.syntax, self._mark_ids = renderer, syntax, {}

    async def list_models(self) -> list[Card]:
        seconds = min(self.client.timeout, ANSWER_SECONDS)
        listing = await self.client.call("v1/models", None, seconds)
        with translate_errors():
            first, *others = (card | {"id": str(card["id"])} for card in listing["data"])
        return [first, *others]

    async def refresh_models(self) -> None:
        """Fetch /v1/models. Concurrent callers share a fetch that began after they all called."""
        clock = asyncio.get_running_loop().time
        came = clock()
        async with self._listing:
            if self._listed_at <= came:
                began = clock()
                self.models, self._listed_at = await self.list_models(), began

    def card(self, model: str | None) -> Card | None:
        """Find the card that has this name as its id, or as one of llama.cpp's aliases."""
        for card in self.models:
            aliases = card.get("aliases")
            if model == card["id"] or (isinstance(aliases, list) and model in aliases):
                return card
        return None

    def may_serve_unlisted(self, model: str) -> bool:
        """Whether an unlisted name is safe to send, with no risk that another model answers."""
        if not (dialect := self.dialect):
            return False
        if dialect.checks_names or model == dialect.default_name:
            return True
        base = f"{self.models[0]['id']}:"
        return dialect.adapter_after_colon and bool(
            model.startswith(base) and model.removeprefix(base).strip()
        )

    def name_for(self, model: str) -> str:
        """Return the name under which the server expects this model or adapter."""
        parent = (self.card(model) or {}).get("parent")
        needs_base = parent and self.dialect and self.dialect.adapter_after_colon
        return f"{parent}:{model}" if needs_base else model

    def context(self, model: str | None) -> int | None:
        """Return the context length, if the server reports one. An adapter has its base's."""
        card = self.card(model) or {}
        meta = card.get("meta")
        sizes = (
            card.get("max_model_len"),
            meta.get("n_ctx") if isinstance(meta, dict) else None,  # llama.cpp's
            self.models[0].get("max_model_len"),
        )
        return next((size for size in sizes if isinstance(size, int)), None)

    async def room_after(self, prompt: ForwardedPrompt) -> int | None:
        """Return how many tokens the context leaves for a reply, or None if that is unknown."""
        fields = prompt.fields
        if not (context := self.context(fields.get("model"))):
            return None
        if (ids := await _if_served(self.prompt_ids(prompt))) is None:
            return None
        kept = fields.get("truncate_prompt_tokens", -1)
        return context - (min(len(ids), kept) if kept > 0 else len(ids))

    async def token_ids(self, marks: Sequence[str], dialect: Dialect) -> dict[int, str] | None:
        """Return the marks that are single tokens, by id, or None if they can't be tokenised."""
        if renderer := self.renderer:
            tokens, special = renderer.vocabulary.tokens, renderer.vocabulary.special
            found = {t: tokens[t].decode() for t in special if tokens[t].decode() in marks}
            for mark in marks:
                ids = await renderer.tokenizer.encode(mark, add_special_tokens=False)
                found |= {ids[0]: mark} if len(ids) == 1 else {}
            return found
        if not dialect.tokenizes:
            return None
        found, tenant = {}, caller.get().tenant
        for mark in marks:
            if (mark_ids := self._mark_ids.get((tenant, mark))) is None:
                body = {"prompt": mark, "add_special_tokens": False}
                if (mark_ids := await _if_served(self._tokenize(body))) is None:
                    return None
                if len(self._mark_ids) < _MAX_CACHED_MARKS:
                    self._mark_ids[tenant, mark] = mark_ids
            found |= {mark_ids[0]: mark} if len(mark_ids) == 1 else {}
        return found

    async def prompt_ids(self, prompt: ForwardedPrompt) -> Sequence[int] | None:
        """Return the prompt's tokens, or None if this kind of server has no route for that."""
        body = {name: prompt.fields[name] for name in _PROMPT_FIELDS if name in prompt.fields}
        if isinstance(prompt, ForwardedChat):
            body["messages"] = prompt.messages
        elif isinstance(prompt.text, str):
            body["prompt"] = prompt.text
        else:
            return prompt.text
        if self.dialect and self.dialect.tokenizes:
            return await self._tokenize(body)
        if self.dialect and self.dialect.applies_template and "messages" in body:
            # This route reads a body just as the chat route does.
            whole = {**prompt.fields, **body}
            with translate_errors():
                text = (await self.client.call("apply-template", whole, ANSWER_SECONDS))["prompt"]
            body = {"model": body.get("model"), "content": text, "add_special": True}
            return await self._tokenize(body)
        return None

    async def _tokenize(self, body: dict[str, Any]) -> list[int]:
        with translate_errors():
            reply = await self.client.call("tokenize", body, ANSWER_SECONDS)
            return list(map(int, reply["tokens"]))


async def _if_served(tokenizing: Awaitable[T]) -> T | None:
    # A proxy in front of the server may not forward the route.
    with suppress(BadRequest, BadGateway):
        return await tokenizing
    return None
