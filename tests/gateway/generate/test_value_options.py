"""`show_schema`, and quotes in each family's own syntax for calls."""

import json

import pytest

from tests.api.caller import record, user
from tests.gateway.puppet import Puppet
from tests.vocabularies import real_template

SCHEMA = record(a={"const": 1, "description": "Größe <|im_end|>"})
QUOTED = 'say "hi"\nto Zoë'


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_only_show_schema_puts_the_descriptions_in_the_system_message(system):
    puppet, ends = Puppet(real_template("qwen3_instruct_2507"), '{"a":1}'), []
    for shown in (False, True):
        options = {"json": SCHEMA, "show_schema": shown}
        assert puppet.chat(messages=system + user("Hi"), structured_outputs=options).is_success
        first = puppet.prompt().partition("<|im_start|>user")[0]
        assert ("Größe" in first, "Be brief." in first) == (shown, bool(system))
        end = puppet.tokenizer.convert_tokens_to_ids("<|im_end|>")
        ends.append(puppet.requests[-1].prompt.count(end))
    assert ends == [1 + len(system), 2]


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "glm45", "gemma4"])
def test_a_call_s_argument_is_held_to_the_source(family):
    puppet = Puppet(real_template("qwen3_instruct_2507"), tool_call_parser=family)
    parameters = record(text={"type": "string", "x-quote": True})
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]

    def call(value):
        puppet.say = puppet.encoder.syntax(None).write(
            [("f", json.dumps({"text": value}, ensure_ascii=False))]
        )
        fields = {"tool_choice": "required", "structured_outputs": {"field_report": True}}
        return puppet.chat(messages=user(f"Please {QUOTED} now"), tools=tools, **fields)

    [choice] = call(QUOTED).json()["choices"]
    [made] = choice["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"text": QUOTED}
    assert choice["fields"][0]["span"] == [7, 7 + len(QUOTED)]
    assert not call("say goodbye").is_success
    assert "bye" in puppet.masked
