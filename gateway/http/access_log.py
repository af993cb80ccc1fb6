"""Records each request's metrics, span and log line. None of them holds the caller's text."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from endstop.gateway.http.api_dialects import header
from endstop.gateway.http.exchange import Exchange
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.metrics.tracing import span, working_for
from endstop.gateway.metrics.usage import UsageCounter

log = logging.getLogger("gateway.requests")

# nginx's status for a client that disconnected. It is logged, and never sent.
_CLIENT_LEFT = 499
_METHODS = ("CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE")
_ATTRIBUTES = {
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


@contextmanager
def server_span(exchange: Exchange, route: str | None) -> Iterator[None]:
    """Opens a span by OpenTelemetry's conventions for HTTP, with the caller's text redacted."""
    scope = exchange.scope
    known = scope["method"] in _METHODS
    attributes = {
        "http.request.method": scope["method"] if known else "_OTHER",
        "url.scheme": scope.get("scheme", "http"),
        "url.path": (route if scope.get("path_params") else scope["path"]) if route else "REDACTED",
        "network.protocol.version": scope.get("http_version", "1.1"),
    }
    name = scope["method"] if known else "HTTP"
    if route:
        name, attributes["http.route"] = f"{name} {route}", route
    if scope.get("query_string"):
        attributes["url.query"] = "REDACTED"
    parent = header(scope, b"traceparent").decode("latin-1")
    with span(name, parent, "SERVER", attributes) as exchange.span, working_for(exchange.span):
        yield


def log_request(exchange: Exchange, route: str, metrics: Metrics, quiet: bool = False) -> None:
    """`route` is the route's own pattern, and never the path that the caller sent."""
    seconds = time.monotonic() - exchange.arrived
    error = exchange.error
    if error:
        status, outcome = error.status, "refused" if error.status < 500 else "failed"
    elif exchange.complete:
        status, outcome = 200, "ok"
    else:
        status, outcome = _CLIENT_LEFT, "stalled" if exchange.writing_since else "cancelled"
    fields: dict[str, Any] = {
        "request_id": exchange.id,
        "route": route,
        "status": status,
        "outcome": outcome,
        "seconds": round(seconds, 4),
        "request_bytes": len(exchange.body),
        "response_bytes": exchange.sent_bytes,
    }
    metrics.count("http_requests", route, str(status))
    if outcome == "refused":
        metrics.count("refusals", str(status))
    if error and error.code:
        fields["code"] = error.code
    if grammar := exchange.grammar:
        fields |= {"backend": grammar.plan.backend, "grammar_cache": grammar.source}
        metrics.count("grammar_cache_requests", grammar.source)
        if grammar.compile_seconds is not None:
            metrics.observe("grammar_compile_seconds", grammar.compile_seconds)
    if exchange.usage:
        fields |= {"stream": exchange.streaming, **_record_usage(exchange, exchange.usage, metrics)}
        if outcome == "ok":
            metrics.observe("e2e_request_latency_seconds", seconds)
    if exchange.holder:
        fields["key"] = name = exchange.holder.name
        metrics.count("key_requests", name, str(status))
        metrics.count("key_prompt_tokens", name, amount=fields.get("prompt_tokens", 0))
        metrics.count("key_generation_tokens", name, amount=fields.get("completion_tokens", 0))
    if (notes := exchange.span).traceparent:
        # A request's id may be the caller's own text.
        shown = fields.keys() - {"request_id", "route"}
        notes.attributes = {
            _ATTRIBUTES.get(each, f"endstop.{each}"): fields[each] for each in shown
        }
        if exchange.status:
            notes.attributes["http.response.status_code"] = exchange.status
        notes.error = str(status) if outcome == "failed" else None
        fields["trace_id"] = notes.traceparent.split("-")[1]
    level = logging.DEBUG if quiet else logging.INFO
    log.log(level, "%s %d", route, status, extra={"fields": fields})


def _record_usage(exchange: Exchange, usage: UsageCounter, metrics: Metrics) -> dict[str, Any]:
    totals = usage.totals()
    closed_early = sum(end.closed_early for end in usage.finished)
    fields: dict[str, Any] = {
        "prompt_tokens": totals["prompt_tokens"],
        "cached_tokens": totals["prompt_tokens_details"]["cached_tokens"],
        "completion_tokens": totals["completion_tokens"],
        "choices": len(usage.finished),
        "closed_early": closed_early,
        "redraws": usage.redraws,
    }
    metrics.count("early_closes", amount=closed_early)
    metrics.count("redraws", amount=usage.redraws)
    if exchange.error is None:
        for end in usage.finished:
            metrics.count("request_success", end.reason)
            if exchange.grammar and end.reason == "length" and not end.closed_early:
                metrics.count("constrained_cutoffs")
    if usage.first_token_at is not None:
        waited = max(0.0, usage.first_token_at - exchange.arrived)
        fields["first_token_seconds"] = round(waited, 4)
        metrics.observe("time_to_first_token_seconds", waited)
    return fields
