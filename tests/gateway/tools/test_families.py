"""Each family with its real template, which is the reference for its prompts and its replies."""

import json
import os
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.api.caller import record, user
from tests.gateway.puppet import Puppet
from tests.gateway.wire import collected
from tests.vocabularies import before_end, real_template

RENDERING = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507"], "hermes"),
    **dict.fromkeys(["qwen3_coder", "qwen3_5_think", "qwen3_6", "nemotron_3_nano"], "qwen3_coder"),
    **dict.fromkeys(["llama3_1", "llama3_2"], "llama3_json"),
    **dict.fromkeys(["gemma4", "gemma4_v10"], "gemma4"),
    **dict.fromkeys(["glm4_7", "glm5_1"], "glm47"),
    "glm4moe": "glm45",
    "gptoss": "openai",
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "mistral_medium_3_5": "mistral",
}
"""The templates that render calls, each with its syntax."""
ONE_OF_EACH = {syntax: name for name, syntax in RENDERING.items()}.values()
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
POINT = record(x={"type": "number"}, label=STRING)
EDIT = {
    "type": "object",
    "properties": {
        "path": STRING | {"maxLength": 60},
        "line": INTEGER,
        "dry": {"type": "boolean"},
        "zip": STRING,
        "note": {"anyOf": [STRING, {"type": "null"}]},
        "size": {"anyOf": [STRING, {"$ref": "#/$defs/Count"}]},
        "mode": {"enum": ["a b", "true", 2]},
        "points": {"type": "array", "items": POINT},
        "files": {"anyOf": [STRING | {"maxLength": 4}, {"type": "array", "items": STRING}]},
        "env": {"type": "object"},
    },
    "required": ["path", "line"],
    "$defs": {"Count": INTEGER},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Do it.", "parameters": schema}}
    for name, schema in (("edit", EDIT), ("edit_all", {"type": "object", "properties": {}}))
]
MARKS = '</parameter> <parameter=x>\n</function></tool_call> </arg_value> <|"|> "} \\n é\n'
CALLS = [
    {"path": "a.py", "line": 3},
    {"path": "", "line": -1, "zip": "01234", "dry": True, "note": None, "size": 12, "mode": "true"},
    {"path": "null", "line": 0, "note": "Nonesuch", "size": "12.5", "mode": 2, "zip": "[1]"},
    {"path": "\n x\n", "line": 1, "zip": MARKS, "points": [{"x": 1e-05, "label": MARKS}]},
    {"path": "{", "line": 1, "files": ["one.txt", "two.txt"], "env": {"a b": [None, False, {}]}},
]
ASKING = user("Fix it.")


@cache
def puppet(name, vocabulary="smol"):
    return Puppet(real_template(name), vocabulary=vocabulary)


def turn(*calls, as_text=False, **fields):
    listed = [
        {
            "id": f"call0000{index}",
            "type": "function",
            "function": {
                "name": name,
                "arguments": json.dumps(arguments, ensure_ascii=False) if as_text else arguments,
            },
        }
        for index, (name, arguments) in enumerate(calls)
    ]
    return {
        "role": "assistant",
        "content": "",
        **({"tool_calls": listed} if calls else {}),
    } | fields


def rendered(name, messages, **options):
    options = {"chat_template": real_template(name), "tokenize": False, "tools": TOOLS} | options
    return puppet(name).tokenizer.apply_chat_template(messages, **options)


def as_the_model_writes(name, *calls):
    """What the template puts for the calls, from where an answer would have started."""
    turns = (turn(*calls, as_text="deepseek" in name), turn(content="§"))
    calling, answering = (rendered(name, [*ASKING, each]) for each in turns)
    return before_end(calling[len(os.path.commonprefix([calling, answering])) :])  # noqa: RUF071


def called(server, say, **fields):
    server.say, server.masked = say, None
    response = server.chat(**{"messages": ASKING, "tools": TOOLS} | fields)
    assert server.masked is None
    [choice] = collected(response)
    return [(name, json.loads(arguments)) for name, arguments in choice.get("calls", ())], choice


# A call of gpt-oss is a message of its own, which another message's text can't begin.
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH if name != "gptoss"])
def test_a_call_that_a_continued_message_began_comes_back_whole(name, stream):
    written = as_the_model_writes(name, ("edit", CALLS[0]))
    cut = written.index("a.py") + 2
    messages = [*ASKING, {"role": "assistant", "content": written[:cut]}]
    fields = {"messages": messages, "continue_final_message": True, "stream": stream}
    calls, choice = called(puppet(name), written[cut:], **fields)
    assert (calls, choice["text"]) == ([("edit", CALLS[0])], "")


