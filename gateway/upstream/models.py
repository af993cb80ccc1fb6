"""The `Models` of a sidecar, which are the models that its upstreams list."""

import asyncio
from contextlib import suppress
from typing import Any, cast

from endstop.contract.errors import Unavailable
from endstop.gateway.prepare.models import no_such_model
from endstop.gateway.protocol.reply_bodies import ModelCard, ModelList
from endstop.gateway.upstream.pool.upstream_pool import CHECK_SECONDS, NONE_READY, UpstreamPool


class UpstreamModels:
    def __init__(self, pool: UpstreamPool) -> None:
        self._pool = pool

    async def check(self, name: str | None) -> str | None:
        pool = self._pool
        if name and not pool.listing(name):
            with suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS):
                    # An upstream that fails here is marked down by its next health check.
                    refreshes = (each.refresh_models() for each in pool.healthy)
                    await asyncio.gather(*refreshes, return_exceptions=True)
            # With every upstream down nothing is known, and the request gets a 503 later.
            if pool.healthy and not (pool.listing(name) or pool.serving(name)):
                raise no_such_model(name, self._names())
        return pool.named(name) or None

    def resolve(self, name: str | None) -> str:
        return self._pool.named(name) or self._names()[0]

    def card(self, name: str) -> ModelCard:
        if not (upstreams := self._pool.listing(name)):
            raise no_such_model(name, self._names())
        return cast(ModelCard, {**(upstreams[0].card(name) or {}), "id": name})

    def listing(self) -> ModelList:
        cards: Any = {card["id"]: card for each in self._pool.upstreams for card in each.models}
        if not cards:
            raise Unavailable(NONE_READY)
        return {"object": "list", "data": list(cards.values())}

    def _names(self) -> list[str]:
        return [card["id"] for card in self.listing()["data"]]
