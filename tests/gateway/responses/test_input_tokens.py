"""/v1/responses/input_tokens through the OpenAI SDK, against the usage of the same request."""

import openai
import pytest

from tests.api.caller import record, user
from tests.gateway.puppet import served
from tests.gateway.responses.test_responses import FUNCTIONS, ask
from tests.gateway.tools.test_tools import rig
from tests.gateway.wire import refusal

PATH = "/v1/responses/input_tokens"
SCHEMA = record(day={"type": "string", "format": "date", "description": "When it is"})
TEXT = {"format": {"type": "json_schema", "name": "day", "schema": SCHEMA}}
LONG = [
    {"role": role, "content": f"Turn {turn}. " + "word " * 30}
    for turn in range(60)
    for role in ("assistant", "user")
]


def strict_client(url, key="none"):
    return openai.OpenAI(
        base_url=url, api_key=key, max_retries=0, _strict_response_validation=True
    ).responses


@pytest.fixture(scope="module")
def server():
    return rig('{"day":"2027-01-02"}', store_responses=True)


@pytest.fixture(scope="module")
def client(server):
    with served(server) as url:
        yield strict_client(url)


def test_the_count_is_the_usage_of_the_same_request(server, client):
    first = client.create(input="Apple")
    counts = set()
    for fields in (
        {},
        {"instructions": "Be brief."},
        {"previous_response_id": first.id},
        {"input": [{"type": "item_reference", "id": first.output[0].id}, *user("Hello")]},
        {"tools": FUNCTIONS},
        {"tools": [{"type": "shell"}], "instructions": "Go."},
        {"text": TEXT},
        {"input": LONG, "truncation": "auto"},
        {"input": LONG, "truncation": "auto", "text": TEXT, "tools": FUNCTIONS},
        {"input": LONG, "truncation": "auto", "extra_body": {"max_output_tokens": 3000}},
    ):
        fields, before = {"input": "Hello"} | fields, len(server.source.requests)
        counts.add(count := client.input_tokens.count(**fields).input_tokens)
        assert len(server.source.requests) == before
        assert count == client.create(**fields).usage.input_tokens
    assert len(counts) == 10


def test_without_truncation_an_input_is_counted_past_the_context(server, client):
    assert refusal(ask(server, input=LONG))["code"] == "context_length_exceeded"
    count = client.input_tokens.count(input=LONG).input_tokens
    assert count == server.post("/tokenize", messages=LONG).json()["count"] > 4096


def test_input_is_optional_and_an_error_names_the_callers_field(server, client):
    first = client.create(input="Apple")
    whole = client.input_tokens.count(input=[*user("Apple"), *first.output])
    assert client.input_tokens.count(previous_response_id=first.id) == whole
    assert refusal(server.post(PATH))["param"] == "input"
    wrong = {"format": {"type": "json_schema"}}
    assert refusal(server.post(PATH, input="Hi", text=wrong))["param"] == "text.format"
    assert refusal(server.post(PATH, input="Hi", conversation="c"))["param"] == "conversation"
    reply = server.post(PATH, input="Hi", personality="friendly")
    assert reply.headers["x-endstop-ignored"] == "personality"
