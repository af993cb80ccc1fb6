"""Namespaces, custom tools and hosted tools, under real grammars."""

import json
import re

import pytest
from openai.types.responses import Response

from tests.api.caller import record, user
from tests.gateway.puppet import Puppet
from tests.gateway.responses.test_responses import ask, named_events
from tests.gateway.tools.test_families import puppet
from tests.gateway.tools.test_tools import rig
from tests.gateway.wire import refusal
from tests.vocabularies import real_template

FIND = {"type": "function", "name": "find", "parameters": record(id={"type": "integer"})}
SPACES = [
    {"type": "namespace", "name": name, "description": f"Of {name}.", "tools": [FIND]}
    for name in ("ships", "ports")
]
SUMS = r"""
?start: sum   // one sum
sum: atom (("+" | "-") atom)* -> add
atom: NUMBER | "(" sum ")" | [SIGN] "pi"i
    | /"[^"]*"/
SIGN.2: "-"~1..2
%import common.NUMBER
%import common (WS_INLINE)
%ignore WS_INLINE
"""
LINES = 'start: "BEGIN" LF line+ "END" LF?\nline: "+" /(.*)/ LF\n%import common.LF'


def custom(syntax=None, definition=None):
    form = {"type": "grammar", "syntax": syntax, "definition": definition} if syntax else None
    return {"type": "custom", "name": "run", "format": form}


def respond(name, call, arguments, stream=False, **fields):
    server = puppet(name)
    server.say = server.encoder.syntax(None).write([(call, json.dumps(arguments))])
    server.masked = None
    response = ask(server, stream=stream, reasoning={"effort": "none"}, **fields)
    if server.masked:
        return None
    if not stream:
        return Response.model_validate(response.json()).output[-1]
    *events, last = named_events(response)
    item = Response.model_validate(last["response"]).output[-1]
    deltas = "".join(event["delta"] for event in events if event["type"].endswith(".delta"))
    assert deltas == (item.input if item.type == "custom_tool_call" else item.arguments)
    return item


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_in_a_namespace_names_it_and_can_be_sent_back(stream):
    item = respond("qwen2_5", "ports.find", {"id": 1}, stream, tools=SPACES)
    assert (item.namespace, item.name, item.arguments) == ("ports", "find", '{"id": 1}')
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "Brest"}
    ask(server := puppet("qwen2_5"), input=[*user("Hi"), item.model_dump(), result], tools=SPACES)
    assert (
        '<tool_call>\n{"name": "ports.find"' in server.prompt() and "Of ships." in server.prompt()
    )


def test_tool_choice_may_name_a_function_in_a_namespace():
    named = {"type": "function", "name": "find"}
    assert respond("qwen2_5", "ships.find", {"id": 1}, tools=SPACES[:1], tool_choice=named)
    ports = named | {"namespace": "ports"}
    assert not respond("qwen2_5", "ships.find", {"id": 1}, tools=SPACES, tool_choice=ports)
    assert (
        "ships.find" in refusal(ask(puppet("qwen2_5"), tools=SPACES, tool_choice=named))["message"]
    )


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4_v10"])
@pytest.mark.parametrize(
    ("tool", "valid", "invalid"),
    [
        (custom(), '12 "é"\n\\🦔', None),
        (custom("regex", r"(?i)go|stop \d+"), "STOP 12", "go on"),
        (custom("lark", LINES), 'BEGIN\n+say("a\\b")\n+\nEND\n', "BEGIN\nEND"),
        (custom("lark", SUMS), '1 + ((2.5e3 - --PI) + "a")', "1 + (2"),
    ],
    ids=["text", "regex", "lark", "recursive lark"],
)
def test_a_custom_tools_input_keeps_to_its_format(name, tool, valid, invalid):
    for stream in (False, True):
        item = respond(name, "run", {"input": valid}, stream, tools=[tool])
        assert (item.type, item.name, item.input) == ("custom_tool_call", "run", valid)
    assert not (invalid and respond(name, "run", {"input": invalid}, tools=[tool]))


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("start: missing", "no rule named missing"),
        ('start: ("a"', "line 1"),
        ('start: "a"\n%declare X', "line 2"),
        ("start: /(a/", "missing )"),
        ('start: "a" start', "unsatisfiable"),
    ],
)
def test_a_broken_lark_grammar_names_its_tool(grammar, cause):
    message = refusal(ask(puppet("qwen2_5"), tools=[custom("lark", grammar)]))["message"]
    assert "run" in message and cause in message


