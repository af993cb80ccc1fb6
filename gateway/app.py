"""The web application."""

from functools import cache, partial
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette import routing
from starlette.exceptions import HTTPException

from contract.errors import BadRequest
from contract.events import TokenSource
from contract.vocabulary import Vocabulary
from gateway.exchange import Endpoint, error_reply, request_id
from gateway.openapi import openapi_document
from gateway.options import GatewayOptions
from gateway.pipeline import Pipeline
from gateway.routes import routes
from grammar_cache.cache import GrammarCache

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def create_app(
    options: GatewayOptions,
    tokenizer: "PreTrainedTokenizerBase",
    vocabulary: Vocabulary,
    source: TokenSource,
    grammars: GrammarCache,
) -> FastAPI:
    served = routes(Pipeline(options, tokenizer, vocabulary, source, grammars), source)
    app = FastAPI(title="Endstop", redoc_url=None, exception_handlers={HTTPException: _no_route})
    for route in served:
        endpoint = Endpoint(route.handler, options.max_body_bytes)
        app.router.routes.append(routing.Route(route.path, endpoint, methods=[route.method]))
    app.openapi = cache(partial(openapi_document, served))  # type: ignore[method-assign]
    return app


async def _no_route(request: Request, error: HTTPException) -> JSONResponse:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}."
    if error.status_code == 404:
        message += " An OpenAI client's base URL ends in /v1, and /docs lists the routes."
    headers = {**(error.headers or {}), "x-request-id": request_id(request.scope)}
    return JSONResponse(error_reply(BadRequest(message)), error.status_code, headers)
