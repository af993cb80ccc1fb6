"""The OpenAPI document as a reader meets it."""

import pytest

from endstop.gateway.http.openapi import openapi_document
from endstop.gateway.http.routes import Route
from endstop.gateway.protocol.request_bodies import ChatBody
from endstop.gateway.responses.reader import body_for
from endstop.gateway.upstream.bodies import SidecarChatBody, SidecarCompletionBody
from tests.gateway.rig import CHAT, TEXT, Rig

FIRST = {
    CHAT: ["messages", "model", "structured_outputs", "response_format", "max_tokens"],
    TEXT: ["prompt", "model", "structured_outputs", "response_format", "max_tokens"],
    "/v1/responses": ["input", "model", "instructions", "text", "max_output_tokens"],
    "/v1/responses/input_tokens": ["model", "instructions", "text"],
    "/v1/messages": ["max_tokens", "messages", "model", "system", "tools"],
    "/v1/messages/count_tokens": ["messages", "model", "system", "tools"],
    "/v1/decisions": ["input", "questions", "model", "prior_weight"],
    "/v1/grammars": ["structured_outputs", "response_format", "tools", "examples"],
    "/tokenize": ["prompt", "messages", "model"],
    "/detokenize": ["tokens", "model"],
}


def fields_of(document, path):
    body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
    return document["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]]["properties"]


def test_every_request_lists_its_main_fields_first_and_describes_every_field():
    document = Rig().send("GET", "/openapi.json").json()
    assert {path for path, verbs in document["paths"].items() if "post" in verbs} == FIRST.keys()
    for path, first in FIRST.items():
        fields = fields_of(document, path)
        assert list(fields)[: len(first)] == first
        assert [name for name, field in fields.items() if not field.get("description")] == []
    assert fields_of(document, CHAT).keys() == ChatBody.model_fields.keys()
    for name in ("Message", "StructuredOutputs"):
        fields = document["components"]["schemas"][name]["properties"]
        assert all(field.get("description") for field in fields.values())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, SidecarChatBody),
        (TEXT, SidecarCompletionBody),
        ("/v1/responses", body_for(SidecarChatBody)),
    ],
)
def test_a_sidecars_requests_keep_their_order_and_descriptions(path, body):
    fields = fields_of(openapi_document([Route(None, "POST", path, "", str, body)], False), path)
    assert list(fields)[:5] == FIRST[path]
    assert all(fields[name]["description"] for name in (*FIRST[path], *body.main_fields))
