"""`endstop serve`: the gateway, with the engine in a second process, or else both on Ray."""

import socket
from contextlib import closing
from functools import partial

from endstop.assembly import ModelAssets, make_pipeline, open_model, start_engine, start_grammars
from endstop.checkpoint.tasks import with_base_model
from endstop.config.base import flag
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.metrics.tracing import TracedSource
from endstop.server.engine_process.client import EngineProcess
from endstop.server.engine_process.host import EngineJob
from endstop.server.listening import listen


def serve(settings: ServeSettings) -> None:
    settings = with_base_model(settings)
    if settings.on_ray:
        from endstop.cluster.launch import serve_on_ray

        serve_on_ray(settings)
        return
    for name in ("replicas", "max_replicas", "gateways"):
        if (getattr(settings, name) or 1) > 1:
            raise StartupError(f"{flag(name)} above 1 needs --ray or --ray-address.")
    with listen(settings) as listener:
        model = open_model(settings)
        assets = model.for_worker()
        job = EngineJob(
            partial(start_grammars, settings, assets),
            partial(start_engine, settings, assets),
            settings.log_format,
        )
        with closing(EngineProcess(job, settings.worker.device, listener)) as engine:
            _serve_http(settings, model, engine, listener)


def _serve_http(
    settings: ServeSettings, model: ModelAssets, engine: EngineProcess, listener: socket.socket
) -> None:
    # The web stack is imported here, while the engine's process loads the weights.
    from endstop.gateway.metrics.aggregator import Aggregator
    from endstop.server.engine_process.grammars import RemoteGrammars
    from endstop.server.http_server import Service, run

    source, grammars = TracedSource(engine, "worker.generate"), RemoteGrammars(engine)
    pipeline = make_pipeline(settings, model, engine.wait_until_loaded(), source, grammars)

    async def start() -> None:
        await engine.connect()
        await grammars.warm_up()

    async def report(aggregator: Aggregator) -> None:
        aggregator.report_worker("local", await engine.stats())

    service = Service(pipeline, Metrics(), model.can_chat, start, report, engine.stop_steps)
    run(service, settings, listener)
