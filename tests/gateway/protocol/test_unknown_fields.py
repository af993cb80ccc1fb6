"""A field that the route doesn't know is refused if it holds a constraint, and is named if not."""

import pytest

from tests.gateway.rig import CHAT, HELLO, TEXT, Rig
from tests.gateway.wire import refusal

FORMAT = {"type": "json_object"}
SCHEMA = {"type": "integer"}
ROUTES = {CHAT: {"messages": HELLO}, TEXT: {"prompt": "Hi"}, "/v1/responses": {"input": "Hi"}}


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("respnose_format", FORMAT, "response_format"),
        ("responseFormat", FORMAT, "response_format"),
        ("structured_output", {"regex": "a"}, "structured_outputs"),
        ("guided_regexp", "a", "guided_regex"),
        ("guided_options", ["a"], "guided_"),
        ("grammer", 'root ::= "a"', "grammar"),
        ("schema", SCHEMA, "json_schema"),
        ("extra_body", {"top_k": 1, "guided_json": SCHEMA}, "guided_json at the top level"),
        ("nvext", {"guided_choice": ["a"]}, "guided_choice at the top level"),
    ],
)
def test_a_constraint_under_a_wrong_name_is_refused_with_the_right_one(path, name, value, meant):
    error = refusal(Rig().post(path, **ROUTES[path], **{name: value}))
    assert (error["param"], error["code"]) == (name, "unknown_parameter")
    assert meant in error["message"].partition(".")[2]


@pytest.mark.parametrize("name", ["shema", "properties", "jsonSchema"])
def test_a_schema_under_a_wrong_name_in_the_format_is_refused(name):
    error = refusal(Rig().chat(response_format=FORMAT | {name: SCHEMA}))
    assert error["param"] == f"response_format.{name}"


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "header"),
    [
        ({"temperature": 0, "keep_alive": None, "guided_choices": None}, None),
        ({"keep_alive": "5m", "extra_body": {"top_k": 1}}, "keep_alive, extra_body"),
        ({"tags": {"schema": "v2"}}, "tags"),
        ({"é\r\nx: y, z": 1}, "%C3%A9%0D%0Ax%3A%20y%2C%20z"),
    ],
)
def test_other_fields_that_had_no_effect_are_named_in_a_header(path, stream, fields, header):
    response = Rig().post(path, **ROUTES[path], **fields, stream=stream)
    assert (response.status_code, response.headers.get("x-endstop-ignored")) == (200, header)


def test_the_header_stays_small():
    response = Rig().chat(**{f"{n}{'é' * 500}": 1 for n in range(500)})
    assert 0 < len(response.headers["x-endstop-ignored"]) < 3000


def test_llama_cpps_names_are_honoured_unless_ours_are_given():
    rig = Rig()
    theirs = rig.request(response := rig.complete(n_predict=7, repeat_penalty=1.25))
    assert (theirs.max_tokens, theirs.sampling.repetition_penalty) == (7, 1.25)
    assert "x-endstop-ignored" not in response.headers
    assert rig.request(response := rig.chat(n_predict=7, max_tokens=9)).max_tokens == 9
    assert response.headers["x-endstop-ignored"] == "n_predict"
    for ask in (rig.chat, rig.complete):
        assert rig.request(ask(n_predict=-1)).max_tokens > 200
    assert refusal(rig.chat(n_predict="many"))["param"] == "n_predict"
