import asyncio

import jsonschema
import pytest
from fastapi.openapi.models import OpenAPI

from endstop.contract.errors import EndstopError, Overloaded, Unavailable
from endstop.contract.events import Health
from tests.gateway.rig import CHAT, CONTEXT, HELLO, TEXT, Call, Rig, until
from tests.gateway.wire import events, refusal

either_way = pytest.mark.parametrize("stream", [False, True])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt":\n}', "line 2"),
        (b"[]", "JSON object"),
        (b'{"prompt": "\xff"}', "utf-8"),
        (b'{"prompt": "a", "stop": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "a", "temperature": 1e999}', "finite"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "digits"),
        (b'{"x":' * 100_000, "deep"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_body_that_is_not_strict_json_is_a_400_with_the_cause(body, cause):
    assert cause in refusal(Rig().send("POST", TEXT, content=body))["message"]


def test_a_body_as_an_editor_saves_it_works():
    body = '\ufeff{\r\n"prompt": "\\ud83c\\udf75"\r\n}\r\n'.encode()
    assert Rig().send("POST", TEXT, content=body).status_code == 200


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(100, 200), (101, 413)])
def test_the_body_limit_holds_with_or_without_a_length(chunked, size, status):
    body = b'{"prompt": "a"}'.ljust(size)

    async def pieces():
        yield body[:60]
        yield body[60:]

    response = Rig(max_body_bytes=100).send("POST", TEXT, content=pieces() if chunked else body)
    assert response.status_code == status


def test_unknown_routes_methods_and_models_have_openais_shape():
    rig = Rig()
    assert "/v1" in refusal(rig.send("POST", "/chat/completions"), 404)["message"]
    wrong_method = rig.send("PUT", CHAT)
    assert refusal(wrong_method, 405) and wrong_method.headers["allow"] == "POST"
    for response in (rig.chat(model="gpt"), rig.send("GET", "/v1/models/gpt")):
        assert refusal(response, 404)["param"] == "model"


def test_models_lists_every_name_with_the_context_length():
    rig = Rig()
    cards = rig.send("GET", "/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [
        ("tiny", CONTEXT),
        ("org/alias", CONTEXT),
    ]
    assert rig.send("GET", "/v1/models/org/alias").json() == cards[1]


@pytest.mark.parametrize(
    ("state", "statuses"),
    [((True, True), [200, 200]), ((True, False), [200, 503]), ((False, False), [503, 503])],
)
def test_health_and_ready_follow_the_worker(state, statuses):
    rig = Rig()
    rig.source.state = Health(*state)
    assert [rig.send("GET", path).status_code for path in ("/health", "/ready")] == statuses


@pytest.mark.parametrize(("given", "kept"), [("trace-1", True), ("a b", False), ("a" * 200, False)])
def test_a_callers_request_id_is_kept_if_it_is_plain(given, kept):
    response = Rig().send("GET", "/health", headers={"x-request-id": given})
    assert (response.headers["x-request-id"] == given) is kept


@either_way
def test_a_refusal_of_any_prompt_comes_before_the_headers_and_cancels_the_others(stream):
    rig = Rig()
    rig.source.refusal = lambda request: request.prompt == (7,) and Overloaded("Full.")
    response = rig.complete(prompt=[[5], [6], [7]], stream=stream)
    assert refusal(response, 429) and response.headers["retry-after"] == "1"
    assert rig.source.running == 0


@pytest.mark.parametrize("prompts", [[[5]], [[6], [5], [7]]])
def test_a_failure_midway_is_a_status_or_an_error_event(prompts):
    rig = Rig(lambda request, _: Unavailable("Gone.") if request.prompt == (5,) else "text")
    assert refusal(rig.complete(prompt=prompts), 503)["message"] == "Gone."
    assert events(rig.complete(prompt=prompts, stream=True))[-1]["error"]["message"] == "Gone."
    assert rig.source.running == 0


def test_a_bug_is_logged_and_not_shown(caplog):
    response = Rig(lambda *_: KeyError("secret")).chat()
    assert refusal(response, 500)["type"] == EndstopError.type
    assert "secret" not in response.text
    assert "secret" in caplog.text and response.headers["x-request-id"] in caplog.text


async def hang_up(rig, fields, when):
    """Post to a source that stays silent, and leave once `when(bytes received)` holds."""
    rig.source.before_text = asyncio.Event()
    call = Call(rig, fields)
    await until(lambda: when(call.received))
    await call.leave()
    return rig.source.running, asyncio.all_tasks() - {asyncio.current_task()}


@either_way
@pytest.mark.parametrize("prompts", [["a"], ["a", "b"]])
@pytest.mark.parametrize("schema", [None, {}])
def test_a_client_that_leaves_cancels_its_work_and_leaves_no_task(stream, prompts, schema):
    rig = Rig()
    fields = {"prompt": prompts, "stream": stream, "guided_json": schema}
    left = asyncio.run(hang_up(rig, fields, lambda _: rig.source.running == len(prompts)))
    assert left == (0, set())


def test_a_held_stream_is_kept_alive(monkeypatch):
    monkeypatch.setattr("endstop.gateway.http.admission.TICK_SECONDS", 0.001)
    fields = {"prompt": "a", "stream": True, "guided_json": {"not": {}}}
    left = asyncio.run(hang_up(Rig(), fields, lambda sent: sent.count(b": keep-alive\n\n") > 3))
    assert left == (0, set())


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 1, "guided_json": {}}),
        (CHAT, {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}}),
        (TEXT, {"prompt": [[5, 6]], "logprobs": 1, "echo": True, "stop": "a"}),
        (TEXT, {"prompt": "a", "stream": True, "structured_outputs": {"json": "{}"}}),
        ("/tokenize", {"prompt": "a"}),
        ("/detokenize", {"tokens": [5]}),
    ],
)
def test_the_openapi_document_describes_real_requests_and_replies(path, fields):
    rig = Rig()
    document = rig.send("GET", "/openapi.json").json()
    OpenAPI.model_validate(document)
    operation = document["paths"][path]["post"]

    def fits(value, part, media_type="application/json"):
        schema = part["content"][media_type]["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    assert fits(fields, operation["requestBody"])
    assert not fits(fields | {"model": 1}, operation["requestBody"])
    assert fits(rig.post(path).json(), operation["responses"]["default"])
    response, success = rig.post(path, **fields), operation["responses"]["200"]
    if fields.get("stream"):
        data = success["content"]["text/event-stream"]["schema"]["properties"]["data"]
        inside = {"content": {"application/json": {"schema": data["anyOf"][1]["contentSchema"]}}}
        assert all(fits(chunk, inside) for chunk in events(response))
    else:
        assert fits(response.json(), success)
    assert not fits({}, success)