def test_what_this_server_cannot_do_is_left_out_and_named():
    server = Puppet(real_template("qwen2_5"), "Hi")
    searched = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search"}}
    response = ask(
        server,
        input=[*user("Hi"), searched],
        tools=[{"type": "web_search", "filters": {}}, FIND],
        reasoning={"effort": "high", "summary": "auto"},
        text={"verbosity": "low"},
        store=True,
    )
    ignored = "web_search, web_search_call, reasoning.summary, text.verbosity"
    assert (response.headers["x-endstop-ignored"], response.json()["store"]) == (ignored, False)
    assert "web_search" not in server.prompt() + str(response.json()["tools"])
    assert "no web search tool" in server.prompt()


@pytest.mark.parametrize(
    "tools",
    [
        [FIND, {"type": "file_search", "vector_store_ids": ["vs_1"]}],
        [FIND, {"type": "code_interpreter", "container": {"type": "auto"}}],
        [FIND, {"type": "mcp", "server_label": "wiki"}],
        [FIND, {"type": "shell", "environment": {"type": "container_auto"}}],
        *([FIND, {"type": kind}] for kind in ("computer", "image_generation", "clock", "new_one")),
        [{"type": "tool_search"}, {"type": "web_search_preview"}],
    ],
    ids=lambda tools: tools[1]["type"],
)
def test_a_tool_whose_results_the_model_would_make_up_is_refused_by_name(tools):
    error = refusal(ask(puppet("qwen2_5"), tools=tools))
    assert (error["param"], error["code"]) == ("tools[1]", "unsupported_parameter")
    assert tools[1]["type"] in error["message"]


def test_tools_behind_a_hosted_search_or_program_are_offered_directly():
    ways = [{"type": "tool_search"}, {"type": "programmatic_tool_calling"}]
    both = FIND | {"defer_loading": True, "allowed_callers": ["direct", "programmatic"]}
    assert respond("qwen2_5", "find", {"id": 1}, tools=[*ways, both]).name == "find"
    indirect = FIND | {"allowed_callers": ["programmatic"]}
    assert refusal(ask(puppet("qwen2_5"), tools=[indirect]))["param"] == "tools[0].allowed_callers"


def test_truncation_drops_the_oldest_exchanges_and_keeps_the_instructions():
    server = Puppet(real_template("qwen2_5"), "Hi", max_model_len=200)
    turns = [
        {"role": role, "content": f"Turn {n}."} for n in range(40) for role in ("user", "assistant")
    ]
    fields = {"input": turns[:-1], "instructions": "Be brief."}
    assert refusal(ask(server, **fields))["code"] == "context_length_exceeded"
    assert ask(server, **fields, truncation="auto").is_success
    assert all(text in server.prompt() for text in ("Be brief.", "Turn 37.", "Turn 39."))
    assert refusal(ask(server, input="word " * 300, truncation="auto"))


def test_truncation_drops_the_oldest_steps_of_an_agents_run_and_keeps_its_task():
    server = Puppet(real_template("qwen2_5"), "Hi", max_model_len=400)
    items = user("The task.")
    for n in range(40):
        items += [
            {"type": "function_call", "call_id": str(n), "name": "f", "arguments": f'{{"n": {n}}}'},
            {"type": "function_call_output", "call_id": str(n), "output": f"Result {n}."},
        ]
    assert ask(server, input=items, truncation="auto").is_success
    calls, results = (
        re.findall(rf"{start} (\d+)", server.prompt()) for start in ('"n":', "Result")
    )
    assert calls == results == [str(n) for n in range(40 - len(calls), 40)]
    assert 2 < len(calls) < 40 and "The task." in server.prompt()


@pytest.mark.parametrize(("count", "share"), [(9_999, 2**28), (41, 9000)], ids=["items", "bytes"])
@pytest.mark.slow
def test_a_stored_chain_under_truncation_goes_on_past_every_limit(count, share):
    server = rig("Hi", store_responses=True, stored_response_bytes=share)
    turns = [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(count)]
    last = ask(server, input=turns, truncation="auto").json()
    if count > 9_000:
        error = refusal(ask(server, input=user("a") * 2, previous_response_id=last["id"]))
        assert error["code"] == "context_length_exceeded" and "truncation" in error["message"]
    for n in range(1 if count > 9_000 else 50):
        fields = {"input": f"Turn {n}.", "instructions": "Rule", "truncation": "auto"}
        request = server.request(reply := ask(server, previous_response_id=last["id"], **fields))
        last = reply.json()
        assert last["store"]
    text = server.post("/detokenize", tokens=request.prompt).json()["prompt"]
    assert re.search(rf"(?s)Rule.*\[assistant\] Hi.*Turn {n}\.", text)
