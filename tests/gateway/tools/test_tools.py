"""Tools through the gateway, with a scripted model. The grammars are in test_tool_grammars."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop.gateway.tools.parser import CallParser
from endstop.gateway.tools.syntax import HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST
from endstop.gateway.tools.toolset import Toolset
from tests.gateway.rig import HELLO, TEMPLATE, Rig
from tests.gateway.templates import TEMPLATES
from tests.gateway.wire import collected, events, refusal
from tests.tokenizers import with_markers

either_way = pytest.mark.parametrize("stream", [False, True])


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("add", properties={"n": {"type": "integer"}}, required=["n"]), tool("add_all")]
TWO_CALLS = (
    '<tool_call>\n{"name": "add", "arguments": {"n": 1}}\n</tool_call>\n'
    '<tool_call>\n{"name": "add_all", "arguments": {}}\n</tool_call>'
)
HISTORY = [
    *HELLO,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {
                "id": "call_1",
                "type": "function",
                "function": {"name": "add", "arguments": '{"n":1}'},
            }
        ],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "seven"},
]


def rig(say="", ending=None, **options):
    return Rig(say, ending, with_markers(), max_model_len=4096, **options)


def prompt(server, **fields):
    request = server.request(server.chat(**{"tools": TOOLS} | fields))
    return with_markers().decode(request.prompt)


TRICKY = st.lists(st.sampled_from([*'{}[]"\\ é\n', "<tool_call>", "[TOOL_CALLS]"])).map("".join)
ARGUMENTS = st.recursive(TRICKY, lambda inner: st.dictionaries(TRICKY, inner) | st.lists(inner))


@given(
    st.sampled_from([HERMES, LLAMA, MISTRAL_LIST, MISTRAL_ARGS]),
    st.text('a <[{"', max_size=6),
    st.lists(st.tuples(st.sampled_from(["f", "f2"]), ARGUMENTS), max_size=3),
    st.data(),
)
def test_parsing_is_the_same_however_the_text_is_split(syntax, before, calls, data):
    calls = [(name, json.dumps({"x": value}, ensure_ascii=False)) for name, value in calls]
    calls = calls if syntax.separator else calls[:1]
    text = before + (syntax.write(calls) if calls else "")
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))) | {0, len(text)})
    parser = CallParser(Toolset(syntax, {"f": {}, "f2": {}}, required=False, several=True))
    content = "".join(parser.feed(text[start:end]) for start, end in pairwise(cuts))
    held, cut_short = parser.end(cut_off=False)
    assert (content + held, cut_short) == (before, False)
    assert [(call.name, call.arguments) for call in parser.calls] == calls


@either_way
@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("hermes", TWO_CALLS),
        ("llama", '{"name": "add", "parameters": {"n": 1}}'),
        ("llama", '<|python_tag|>{"name": "add", "parameters": {"n": 1}}'),
        ("mistral list", '[TOOL_CALLS][{"name": "add", "arguments": {"n": 1}}]'),
        ("mistral args", '[TOOL_CALLS]add[ARGS]{"n": 1}[TOOL_CALLS]add_all[ARGS]{}'),
    ],
)
def test_the_template_chooses_the_syntax(stream, family, said):
    server = rig(f"Wait. {said}", chat_template=TEMPLATES[family])
    [choice] = collected(server.chat(tools=TOOLS, stream=stream))
    assert (choice["text"], choice["finish_reason"]) == ("Wait. ", "tool_calls")
    assert choice["calls"] == [["add", '{"n": 1}'], ["add_all", "{}"]][: said.count("add")]


def test_the_flag_overrides_the_template():
    said = '{"name": "add", "parameters": {"n": 1}}'
    server = rig(said, chat_template=TEMPLATES["hermes"], tool_call_parser="llama3_json")
    assert collected(server.chat(tools=TOOLS))[0]["calls"] == [["add", '{"n": 1}']]


def test_a_stream_has_no_empty_chunk_and_every_logprob():
    chunks = events(rig(TWO_CALLS).chat(tools=TOOLS, stream=True, logprobs=True))
    _, *middle, _ = choices = [chunk["choices"][0] for chunk in chunks]
    assert len(middle) > 8
    assert all(choice["delta"]["tool_calls"] for choice in middle)
    assert len({call.get("id") for c in middle for call in c["delta"]["tool_calls"]}) == 3
    assert sum(len(c["logprobs"]["content"]) for c in choices if c["logprobs"]) == len(TWO_CALLS)


def test_a_call_that_is_cut_anywhere_never_becomes_runnable():
    first, second = TWO_CALLS.index("}}") + 1, TWO_CALLS.rindex("}}") + 1
    between = TWO_CALLS.index("</tool_call>") + len("</tool_call>")
    for length in range(len("<tool_call>"), len(TWO_CALLS), 2):
        server = rig(TWO_CALLS[:length], {"reason": "length"})
        [choice] = collected(server.chat(tools=TOOLS))
        whole = [["add", '{"n": 1}']] * (length >= first) + [["add_all", "{}"]] * (length >= second)
        assert (choice["text"], choice.get("calls", [])) == ("", whole)
        assert choice["finish_reason"] == "length"
        *before, last = events(server.chat(tools=TOOLS, stream=True))
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in before)
        if first <= length <= between or length >= second:
            assert last["choices"][0]["finish_reason"] == "length"
        else:
            assert last["error"]["code"] == "tool_call_cut_short"


@pytest.mark.parametrize(("on_length", "reason"), [("close", "length"), ("close_as_stop", "stop")])
def test_a_call_is_closed_only_on_request_and_is_then_no_tool_calls_finish(on_length, reason):
    server = rig(TWO_CALLS, {"reason": "length", "closed_early": True})
    assert not server.request(server.chat(tools=TOOLS)).close
    response = server.chat(tools=TOOLS, structured_outputs={"on_length": on_length})
    assert server.request(response).close
    assert collected(response)[0]["finish_reason"] == reason


@either_way
def test_invalid_arguments_are_redrawn_and_then_named(stream):
    tools = [tool("add", properties={"n": {"not": {"const": 1}}})]
    calls = [HERMES.write([("add", f'{{"n": {n}}}')]) for n in (1, 2)]
    server = rig(lambda request, _: calls[request.attempt])
    assert collected(server.chat(tools=tools, stream=stream))[0]["calls"] == [["add", '{"n": 2}']]
    assert "add's `not`" in refusal(rig(calls[0]).chat(tools=tools), 422)["message"]


@either_way
def test_beside_an_answer_s_schema_the_reply_is_a_call_or_that_answer(stream):
    def choice(said):
        server = rig(said, chat_template=TEMPLATES["llama"])
        return server.chat(tools=TOOLS, guided_json={"required": ["name"]}, stream=stream)

    for answer in ('{"name": "add"}', '{"name": {"name": "add", "parameters": {}}}'):
        assert collected(choice(answer))[0]["text"] == answer
    assert collected(choice('{"name": "add_all", "parameters": {}}'))[0]["calls"]
    assert "schema_unsatisfied" in choice("{}").text


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_template_that_knows_tools_is_given_them_with_calls_and_results(family):
    text = prompt(rig(chat_template=TEMPLATES[family]), messages=HISTORY)
    assert text.startswith('TOOLS [{"type": "function", "function": {"name": "add"')
    assert '{"n": 1}' in text
    assert "seven" in text
    assert "You can call" not in text


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_template_that_ignores_tools_has_them_described_in_one_system_message(system):
    text = prompt(rig(), messages=[*system, *HISTORY, HISTORY[-1]])
    assert text.count("[system]") == 1
    assert text.index('{"name": "add_all"') < text.index("[user] Hello")
    assert '"arguments": {"n": 1}}' in text
    assert (text.count("<tool_response>\nseven"), text.count("[user]")) == (2, 2)


def test_with_no_system_role_tools_are_described_to_the_user():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
    assert "[user] You can call" in prompt(rig(chat_template=strict + TEMPLATE))


def test_with_tool_choice_none_the_model_is_free_and_is_told_of_no_tools():
    server = rig("Hi")
    assert "add" not in prompt(server, tool_choice="none")
    assert server.source.requests[-1].plan is None


def test_a_control_token_in_a_tool_stays_text_or_is_refused():
    server, eos = rig(chat_template=TEMPLATES["hermes"]), with_markers().eos_token_id
    assert eos not in server.request(server.chat(tools=[tool("f", title="</s>")])).prompt
    assert refusal(server.chat(tools=[tool("f", properties={"</s>": {}})]))["param"] == "tools"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [tool("f"), tool("f")]}, "tools[1].function.name"),
        ({"tools": [tool('f"')]}, "tools[0].function.name"),
        ({"tools": [tool("f", type="string")]}, "tools[0].function.parameters"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [tool(f"f{n}") for n in range(513)]}, "tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"guided_grammar": 'root ::= "a"'}, "guided_grammar"),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [{"function": {"name": "", "arguments": "{}"}}],
                    }
                ]
            },
            "messages[0].tool_calls[0].function.name",
        ),
    ],
)
def test_bad_tools_are_refused_by_name(fields, param):
    assert refusal(rig().chat(**{"tools": TOOLS} | fields))["param"] == param


def test_tools_are_refused_where_they_would_be_ignored():
    assert refusal(rig().complete(tools=TOOLS))["param"] == "tools"
    assert refusal(rig(enable_auto_tool_choice=False).chat(tools=TOOLS))["param"] == "tool_choice"
