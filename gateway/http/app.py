"""The web application."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Any

from fastapi import FastAPI, Request
from starlette import routing
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from endstop.contract.events import Health
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.admission import Admission, Endpoint, Guard
from endstop.gateway.http.api_dialects import OPENAI, for_caller
from endstop.gateway.http.auth import RequireKey, route_path
from endstop.gateway.http.browsers import RequireHost, RequireOrigin
from endstop.gateway.http.exchange import DIALECT, Exchange
from endstop.gateway.http.key_shares import KeyShares
from endstop.gateway.http.openapi import openapi_document
from endstop.gateway.http.pages import pages
from endstop.gateway.http.routes import Route, routes
from endstop.gateway.http.routes.unserved import Unserved, WrongMethod
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.options import GatewayOptions


def create_app(
    pipeline: Pipeline[Any],
    health: Callable[[], Awaitable[Health]],
    metrics: Metrics,
    scrape: Callable[[], Awaitable[bytes]],
) -> FastAPI:
    """`metrics` collects this gateway's counts. `scrape` renders all replicas', for /metrics."""
    return app_of(routes(pipeline, health, scrape), pipeline.options, metrics)


def app_of(
    served: Sequence[Route],
    options: GatewayOptions,
    metrics: Metrics,
    shares: KeyShares | None = None,
) -> FastAPI:
    admission = Admission(options, metrics, shares or KeyShares(options.max_requests_per_key))

    every_route = (*served, *pages())
    unserved = Unserved(every_route, options.root_path)

    async def no_route(_request: Request, _error: HTTPException) -> Any:
        return partial(_refuse_path, admission, unserved)  # Any ASGI app will do for a response.

    dialects = [(routing.compile_path(r.path)[0], r.dialect) for r in served if r.dialect != OPENAI]

    def choose_dialect(scope: Scope) -> None:
        """This runs before routing, so that a guard's refusal is in the route's dialect too."""
        path = route_path(scope)
        dialect = next((each for pattern, each in dialects if pattern.match(path)), OPENAI)
        scope[DIALECT] = for_caller(dialect, scope)

    app = FastAPI(
        root_path=options.root_path,
        docs_url=None,
        redoc_url=None,
        exception_handlers={HTTPException: no_route},
    )
    public = {"", "/openapi.json"}
    for route in every_route:
        endpoint = Endpoint(admission, route)
        app.router.routes.append(routing.Route(route.path, endpoint, methods=[route.method]))
        if route.probe:
            public.add(route.path)
    # The middleware that is added last runs first.
    checks = RequireKey(options, public), RequireOrigin(options.allowed_origins)
    app.add_middleware(Guard, admission, checks)
    if options.allowed_origins:
        # CORS runs before the key is checked, since a preflight request has no key.
        app.add_middleware(
            CORSMiddleware, options.allowed_origins, ["*"], ["*"], expose_headers=["*"]
        )
    app.add_middleware(Guard, admission, (choose_dialect, RequireHost(options)))
    document = partial(openapi_document, served, bool(options.api_key or options.named_api_key))
    app.openapi = cache(document)  # type: ignore[method-assign]
    return app


async def _refuse_path(
    admission: Admission, unserved: Unserved, scope: Scope, _receive: Receive, send: Send
) -> None:
    """Sends and logs the router's 404 or 405 like any other error."""
    exchange, error = Exchange(scope, send), unserved.error(scope["method"], route_path(scope))
    if isinstance(error, WrongMethod):
        exchange.headers["allow"] = error.allowed
    await admission.refuse(exchange, error)
