"""Schemathesis makes requests, right and wrong, from the OpenAPI document alone."""

import pytest
import schemathesis
from hypothesis import given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
)

from tests.gateway.rig import CHAT, TEXT, Rig

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def document():
    # Every reply counts as cut off, since the script can't satisfy a generated schema.
    return schemathesis.openapi.from_asgi("/openapi.json", Rig(ending={"reason": "length"}).app)


@pytest.mark.parametrize("mode", GenerationMode)
@pytest.mark.parametrize(
    "path",
    [
        *(CHAT, TEXT, "/v1/responses", "/v1/messages", "/v1/decisions"),
        *("/v1/grammars", "/tokenize", "/detokenize"),
    ],
)
@pytest.mark.slow
def test_no_request_is_a_server_error_and_replies_are_as_documented(document, path, mode):
    @settings(max_examples=20)
    @given(document[path]["POST"].as_strategy(generation_mode=mode))
    def call(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # A random name would make nearly every reply a 404.
        case.call_and_validate(checks=CHECKS)

    call()


@pytest.mark.parametrize("path", ["/v1/models", "/health", "/ready", "/metrics"])
def test_routes_with_no_input_are_as_documented(document, path):
    assert document[path]["GET"].Case().call_and_validate(checks=CHECKS).status_code == 200
