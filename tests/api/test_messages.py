"""Anthropic's SDK, on a real server."""

import secrets

import anthropic
import pytest
from pydantic import BaseModel

from tests.api.caller import record, user
from tests.conftest import ROOT
from tests.test_readme import run_example


class Person(BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def messages(base_url):
    with anthropic.Anthropic(base_url=base_url, api_key="unused", max_retries=0) as client:
        yield client.messages


def test_a_streamed_message_equals_the_whole_one_and_hits_its_cache(messages, model):
    asked = {
        "model": model,
        "messages": user("How high is the tide at Brest?"),
        "tools": [{"name": "get_tide", "input_schema": record(port={"enum": ["Brest", "Cork"]})}],
        "tool_choice": {"type": "tool", "name": "get_tide"},
        "extra_body": {"temperature": 0, "cache_salt": secrets.token_hex()},
    }
    whole = messages.create(max_tokens=64, **asked)
    with messages.stream(max_tokens=64_000, **asked) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        [call] = message.content
        assert (call.name, call.input) == ("get_tide", {"port": "Brest"})
        assert message.stop_reason == "tool_use"
    counted = messages.count_tokens(**asked).input_tokens
    assert (whole.usage.input_tokens, whole.usage.cache_read_input_tokens) == (counted, 0)
    assert streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens == counted
    assert streamed.usage.input_tokens <= 16


def test_a_budget_of_nothing_warms_the_cache(messages, model):
    asked = {"model": model, "system": "Be brief. " * 20, "messages": user("Hello")}
    asked["extra_body"] = {"cache_salt": secrets.token_hex()}
    warmed = messages.create(max_tokens=0, **asked)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert messages.create(max_tokens=1, **asked).usage.input_tokens <= 16


def test_a_document_that_was_closed_on_request_is_marked(messages, model):
    asked = {"model": model, "messages": user("As JSON: Ada is 36."), "output_format": Person}
    # Token 81 is "a", so no budget is enough.
    closing = {"logit_bias": {"81": 100}, "structured_outputs": {"on_length": "close"}}
    closed = messages.parse(max_tokens=24, extra_body=closing, **asked)
    assert (closed.stop_reason, closed.closed_early) == ("max_tokens", True)
    assert closed.closed_fields == ["/name", "/age"]


def test_the_example_in_the_manual_prints_what_the_manual_shows(capsys):
    run_example("docs/messages.md")
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / "docs/messages.md").read_text()
