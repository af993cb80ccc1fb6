"""`endstop sidecar`: the gateway in front of other servers. It loads no model."""

import asyncio

from endstop.assembly import check_whitespace_setting
from endstop.commands.upstream_tokenizers import upstream_tokenizers
from endstop.config.settings import SidecarSettings
from endstop.contract.errors import StartupError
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
        upstream_tokenizers(settings),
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

    def report(aggregator: Aggregator) -> None:
        for number, each in enumerate(pool.upstreams, 1):
            gauges = {"num_requests_running": each.busy, "upstream_up": bool(each.dialect)}
            aggregator.report_upstream(number, each.name, dict(gauges))

    return Service(
        pipeline, metrics, can_chat=True, start=start, report=report, abort_requests=source.aclose
    )