@pytest.mark.parametrize("name", RENDERING)
def test_the_template_tells_the_syntax(name):
    assert puppet(name).encoder.syntax(None).name == RENDERING[name]


def vocabularies_for(name):
    """Masks over a large vocabulary are slow, so a syntax gets only the one nearer to its own."""
    large = "qwen" if RENDERING[name] in ("hermes", "qwen3_coder", "gemma4", "mistral") else "llama"
    return [(name, "smol"), pytest.param(name, large, marks=pytest.mark.slow)]


@pytest.mark.parametrize(
    ("name", "vocabulary"), [pair for name in RENDERING for pair in vocabularies_for(name)]
)
def test_a_call_that_the_template_renders_can_be_written_and_is_read_back(name, vocabulary):
    server = Puppet(real_template(name), vocabulary=vocabulary, reasoning_parser="none")
    calls = [*(("edit", arguments) for arguments in CALLS), ("edit_all", {})]
    together = [calls[-2:] + calls[:1]] if server.encoder.syntax(None).separator else []
    for index, some in enumerate([[call] for call in calls] + together):
        say = as_the_model_writes(name, *some)
        fields = {"stream": index % 2 == 1, "tool_choice": ["auto", "required"][index % 3 == 0]}
        found, choice = called(server, say, **fields)
        # Dumped, since True equals 1.
        assert json.dumps(found, sort_keys=True) == json.dumps(some, sort_keys=True)
        assert (choice["text"], choice["finish_reason"]) == ("", "tool_calls")


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize(
    "arguments",
    [{"path": "a"}, {"path": "a", "line": "x"}, {"path": "a" * 61, "line": 1}, CALLS[0] | {"b": 1}],
)
def test_a_call_that_breaks_its_schema_is_masked(name, arguments):
    server = puppet(name)
    server.say, server.masked = as_the_model_writes(name, ("edit", arguments)), None
    server.chat(messages=ASKING, tools=TOOLS, reasoning_effort="none")
    assert server.masked


RESULT = {"role": "tool", "tool_call_id": "call00000", "name": "edit", "content": "Done."}


@pytest.mark.parametrize("name", [name for name in RENDERING if "deepseek" not in name])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_the_prompts_ids_equal_transformers(name, system):
    bare = {"type": "function", "function": {"name": "wait", "strict": True}}
    tools = TOOLS + [bare] * (name in ("qwen3", "glm4moe"))
    ours, theirs = (
        [*system, *ASKING, turn(("edit", CALLS[1]), as_text=as_text), RESULT]
        + [turn(content="Fixed."), *user("Thanks.")] * bool(system)
        for as_text in (True, False)
    )
    ids = puppet(name).post("/tokenize", messages=ours, tools=tools).json()["tokens"]
    text = rendered(name, theirs, tools=tools, add_generation_prompt=True)
    assert puppet(name).tokenizer.decode(ids) == text
    assert ids == puppet(name).tokenizer.encode(text, add_special_tokens=False)


THINKERS = [
    *("qwen3", "qwen3_5_think", "qwen3_6", "nemotron_3_nano"),
    *("glm4moe", "glm4_7", "gemma4_v10", "gptoss"),
]


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize(
    "kind", ["text", "schema", "text beside tools", "schema beside tools", "call"]
)
def test_reasoning_is_marked_as_the_template_marks_it(name, kind):
    thought = {"thinking" if name == "gptoss" else "reasoning_content": "Hm, <so>."}
    reply = (
        turn(("edit", CALLS[0]), **thought) if kind == "call" else turn(content="[1]", **thought)
    )
    tools = TOOLS if "tools" in kind or kind == "call" else None
    prompt = rendered(name, ASKING, tools=tools, add_generation_prompt=True, enable_thinking=True)
    whole = rendered(name, [*ASKING, reply], tools=tools, enable_thinking=True)
    say, server = before_end(whole.removeprefix(prompt)), puppet(name)
    schema = {"type": "array"} if "schema" in kind else None
    calls, choice = called(server, say, tools=tools, guided_json=schema, reasoning_effort="medium")
    assert choice["reasoning"].strip() == "Hm, <so>."
    assert (calls, choice["text"]) == (
        ([("edit", CALLS[0])], "") if kind == "call" else ([], "[1]")
    )
    assert (server.prompt(), server.forced) == (prompt, b"")


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("schema", [None, {"type": "integer"}])
def test_gpt_oss_may_answer_without_reasoning(tools, schema):
    say = "<|channel|>final<|message|>42"
    _, choice = called(puppet("gptoss"), say, tools=tools, guided_json=schema, stream=True)
    assert (choice["text"], "reasoning" in choice) == ("42", False)


