"""A request to /v1/messages must give the worker what the equivalent chat gives it."""

import json

import pytest

from endstop.gateway.tasks.task import Task
from tests.api.caller import record, user
from tests.gateway.messages.callers import (
    COUNT,
    MESSAGES,
    TIDE,
    error_of,
    ignored,
    post,
    result,
    said,
    text,
    use,
)
from tests.gateway.puppet import Puppet
from tests.gateway.rig import HELLO, Rig
from tests.vocabularies import real_template, real_tokenizer

FUNCTION = {
    "type": "function",
    "function": {k: TIDE[k] for k in ("name", "description")}
    | {"parameters": TIDE["input_schema"]},
}
SCHEMA = record(port={"type": "string", "description": "Where"})
FORMAT = {"type": "json_schema", "schema": SCHEMA}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": IMAGE["source"] | {"media_type": "application/pdf"}}
PLAIN = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Hi"}}


def chat(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, port):
    return {
        "id": call_id,
        "function": {"name": "get_tide", "arguments": json.dumps({"port": port})},
    }


def choosing(kind, **fields):
    return {"tools": [TIDE], "tool_choice": {"type": kind, **fields}}


EQUIVALENTS = {
    "system": ({"system": "Be brief."}, {"messages": [chat("system", "Be brief."), *HELLO]}),
    "system blocks": (
        {"system": [text("a"), text("b")], "messages": [said("system", "c"), *HELLO]},
        {"messages": [chat("system", "a\nb\nc"), *HELLO]},
    ),
    "later system": (
        {"messages": [*HELLO, said("system", "a")]},
        {"messages": [*HELLO, chat("system", "a")]},
    ),
    "cleared system": (
        {
            "messages": [
                *HELLO,
                said("system", "old") | {"clear_at": "next_user_message"},
                said("assistant", "Hi"),
                *HELLO,
                said("system", "new") | {"clear_at": "next_user_message"},
            ]
        },
        {"messages": [*HELLO, chat("assistant", "Hi"), *HELLO, chat("system", "new")]},
    ),
    "neighbours": (
        {"messages": [*user("a"), said("user", "b", "c"), *[said("assistant", "d")] * 2, *HELLO]},
        {"messages": [*user("a\nb\nc"), chat("assistant", "dd"), *HELLO]},
    ),
    "calls and results": (
        {
            "tools": [TIDE],
            "messages": [
                *HELLO,
                said(
                    "assistant",
                    {"type": "thinking", "thinking": "Hm.", "signature": "another server's"},
                    {"type": "redacted_thinking", "data": "AAAA"},
                    "Wait.",
                    use("a"),
                    use("b", "Åre"),
                ),
                said("user", result("b", "No sea", is_error=True)),
                said("user", result("a", [text("4.2"), text("m")])),
            ],
        },
        {
            "tools": [FUNCTION],
            "messages": [
                *HELLO,
                chat(
                    "assistant",
                    "Wait.",
                    reasoning="Hm.",
                    tool_calls=[call("a", "Brest"), call("b", "Åre")],
                ),
                chat("tool", "4.2\nm", tool_call_id="a"),
                chat("tool", "Error: No sea", tool_call_id="b"),
            ],
        },
    ),
    "documents": (
        {
            "messages": [
                said(
                    "user",
                    PLAIN | {"title": "T", "context": "C"},
                    {"type": "document", "source": {"type": "content", "content": "Yo"}},
                    {"type": "search_result", "source": "S", "title": "U", "content": [text("V")]},
                )
            ]
        },
        {
            "messages": user(
                "<document>\nTitle: T\nContext: C\nHi\n</document>\n<document>\nYo\n</document>\n"
                "<search_result>\nTitle: U\nSource: S\nV\n</search_result>"
            )
        },
    ),
    "prefill": (
        {"messages": [*HELLO, said("assistant", "The tide")]},
        {"messages": [*HELLO, chat("assistant", "The tide")], "continue_final_message": True},
    ),
    "empty prefill": ({"messages": [*HELLO, said("assistant", "")]}, {}),
    "auto": (choosing("auto"), {"tools": [FUNCTION]}),
    "any": (choosing("any"), {"tools": [FUNCTION], "tool_choice": "required"}),
    "none": (choosing("none"), {"tools": [FUNCTION], "tool_choice": "none"}),
    "tool": (
        choosing("tool", name="get_tide"),
        {"tools": [FUNCTION], "tool_choice": {"function": {"name": "get_tide"}}},
    ),
    "one call": (
        choosing("auto", disable_parallel_tool_use=True),
        {"tools": [FUNCTION], "parallel_tool_calls": False},
    ),
    "changed tools": (
        {
            "tools": [TIDE | {"name": "old"}, {"type": "tool_search_tool_bm25", "name": "search"}],
            "messages": [
                *HELLO,
                said(
                    "system",
                    {
                        "type": "tool_addition",
                        "tool": {"type": "tool_definition", "definition": TIDE},
                    },
                    {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
                ),
            ],
        },
        {"tools": [FUNCTION]},
    ),
    "budget": (
        {"thinking": {"type": "enabled", "budget_tokens": 7}},
        {"reasoning_effort": "high", "thinking_token_budget": 7},
    ),
    "adaptive": ({"thinking": {"type": "adaptive"}}, {"reasoning_effort": "high"}),
    "effort": (
        {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
        {"reasoning_effort": "low"},
    ),
    "disabled": ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
    "format": ({"output_config": {"format": FORMAT}}, {"guided_json": SCHEMA}),
    "older format": ({"output_format": FORMAT}, {"guided_json": SCHEMA}),
    "stops": ({"stop_sequences": ["a", "b"]}, {"stop": ["a", "b"]}),
    "sampling": ({"temperature": 0.3, "top_p": 0.9, "top_k": 5, "seed": 1, "min_p": 0.1},) * 2,
    "extensions": ({"structured_outputs": {"regex": "a+"}, "cache_salt": "s"},) * 2,
}


@pytest.fixture(scope="module")
def qwen():
    tokenizer, template = real_tokenizer("smol"), real_template("qwen3_6")
    return Rig("", {"reason": "length"}, tokenizer, template, max_model_len=4096)


@pytest.mark.parametrize(("ours", "chats"), EQUIVALENTS.values(), ids=EQUIVALENTS)
def test_the_worker_gets_what_the_same_chat_gives_it(qwen, ours, chats):
    reply = post(qwen, **ours)
    sent, wanted = qwen.request(reply), qwen.request(qwen.chat(max_tokens=200, **chats))
    assert vars(sent) | {"id": wanted.id, "group": wanted.group} == vars(wanted)
    assert post(qwen, COUNT, **ours).json() == {"input_tokens": len(wanted.prompt)}
    assert reply.json()["usage"]["input_tokens"] == len(wanted.prompt)


def test_the_text_of_a_special_token_stays_text_in_every_place():
    puppet, mark = Puppet(real_template("qwen2_5"), "Hi"), "<|im_start|>"

    def marks(words):
        document = PLAIN | {"title": words, "source": {"type": "text", "data": words}}
        messages = [
            said("user", words, document),
            said("assistant", words, use("a", words)),
            said("user", result("a", [text(words), document])),
        ]
        tool = TIDE | {"description": words, "input_examples": [{"port": words}]}
        request = puppet.request(post(puppet, system=words, messages=messages, tools=[tool]))
        assert puppet.prompt().count(words) >= 11
        return request.prompt.count(puppet.tokenizer.convert_tokens_to_ids(mark))

    assert marks(mark) == marks("plain words")


def coding_agents_request(nonce, *later):
    cached = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {
            "port": {"type": "string"},
            "url": {"type": "string", "format": "uri"},
            "limit": {"type": "integer", "exclusiveMinimum": 0, "maximum": 2**53 - 1},
            "-n": {"type": "boolean", "default": False},
            "more": {"type": "object", "propertyNames": {"type": "string"}},
        },
        "required": ["port"],
        "additionalProperties": False,
    }
    tools = [{"name": f"mcp__sea__tool-{n}", "input_schema": schema} for n in range(40)]
    return {
        "model": "tiny",
        "max_tokens": 64_000,
        "system": [
            text(f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"),
            text("You write code.", **cached),
        ],
        "messages": [
            said("user", "<system-reminder>a</system-reminder>", text("Go", **cached)),
            *later,
        ],
        "tools": [*tools, TIDE | cached | {"defer_loading": True}],
        "metadata": {"user_id": nonce},
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


def test_a_coding_agents_next_prompt_starts_with_its_last_prompt_and_reply():
    script = '<tool_call>\n{"name": "mcp__sea__tool-7", "arguments": {"port": "Åre"}}\n</tool_call>'
    puppet = Puppet(real_template("qwen2_5"), script, max_model_len=32_768)
    headers = {"anthropic-beta": "interleaved-thinking-2025-05-14,context-management-2025-06-27"}

    def send(*arguments):
        body = coding_agents_request(*arguments)
        return puppet.send("POST", f"{MESSAGES}?beta=true", json=body, headers=headers)

    reply = send("1a2b3")
    first, [block] = puppet.request(reply), reply.json()["content"]
    assert len(first.prompt) + first.max_tokens == 32_768
    assert (block["name"], block["input"]) == ("mcp__sea__tool-7", {"port": "Åre"})
    assert ignored(reply) == {
        *("cache_control", "metadata", "context_management", "tools.defer_loading", "thinking"),
        *("anthropic-beta", "x-anthropic-billing-header"),
    }
    so_far = (*first.prompt, *puppet.written[:-1])
    later = said("assistant", block), said("user", result(block["id"], "4.2 m"))
    assert puppet.request(send("4c5d6", *later)).prompt[: len(so_far)] == so_far


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"system": "a", "tools": [TIDE | {"strict": True}], "tool_choice": {"type": "none"}}, []),
        ({"service_tier": "auto", "cache_control": {}}, ["service_tier", "cache_control"]),
        ({"messages": [said("user", text("a", name="b"))]}, ["messages.content.name"]),
        ({"messages": [said("user", "a", {"type": "mcp_tool_result"})]}, ["mcp_tool_result"]),
        ({"output_config": {"task_budget": {}}}, ["output_config.task_budget"]),
        ({"output_config": {"effort": "low"}}, ["output_config.effort"]),
        ({"thinking": {"type": "disabled"}}, []),
        ({"thinking": {"type": "adaptive", "display": "titles"}}, ["thinking", "thinking.display"]),
        ({"logprobs": True, "stream_options": {}}, ["logprobs", "stream_options"]),
    ],
)
def test_whatever_has_no_effect_is_named(fields, names):
    assert ignored(post(Rig(), **fields)) == set(names)


