"""Conversations that agents send, which real templates refuse or would silently cut."""

import pytest

from tests.api.caller import user
from tests.gateway.puppet import Puppet
from tests.gateway.tools.test_families import (
    ASKING,
    ONE_OF_EACH,
    RESULT,
    TOOLS,
    puppet,
    rendered,
    turn,
)
from tests.vocabularies import real_template

TEMPLATES = [*ONE_OF_EACH, "gemma3", "phi4_mini", "qwen3_5_think", "deepseek_r1_distill", "smollm2"]
every_template = pytest.mark.parametrize("name", TEMPLATES)


def ids(server, messages, **fields):
    response = server.post("/tokenize", **{"messages": messages, "tools": TOOLS} | fields)
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


def prompt(name, messages, **fields):
    return puppet(name).tokenizer.decode(ids(puppet(name), messages, **fields))


@every_template
def test_every_part_of_an_agents_conversation_is_shown_in_its_order(name):
    calls = turn(("edit", {"path": "one.py"}), ("edit", {"path": "two.py"}), as_text=True)
    messages = [
        {"role": "system", "content": "Rule A."},
        {"role": "developer", "content": "Rule B."},
        *user("Context."),
        *ASKING,
        calls,
        RESULT | {"content": "First."},
        RESULT | {"content": "Second.", "tool_call_id": "call00001"},
        *user("Now stop."),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I can't."}]},
        {"role": "developer", "content": "Rule C."},
        *user("Why?"),
    ]
    text = prompt(name, messages)
    parts = ["Rule A.", "Rule B.", "Context.", "one.py", "First.", "Second.", "Now stop.", "can't"]
    places = [text.index(part) for part in [*parts, "Why?"]]
    assert places == sorted(places)
    assert text.index("two.py") < text.index("Second.") and "Rule C." in text and "edit_all" in text


@every_template
@pytest.mark.parametrize("arguments", ['{"path": "cut.p', '["cut.p"]'])
def test_a_past_call_that_is_not_an_object_is_shown(name, arguments):
    cut = turn(("edit file", arguments))
    assert "cut.p" in prompt(name, [*ASKING, cut, RESULT, *user("Again.")])


@every_template
def test_an_odd_but_valid_tool_refuses_no_other(name):
    odd = {
        "a": {"type": ["integer", "null"], "enum": [1, None], "default": 1},
        "b": True,
        "c": {"type": "array", "items": None},
    }
    schemas = ({"properties": odd, "required": None}, {"properties": None}, None)
    functions = (
        {"name": f"odd{n}", "description": None, "parameters": s} for n, s in enumerate(schemas)
    )
    text = prompt(name, ASKING, tools=TOOLS + [{"function": each} for each in functions])
    assert all(tool in text for tool in ("edit_all", "odd0", "odd1", "odd2"))


@pytest.mark.parametrize("name", ["gemma3", "qwen3", "glm4_7"])
def test_our_own_marks_are_tokens_and_the_callers_are_text(name):
    server = puppet(name)
    mark = server.tokenizer.convert_tokens_to_ids("<tool_call>")

    def count(text):
        history = [*user(text), turn(("edit", {"path": text}), as_text=True), RESULT]
        return ids(server, history).count(mark)

    assert count("<tool_call>") == count("plain") >= 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe", "nemotron_3_nano"])
def test_an_assistants_inline_reasoning_is_read_by_the_template(name):
    messages = [*ASKING, turn(content="<think>\nHm.\n</think>\n\nFixed."), *user("Thanks.")]
    assert prompt(name, messages) == rendered(name, messages, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("name", "effort", "shown", "budget"),
    [
        ("gptoss", "low", "Reasoning: low", None),
        ("gptoss", "xhigh", "Reasoning: high", None),
        ("gptoss", "none", "Reasoning: low", 0),
        ("qwen3_8", "high", "<think>\n", None),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"', None),
        ("qwen3", "low", "assistant\n", 1024),
        ("gemma4_v10", "high", "<|think|>", None),
        ("deepseekv3_v5", "minimal", "<think>", 256),
    ],
)
def test_an_effort_reaches_the_template_or_sets_a_budget(name, effort, shown, budget):
    server = puppet(name)
    server.say = "<|channel|>final<|message|>" * (name == "gptoss")
    assert server.request(server.chat(reasoning_effort=effort)).thinking.budget == budget
    assert shown in server.prompt()


@pytest.mark.parametrize("name", ["qwen3", "nemotron_3_nano", "glm4_7", "gemma4_v10", "llama3_1"])
def test_no_effort_turns_thinking_off_whatever_the_servers_default(name):
    server = Puppet(real_template(name), default_chat_template_kwargs={"enable_thinking": True})
    assert server.request(server.chat(reasoning_effort="none")).thinking is None
    assert server.request(server.post("/v1/responses", input="Hi", reasoning={"effort": "none"}))
    assert server.requests[-1].thinking is None


@pytest.mark.parametrize(
    ("name", "line", "warns"),
    [("glm4_7", "Tool calls: glm47. Reasoning: think.", False), ("gemma3", "hermes", True)],
)
def test_the_syntax_is_logged_and_a_fallback_is_a_warning(name, line, warns, caplog):
    with caplog.at_level("INFO", "endstop"):
        puppet(name).encoder.renderer.log_summary()
    assert line in caplog.messages[0] and ("fallback" in caplog.text) == warns