def test_gpt_oss_may_speak_before_a_call_that_is_addressed_in_the_channel():
    say = (
        "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.edit_all <|constrain|>json<|message|>{}"
    )
    calls, choice = called(puppet("gptoss"), say, stream=True)
    assert (calls, choice["text"]) == ([("edit_all", {})], "One moment.")


GRANITE = (
    "{# <|tool_call|> <response></response> </think> #}{% if thinking %}Think.{% endif %}"
    "{% if tools %}<|start_of_role|>available_tools {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|start_of_role|>{{ m.role }} {{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("phi4_mini", "<|tool_call|>[", "]<|/tool_call|>"),
        ("phi4_mini", "functools[", "]"),
        ("granite", "<|tool_call|>[", "]"),
    ],
)
def test_a_template_that_renders_no_calls_gets_them_as_text(name, opening, closing):
    server = Puppet(GRANITE) if name == "granite" else puppet(name)
    listed = ", ".join(json.dumps({"name": "edit", "arguments": each}) for each in CALLS[:2])
    history = [*ASKING, turn(("edit_all", {}), as_text=True), RESULT]
    calls, _ = called(server, opening + listed + closing, messages=history)
    assert calls == [("edit", each) for each in CALLS[:2]]
    assert '<|tool_call|>[{"name": "edit_all", "arguments": {}}]' in server.prompt()
    assert server.tokenizer.convert_tokens_to_ids("<|tool_call|>") in server.requests[-1].prompt
    assert "You can call" not in server.prompt() and "Do it." in server.prompt()


def test_granites_answer_comes_without_its_tags():
    say = "<think>Hm.</think><response>Yes.</response>"
    _, choice = called(Puppet(GRANITE), say, tools=None, reasoning_effort="high")
    assert (choice["reasoning"], choice["text"]) == ("Hm.", "Yes.")


@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
@pytest.mark.parametrize(
    ("say", "is_call"),
    [
        ('{"name": "Ada", "age": 36}', False),
        ('{"name": "edit_all", "age": 36}', False),
        ('{"name": "Ada", "parameters": {"age": 36}}', False),
        ('{"age": 36}', False),
        ('{"name":"edit_all","parameters":{}}', True),
        ('{"type": "function", "name": "edit_all", "parameters": {}}', True),
        ('{"type": "function", "function": {"name": "edit_all", "arguments": {}}}', True),
        ('<|python_tag|>{\n  "name": "edit_all",\n  "parameters": {}\n}', True),
    ],
)
def test_llamas_json_is_a_call_only_if_it_names_a_tool_and_its_parameters(backend, say, is_call):
    for schema in (None, {"type": "object"}):
        fields = {"structured_outputs": {"json": schema, "backend": backend}, "stream": True}
        calls, choice = called(puppet("llama3_1"), say, tools=TOOLS[1:], **fields)
        assert (calls, choice["text"]) == (([("edit_all", {})], "") if is_call else ([], say))


PIECES = [*'<>/{}[]",:\\\n é1', "null", "True", "</parameter>", "</arg_value>", '<|"|>']
texts = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
nested = st.recursive(
    texts | st.none() | st.booleans() | st.integers(-9, 9),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
AMBIGUOUS = ("\n</parameter>\n<", "</arg_value><", "</arg_value>\n<", "|>,", "|>}", "|>]")


@settings(max_examples=60)
@given(st.sampled_from(["qwen3_6", "glm4moe", "glm4_7", "gemma4_v10"]), texts, nested)
def test_any_string_survives_unless_it_holds_its_own_ending(name, text, value):
    arguments = {"path": "a", "line": 1, "zip": text, "env": {"v": value}}
    ending = {"qwen3_6": "\n<"}.get(name, "<")
    if not any(mark in text + ending + repr(value) for mark in AMBIGUOUS):
        say = as_the_model_writes(name, ("edit", arguments))
        calls, _ = called(
            puppet(name), say, stream=True, chat_template_kwargs={"enable_thinking": False}
        )
        assert json.dumps(calls, sort_keys=True) == json.dumps(
            [("edit", arguments)], sort_keys=True
        )
