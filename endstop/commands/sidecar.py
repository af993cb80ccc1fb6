"""`endstop sidecar`: the gateway in front of other servers. It loads no model."""

import asyncio

from endstop.assembly import check_whitespace_setting
from endstop.commands.upstream_tokenizers import upstream_tokenizers
from endstop.config.settings import SidecarSettings
from endstop.contract.errors import StartupError
from endstop.contract.request import ForwardedPrompt
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.metrics.aggregator import Aggregator
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.metrics.tracing import TracedSource
from endstop.gateway.upstream.encoder import ForwardingEncoder
from endstop.gateway.upstream.media import MediaGuard
from endstop.gateway.upstream.models import UpstreamModels
from endstop.gateway.upstream.pool.probes import Incompatible
from endstop.gateway.upstream.pool.upstream_pool import UpstreamPool
from endstop.gateway.upstream.source import UpstreamSource
from endstop.grammar_cache.cache import CacheOptions, GrammarCache
from endstop.grammar_cache.compile.for_upstreams import BYTES, TextCompiler
from endstop.server.http_server import run
from endstop.server.listening import listen


def sidecar(settings: SidecarSettings) -> None:
    check_whitespace_setting(settings)
    with listen(settings) as listener:
        run(_Service(settings), settings, listener)


class _Service:
    can_chat = True

    def __init__(self, settings: SidecarSettings) -> None:
        self.metrics = Metrics()
        options = settings.gateway
        self._pool = pool = UpstreamPool(
            settings.upstream,
            settings.upstream_api_key,
            settings.upstream_kind,
            settings.upstream_timeout,
            upstream_tokenizers(settings, options),
            several_keys=len(settings.api_keys) > 1,
        )
        grammars = GrammarCache(BYTES, settings.options(CacheOptions), TextCompiler)
        self._source = UpstreamSource(pool, grammars, self.metrics)
        self.pipeline = Pipeline[ForwardedPrompt](
            options,
            UpstreamModels(pool),
            ForwardingEncoder(options, pool, MediaGuard(settings.allowed_media_domains)),
            TracedSource(self._source, "upstream.generate", "CLIENT"),
            grammars,
        )

    async def start(self) -> None:
        await asyncio.gather(self.pipeline.grammars.warm_up(), self._pool.start())
        for upstream in self._pool.upstreams:
            if isinstance(upstream.fault, Incompatible):
                await self.abort_requests()
                await self.pipeline.grammars.aclose()
                raise StartupError(f"Upstream {upstream.name}: {upstream.fault.message}")

    def report(self, aggregator: Aggregator) -> None:
        for number, each in enumerate(self._pool.upstreams, 1):
            gauges = {"num_requests_running": each.busy, "upstream_up": bool(each.dialect)}
            aggregator.report_upstream(number, each.name, dict(gauges))

    async def abort_requests(self) -> None:
        await self._source.aclose()
