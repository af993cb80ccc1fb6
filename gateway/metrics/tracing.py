"""OpenTelemetry spans. A span holds counts and fixed names, and never a caller's text."""

import os
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from importlib import import_module
from time import time_ns
from typing import Any, Generic, Literal
from urllib.parse import urlsplit

from endstop.contract.errors import EndstopError
from endstop.contract.events import Accepted, Event, Health, TokenSource
from endstop.contract.request import PromptT, Request

SpanKind = Literal["INTERNAL", "SERVER", "CLIENT"]

traceparent: ContextVar[str] = ContextVar("traceparent", default="")
"""The W3C traceparent of the running task's span, or "" if tracing is off."""

_provider: Any = None


def start_tracing(endpoint: str | None) -> None:
    """Call this once in a process. The SDK's own variables, such as OTEL_TRACES_SAMPLER, apply."""
    global _provider
    if not endpoint:
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = os.environ.get("OTEL_SERVICE_NAME") or "endstop"
    _provider = TracerProvider(resource=Resource.create({"service.name": name}))
    _provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))


def flush_traces() -> None:
    if _provider:
        _provider.shutdown()


def _exporter(endpoint: str) -> Any:
    """Choose gRPC or HTTP by OpenTelemetry's variables, or else by the endpoint's address."""
    url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
    suggested = "grpc" if url.scheme == "grpc" or url.netloc.endswith(":4317") else "http"
    variables = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    named = next(filter(None, map(os.environ.get, variables)), suggested)
    protocol = "grpc" if named == "grpc" else "http"
    url = url._replace(scheme=url.scheme.replace("grpc", "http"))
    if protocol == "http" and not url.path.strip("/"):
        url = url._replace(path="/v1/traces")
    module = import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
    return module.OTLPSpanExporter(url.geturl(), timeout=3)


@dataclass
class SpanNotes:
    traceparent: str = ""
    attributes: dict[str, Any] = field(default_factory=dict)
    events: dict[str, int] = field(default_factory=dict)
    """The time of each event, in nanoseconds since the epoch."""
    error: str | None = None
    """The error's code or class. Its message is left out, since that may quote the caller."""


@contextmanager
def span(
    name: str,
    parent: str | None = None,
    kind: SpanKind = "INTERNAL",
    attributes: Mapping[str, str] | None = None,
) -> Iterator[SpanNotes]:
    """`parent` is a traceparent, by default the running task's. Trace samplers see `attributes`."""
    if not _provider:
        yield SpanNotes()
        return
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, carrier = TraceContextTextMapPropagator(), dict[str, str]()
    context = propagator.extract({"traceparent": traceparent.get() if parent is None else parent})
    tracer = _provider.get_tracer("endstop")
    started = tracer.start_span(name, context, trace.SpanKind[kind], attributes)
    propagator.inject(carrier, trace.set_span_in_context(started))
    notes = SpanNotes(carrier.get("traceparent", ""))
    try:
        yield notes
    except Exception as error:
        notes.error = (isinstance(error, EndstopError) and error.code) or type(error).__name__
        raise
    finally:
        started.set_attributes(notes.attributes)
        for event, when in notes.events.items():
            started.add_event(event, timestamp=when)
        if notes.error:
            started.set_attribute("error.type", notes.error)
            started.set_status(trace.StatusCode.ERROR)
        started.end()


@contextmanager
def working_for(notes: SpanNotes) -> Iterator[None]:
    token = traceparent.set(notes.traceparent)
    try:
        yield
    finally:
        traceparent.reset(token)


@dataclass(frozen=True)
class TracedSource(Generic[PromptT]):
    """Wraps each request to a `TokenSource` in a span. Token usage goes on the HTTP span only."""

    source: TokenSource[PromptT]
    name: str
    kind: SpanKind = "INTERNAL"

    def generate(self, request: Request[PromptT]) -> AsyncGenerator[Event, None]:
        return self._traced(request) if _provider else self.source.generate(request)

    async def health(self) -> Health:
        return await self.source.health()

    async def _traced(self, request: Request[PromptT]) -> AsyncGenerator[Event, None]:
        with span(self.name, request.traceparent or None, self.kind) as notes:
            counts = notes.attributes
            counts["gen_ai.request.max_tokens"] = request.max_tokens
            counts["gen_ai.request.choice.count"] = len(request.choices)
            counts["endstop.attempt"] = request.attempt
            request = replace(request, traceparent=notes.traceparent)
            async with aclosing(self.source.generate(request)) as events:
                with working_for(notes):
                    first = await anext(events)
                notes.events["accepted"] = time_ns()
                yield first
                async for event in events:
                    if not isinstance(event, Accepted):
                        notes.events.setdefault("first_output", time_ns())
                    yield event
