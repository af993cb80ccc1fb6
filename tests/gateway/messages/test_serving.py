"""Keys, errors, limits and metrics, for Anthropic's clients."""

import asyncio
import logging
import re

import anthropic
import pytest

from endstop.contract.errors import BadGateway, Overloaded, TimedOut, Unavailable
from tests.api.caller import user
from tests.gateway.messages.callers import COUNT, MESSAGES, error_of, events, post, sdk
from tests.gateway.rig import CHAT, CONTEXT, HELLO, Call, Rig, until
from tests.gateway.wire import collected, refusal, samples

ASKED = {"model": "tiny", "max_tokens": 20, "messages": HELLO}
VERSION = {"anthropic-version": "2023-06-01"}


def test_a_key_is_the_same_tenant_in_either_header_and_in_either_api():
    rig = Rig(api_key=("one", "two"))

    def salt(path, **headers):
        return rig.request(rig.send("POST", path, json=ASKED, headers=headers)).cache_salt

    own = salt(MESSAGES, **{"x-api-key": "one"})
    assert (
        own == salt(MESSAGES, authorization="Bearer one") == salt(CHAT, authorization="Bearer one")
    )
    assert own != salt(MESSAGES, **{"x-api-key": "two"})
    for path in (MESSAGES, COUNT):
        error = error_of(rig.send("POST", path, json=ASKED), 401)
        assert (error["type"], "x-api-key" in error["message"]) == ("authentication_error", True)
    with pytest.raises(anthropic.AuthenticationError):
        sdk(rig, api_key="three").messages.create(**ASKED)
    assert sdk(rig, api_key=None, auth_token="two").messages.create(**ASKED)._request_id


def test_the_sdk_lists_models_and_gets_its_own_errors_on_any_path():
    rig = Rig(api_key=("made-up",))
    client = sdk(rig)
    for models in (client.models, client.beta.models):
        assert [each.id for each in models.list()] == ["tiny", "org/alias"]
        assert models.retrieve("org/alias").max_input_tokens == CONTEXT
    for missing in (
        lambda: client.models.retrieve("other"),
        lambda: client.messages.create(**ASKED | {"model": "other"}),
        lambda: client.messages.batches.list(),
        lambda: client.beta.files.list(),
    ):
        with pytest.raises(anthropic.NotFoundError) as raised:
            missing()
        assert raised.value.body["error"]["type"] == "not_found_error"
        assert raised.value.body["request_id"] == raised.value.request_id
    assert refusal(rig.send("GET", "/v1/models", headers={"x-api-key": "made-up"}), 401)


def test_anthropics_header_leaves_another_apis_stream_as_it_is():
    rig, headers = Rig("Hi", api_key=("k",)), VERSION | {"x-api-key": "k"}
    [choice] = collected(rig.send("POST", CHAT, json=ASKED | {"stream": True}, headers=headers))
    assert choice["text"] == "Hi"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (Overloaded("Full."), "rate_limit_error"),
        (Unavailable("Down."), "overloaded_error"),
        (TimedOut("Late."), "timeout_error"),
        (BadGateway("Broken."), "api_error"),
    ],
)
def test_a_failure_has_anthropics_shape_before_a_stream_and_in_one(error, kind):
    rig = Rig(error)
    start, last = events(post(rig, stream=True))
    assert (start["type"], last["error"]["type"]) == ("message_start", kind)
    rig.source.refusal = lambda _: error
    assert error_of(post(rig, stream=True), error.status) == last["error"]


def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_agents_look_for():
    rig, messages = Rig(), user("é" * CONTEXT)
    error = error_of(post(rig, messages=messages, max_tokens=32_000))
    counts = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"])
    counted = sdk(rig).messages.count_tokens(model="tiny", messages=messages).input_tokens
    assert (int(counts[1]), int(counts[2])) == (counted, CONTEXT - 1)
    huge = error_of(post(rig, messages=user("a" * 100_000)))
    assert huge["message"].startswith("prompt is too long: This model's maximum context length")


def test_a_body_over_the_limit_is_too_large():
    reply = post(Rig(max_body_bytes=1024), system="a" * 1024)
    assert (reply.status_code, reply.json()["error"]["type"]) == (413, "request_too_large")


def test_a_silent_stream_gets_pings_after_its_start_and_is_cancelled_if_left(monkeypatch):
    monkeypatch.setattr("endstop.gateway.http.admission.TICK_SECONDS", 0.005)
    rig = Rig(max_concurrent_requests=1)

    async def run():
        rig.source.before_text = asyncio.Event()
        call = Call(rig, ASKED | {"stream": True}, path=MESSAGES)
        await until(lambda: call.received.count(b'event: ping\ndata: {"type":"ping"}\n\n') > 1)
        assert await Call(rig, ASKED, path=COUNT).status() == 429
        await call.leave()

    asyncio.run(run())
    assert rig.source.running == 0
    assert post(Rig(), stream=True).text.startswith("event: message_start\n")


def test_a_message_is_counted_and_logged_under_its_route(caplog):
    rig = Rig("Hi", {"cached_tokens": 3})
    with caplog.at_level(logging.INFO, "gateway.requests"):
        reply = post(rig)
    [fields] = (each.fields for each in caplog.records if each.name == "gateway.requests")
    assert (fields["route"], fields["request_id"]) == (MESSAGES, reply.headers["request-id"])
    assert fields["prompt_tokens"] - 3 == reply.json()["usage"]["input_tokens"]
    counts = samples(rig.send("GET", "/metrics").text)
    assert counts[f"endstop_http_requests_total{{{MESSAGES},200}}"] == 1
