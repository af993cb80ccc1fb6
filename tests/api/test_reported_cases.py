"""Model-written requests, shaped after public bug reports on other servers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from tests.api.caller import strict_json
from tests.conftest import SHARED
from tests.gateway.wire import collected, refusal


def read_cases(name):
    file = SHARED / "cases" / name
    return json.loads(file.read_bytes()) if file.exists() else []


CASES, MORE_CASES = read_cases("requests.json"), read_cases("more-requests.json")


def send(http, case):
    return http.post(case["path"], json=case["body"])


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
def more_responses(http):
    return send_together(http, MORE_CASES)


@pytest.mark.slow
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
