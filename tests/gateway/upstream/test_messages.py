"""/v1/messages behind a sidecar. The stand-in only records what it is sent."""

import json

import pytest

from tests.api.caller import user
from tests.gateway.messages.callers import MESSAGES, TIDE, error_of, events, result, said, use
from tests.gateway.upstream.stand_in import StandIn, chunk, saying, sidecar

TOO_LONG = {"message": "Requested token count exceeds the model's maximum context length"}


@pytest.fixture(scope="module")
def pair():
    with StandIn() as upstream, sidecar(upstream.url, flags=("--tokenizer", "none")) as caller:

        def post(script, **fields):
            upstream.play(script)
            return caller.http.post(
                MESSAGES, json={"messages": user("Hi"), "max_tokens": 99} | fields
            )

        yield upstream, post


def test_a_call_comes_back_as_a_block_with_the_upstreams_counts(pair):
    upstream, post = pair
    call = '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Brest"}}\n</tool_call>'
    script = [chunk(call, "stop", tokens=9, cached=4), "data: [DONE]\n\n"]
    reply = post(script, tools=[TIDE], metadata={"user_id": "Ada"}).json()
    assert (reply["content"][0]["input"], reply["stop_reason"]) == ({"port": "Brest"}, "tool_use")
    assert (reply["usage"]["input_tokens"], reply["usage"]["cache_read_input_tokens"]) == (3, 4)
    assert "Ada" not in json.dumps(upstream.bodies)


def test_an_image_is_forwarded_as_data_and_an_address_is_refused(pair):
    upstream, post = pair

    def showing(**source):
        image = {"type": "image", "source": source}
        return [*user("Hi"), said("assistant", use("a")), said("user", result("a", [image]))]

    data = showing(type="base64", media_type="image/png", data="iVBORw0K")
    assert post(saying("A wave"), messages=data).json()["content"][0]["text"] == "A wave"
    part = upstream.bodies[0]["messages"][-1]["content"][-1]
    assert part == {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0K"}}
    error = error_of(post(saying(""), messages=showing(type="url", url="https://cdn.example/a")))
    assert (error["code"], error["param"]) == (
        "media_not_allowed",
        "messages[2].content[0].content[0]",
    )
    assert upstream.bodies == []


def test_a_budget_that_the_upstream_refuses_becomes_the_rest_of_its_context(pair):
    upstream, post = pair
    refusal = 400, "application/json", json.dumps(TOO_LONG)

    def script(body):
        return refusal if body.get("max_tokens") else saying("a", finish="length")

    *_, ending, _ = events(post(script, max_tokens=64_000, stream=True))
    assert ending["delta"]["stop_reason"] == "model_context_window_exceeded"
    assert [body.get("max_tokens") for body in upstream.bodies] == [64_000, None]
    assert error_of(post(refusal))["message"].startswith("prompt is too long")
