"""Probes an upstream before its first use, and finds its settings and its tokenizer."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from endstop.contract.errors import BadGateway, BadRequest
from endstop.gateway.prepare.chat.renderer import ChatRenderer
from endstop.gateway.tools.syntax import Syntax, syntax_of
from endstop.gateway.upstream.client.dialects import marks_in
from endstop.gateway.upstream.client.errors import translate_errors
from endstop.gateway.upstream.pool.probes import Incompatible, Probes
from endstop.gateway.upstream.pool.upstream import ANSWER_SECONDS, Card, Upstream

log = logging.getLogger("gateway.upstreams")

_LOAD_SECONDS = 60.0
# The keys of a generation config that SGLang applies to a chat. It ignores `do_sample`.
_CHAT_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Tokenizers:
    """Each function takes a hub name or a folder, blocks, and raises if it can't read there."""

    load: Callable[[str], ChatRenderer]
    generation_config: Callable[[str], dict[str, Any]]
    """The result is empty where there is no such file."""
    given: str | None
    """The tokenizer to use for every upstream."""
    search: bool
    syntax: Syntax | None
    """The syntax of tool calls, if the user has named one."""

    @property
    def fallback_syntax(self) -> Syntax:
        return self.syntax or syntax_of("hermes")


class Discovery:
    def __init__(
        self, upstream: Upstream, probes: Probes, card: Card, tokenizers: Tokenizers
    ) -> None:
        self._upstream = upstream
        self._probes = probes
        self._tokenizers = tokenizers
        self._model_path = self._tokenizer_path = str(card.get("root") or card["id"])
        self._needs_sampling = False

    async def run(self) -> None:
        """Raise `Incompatible` if the upstream can't be used."""
        upstream, dialect = self._upstream, self._probes.dialect
        await self._probes.check_grammars()
        log.info("Upstream %s is %s, and enforces grammars", upstream.name, dialect.name)
        upstream.chat_sampling, upstream.most_tokens = {}, None
        if dialect.settings_route:
            await self._read_settings(dialect.settings_route)
        await self.find_tokenizer(retry=False)

    async def find_tokenizer(self, retry: bool) -> None:
        tokenizers, path = self._tokenizers, self._tokenizer_path
        renderer, lost = None, False
        try:
            if tokenizers.given or (tokenizers.search and _may_hold_files(path)):
                async with asyncio.timeout(_LOAD_SECONDS):
                    renderer = await asyncio.to_thread(tokenizers.load, tokenizers.given or path)
        except Exception as error:  # Only tools need a tokenizer, so start-up goes on.
            level, name = logging.DEBUG if retry else logging.WARNING, self._upstream.name
            log.log(level, "Can't load the tokenizer of upstream %s: %r", name, error)
            if retry:
                return
            lost = True
        await self._use_tokenizer(renderer, lost)

    async def _read_settings(self, route: str) -> None:
        """Read SGLang's model path, which /v1/models lacks, and its sampling defaults."""
        upstream = self._upstream
        try:
            settings = await upstream.client.call(route, None, ANSWER_SECONDS)
        except (BadRequest, BadGateway):  # A proxy may not forward this route.
            log.warning(
                "Upstream %s has no /%s, so its default flags are assumed.", upstream.name, route
            )
            settings = {}
        with translate_errors():
            self._model_path = str(settings.get("model_path") or self._model_path)
            self._tokenizer_path = str(settings.get("tokenizer_path") or self._model_path)
            self._needs_sampling = settings.get("sampling_defaults", "model") == "model"
            upstream.most_tokens = int(settings.get("max_req_input_len") or 0) or None

    async def _use_tokenizer(self, renderer: ChatRenderer | None, lost: bool) -> None:
        upstream, probes, tokenizers = self._upstream, self._probes, self._tokenizers
        # Even under another template, the model writes calls in the syntax that it was trained on.
        known = renderer.syntax if renderer else None
        if renderer and not await probes.matches_template(renderer):
            log.warning(
                "Upstream %s renders chats differently from the tokenizer's template. If it has a "
                "--chat-template or --default-chat-template-kwargs, give the sidecar the same.",
                upstream.name,
            )
            renderer = renderer if tokenizers.given else None
        if renderer and self._needs_sampling:
            upstream.chat_sampling = await self._chat_sampling()
        upstream.use(renderer, known)
        syntax = known or tokenizers.fallback_syntax
        tokens = await upstream.token_ids(marks_in(syntax.sample), probes.dialect) or {}
        upstream.intercepts_chat_calls = not await probes.returns_tool_calls(
            syntax, tokens, as_chat=True
        )
        if renderer and not await probes.returns_tool_calls(syntax, tokens, as_chat=False):
            raise Incompatible(f"The server drops part of a tool call in {syntax.name}'s syntax.")
        upstream.lost_tokenizer = lost
        self._log_tools(syntax)

    async def _chat_sampling(self) -> dict[str, Any]:
        """Read the sampling defaults from the model's folder, or else from the tokenizer's."""
        places = [self._model_path] * _may_hold_files(self._model_path)
        for place in dict.fromkeys([*places, self._tokenizers.given or self._tokenizer_path]):
            try:
                async with asyncio.timeout(_LOAD_SECONDS):
                    found = await asyncio.to_thread(self._tokenizers.generation_config, place)
            except Exception as error:
                log.warning("Can't read the generation config of %s: %r", place, error)
                continue
            if found:
                return {name: found[name] for name in _CHAT_DEFAULTS if found.get(name) is not None}
        log.warning(
            "There is no generation config for upstream %s. If its model has one, put it beside "
            "the tokenizer, or chats with tools won't have the model's sampling defaults.",
            self._upstream.name,
        )
        return {}

    def _log_tools(self, syntax: Syntax) -> None:
        upstream = self._upstream
        if upstream.renderer:
            upstream.renderer.log_summary()
        elif upstream.lost_tokenizer and not self._tokenizers.syntax:
            log.warning(
                "Requests with tools are refused until the tokenizer of upstream %s loads. Name "
                "another with --tokenizer, or the model's syntax with --tool-call-parser.",
                upstream.name,
            )
        elif upstream.intercepts_chat_calls:
            log.warning(
                "The parser of upstream %s intercepts tool calls, so requests with tools are "
                "refused. Give --tokenizer, or start the upstream without a tool parser.",
                upstream.name,
            )
        else:
            log.warning(
                "There is no tokenizer for upstream %s. As a fallback, tools are described in the "
                "system message, in %s's syntax. Give --tokenizer for the model's own template.",
                upstream.name,
                syntax.name,
            )


def _may_hold_files(name: str) -> bool:
    """Whether this is a local folder, readable or not, or a hub name that isn't a GGUF's."""
    if not name.startswith(("/", ".")):
        return name.count("/") == 1 and "gguf" not in name.lower()
    try:
        os.scandir(name).close()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    except OSError:
        pass
    return True
