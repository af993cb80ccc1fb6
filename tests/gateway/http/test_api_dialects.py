from functools import partial

import pytest

from endstop.contract.errors import NotFound
from endstop.gateway.http.api_dialects import ApiDialect, header
from endstop.gateway.http.app import app_of
from endstop.gateway.http.routes import Route
from endstop.gateway.options import GatewayOptions
from endstop.gateway.responses.reader import responses_param
from tests.gateway.rig import Rig
from tests.gateway.wire import refusal


def test_a_routes_dialect_reads_its_key_and_shapes_its_errors():
    async def missing(exchange):
        raise NotFound(exchange.api_key.decode())

    dialect = ApiDialect(
        partial(header, wanted=b"x-key"), "X-Key: KEY", lambda e, _: {"no": e.message}
    )
    served = [
        Route(missing, "GET", "/own/{id}", "", str, dialect=dialect),
        Route(missing, "GET", "/usual", "", str),
    ]
    rig = Rig()
    rig.app = app_of(served, GatewayOptions(("tiny",), 1, api_key=("k",)), rig.metrics)
    own, bearer = {"x-key": "k"}, {"authorization": "Bearer k"}

    assert rig.send("GET", "/own/1", headers=own).json() == {"no": "k"}
    refused = rig.send("GET", "/own/1", headers=bearer)
    assert (refused.status_code, "X-Key: KEY" in refused.json()["no"]) == (401, True)
    assert refusal(rig.send("GET", "/usual", headers=bearer), 404)["message"] == "k"
    assert refusal(rig.send("GET", "/usual", headers=own), 401)["code"] == "invalid_api_key"


@pytest.mark.parametrize(
    ("chat", "responses"),
    [
        ("messages", "input"),
        ("messages[2].content[0].type", "input"),
        ("max_tokens", "max_output_tokens"),
        ("response_format.json_schema", "text.format.json_schema"),
        ("tools[1].function.parameters", "tools[1].parameters"),
        ("structured_outputs.source", "structured_outputs.source"),
    ],
)
def test_a_chats_field_gets_its_name_in_responses(chat, responses):
    assert responses_param(chat) == responses
