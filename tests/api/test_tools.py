import jsonschema
import pytest

from tests.api.caller import record, strict_json, user
from tests.gateway.wire import collected, events

PARAMETERS = record(city={"enum": ["Lisbon", "Oslo"]}, days={"enum": [1, 2]})
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
QUESTION = "What is the weather in Lisbon?"


@pytest.mark.parametrize("stream", [False, True])
def test_under_auto_a_call_that_the_model_opens_obeys_its_schema(caller, stream):
    # The model has just seen a call, and follows that lead.
    past = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo", "days": 1}'}}
    messages = [
        *user("What is the weather in Oslo?"),
        {"role": "assistant", "tool_calls": [past]},
        *user(QUESTION),
    ]
    fields = {"tools": TOOLS, "parallel_tool_calls": False, "stream": stream}
    choice = caller.choice("", messages=messages, **fields)
    [(name, arguments)] = choice["calls"]
    jsonschema.validate(strict_json(arguments), PARAMETERS)
    assert (name, choice["finish_reason"]) == ("weather", "tool_calls")


def test_a_call_that_is_cut_short_is_left_out_or_ends_its_stream_with_an_error(tiny):
    fields = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 20}
    [choice] = collected(tiny.chat(QUESTION, **fields))
    assert (choice["finish_reason"], choice.get("calls")) == ("length", None)
    assert events(tiny.chat(QUESTION, **fields, stream=True))[-1]["error"]["code"] == (
        "tool_call_cut_short"
    )


def test_a_response_streams_a_call_in_the_order_that_the_sdk_expects(client, model):
    tool = {"type": "function", **TOOLS[0]["function"]}
    request = {"model": model, "input": QUESTION, "temperature": 0, "tools": [tool]}
    with client.responses.stream(
        **request, tool_choice={"type": "function", "name": "weather"}
    ) as s:
        kinds = [event.type.removeprefix("response.") for event in s]
        [call] = s.get_final_response().output
    assert list(dict.fromkeys(kinds)) == [
        "created",
        "in_progress",
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
        "completed",
    ]
    jsonschema.validate(strict_json(call.arguments), PARAMETERS)
