"""`Pipeline.measure_chat`, against the usage of the same chat."""

import asyncio

import pytest

from endstop.contract.errors import BadRequest
from endstop.gateway.prepare import long_texts
from endstop.gateway.protocol.request_bodies import ChatBody
from endstop.gateway.tasks.task import Task
from tests.api.caller import record, user
from tests.gateway.rig import HELLO, Rig
from tests.gateway.wire import refusal

SCHEMA = record(day={"type": ["string", "null"], "format": "date", "description": "When it is"})
JSON = {"structured_outputs": {"json": SCHEMA}}
TASK = Task(
    model={"name": "tiny", "weights_digest": "0"},
    method="examples",
    prompt="Read this: {text}",
    **JSON,
)
CHATS = [
    {},
    JSON,
    {"structured_outputs": {"json": SCHEMA, "show_schema": True}},
    {"tools": [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}]},
    {"model": "task"},
    {
        "messages": [*HELLO, {"role": "assistant", "content": "Well"}],
        "continue_final_message": True,
    },
    {"chat_template_kwargs": {"mood": " in a good mood"}},
    {"truncate_prompt_tokens": 5},
    {"messages": user("word " * 9000), "truncate_prompt_tokens": -1, "max_tokens": 10},
]


def count(rig, **fields):
    body = ChatBody.model_validate({"messages": HELLO} | fields)
    return asyncio.run(rig.pipeline.measure_chat(body)).tokens


def used(rig, **fields):
    return len(rig.request(rig.chat(**fields)).prompt)


def test_a_count_is_the_prompt_of_the_same_chat_and_nothing_is_compiled_or_generated():
    rig = Rig('{"day":null}', tasks={"task": TASK}, max_model_len=4096)
    rig.grammars.refusal = AssertionError("A count compiled its grammar.")
    counts = [count(rig, **fields) for fields in CHATS]
    assert not rig.source.requests
    rig.grammars.refusal = None
    assert counts == [rig.chat(**fields).json()["usage"]["prompt_tokens"] for fields in CHATS]
    assert len(set(counts)) == len(CHATS)


def test_notes_that_would_overflow_the_context_are_not_counted():
    bare = count(Rig())
    rig = Rig('{"day":null}', max_model_len=bare + 5)
    assert count(rig, **JSON) == used(rig, **JSON) == bare < count(Rig(), **JSON)


def test_a_prompt_that_is_longer_than_the_context_is_counted_up_to_a_limit(monkeypatch):
    chat = {"messages": user("word " * 30_000)}
    assert refusal(Rig().chat(**chat))["code"] == "context_length_exceeded"
    assert count(Rig(), **chat) == used(Rig(max_model_len=10**6), **chat)
    monkeypatch.setattr(long_texts, "MAX_TOKENS", 1000)
    with pytest.raises(BadRequest, match="over 1000 tokens"):
        count(Rig(), **chat)


def test_a_count_leaves_the_seeds_of_later_requests_as_they_were():
    counted, plain = Rig(seed=1), Rig(seed=1)
    count(counted)
    [seed] = {rig.request(rig.chat()).sampling.seed for rig in (counted, plain)}
    assert seed is not None
