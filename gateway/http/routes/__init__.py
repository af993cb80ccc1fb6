"""The routes, each with its handler and the types of its request and reply."""

from collections.abc import Awaitable, Callable
from typing import Any

from endstop.contract.events import Health
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.routes.completions import completion_routes
from endstop.gateway.http.routes.decisions import decision_routes
from endstop.gateway.http.routes.inspection import inspection_routes
from endstop.gateway.http.routes.messages import message_routes
from endstop.gateway.http.routes.operations import operation_routes
from endstop.gateway.http.routes.responses import response_routes
from endstop.gateway.http.routes.route import Route

__all__ = ["Route", "routes"]

_APIS = (
    completion_routes,
    response_routes,
    message_routes,
    decision_routes,
    inspection_routes,
)


def routes(
    pipeline: Pipeline[Any],
    state: Callable[[], Awaitable[Health]],
    scrape: Callable[[], Awaitable[bytes]],
) -> list[Route]:
    return [*(route for api in _APIS for route in api(pipeline)), *operation_routes(state, scrape)]
