"""Health checks and metrics."""

from collections.abc import Awaitable, Callable

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from endstop.contract.errors import Unavailable
from endstop.contract.events import Health
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.http.routes.route import RouteList
from endstop.gateway.protocol import reply_bodies as replies


def operation_routes(
    state: Callable[[], Awaitable[Health]], scrape: Callable[[], Awaitable[bytes]]
) -> RouteList:
    served = RouteList()

    @served.add("GET", "/health", "Whether the process lives", replies.Status, probe=True)
    async def health(exchange: Exchange) -> None:
        if not (await state()).alive:
            raise Unavailable("The worker has stopped.")
        await exchange.send_json({"status": "ok"})

    @served.add("GET", "/ready", "Whether a worker can generate", replies.Status, probe=True)
    async def ready(exchange: Exchange) -> None:
        if not (await state()).ready:
            raise Unavailable("No worker is ready to generate.")
        await exchange.send_json({"status": "ok"})

    @served.add("GET", "/metrics", "Prometheus metrics", str, probe=True)
    async def metrics(exchange: Exchange) -> None:
        await exchange.send([await scrape()], CONTENT_TYPE_PLAIN_0_0_4)

    return served
