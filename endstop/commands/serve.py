"""`endstop serve`: the gateway and the engine in one process, or else on Ray."""

import asyncio

from endstop.assembly import make_pipeline, open_model, start_engine, start_grammars
from endstop.checkpoint.tasks import with_base_model
from endstop.config.base import flag
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.metrics.tracing import TracedSource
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
        grammars = start_grammars(settings, model)
        engine = start_engine(settings, model, grammars)
        source = TracedSource(engine, "worker.generate")

        from endstop.server.http_server import Service, run

        service = Service(
            make_pipeline(settings, model, engine.max_model_len, source, grammars),
            Metrics(),
            model.can_chat,
            start=grammars.warm_up,
            report=lambda aggregator: aggregator.report_worker("local", engine.stats()),
            abort_requests=lambda: asyncio.to_thread(engine.close),
        )
        run(service, settings, listener)
