"""A route, and the list in which an API declares its own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from starlette.routing import compile_path

from endstop.gateway.http.api_dialects import OPENAI, ApiDialect
from endstop.gateway.http.exchange import Handler
from endstop.gateway.protocol.field_types import Body


@dataclass(frozen=True)
class Route:
    handler: Handler
    method: Literal["GET", "POST", "DELETE"]
    path: str
    summary: str
    reply: Any
    body: type[Body] | None = None
    chunk: Any = None
    """The type of each server-sent event's data, if the route can stream."""
    dialect: ApiDialect = OPENAI
    probe: bool = False
    """A health check, a scrape or a page needs no key, and is logged at the debug level."""

    @cached_property
    def name(self) -> str:
        """The path, without the types of its parameters."""
        return compile_path(self.path)[1]


class RouteList(list[Route]):
    def add(self, *fields: Any, **options: Any) -> Callable[[Handler], None]:
        """Decorates a handler. The arguments are the other fields of its `Route`."""
        return lambda handler: self.append(Route(handler, *fields, **options))
