"""`endstop sidecar`: the gateway in front of other servers. It loads no model."""

import asyncio
from functools import cache
from typing import Any

from endstop.assembly import check_whitespace_setting
from endstop.checkpoint.generation_config import FILE
from endstop.checkpoint.hub import find_checkpoint
from endstop.checkpoint.pretrained import read_chat_template
from endstop.checkpoint.tokenizers import load_tokenizer
from endstop.config.settings import ModelSettings, SidecarSettings
from endstop.contract.errors import StartupError
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.metrics.aggregator import Aggregator
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.metrics.tracing import TracedSource
from endstop.gateway.prepare.chat.renderer import ChatRenderer
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.gateway.tools.syntax import syntax_of
from endstop.gateway.upstream.encoder import ForwardingEncoder
from endstop.gateway.upstream.media import MediaGuard
from endstop.gateway.upstream.models import UpstreamModels
from endstop.gateway.upstream.pool.discovery import Tokenizers
from endstop.gateway.upstream.pool.probes import Incompatible
from endstop.gateway.upstream.pool.upstream_pool import UpstreamPool
from endstop.gateway.upstream.source import UpstreamSource
from endstop.grammar_cache.cache import CacheOptions, GrammarCache
from endstop.grammar_cache.compile.for_upstreams import BYTES, TextCompiler
from endstop.server.http_server import Service, run
from endstop.server.listening import listen


def sidecar(settings: SidecarSettings) -> None:
    check_whitespace_setting(settings)
    with listen(settings) as listener:
        run(_service(settings), settings, listener)


def _service(settings: SidecarSettings) -> Service:
    options, metrics = settings.gateway, Metrics()
    pool = UpstreamPool(
        settings.upstream,
        settings.upstream_api_key,
        settings.upstream_kind,
        settings.upstream_timeout,
        _tokenizers(settings),
        several_keys=len(settings.api_keys) > 1,
    )
    grammars = GrammarCache(BYTES, settings.options(CacheOptions), TextCompiler)
    source = UpstreamSource(pool, grammars, metrics)
    encoder = ForwardingEncoder(options, pool, MediaGuard(settings.allowed_media_domains))
    traced = TracedSource(source, "upstream.generate", "CLIENT")
    pipeline = Pipeline(options, UpstreamModels(pool), encoder, traced, grammars)

    async def start() -> None:
        await asyncio.gather(grammars.warm_up(), pool.start())
        for upstream in pool.upstreams:
            if isinstance(upstream.fault, Incompatible):
                await source.aclose()
                await grammars.aclose()
                raise StartupError(f"Upstream {upstream.name}: {upstream.fault.message}")

    async def report(aggregator: Aggregator) -> None:
        for number, each in enumerate(pool.upstreams, 1):
            gauges = {"num_requests_running": each.busy, "upstream_up": bool(each.dialect)}
            aggregator.report_upstream(number, each.name, dict(gauges))

    return Service(
        pipeline, metrics, can_chat=True, start=start, report=report, abort_requests=source.aclose
    )


def _tokenizers(settings: SidecarSettings) -> Tokenizers:
    """Returns the loader of upstreams' tokenizers, with which a sidecar makes prompts itself."""
    options = settings.gateway
    given = None if settings.tokenizer in ("auto", "none") else settings.tokenizer

    @cache
    def load(name: str) -> ChatRenderer:
        checkpoint = find_checkpoint(name, None, with_code=False)
        model_type = checkpoint.read_json("config.json").get("model_type")
        template = settings.chat_template and read_chat_template(settings.chat_template)
        defaults = ModelSettings.model_construct(model=name)
        loaded = load_tokenizer(defaults, checkpoint, model_type, options, template)
        # While the upstream is still downloading, the hub cache may lack the chat template.
        if not (loaded.can_chat or given):
            raise StartupError(f"{name} has no chat template. Give one with --chat-template.")
        tokenizer = AsyncTokenizer(loaded.tokenizer)
        vocabulary = loaded.vocabulary(frozenset())
        return ChatRenderer(options, tokenizer, loaded.template(tokenizer), vocabulary)

    if given:
        load(given)  # Loading it now makes a bad --tokenizer stop the start-up.
    parser = options.tool_call_parser
    syntax = None if parser == "auto" else syntax_of(parser)
    return Tokenizers(load, _read_generation_config, given, settings.tokenizer == "auto", syntax)


def _read_generation_config(name: str) -> dict[str, Any]:
    return find_checkpoint(name, None, with_code=False).read_json(FILE)