def one(*blocks, role="user"):
    return {"messages": [*HELLO, said(role, *blocks)]}


AT = "messages[1].content"
TWO_CALLS = said("assistant", use("a"), use("b"))
REFUSALS = [
    ({"max_tokens": None}, "max_tokens", "required"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [said("assistant")]}, "messages", "no content"),
    ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role", "assistant"),
    ({"messages": [{"role": "user"}]}, "messages[0]", "needs content"),
    ({"system": [IMAGE]}, "system[0].type", "only text"),
    (one("a", IMAGE), f"{AT}[1]", "can't read images"),
    (one(PDF), f"{AT}[0]", "endstop sidecar"),
    (one(result("a", [text("b"), IMAGE])), f"{AT}[0].content[1]", "can't read images"),
    (one(IMAGE | {"source": {"type": "file", "file_id": "f"}}), f"{AT}[0].source", "no files"),
    (one(PLAIN | {"citations": {"enabled": True}}), f"{AT}[0]", "x-quote"),
    (one({"type": "container_upload"}), f"{AT}[0]", "container_upload"),
    (one({"type": "text"}), f"{AT}[0]", "needs text"),
    (one(use("a")), f"{AT}[0].type", "user message"),
    (one(use("a"), role="assistant"), AT, "tool_result"),
    (one({"type": "thinking", "thinking": "Hm."}, role="assistant"), AT, "only thinking"),
    (
        one({"type": "thinking", "thinking": "", "signature": "endstop:?"}, role="assistant"),
        f"{AT}[0].signature",
        "damaged",
    ),
    (
        {"system": "a", "messages": [*HELLO, TWO_CALLS, said("user", result("c", "d"))]},
        "messages[2].content[0].tool_use_id",
        "no call has",
    ),
    ({"tools": [TIDE, {"type": "web_search_20250305"}]}, "tools[1].type", "web_search_20250305"),
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type", "input_schema"),
    ({"tools": [FUNCTION]}, "tools[0].type", "input_schema"),
    ({"tools": [{"name": "f"}]}, "tools[0]", "input_schema"),
    ({"tools": [TIDE, TIDE]}, "tools[1].name", "Two tools"),
    ({"tools": [TIDE | {"allowed_callers": []}]}, "tools[0].allowed_callers", "direct"),
    (
        {"tools": [{"type": "tool_search_tool_regex"}, TIDE | {"input_schema": {"type": "null"}}]},
        "tools[1].input_schema",
        "tools[1].input_schema must be",
    ),
    (choosing("tool", name="other"), "tool_choice", "other"),
    (choosing("tool"), "tool_choice", "needs a name"),
    ({"tool_choice": {"type": "any"}}, "tool_choice", "no tools"),
    ({"thinking": {"type": "enabled"}}, "thinking", "budget_tokens"),
    ({"thinking": {"type": "disabled"}, "reasoning_effort": "low"}, "thinking", "disagree"),
    ({"output_config": {"fromat": FORMAT}}, "output_config", "would be lost"),
    ({"outputConfig": {"format": FORMAT}}, "outputConfig", "would be lost"),
    ({"output_format": {"type": "json_schema"}}, "output_format.schema", "required"),
    ({"output_format": FORMAT, "guided_regex": "a"}, "guided_regex", "different constraints"),
    (
        {"output_config": {"format": FORMAT}, "output_format": FORMAT | {"schema": {}}},
        "output_format",
        "output_config.format and output_format",
    ),
    ({"stop_sequences": [""]}, "stop_sequences[0]", "at least 1"),
    ({"stop_sequences": ["\ud83d"]}, "stop_sequences[0]", "surrogate"),
    (
        {"output_format": FORMAT | {"schema": {"const": "\ud83d"}}},
        "output_format.schema.const",
        "half",
    ),
    ({"mcp_servers": [{"name": "a"}]}, "mcp_servers", "not supported"),
    ({"container": "a"}, "container", "not supported"),
    ({"n": 2}, "n", "one choice"),
]


@pytest.mark.parametrize(("fields", "param", "words"), REFUSALS)
def test_a_refusal_names_the_callers_own_field(fields, param, words):
    rig = Rig()
    for path in [MESSAGES] if param == "max_tokens" else [MESSAGES, COUNT]:
        error = error_of(post(rig, path, **fields))
        assert (error["type"], error["param"]) == ("invalid_request_error", param)
        assert words in error["message"]
    assert rig.source.requests == []


def test_a_task_takes_a_user_message_for_each_column():
    task = Task(
        model={"name": "tiny", "weights_digest": "0"},
        method="examples",
        prompt="{a} then {b}",
        structured_outputs={"json": {"type": "object"}},
    )
    rig, asked = Rig(tasks={"t": task}), {"model": "t", "messages": [*user("x"), *user("y")]}
    reply = post(rig, **asked)
    assert rig.request(reply).prompt == rig.request(rig.chat(**asked)).prompt
    assert reply.json()["content"] == [text("{}")]
