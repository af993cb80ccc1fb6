"""Model-written requests, shaped after public bug reports on other servers.

An ordinary clone lacks them. Each of their kinds also has a test with inputs of our own.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.caller import strict_json
from tests.conftest import SHARED
from tests.gateway.wire import collected, refusal


def read_cases(name):
    file = SHARED / "cases" / name
    return json.loads(file.read_bytes()) if file.exists() else []


CASES, MORE_CASES = read_cases("requests.json"), read_cases("more-requests.json")
THIRD_CASES = [case for case in read_cases("third-requests.json") if case["expect"] != "rows"]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CASES, reason="the cases are absent from ../shared"),
]


def send(http, case):
    body = case["body"]
    # The first two files expect a document that outruns its budget to be closed.
    if case not in THIRD_CASES and "tools" not in body:
        options = body.get("structured_outputs", {}) | {"on_length": "close"}
        body = body | {"structured_outputs": options}
    # SmolLM2 lists the alphabet here, until `maxItems`. A greedy reply isn't redrawn to avoid that.
    if case["id"] == "unique-items-tool":
        body = body | {"max_tokens": 260}
    # ASCII, since one body has half an emoji.
    headers = {"content-type": "application/json"}
    return http.post(case["path"], content=json.dumps(body), headers=headers)


def send_together(http, cases=CASES):
    """Each case's response, by its id. A batch costs far less than its requests one by one."""
    with ThreadPoolExecutor(len(cases)) as pool:
        sent = {case["id"]: pool.submit(send, http, case) for case in cases}
    return {name: future.result() for name, future in sent.items()}


@pytest.fixture(scope="module")
def responses(http):
    return send_together(http)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_reported_case_gives_its_expected_result(responses, case):
    check_case(case, responses[case["id"]])


@pytest.fixture(scope="module")
def more_responses(http, tiny):
    """One prompt has thousands of tokens of tools, and any call that its grammar allows will do."""
    long = [case for case in MORE_CASES if case["id"] == "tools-130"]
    others = [case for case in MORE_CASES if case not in long]
    return send_together(http, others) | send_together(tiny.http, long)


@pytest.mark.parametrize("case", MORE_CASES, ids=lambda case: case["id"])
def test_a_further_case_gives_its_right_result(more_responses, case):
    response = more_responses[case["id"]]
    if case["expect"] != "valid":
        check_case(case, response)
        return
    [choice] = collected(response)
    assert choice["finish_reason"] == case.get("finish", choice["finish_reason"])
    assert choice["finish_reason"] == "stop" or choice["closed_early"]
    assert re.fullmatch(case.get("matches", "(?s).+"), choice["text"])
    if "equals" in case:
        assert strict_json(choice["text"]) == case["equals"]


@pytest.fixture(scope="module")
def third_responses(http):
    return send_together(http, THIRD_CASES)


@pytest.mark.parametrize("case", THIRD_CASES, ids=lambda case: case["id"])
def test_a_case_about_right_values_is_answered_rightly(third_responses, case):
    """None of these may be refused, though some cases would allow it."""
    response, body = third_responses[case["id"]], case["body"]
    assert response.status_code == 200, response.text
    if case["expect"] == "writable":
        report = response.json()
        warned = case.get("or_warning") in [each["pointer"] for each in report["warnings"]]
        assert warned or [each["writable"] for each in report["examples"]] == case["writable"]
    elif case["expect"] == "ok":
        if "last" in case:
            check_events(response, case["last"])
    else:
        if "equals" not in case:
            check_case(case, response)
        [choice] = collected(response)
        assert re.fullmatch(case.get("matches", "(?s).*"), choice["text"])
        assert "equals" not in case or strict_json(choice["text"]) == case["equals"]
    if "spans" in case:
        fields = response.json()["choices"][0]["fields"]
        assert {each["pointer"]: each["span"] for each in fields} == case["spans"]
    if body.get("stream") and "messages" in body:
        lines = [line.removeprefix("data: ") for line in response.iter_lines() if line]
        chunks = [json.loads(line)["choices"][0] for line in lines[:-1]]
        scored = [token for each in chunks for token in (each["logprobs"] or {}).get("content", ())]
        joined = bytes(byte for token in scored for byte in token["bytes"])
        assert not body.get("logprobs") or joined.decode() == choice["text"]


def check_events(response, last):
    data = [line.removeprefix("data: ") for line in response.iter_lines() if line[:5] == "data:"]
    events = list(map(TypeAdapter(ResponseStreamEvent).validate_json, data))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == last


def check_case(case, response):
    body, expect = case["body"], case["expect"]
    if expect == "400":
        assert refusal(response)["param"]
    elif expect == "valid_or_400" and response.status_code in (400, 422):
        assert refusal(response, response.status_code)["param"]
    elif case["path"] == "/v1/responses":
        [call], [[tool]] = response.json()["output"], (each["tools"] for each in body["tools"])
        assert call["name"] == tool["name"]
        jsonschema.validate(strict_json(call["arguments"]), tool["parameters"])
    elif expect == "tool_call":
        [choice] = collected(response)
        [(name, arguments)] = choice["calls"]
        schemas = {
            tool["function"]["name"]: tool["function"]["parameters"] for tool in body["tools"]
        }
        jsonschema.validate(strict_json(arguments), schemas[name])
        assert choice["finish_reason"] == "tool_calls"
    else:
        choices = collected(response)
        assert len(choices) == body.get("n", 1)
        for choice in choices:
            if "response_format" in body:
                schema = case.get("schema") or body["response_format"]["json_schema"]["schema"]
                jsonschema.validate(strict_json(choice["text"]), schema)
            else:
                assert choice["text"] in body["structured_outputs"]["choice"]
