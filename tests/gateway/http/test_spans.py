"""Server spans, by the names in OpenTelemetry's own package of conventions."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from opentelemetry.semconv.attributes.http_attributes import (
    HTTP_REQUEST_METHOD,
    HTTP_RESPONSE_STATUS_CODE,
    HTTP_ROUTE,
)
from opentelemetry.semconv.attributes.url_attributes import URL_PATH, URL_QUERY, URL_SCHEME

from endstop.contract.errors import Unavailable
from tests.gateway.rig import TEXT, Rig

MODEL = "/v1/models/{model}"


@pytest.fixture
def spans(monkeypatch):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    monkeypatch.setattr("endstop.gateway.metrics.tracing._provider", provider)
    return exporter.get_finished_spans


@pytest.mark.parametrize(
    ("line", "name", "wanted"),
    [
        (f"POST {TEXT}", f"POST {TEXT}", ("POST", TEXT, None, TEXT, 200)),
        (
            f"POST /llm{TEXT}?private",
            f"POST {TEXT}",
            ("POST", f"/llm{TEXT}", "REDACTED", TEXT, 200),
        ),
        ("GET /v1/models/private", f"GET {MODEL}", ("GET", MODEL, None, MODEL, 404)),
        ("GET /private", "GET", ("GET", "REDACTED", None, None, 404)),
        (f"PRIVATE {TEXT}", "HTTP", ("_OTHER", "REDACTED", None, None, 405)),
    ],
)
def test_a_span_has_the_required_attributes_and_no_text_of_the_callers(spans, line, name, wanted):
    Rig(root_path="/llm").send(*line.split(), json={"prompt": "private"})
    [span] = spans()
    names = (HTTP_REQUEST_METHOD, URL_PATH, URL_QUERY, HTTP_ROUTE, HTTP_RESPONSE_STATUS_CODE)
    assert (span.name, tuple(map(span.attributes.get, names))) == (name, wanted)
    assert (span.attributes[URL_SCHEME], span.status.is_ok) == ("http", True)
    assert "private" not in span.to_json().lower()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/decisions", {"questions": [{"type": "predicate", "instructions": "private"}]}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "private"}], "max_tokens": 9}),
    ],
)
def test_the_span_of_a_decision_or_a_message_has_its_tokens(spans, path, body):
    usage = Rig().post(path, input="private", **body).json()["usage"]
    [span] = spans()
    assert span.name == f"POST {path}"
    assert span.attributes["gen_ai.usage.input_tokens"] == usage["input_tokens"] > 0
    assert "private" not in span.to_json()


def test_a_stream_that_fails_has_the_status_that_was_sent_and_an_error(spans):
    Rig(lambda *_: Unavailable("Lost.")).complete(stream=True)
    [span] = spans()
    found = (span.attributes[HTTP_RESPONSE_STATUS_CODE], span.attributes[ERROR_TYPE])
    assert (found, span.status.is_ok) == ((200, "503"), False)
