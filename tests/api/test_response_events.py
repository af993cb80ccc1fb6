"""/v1/responses takes what OpenAI's takes, and its events fit the SDK's own types."""

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.api.caller import record, strict_json

EVENT = TypeAdapter(ResponseStreamEvent)
SCHEMA = record(floor={"const": 3})
LIFT = {"type": "function", "name": "lift", "parameters": SCHEMA}


def typed_events(response):
    assert response.status_code == 200, response.text
    data = [line.removeprefix("data: ") for line in response.iter_lines() if line[:5] == "data:"]
    events = list(map(EVENT.validate_json, data))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def stream(tiny, **fields):
    """Return the joined deltas, and the last event."""
    body = {"input": "Go.", "stream": True, "temperature": 0, "max_output_tokens": 80} | fields
    events = typed_events(tiny.http.post("/v1/responses", json=body))
    return "".join(event.delta for event in events if event.type.endswith(".delta")), events[-1]


def test_a_document_is_streamed_and_completed(tiny):
    text, last = stream(
        tiny, text={"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}
    )
    assert (strict_json(text), last.type) == ({"floor": 3}, "response.completed")
    assert last.response.output_text == text


@pytest.mark.parametrize("namespace", [None, "hotel"])
def test_a_call_is_streamed_and_completed(tiny, namespace):
    group = {"type": "namespace", "name": namespace, "description": "Rooms.", "tools": [LIFT]}
    tools = [group if namespace else LIFT]
    text, last = stream(tiny, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert (strict_json(text), last.type) == ({"floor": 3}, "response.completed")
    [call] = last.response.output
    assert (call.namespace, call.name, call.arguments) == (namespace, "lift", text)


def test_a_reply_that_is_cut_off_is_incomplete_and_keeps_its_logprobs(tiny):
    logprobs = {"include": ["message.output_text.logprobs"], "top_logprobs": 3}
    text, last = stream(tiny, max_output_tokens=18, logit_bias=tiny.favouring("z"), **logprobs)
    assert (text, last.type) == ("z" * 18, "response.incomplete")
    [part] = last.response.output[0].content
    assert [(each.token, len(each.top_logprobs)) for each in part.logprobs] == [("z", 3)] * 18


def test_items_with_no_id_or_status_give_the_prompt_that_the_same_chat_does(tiny):
    items = [
        {"role": "user", "content": "Up, please."},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Which floor?"}]},
        {"role": "user", "content": [{"type": "input_text", "text": "Third."}]},
        {"type": "reasoning", "summary": [], "encrypted_content": None},
        {"type": "function_call", "call_id": "a1", "name": "lift", "arguments": "{}"},
        {
            "type": "function_call_output",
            "call_id": "a1",
            "output": [{"type": "input_text", "text": "Arrived."}],
        },
    ]
    call = {"id": "a1", "type": "function", "function": {"name": "lift", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Up, please."},
        {"role": "assistant", "content": "Which floor?"},
        {"role": "user", "content": "Third."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a1", "content": "Arrived."},
    ]
    include = ["reasoning.encrypted_content"]
    text, last = stream(tiny, input=items, include=include, max_output_tokens=16)
    chat = tiny.chat("", messages=messages, max_tokens=16).json()
    assert text == chat["choices"][0]["message"]["content"]
    assert last.response.usage.input_tokens == chat["usage"]["prompt_tokens"]
