"""Calling /v1/messages on a `Rig`: on the wire, and through Anthropic's SDK."""

import json

import anthropic
import httpx2
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.api.caller import record
from tests.gateway.rig import HELLO

MESSAGES, COUNT = "/v1/messages", "/v1/messages/count_tokens"
TIDE = {
    "name": "get_tide",
    "description": "The height of the tide at a port.",
    "input_schema": record(port={"type": "string"}),
}
_EVENT = TypeAdapter(RawMessageStreamEvent)


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def said(role, *blocks):
    return {"role": role, "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def use(call_id, port="Brest"):
    return {"type": "tool_use", "id": call_id, "name": "get_tide", "input": {"port": port}}


def result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def post(rig, path=MESSAGES, **fields):
    return rig.post(path, **{"messages": HELLO, "max_tokens": 200} | fields)


def sdk(rig, **options):
    """A client that checks every reply against the SDK's own types."""

    def handle(request):
        arguments = {"content": request.content, "headers": dict(request.headers)}
        reply = rig.send(request.method, request.url.raw_path.decode(), **arguments)
        return httpx2.Response(
            reply.status_code, headers=dict(reply.headers), content=reply.content
        )

    return anthropic.Anthropic(
        base_url="http://localhost",
        http_client=httpx2.Client(transport=httpx2.MockTransport(handle)),
        max_retries=0,
        _strict_response_validation=True,
        **{"api_key": "made-up"} | options,
    )


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert (
        ErrorResponse.model_validate(response.json()).request_id == response.headers["request-id"]
    )
    return response.json()["error"]


def events(response):
    """The events of a stream, less its pings. Each must be valid, and be named after its type."""
    assert response.status_code == 200, response.text
    *blocks, rest = response.text.split("\n\n")
    assert rest == ""
    found = []
    for name, data in (block.split("\n") for block in blocks):
        event = json.loads(data.removeprefix("data: "))
        assert name == f"event: {event['type']}"
        if event["type"] != "ping":
            (ErrorResponse.model_validate if name == "event: error" else _EVENT.validate_python)(
                event
            )
            found.append(event)
    return found


def ignored(response):
    assert response.status_code == 200, response.text
    return set(filter(None, response.headers.get("x-endstop-ignored", "").split(", ")))
