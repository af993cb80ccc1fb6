import asyncio
import json
import logging

import pytest

from tests.gateway.rig import HELLO, TEXT, Call, Rig, until
from tests.gateway.wire import refusal

KEYS = ("first-key", "second-key")
PROMPT = json.dumps({"prompt": "a"}).encode()


async def post_no_body(rig):
    return await Call(rig, None).status()


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr("endstop.gateway.http.admission.TICK_SECONDS", 0.001)


@pytest.mark.parametrize(
    ("given", "status"),
    [
        ("Bearer first-key", 200),
        ("bearer  second-key", 200),
        ("Bearer first-ke", 401),
        ("Bearer first-key2", 401),
        ("Basic first-key", 401),
        ("first-key", 401),
        ("Bearer ", 401),
        (b"Bearer \xff", 401),
    ],
)
def test_only_a_whole_bearer_key_is_let_in(given, status):
    response = Rig(api_key=KEYS).send(
        "POST", TEXT, content=PROMPT, headers={"authorization": given}
    )
    assert response.status_code == status


def test_only_the_probes_and_the_pages_are_open():
    rig = Rig(api_key=KEYS)
    paths = [route.path for route in rig.app.routes] + ["/nowhere", "/health/", "/v1/health"]
    opened = {path for path in paths if rig.send("GET", path).status_code != 401}
    assert opened == {"/health", "/ready", "/metrics", "/", "/docs", "/openapi.json"}
    response = rig.chat()
    assert refusal(response, 401)["code"] == "invalid_api_key"
    assert response.headers["www-authenticate"] == "Bearer"


def test_a_missing_key_is_refused_before_the_body_arrives():
    assert asyncio.run(post_no_body(Rig(api_key=KEYS))) == 401


def test_a_body_that_never_arrives_is_given_up():
    rig = Rig(client_timeout=0.01)
    assert asyncio.run(post_no_body(rig)) == 408
    assert rig.metrics.in_flight == 0


def test_one_request_too_many_is_refused_unread_while_probes_pass():
    rig = Rig(max_concurrent_requests=2)

    async def crowd():
        rig.source.before_text = asyncio.Event()
        held = [Call(rig, {"prompt": "a"}) for _ in range(2)]
        await until(lambda: rig.source.running == 2)
        during = [await post_no_body(rig), await Call(rig, {}, "GET", "/ready").status()]
        rig.source.before_text.set()
        after = [await call.status() for call in held]
        return during, [*after, await Call(rig, {"prompt": "a"}).status()]

    assert asyncio.run(crowd()) == ([429, 200], [200] * 3)


def test_bodies_in_flight_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr("endstop.gateway.http.admission.BODIES_IN_MEMORY", 1)
    rig, large = Rig(max_body_bytes=100), {"prompt": "a" * 60}

    async def crowd():
        rig.source.before_text = asyncio.Event()
        first = Call(rig, large)
        await until(lambda: rig.source.running)
        second = await Call(rig, large).status()
        rig.source.before_text.set()
        return await first.status(), second, await Call(rig, large).status()

    assert asyncio.run(crowd()) == (200, 429, 200)


@pytest.mark.parametrize(
    "fields", [{}, {"stream": True}, {"stream": True, "guided_json": {"not": False}}]
)
def test_a_client_that_stops_reading_is_dropped_and_its_work_cancelled(fields, caplog):
    caplog.set_level(logging.INFO, "gateway.requests")
    rig = Rig(json.dumps("a" * 600_000), client_timeout=0.02)

    async def stall():
        if "guided_json" in fields:
            rig.source.before_text = asyncio.Event()
        call = Call(rig, {"prompt": "a", **fields}, reads=2)
        await call.status()
        return len(call.received)

    assert asyncio.run(stall()) < 600_000
    assert (rig.source.running, rig.metrics.in_flight) == (0, 0)
    assert caplog.records[-1].fields["outcome"] == "stalled"


def test_the_prompts_of_one_call_share_a_group_and_start_together():
    rig = Rig()

    async def start():
        rig.source.before_accept = asyncio.Barrier(3)
        return await Call(rig, {"prompt": ["a", "b", "c"]}).status()

    assert asyncio.run(start()) == 200
    [group] = {request.group for request in rig.source.requests}
    rig.source.before_accept = None
    assert group not in ("", rig.request(rig.complete()).group)


def test_each_request_logs_one_line_with_no_text_of_the_callers(caplog):
    caplog.set_level(logging.INFO, "gateway")
    rig, key = Rig('"private"', api_key=("private-key",)), {"authorization": "Bearer private-key"}
    good = {"messages": [HELLO[0] | {"content": "private"}], "guided_json": {"const": "private"}}
    bad = good | {"structured_outputs": {"private": 1}}
    responses = [
        rig.send("POST", "/v1/chat/completions", json=good, headers=key),
        rig.send("POST", "/v1/chat/completions", json=bad, headers=key),
        rig.send("GET", "/v1/models/private", headers=key),
        rig.send("GET", "/private?private", headers={"authorization": "Bearer private"}),
    ]
    rig.send("GET", "/health")
    lines = [record.fields for record in caplog.records]
    assert [(line["request_id"], line["status"], line["response_bytes"]) for line in lines] == [
        (each.headers["x-request-id"], each.status_code, len(each.content)) for each in responses
    ]
    assert [line["outcome"] for line in lines] == ["ok", "refused", "refused", "refused"]
    assert lines[0]["completion_tokens"] == responses[0].json()["usage"]["completion_tokens"]
    assert 0 <= lines[0]["first_token_seconds"] <= lines[0]["seconds"]
    assert "private" not in caplog.text + repr(lines) + rig.send("GET", "/metrics").text
