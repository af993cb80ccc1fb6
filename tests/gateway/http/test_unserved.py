"""Requests that reach no route. The routes to try are read from the two SDKs' own source."""

import ast
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.gateway.rig import CHAT, Rig
from tests.gateway.wire import refusal

CALLS = {"_get_api_list": "get"} | {f"_{v}": v for v in ("get", "post", "put", "patch", "delete")}
PARAMETER = re.compile(r"\{\w+\}")


def routes_of(sdk):
    """Each (method, path) that a client calls, with {} for a parameter."""
    for source in Path(find_spec(sdk).origin).with_name("resources").rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in CALLS:
                path = node.args[0].args[0] if isinstance(node.args[0], ast.Call) else node.args[0]
                given = (each.value.value for each in node.keywords if each.arg == "method")
                if isinstance(path, ast.Constant):  # Any other is a URL from an earlier reply.
                    path = PARAMETER.sub("{}", path.value.partition("?")[0])
                    yield next(given, CALLS[node.func.attr]), path


@pytest.mark.parametrize(
    ("sdk", "base", "headers", "known"),
    [
        ("openai", "/v1", {}, "/v1/responses/{}/cancel"),
        ("anthropic", "", {"anthropic-version": "2023-06-01"}, "/v1/messages/batches"),
    ],
)
def test_every_other_route_of_an_sdk_is_a_404_that_says_so(sdk, base, headers, known):
    rig = Rig(store_responses=True)
    paths = rig.send("GET", "/openapi.json").json()["paths"]
    served = {(method, PARAMETER.sub("{}", path)) for path in paths for method in paths[path]}
    theirs = {(method, base + path) for method, path in routes_of(sdk)}
    assert ("post", known) in theirs and theirs & served
    # Earlier releases of Anthropic's SDK have /v1/complete.
    for method, template in (theirs | {("post", "/v1/complete")}) - served:
        reply = rig.send(method, path := template.replace("{}", "id_1"), headers=headers)
        expected = f"Endstop doesn't serve {method.upper()} {path}. /docs lists what it serves."
        assert (reply.status_code, reply.json()["error"]["message"]) == (404, expected)


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", "An OpenAI client's base URL ends in /v1."),
        ("/api/v1/responses", "An OpenAI client's base URL ends in /v1."),
        ("/v1/v1/messages", "take /v1 off its base URL"),
        ("/v1/v1/messages/count_tokens", "take /v1 off its base URL"),
        ("/messages", "Vercel's Anthropic provider ends in /v1,"),
        (f"{CHAT}/chat/completions", f"must end in /v1, and not in {CHAT}."),
    ],
)
def test_a_wrong_base_url_gets_a_hint(path, hint):
    reply = Rig().send("POST", path)
    assert reply.status_code == 404 and hint in reply.json()["error"]["message"]


def test_a_path_prefix_is_part_of_the_base_url():
    rig = Rig(root_path="/llm")
    assert "ends in /llm/v1." in refusal(rig.send("POST", "/llm/responses"), 404)["message"]
    assert "doesn't serve" in refusal(rig.send("POST", "/llm/v1/embeddings"), 404)["message"]


@pytest.mark.parametrize(
    ("path", "allowed"),
    [
        ("/v1/responses", "POST"),
        ("/v1/responses/resp_1", "GET, DELETE, HEAD"),
        ("/docs", "GET, HEAD"),
        ("/openapi.json", "GET, HEAD"),
    ],
)
def test_a_wrong_method_is_told_all_the_right_ones(path, allowed):
    reply = Rig().send("PUT", path)
    assert refusal(reply, 405)["message"] == f"{path} takes {allowed}, not PUT."
    assert reply.headers["allow"] == allowed
