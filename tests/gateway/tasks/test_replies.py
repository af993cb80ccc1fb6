"""A chat that names a task, with a scripted worker."""

import json
import math

import pytest

from endstop.contract.events import Logprob
from endstop.gateway.tasks.task import Task
from tests.api.caller import record, user
from tests.gateway.rig import Rig, byte_tokens, vocabulary
from tests.gateway.wire import collected

TEXT = {"type": ["string", "null"]}
INNER = record(x={"type": "integer"}) | {"type": ["object", "null"]}
SCHEMA = record(city=TEXT, country=TEXT, day=TEXT, inner=INNER)
NULLS = dict.fromkeys(SCHEMA["properties"])


def rig_for(say, ending=None, **fields):
    defaults = {
        "model": {"name": "tiny", "weights_digest": "0"},
        "method": "examples",
        "prompt": "Read {{this}}: {text}",
        "structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True},
    }
    return Rig(say, ending, tasks={"t": Task(**defaults | fields)})


def choice_of(rig, **fields):
    [choice] = collected(rig.chat(model="t", **fields))
    return choice


def logprobs_of(text, rivals):
    """One token for each byte. `rivals` maps a prefix to the other bytes that might follow it."""
    entries = []
    for at, token in enumerate(byte_tokens(text)):
        others = rivals.get(text[:at], {})
        top = [(byte_tokens(char)[0], math.log(p)) for char, p in others.items()]
        own = math.log(1 - sum(others.values()))
        entries.append(Logprob(token, own, ((token, own), *top)))
    return {"constrained_logprobs": tuple(entries)}


def reports(rig):
    choice = rig.chat(model="t").json()["choices"][0]
    return {each.pop("pointer")[1:]: each for each in choice["fields"]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "written", [{}, {"day": "}"}, {"day": "é", "city": None}, {"inner": {"x": 1}}, NULLS]
)
def test_the_reply_is_the_whole_schema(written, stream):
    rig = rig_for(json.dumps(written, ensure_ascii=False))
    choices = collected(rig.chat(model="t", stream=stream, n=2))
    assert [json.loads(each["text"]) for each in choices] == [NULLS | written] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_is_cut_off_gets_no_nulls(stream):
    rig = rig_for('{"inner": {"x": 1}', {"reason": "length"})
    assert choice_of(rig, stream=stream)["text"] == '{"inner": {"x": 1}'


def test_nulls_after_closing_are_not_passed_off_as_the_models():
    rig = rig_for('{"city": "O"}', {"reason": "length", "closed_early": True, "closed_at": 11})
    choice = rig.chat(model="t").json()["choices"][0]
    assert choice["closed_fields"] == ["/city", "/country", "/day", "/inner"]
    assert all(each["review"] for each in choice["fields"])


def test_the_worker_gets_the_prompt_the_examples_and_a_schema_with_optional_nulls():
    rig = rig_for("{}", system="Be exact.", examples=[{"texts": ["Oslo"], "reply": "{}"}])
    request = rig.request(rig.chat(model="t", messages=user("A {text} here")))
    prompt = b"".join(vocabulary().tokens[token] for token in request.prompt).decode()
    parts = ("Be exact.", "Read {this}: Oslo", "[assistant] {}", "Read {this}: A {text} here")
    assert sorted(parts, key=prompt.index) == list(parts)
    assert json.loads(request.plan.constraint.shape.text)["required"] == []
    assert request.sampling.greedy and request.field_report


def test_a_request_overrides_the_tasks_options_and_schema():
    rig = rig_for("{}", max_tokens=9)
    own = {"type": "json_schema", "json_schema": {"schema": record(city=TEXT)}}
    options = {"field_report": False, "whitespace_pattern": " ?"}
    reply = rig.chat(model="t", response_format=own, temperature=1, structured_outputs=options)
    request = rig.request(reply)
    assert (request.max_tokens, request.sampling.greedy, request.field_report) == (9, False, False)
    assert request.plan.constraint.whitespace == " ?"
    assert reply.json()["choices"][0]["message"]["content"] == '{"city": null}'


def test_an_unfitted_task_writes_its_own_nulls():
    rig = rig_for(json.dumps(NULLS), method="unfitted")
    request = rig.request(rig.chat(model="t", logprobs=True))
    assert json.loads(request.plan.constraint.shape.text) == SCHEMA


def test_responses_and_tokenize_take_a_task_and_completions_refuse_it():
    rig = rig_for("{}")
    response = rig.post("/v1/responses", model="t", input="Hello")
    assert json.loads(response.json()["output"][0]["content"][0]["text"]) == NULLS
    tokens = rig.post("/tokenize", model="t", messages=user("Hello")).json()["tokens"]
    assert tuple(tokens) == rig.request(response).prompt
    assert "takes a chat" in rig.complete(model="t").json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "system", "content": "Hi"}, *user("a")]},
        {"messages": user("a") * 2},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"logprobs": True},
        {"echo": True},
    ],
)
def test_what_a_task_cannot_honour_is_refused_by_name(fields):
    reply = rig_for("{}").chat(model="t", **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, *fields)


def test_confidence_counts_the_choice_of_each_key():
    text = '{"city": "O", "day": "M"}'
    rivals = {
        "{": {"}": 0.1},  # No value at all.
        '{"': {"d": 0.3},  # The same keys in another order, which is no doubt.
        '{"c': {"o": 0.2},  # The country in place of the city.
        '{"city": "': {"X": 0.5},
        '{"city": "O", "': {"i": 0.25},
        '{"city": "O", "day": "M"': {",": 0.4},  # One more key, which may be any that is left.
    }
    found = {
        key: each["confidence"]
        for key, each in reports(rig_for(text, logprobs_of(text, rivals))).items()
    }
    expected = {"city": 0.9 * 0.8 * 0.5, "day": 0.75, "country": 0.8 * 0.6, "inner": 0.75 * 0.6}
    assert found == pytest.approx(expected)


def test_values_and_nulls_have_their_own_scales_and_thresholds():
    text = '{"city": "O", "day": "M"}'
    rivals = {'{"city": "': {"X": 0.5}, '{"city": "O", "': {"i": 0.25}}
    scale = {"slope": 2, "intercept": 1, "offsets": {"/city": -1}}
    calibration = {"values": {"scale": scale, "review_below": 0.6}, "nulls": {"review_below": 0.8}}
    assert reports(rig_for(text, logprobs_of(text, rivals), **calibration)) == {
        "city": {"confidence": pytest.approx(0.5), "review": True},
        "day": {"confidence": pytest.approx(9 * math.e / (1 + 9 * math.e))},
        "country": {"confidence": 1},
        "inner": {"confidence": pytest.approx(0.75), "review": True},
    }
