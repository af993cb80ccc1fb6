"""Replies from real grammars and decoding, as Anthropic's SDK reads them."""

import json
from itertools import groupby

import anthropic
import pytest
from pydantic import BaseModel

from tests.api.caller import record
from tests.gateway.messages.callers import (
    TIDE,
    error_of,
    events,
    post,
    result,
    said,
    sdk,
    text,
    use,
)
from tests.gateway.puppet import Puppet
from tests.gateway.rig import CONTEXT, HELLO, Rig
from tests.vocabularies import real_template

ASKED = {"model": "tiny", "max_tokens": 200, "messages": HELLO}
THOUGHT = "<think>\nI need it.\n</think>\n\n"


def calling(*ports):
    calls = (json.dumps({"name": "get_tide", "arguments": {"port": port}}) for port in ports)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def formatted(schema):
    return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}


@pytest.fixture(scope="module")
def qwen():
    return Puppet(real_template("qwen3"))


def both_ways(rig, say, **fields):
    """The whole reply, without its ids. The SDK must build the same message from a stream."""
    rig.say, client, replies = say, sdk(rig), []
    with client.messages.stream(**ASKED | fields) as stream:
        streamed = stream.get_final_message()
    for message in (client.messages.create(**ASKED | fields), streamed):
        replies.append(reply := message.model_dump(exclude_none=True))
        assert reply.pop("id").startswith("msg_")
        for block in reply["content"]:
            assert block["type"] != "tool_use" or block.pop("id")
    assert replies[0] == replies[1]
    return replies[0]


def test_thinking_text_and_calls_are_blocks_in_that_order(qwen):
    reply = both_ways(qwen, f"{THOUGHT}Let me look.\n{calling('Brest', 'Åre')}", tools=[TIDE])
    thought, words, *calls = reply["content"]
    assert (thought["thinking"].strip(), bool(thought["signature"])) == ("I need it.", True)
    assert words == text("Let me look.")
    assert [(call["name"], call["input"]["port"]) for call in calls] == [
        ("get_tide", "Brest"),
        ("get_tide", "Åre"),
    ]
    assert (reply["stop_reason"], reply["usage"]["output_tokens"]) == (
        "tool_use",
        len(qwen.written),
    )
    assert 0 < reply["usage"]["output_tokens_details"]["thinking_tokens"] < len(qwen.written)

    stream = events(post(qwen, tools=[TIDE], stream=True))
    steps = ((e.get("delta", {}).get("type", e["type"]), e.get("index")) for e in stream)
    inside = [("thinking_delta", "signature_delta"), ("text_delta",), *[("input_json_delta",)] * 2]
    blocks = [("content_block_start", *deltas, "content_block_stop") for deltas in inside]
    assert [step for step, _ in groupby(steps)] == [
        ("message_start", None),
        *((name, index) for index, names in enumerate(blocks) for name in names),
        ("message_delta", None),
        ("message_stop", None),
    ]


@pytest.mark.parametrize(
    ("fields", "words", "reason", "sequence"),
    [
        ({}, "one two three", "end_turn", None),
        ({"stop_sequences": ["four", "two"]}, "one ", "stop_sequence", "two"),
        ({"max_tokens": 2}, "one two", "max_tokens", None),
    ],
)
def test_a_reply_says_why_it_stopped(qwen, fields, words, reason, sequence):
    reply = both_ways(qwen, "one two three", thinking={"type": "disabled"}, **fields)
    assert reply["content"] == [text(words)]
    assert (reply["stop_reason"], reply.get("stop_sequence")) == (reason, sequence)


def test_a_stop_string_of_the_models_own_is_no_stop_sequence():
    reply = post(Rig("a", {"stop_reason": "END"}, stop_strings=("END",))).json()
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("end_turn", None)


def test_a_budget_is_lowered_to_the_rest_of_the_context():
    rig = Rig("a", {"reason": "length"}, default_max_tokens=4)
    request = rig.request(reply := post(rig, max_tokens=32_000))
    assert len(request.prompt) + request.max_tokens == CONTEXT
    assert reply.json()["stop_reason"] == "model_context_window_exceeded"
    assert post(rig, max_tokens=request.max_tokens).json()["stop_reason"] == "max_tokens"
    # The prompt would have to be cut to nothing to leave this much room.
    assert (
        error_of(post(rig, max_tokens=32_000, truncate_prompt_tokens=-1))["param"] == "max_tokens"
    )


def test_input_tokens_leave_out_the_cached_ones():
    rig = Rig("Hi", {"cached_tokens": 5})
    usage = both_ways(rig, "Hi")["usage"]
    assert (usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]) == (5, 0)
    assert usage["input_tokens"] == len(rig.source.requests[-1].prompt) - 5


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_that_is_sent_back_reaches_the_next_prompt(qwen, display):
    fields = {"tools": [TIDE], "thinking": {"type": "adaptive", "display": display}}
    thought, call = both_ways(qwen, THOUGHT + calling("Brest"), **fields)["content"]
    assert bool(thought["thinking"]) == (display == "summarized")
    so_far = (*qwen.requests[-1].prompt, *qwen.written[:-1])
    later = said("assistant", thought, call | {"id": "a"}), said("user", result("a", "4.2 m"))
    request = qwen.request(post(qwen, messages=[*HELLO, *later], **fields))
    assert request.prompt[: len(so_far)] == so_far


