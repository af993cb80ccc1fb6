"""A gateway serves the models that the workers have. During an upgrade there are two."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from endstop.assembly import ModelAssets, make_pipeline, open_model, start_grammars
from endstop.cluster.routing.remote_workers import WAIT_SECONDS, RemoteWorkers
from endstop.cluster.routing.worker_models import Superseded, WorkerModel
from endstop.config.settings import ServeSettings
from endstop.contract.errors import NotFound, StartupError, Unavailable
from endstop.contract.request import TokenPrompt
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.http.routes import Route
from endstop.gateway.metrics.tracing import TracedSource
from endstop.grammar_cache.cache import GrammarCache

log = logging.getLogger("endstop")

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 10


@dataclass(eq=False)
class Served:
    """One model's pipeline and routes, and the number of requests that are using them."""

    pipeline: Pipeline[TokenPrompt]
    routes: list[Route]
    requests: int = 0


class GatewayModels:
    def __init__(
        self,
        settings: ServeSettings,
        workers: RemoteWorkers,
        routes_of: Callable[[Pipeline[TokenPrompt]], list[Route]],
    ) -> None:
        self._settings, self._workers, self._routes_of = settings, workers, routes_of
        self._served: dict[str, Served] = {}
        self._opened: dict[str, tuple[ModelAssets, GrammarCache]] = {}
        self._failed_at: dict[str, float] = {}

    async def start(self) -> Served:
        """Opens the model in the gateway's own settings, and waits for the first worker."""
        if not self._settings.model_is_from_tasks:  # Only a worker reads the tasks' folders.
            model, grammars = await _open(self._settings)
            self._opened[WorkerModel.of(self._settings, model).assets_key] = model, grammars
        await self._workers.connect()
        self._following = asyncio.create_task(self._follow())
        while not self._served:
            await asyncio.sleep(_POLL_SECONDS)
        return next(iter(self._served.values()))

    async def handle(self, route: int, exchange: Exchange) -> None:
        """Retries on another model if a model's last worker leaves before the reply begins."""
        deadline = time.monotonic() + WAIT_SECONDS
        while time.monotonic() < deadline:
            unknown = None
            for served in self._in_weighted_order():
                if served not in self._served.values():  # The model left during an earlier try.
                    continue
                served.requests += 1
                try:
                    return await served.routes[route].handler(exchange)
                except NotFound as error:
                    if (unknown := error).code != "model_not_found":
                        raise
                except Superseded:
                    if exchange.streaming:
                        raise
                finally:
                    served.requests -= 1
            if unknown and self._workers.models().keys() <= {*self._served, *self._failed_at}:
                raise unknown
            await asyncio.sleep(_POLL_SECONDS)
        raise Unavailable("No worker is ready to generate.")

    def _in_weighted_order(self) -> list[Served]:
        """Shuffles the models, weighted by their workers. With no workers, all are returned."""
        workers = self._workers.models()
        if workers.keys() == self._served.keys() and len(workers) == 1:
            return list(self._served.values())
        live = [each for each in self._served if each in workers or not workers]
        live.sort(key=lambda each: random.expovariate(len(workers.get(each, [None]))))
        return [self._served[each] for each in live]

    async def _follow(self) -> None:
        """Opens each model that a worker has, and closes each idle one that no worker has."""
        while True:
            for identity, (model, *_) in self._workers.models().items():
                is_due = time.monotonic() > self._failed_at.get(identity, 0) + _RETRY_SECONDS
                if identity not in self._served and is_due:
                    try:
                        self._served[identity] = await self._serve(model)
                    except Exception as error:
                        log.error("The gateway can't open a worker's model: %s", error)
                        self._failed_at[identity] = time.monotonic()
            if self._served.keys() & (wanted := self._workers.models().keys()):
                for identity in self._served.keys() - wanted:
                    if not self._served[identity].requests:
                        await self._served.pop(identity).pipeline.grammars.aclose()
            await asyncio.sleep(_POLL_SECONDS)

    async def _serve(self, theirs: WorkerModel) -> Served:
        settings = theirs.over(self._settings)
        opened = self._opened.pop(theirs.assets_key, None)
        model, grammars = opened or await _open(settings)
        if model.vocabulary.fingerprint != theirs.vocabulary:
            await grammars.aclose()
            raise StartupError(
                f"{settings.model} has different vocabularies in gateway and worker."
            )
        model = replace(model, tasks=theirs.read_tasks())
        source = TracedSource(self._workers.of(theirs.identity), "worker.call", "CLIENT")
        pipeline = await asyncio.to_thread(
            make_pipeline, settings, model, theirs.max_model_len, source, grammars
        )
        return Served(pipeline, self._routes_of(pipeline))


async def _open(settings: ServeSettings) -> tuple[ModelAssets, GrammarCache]:
    # A gateway's node may lack the files of the adapters and the tasks.
    settings = settings.model_copy(update={"lora_modules": (), "task": ()})
    model = await asyncio.to_thread(open_model, settings)
    grammars = await asyncio.to_thread(start_grammars, settings, model)
    await grammars.warm_up()
    return model, grammars
