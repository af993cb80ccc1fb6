"""The upstreams: their health checks, their dialects, and which takes the next request."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endstop.contract.errors import (
    BadGateway,
    BadRequest,
    EndstopError,
    Overloaded,
    TimedOut,
    Unavailable,
)
from endstop.gateway.prepare.chat.prompter import Prompter
from endstop.gateway.tools.syntax import Syntax
from endstop.gateway.upstream import wire
from endstop.gateway.upstream.dialects import DIALECTS, Dialect, marks_in
from endstop.gateway.upstream.proofs import Incompatible, Proofs

log = logging.getLogger("gateway.upstreams")

CHECK_SECONDS = 2.0
_LISTING_SECONDS = 10.0
_SILENT_SECONDS = 30.0
"""After this long with no token, an upstream must show that it can still draw one."""
_FINDING_SECONDS = 60.0
_MOST_SPELLINGS = 1024


@dataclass(frozen=True)
class Tokenizers:
    given: Prompter | None = None
    find: Callable[[str], Prompter] | None = None
    """It takes a hub name or a folder. It blocks, and raises if there is no such tokenizer."""


class Upstream:
    def __init__(self, url: str, key: str | None) -> None:
        self.client = wire.Client(url, key)
        self.name = self.client.name
        self.dialect: Dialect | None = None
        """None while the upstream is down."""
        self.models: list[dict[str, Any]] = []
        self.prompter: Prompter | None = None
        self.eats_chat_calls = False
        self.busy = 0
        self.fault: EndstopError | None = None
        self._spellings: dict[str, list[int]] = {}

    def use(self, prompter: Prompter | None) -> None:
        self.prompter, self._spellings = prompter, {}

    def lists(self, model: str | None) -> bool:
        return any(card["id"] == model for card in self.models)

    async def token_ids(self, marks: Sequence[str], dialect: Dialect) -> dict[int, str] | None:
        """Those of the marks that are one token each. None if there is no way to tell."""
        if prompter := self.prompter:
            tokens, special = prompter.vocabulary.tokens, prompter.vocabulary.special
            found = {t: tokens[t].decode() for t in special if tokens[t].decode() in marks}
            for mark in marks:
                ids = await prompter.tokenizer.encode(mark, add_special_tokens=False)
                found |= {ids[0]: mark} if len(ids) == 1 else {}
            return found
        if not dialect.tokenizes:
            return None
        found = {}
        for mark in marks:
            if (spelling := self._spellings.get(mark)) is None:
                body = {"prompt": mark, "add_special_tokens": False}
                try:
                    reply = await self.client.call("tokenize", body, _LISTING_SECONDS)
                    with wire.translated():
                        spelling = list(map(int, reply["tokens"]))
                except (BadRequest, BadGateway):  # A proxy before it may not pass this route on.
                    return None
                if len(self._spellings) < _MOST_SPELLINGS:
                    self._spellings[mark] = spelling
            found |= {spelling[0]: mark} if len(spelling) == 1 else {}
        return found


class Fleet:
    def __init__(
        self,
        urls: Sequence[str],
        key: str | None,
        kind: str | None,
        timeout: float,
        tokenizers: Tokenizers,
        syntax: Syntax,
    ) -> None:
        """`syntax` is that of calls where there is no tokenizer to tell."""
        self.upstreams = [Upstream(url, key) for url in urls]
        self.timeout = timeout
        self.syntax = syntax
        self._kind = kind
        self._tokenizers = tokenizers
        self._watches: list[asyncio.Task[None]] = []
        self._turn = 0

    @property
    def healthy(self) -> list[Upstream]:
        return [each for each in self.upstreams if each.dialect]

    async def start(self) -> None:
        """Check each upstream now, and then periodically, since one that is down may come up."""
        await asyncio.gather(*map(self._check, self.upstreams))
        self._watches = [asyncio.create_task(self._watch(each)) for each in self.upstreams]

    def serving(self, model: str | None) -> list[Upstream]:
        """The upstreams that list the model, or all if none does."""
        return [each for each in self.healthy if each.lists(model)] or self.healthy

    def prompter(self, model: str | None) -> Prompter | None:
        """The one that suits every upstream to which a request for the model may go."""
        found = {each.prompter for each in self.serving(model)}
        return found.pop() if len(found) == 1 else None

    def choose(self, model: str | None, tried: Collection[Upstream] = ()) -> Upstream | None:
        """The least busy of those that serve the model."""
        if not (serving := self.serving(model)) and not tried:
            raise Unavailable("No upstream is ready.")
        self._turn += 1
        start = self._turn % max(len(serving), 1)
        fresh = [each for each in serving[start:] + serving[:start] if each not in tried]
        return min(fresh, key=lambda each: each.busy, default=None)

    def mark_down(self, upstream: Upstream, error: EndstopError) -> None:
        """Stop using it. Another server may take its address, so it is tested again on return."""
        if upstream.fault is None or upstream.fault.message != error.message:
            log.warning("Upstream %s is out of use. %s", upstream.name, error.message)
        upstream.dialect, upstream.fault = None, error

    async def aclose(self) -> None:
        for watch in self._watches:
            watch.cancel()
        await asyncio.gather(*self._watches, return_exceptions=True)
        for upstream in self.upstreams:
            await upstream.client.aclose()

    async def _watch(self, upstream: Upstream) -> None:
        while True:
            await asyncio.sleep(
                CHECK_SECONDS * (15 if isinstance(upstream.fault, Incompatible) else 1)
            )
            await self._check(upstream)

    async def _check(self, upstream: Upstream) -> None:
        try:
            seconds = min(self.timeout, _LISTING_SECONDS)
            listing = await upstream.client.call("v1/models", None, seconds)
            with wire.translated():
                models = [card | {"id": str(card["id"])} for card in listing["data"]]
                kind = self._kind or str(models[0].get("owned_by"))
            if kind not in DIALECTS:
                raise Incompatible(f"Its kind, {kind[:40]!r}, is unknown. Set --upstream-kind.")
            proofs = Proofs(upstream.client, DIALECTS[kind], models[0]["id"], self.timeout)
            if upstream.dialect is None:
                await self._admit(upstream, proofs, str(models[0].get("root") or proofs.model))
                upstream.dialect, upstream.fault = proofs.dialect, None
            upstream.models = models
            await self._check_not_hung(upstream.client, proofs)
        except EndstopError as error:
            self.mark_down(upstream, error)

    async def _check_not_hung(self, client: wire.Client, proofs: Proofs) -> None:
        """A server whose engine hangs still lists its models."""
        last = client.token_at
        if asyncio.get_running_loop().time() - last > min(self.timeout, _SILENT_SECONDS):
            try:
                await proofs.enforces_grammars()
            except (TimedOut, Overloaded):
                if client.token_at == last:  # Otherwise it is only busy.
                    raise

    async def _admit(self, upstream: Upstream, proofs: Proofs, origin: str) -> None:
        await proofs.enforces_grammars()
        log.info("Upstream %s is %s, and enforces grammars", upstream.name, proofs.dialect.name)
        upstream.use(prompter := await self._find_prompter(upstream, proofs, origin))
        syntax = prompter.syntax if prompter else self.syntax
        tokens = await upstream.token_ids(marks_in(syntax.sample), proofs.dialect) or {}
        upstream.eats_chat_calls = not await proofs.passes_calls(syntax, tokens, as_chat=True)
        if prompter:
            if not await proofs.passes_calls(syntax, tokens, as_chat=False):
                raise Incompatible(f"It loses part of a tool call in {syntax.name}'s syntax.")
            prompter.log_summary()
        elif upstream.eats_chat_calls:
            log.warning(
                "Upstream %s would eat tool calls, so requests with tools are refused. "
                "Give --tokenizer, or start it without a tool parser.",
                upstream.name,
            )
        else:
            log.warning(
                "There is no tokenizer for upstream %s. As a fallback, tools are described in the "
                "system message, in %s's syntax. Give --tokenizer for the model's own template.",
                upstream.name,
                syntax.name,
            )

    async def _find_prompter(
        self, upstream: Upstream, proofs: Proofs, name: str
    ) -> Prompter | None:
        prompter, find = self._tokenizers.given, self._tokenizers.find
        if find and (name.count("/") == 1 or (name.startswith("/") and Path(name).is_dir())):
            try:
                async with asyncio.timeout(_FINDING_SECONDS):
                    prompter = await asyncio.to_thread(find, name)
            except Exception as error:  # Only tools need it, so no failure may stop the start.
                log.warning("Can't load the tokenizer of upstream %s: %r", upstream.name, error)
        if prompter and not await proofs.has_prompts_of(prompter):
            log.warning(
                "Upstream %s makes other prompts than the tokenizer's template does. If it has a "
                "--chat-template or --default-chat-template-kwargs, give the sidecar the same.",
                upstream.name,
            )
            return self._tokenizers.given
        return prompter