def test_the_sdks_tool_runner_goes_on_without_the_thread_that_it_asks_for(qwen):
    @anthropic.beta_tool
    def get_tide(port: str) -> str:
        return f"4.2 m at {port}"

    qwen.say = lambda prompt: "It is 4.2 m." if "4.2 m at Brest" in prompt else calling("Brest")
    runner = sdk(qwen).beta.messages.tool_runner(**ASKED, tools=[get_tide], max_iterations=2)
    assert runner.until_done().content[-1].text == "It is 4.2 m."


class Tide(BaseModel):
    port: str
    metres: float


def test_the_sdk_parses_a_document_and_raises_if_it_is_cut_off():
    rig = Puppet(real_template("qwen2_5"), '{"port": "Brest", "metres": 4.2}', on_length="close")
    client = sdk(rig)
    for messages in (client.messages, client.beta.messages):
        assert messages.parse(**ASKED, output_format=Tide).parsed_output.metres == 4.2
    rig.say = json.dumps({"port": "Brest " * 40})
    with pytest.raises(ValueError, match="Invalid JSON"):
        client.messages.parse(**ASKED | {"max_tokens": 30}, output_format=Tide)


def test_a_schema_covers_the_document_that_a_prefill_began(qwen):
    begun, rest = '{"port": "Br', 'est", "metres": 4.2}'
    fields = {"messages": [*HELLO, said("assistant", begun)], **formatted(Tide.model_json_schema())}
    assert both_ways(qwen, rest, **fields)["content"] == [text(rest)]
    assert qwen.prompt().endswith(begun)
    fields["messages"][-1] = said("assistant", '{"metres": "')
    assert error_of(post(qwen, **fields))["param"] == "messages[1].content"


def test_a_call_that_is_cut_short_is_never_passed_off_as_whole(qwen):
    qwen.say = calling("Brest", "Brest " * 100)
    fields = {"tools": [TIDE], "max_tokens": 70, "thinking": {"type": "disabled"}}
    whole = sdk(qwen).messages.create(**ASKED | fields)
    assert ([block.input for block in whole.content], whole.stop_reason) == (
        [{"port": "Brest"}],
        "max_tokens",
    )
    *before, last = events(post(qwen, stream=True, **fields))
    assert last["error"]["code"] == "tool_call_cut_short"
    assert [each["index"] for each in before if each["type"] == "content_block_stop"] == [0]
    assert before[-1]["index"] == 1
    with (
        pytest.raises(anthropic.APIStatusError, match="cut short"),
        sdk(qwen).messages.stream(**ASKED | fields) as stream,
    ):
        stream.until_done()


def test_a_calls_numbers_keep_every_digit(qwen):
    arguments = '{"b": 0.12345678901234567890123, "c": 123456789012345678901234567890}'
    qwen.say = f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>'
    tool = {"name": "f", "input_schema": {"type": "object"}}
    assert arguments in post(qwen, tools=[tool], thinking={"type": "disabled"}).text


@pytest.mark.parametrize("stream", [False, True])
def test_a_document_that_fails_the_final_check_is_an_error_about_the_callers_field(stream):
    reply = post(Rig("12"), stream=stream, **formatted({"maximum": 5}))
    error = events(reply)[-1]["error"] if stream else error_of(reply, 422)
    assert (error["code"], error["param"]) == ("schema_unsatisfied", "output_config.format")


@pytest.mark.parametrize("stream", [False, True])
def test_a_quote_is_at_its_span_in_the_callers_own_block(stream):
    document = {
        "type": "document",
        "title": "Tides",
        "source": {"type": "text", "data": "At Brest"},
    }
    messages = [
        said("user", "First.", document),
        said("user", "Ask Ada."),
        said("assistant", use("a")),
        said("user", result("a", "No sea", is_error=True), "In May."),
    ]
    quotes = {"a": "Brest", "b": "Ada", "c": "sea", "d": "May", "e": "Tides"}
    schema = record(**{name: {"type": "string", "x-quote": True} for name in quotes})
    rig = Puppet(real_template("qwen2_5"), json.dumps(quotes))
    fields = {"system": "Quote.", "structured_outputs": {"field_report": True}, "stream": stream}
    reply = post(rig, messages=messages, **fields, **formatted(schema))
    reports = (events(reply)[-2]["delta"] if stream else reply.json())["fields"]
    assert [(each["message"], each["path"], each["span"]) for each in reports] == [
        (0, "content[1].source.data", [3, 8]),
        (1, "content[0].text", [4, 7]),
        (3, "content[0].content[0].text", [3, 6]),
        (3, "content[1].text", [3, 6]),
        (0, "content[1].title", [0, 5]),
    ]
