"""/v1/responses with a scripted model. The OpenAI SDK's own types judge every shape."""

import json
from itertools import groupby

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.gateway.tools.test_tools import HISTORY, TOOLS, TWO_CALLS, rig
from tests.gateway.wire import refusal

PATH = "/v1/responses"
FUNCTIONS = [{"type": "function", "strict": True, **tool["function"]} for tool in TOOLS]
EVENT = TypeAdapter(ResponseStreamEvent)


def ask(server, **fields):
    return server.post(PATH, **{"input": "Hello"} | fields)


def named_events(response):
    found = []
    for block in response.text.replace(": keep-alive\n\n", "").strip().split("\n\n"):
        name, data = block.split("\n")
        found.append(event := json.loads(data.removeprefix("data: ")))
        assert name == f"event: {EVENT.validate_python(event).type}"
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    return found


def without_ids(items):
    return [{key: item[key] for key in item if not key.endswith("id")} for item in items]


def test_the_events_come_in_openai_s_order_and_add_up_to_the_whole_response():
    server = rig(f"Hm.</think>Wait.{TWO_CALLS}")
    fields = {"tools": FUNCTIONS, "top_logprobs": 1}
    found = named_events(ask(server, stream=True, **fields))
    part = ["content_part.added", "{}.delta", "{}.done", "content_part.done"]
    call = ["function_call_arguments.delta", "function_call_arguments.done"]
    items = [*([step.format(k) for step in part] for k in ("reasoning_text", "output_text"))]
    steps = [
        s for item in (*items, call, call) for s in ("output_item.added", *item, "output_item.done")
    ]
    kinds = [kind for kind, _ in groupby(e["type"].removeprefix("response.") for e in found)]
    assert kinds == ["created", "in_progress", *steps, "completed"]

    streamed, whole = found[-1]["response"], ask(server, **fields).json()
    assert Response.model_validate(whole).output_text == "Wait."
    assert without_ids(streamed["output"][2:]) == without_ids(whole["output"][2:])
    assert streamed["usage"] == whole["usage"]
    for index, text in enumerate(["Hm.", "Wait.", '{"n": 1}', "{}"]):
        about = [event for event in found if event.get("output_index") == index]
        assert "".join(event.get("delta", "") for event in about) == text
        assert about[-1]["item"] == streamed["output"][index]


def test_items_become_the_prompt_that_the_same_chat_would_have():
    server = rig()
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        {"type": "function_call", "call_id": "call_1", "name": "add", "arguments": '{"n":1}'},
        {"type": "function_call_output", "call_id": "call_1", "output": "seven"},
    ]
    shared = {"temperature": 0.5, "seed": 3, "stop": ["x"]}
    ours = server.request(
        ask(server, input=items, instructions="Be brief.", tools=FUNCTIONS, **shared)
    )
    messages = [{"role": "system", "content": "Be brief."}, *HISTORY]
    theirs = server.request(server.chat(messages=messages, tools=TOOLS, **shared))
    for field in ("prompt", "plan", "sampling", "stops"):
        assert getattr(ours, field) == getattr(theirs, field)


def test_a_response_s_own_output_can_be_sent_back_as_input():
    server = rig(f"Hm.</think>Wait.{TWO_CALLS}")
    output = ask(server, tools=FUNCTIONS).json()["output"]
    again = server.request(ask(server, input=[{"role": "user", "content": "Hello"}, *output]))
    text = server.post("/detokenize", tokens=again.prompt).json()["prompt"]
    assert (text.count("[assistant] Wait."), text.count("<tool_call>")) == (1, 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_document_is_cut_and_marked_incomplete_rather_than_closed(stream):
    server = rig('{"a', {"reason": "length"})
    text = {"format": {"type": "json_schema", "name": "x", "schema": {"maximum": 2**70}}}
    response = ask(server, text=text, max_output_tokens=3, stream=stream)
    request = server.request(response)
    assert (request.close, request.max_tokens) == (False, 3)
    whole = named_events(response)[-1]["response"] if stream else response.json()
    assert (whole["status"], whole["output"][0]["status"]) == ("incomplete", "incomplete")
    assert whole["incomplete_details"] == {"reason": "max_output_tokens"}
    assert whole["text"]["format"] == text["format"]


def test_a_cut_call_is_left_out_or_ends_its_stream_with_an_error():
    server = rig(TWO_CALLS[:46], {"reason": "length"})
    assert ask(server, tools=FUNCTIONS).json()["output"] == []
    *before, error, last = named_events(ask(server, tools=FUNCTIONS, stream=True))
    assert (error["type"], error["code"]) == ("error", "tool_call_cut_short")
    assert (last["type"], last["response"]["output"]) == ("response.failed", [])
    assert last["response"]["error"]["message"] == error["message"]
    assert not [event for event in before if event["type"].endswith(".done")]


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"background": True},
        {"conversation": {"id": "conv_1"}},
        {"prompt": {"id": "pmpt_1"}},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
        {"input": [{"id": "msg_1"}]},
    ],
)
def test_what_needs_stored_state_is_a_400_that_says_so(fields):
    error = refusal(ask(rig(), **fields))
    assert error["param"].startswith(next(iter(fields)))
    assert "stores nothing" in error["message"]


def test_fetching_a_response_says_that_none_is_stored():
    assert "stores nothing" in refusal(rig().send("GET", f"{PATH}/resp_1"))["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_output_tokens": 10**6}, "max_output_tokens"),
        ({"input": "long " * 5000}, "input"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id"),
        (
            {
                "input": [
                    {"role": "user", "content": [{"type": "input_video", "video_url": "data:,"}]}
                ]
            },
            "input",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tools": FUNCTIONS * 2}, "tools[2].name"),
        ({"tools": [{"type": "functoin", "name": "f"}]}, "tools[0]"),
        ({"tools": FUNCTIONS, "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"metadata": {"a": "b" * 513}}, "metadata"),
        ({"metadata": {"a" * 65: "b"}}, "metadata"),
        ({"metadata": dict.fromkeys("abcdefghijklmnopq", "")}, "metadata"),
        (
            {"input": [{"type": "shell_call", "call_id": "a", "action": {}}]},
            "input[0].action.commands",
        ),
        ({"reasoning": {"effort": "great"}}, "reasoning.effort"),
        ({"n": 2}, "n"),
    ],
)
def test_a_refusal_names_the_field_that_the_caller_sent(fields, param):
    assert refusal(ask(rig(), **fields))["param"] == param
