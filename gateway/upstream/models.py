"""The `Models` of a sidecar, which are the models that its upstreams list."""

from typing import Any

from endstop.gateway.prepare.models import no_such_model
from endstop.gateway.protocol.reply_bodies import ModelCard, ModelList
from endstop.gateway.upstream.pool.upstream_pool import UpstreamPool


class UpstreamModels:
    def __init__(self, pool: UpstreamPool) -> None:
        self._pool = pool

    async def check(self, name: str | None) -> str | None:
        if name:
            await self._pool.check_model(name)
        return self._pool.named(name) or None

    def resolve(self, name: str | None) -> str:
        return self._pool.named(name) or self.listing()["data"][0]["id"]

    def card(self, name: str) -> ModelCard:
        names = [card["id"] for card in self.listing()["data"]]
        found: Any = next(filter(None, (each.card(name) for each in self._pool.upstreams)), None)
        if not found:
            raise no_such_model(name, names)
        card: ModelCard = found | {"id": name}
        return card

    def listing(self) -> ModelList:
        cards: Any = self._pool.cards
        if not cards:
            self._pool.choose(None)  # Raises `Unavailable`.
        return {"object": "list", "data": list(cards.values())}
