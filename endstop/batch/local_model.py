"""Answers a job's requests with a model in this process."""

import asyncio
import gc
from pathlib import Path
from typing import Any

from endstop.assembly import (
    ModelAssets,
    add_task,
    make_pipeline,
    start_engine,
    start_grammars,
)
from endstop.batch.answers import CHAT, COMPLETIONS, Answer
from endstop.config.settings import ServeSettings
from endstop.contract.errors import EndstopError
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.protocol.parsing import parse_body
from endstop.gateway.protocol.request_bodies import ChatBody, CompletionBody
from endstop.gateway.responses.bodies import ResponsesBody
from endstop.gateway.responses.service import Responses
from endstop.grammar_cache.cache import GrammarCache


class EngineModel:
    """Loads an opened model's weights. The grammars are the caller's to close."""

    def __init__(
        self,
        settings: ServeSettings,
        assets: ModelAssets,
        grammars: GrammarCache,
        concurrency: int | None = None,
        logs_abilities: bool = True,
    ) -> None:
        self._assets = assets
        self._engine = engine = start_engine(settings, assets, grammars)
        self.pipeline = make_pipeline(
            settings, assets, engine.max_model_len, engine, grammars, logs_abilities
        )
        # This many requests keep the batch full, and never overflow the engine's queue.
        wanted = concurrency or 2 * engine.core.scheduler.max_sequences
        self.concurrency = min(wanted, engine.capacity)
        self._in_flight = asyncio.Semaphore(self.concurrency)

    async def add_task(self, folder: Path) -> str:
        """Returns the `model` that a request gives for the task."""
        return await add_task(self._assets, self._engine, self.pipeline, folder)

    async def answer(self, route: str, body: dict[str, Any]) -> Answer:
        try:
            async with self._in_flight:
                return Answer(200, await whole_reply(self.pipeline, route, body))
        except EndstopError as error:
            if not (await self._engine.health()).alive:
                raise
            return Answer.of(error)

    async def watch(self) -> None:
        """A dead engine fails its requests, so there is nothing to watch for."""
        await asyncio.Future()

    async def aclose(self) -> None:
        await asyncio.to_thread(self._engine.close)


class LocalModel(EngineModel):
    def __init__(
        self, settings: ServeSettings, assets: ModelAssets, concurrency: int | None
    ) -> None:
        super().__init__(settings, assets, start_grammars(settings, assets), concurrency)
        gc.freeze()
        gc.enable()

    async def warm_up(self) -> None:
        await self.pipeline.grammars.warm_up()

    async def aclose(self) -> None:
        await super().aclose()
        await self.pipeline.grammars.aclose()
        gc.unfreeze()


async def whole_reply(pipeline: Pipeline[Any], route: str, body: Any) -> dict[str, Any]:
    """Returns what a server would reply to a POST of `body`, without streaming."""
    if route == CHAT:
        reply = await pipeline.chat(parse_body(ChatBody, body))
    elif route == COMPLETIONS:
        reply = await pipeline.complete(parse_body(CompletionBody, body))
    else:
        reply = await Responses(pipeline).create(parse_body(ResponsesBody, body), b"")
    return await reply.whole()
