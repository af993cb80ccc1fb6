"""How a thought is ended, with each real template's own rendering as the reference."""

import json
from functools import cache

import pytest

from tests.gateway.puppet import Puppet
from tests.gateway.tools.test_families import ASKING, CALLS, TOOLS, called, puppet, rendered, turn
from tests.vocabularies import real_template

SHOW_A_THOUGHT = [
    *("qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_6", "qwen3_8", "lfm2_2_5"),
    *("nemotron_3_nano", "nemotron_3_ultra", "glm4moe", "glm4_7", "glm5_3", "laguna", "laguna_v4"),
    *("gemma4_v5", "gemma4_v10", "gptoss", "deepseekv4_1_flash", "mistral_medium_3_5"),
]
ON = {"enable_thinking": True}
THOUGHT, ANSWER = "So it is", "[1]"
CALL = f"<tool_call>\n{json.dumps({'name': 'edit', 'arguments': CALLS[0]})}\n</tool_call>"
either_way = pytest.mark.parametrize("stream", [False, True])


def encoded(server, text):
    return server.tokenizer.encode(text, add_special_tokens=False)


def with_thought(name):
    """The reply as the template writes it."""
    reply = turn(
        content=ANSWER, **{"thinking" if name == "gptoss" else "reasoning_content": THOUGHT}
    )
    prompt = rendered(name, ASKING, tools=None, add_generation_prompt=True, **ON)
    whole = rendered(name, [*ASKING, reply], tools=None, **ON)
    assert whole.startswith(prompt)
    return whole[len(prompt) : whole.rindex(ANSWER) + len(ANSWER)]


def answered(server, say, **fields):
    fields = {"tools": None, "guided_choice": [ANSWER], "chat_template_kwargs": ON} | fields
    return called(server, say, **fields)[1]


@pytest.mark.parametrize("name", SHOW_A_THOUGHT)
@pytest.mark.parametrize("has_line_break", [False, True])
def test_a_forced_end_is_written_as_the_template_writes_it(name, has_line_break):
    server, reference = puppet(name), with_thought(name)
    start, rest = reference.split(THOUGHT)
    said = start + THOUGHT + "\n" * (has_line_break and rest.startswith("\n"))
    answered(server, reference)
    budget = len(encoded(server, said)) - len(server.requests[-1].thinking.opening)
    choice = answered(server, said + ANSWER, thinking_token_budget=budget, stream=has_line_break)
    assert server.tokenizer.decode(server.written) == reference
    assert (choice["reasoning"].strip(), choice["text"]) == (THOUGHT, ANSWER)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm5_2", "gemma4_v10"])
def test_a_budget_of_nothing_gives_the_templates_empty_thought(name):
    server, turn_start = puppet(name), with_thought(name).partition(THOUGHT)[0]
    answered(
        server, turn_start.rstrip("\n") + "\n" * ("gemma" in name) + ANSWER, thinking_token_budget=0
    )
    off = rendered(name, ASKING, tools=None, add_generation_prompt=True, enable_thinking=False)
    ours = server.prompt() + server.tokenizer.decode(server.written)
    assert ours.partition("Fix it.")[2] == off.partition("Fix it.")[2] + ANSWER


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v2", "gemma4_v6", "gemma4_v9"])
def test_gemmas_that_show_no_thought_before_an_answer_end_it_as_the_others_do(name):
    server = puppet(name)
    answered(server, f"<|channel>thought\nSo{ANSWER}", thinking_token_budget=1)
    assert server.forced == b"\n<channel|>"


ONLY_AN_EMPTY_THOUGHT = (
    "{# <tool_call> #}{{ tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{{ 'assistant:\n' }}{% if enable_thinking is false %}{{ '<think>\n\n</think>\n' }}{% endif %}"
)
"""As in SmolLM3's template, the only thought shown is the one that turns thinking off."""


@either_way
def test_a_call_follows_the_gap_that_an_empty_thought_shows(stream):
    server = Puppet(ONLY_AN_EMPTY_THOUGHT)
    calls, choice = called(server, f"<think>So{CALL}", thinking_token_budget=1, stream=stream)
    assert server.tokenizer.decode(server.written[:-1]) == f"<think>So\n</think>\n{CALL}"
    assert (calls, choice["text"]) == ([("edit", CALLS[0])], "")


@cache
def olmo(name="olmo3_think"):
    return Puppet(real_template(name), vocabulary="olmo")


@either_way
@pytest.mark.parametrize("name", ["olmo3_think", "olmo3_think_v3"])
@pytest.mark.parametrize("fields", [{}, {"guided_json": {"type": "array"}}, {"tools": TOOLS}])
def test_a_template_that_only_opens_the_thought_gets_its_reasoning_apart(name, fields, stream):
    server, say = olmo(name), f"Is 1 </b? {THOUGHT}.\n</think>\n\n{ANSWER}"
    _, choice = called(server, say, **{"tools": None, "stream": stream} | fields)
    assert (choice["reasoning"], choice["text"]) == (f"Is 1 </b? {THOUGHT}.\n", ANSWER)
    assert len(encoded(server, "</think>")) > 1
    assert server.written[: len(encoded(server, say))] == encoded(server, say)


@pytest.mark.parametrize("budget", range(3, 8))
def test_a_mark_of_several_tokens_is_the_tokenizers_own_wherever_the_budget_ends(budget):
    server = olmo()
    reference = encoded(server, f"{THOUGHT}\n</think>\n\n{ANSWER}")
    said = server.tokenizer.decode(reference[:budget])
    choice = answered(server, said + ANSWER, thinking_token_budget=budget)
    assert server.written == reference
    assert (choice["reasoning"].strip(), choice["text"]) == (THOUGHT, ANSWER)


@either_way
def test_a_token_that_runs_on_past_a_mark_loses_no_text(stream):
    server = Puppet(ONLY_AN_EMPTY_THOUGHT, vocabulary="olmo")
    assert [len(encoded(server, each)) for each in (">The", "><")] == [1, 1]
    _, choice = called(server, "<think>The end</think><b>", tools=None, stream=stream)
    assert server.tokenizer.decode(server.written).startswith("<think>The end</think>\n")
    assert choice["reasoning"] == "The end" and choice["text"].endswith("<b>")
