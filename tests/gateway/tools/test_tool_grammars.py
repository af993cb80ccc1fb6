"""The real grammars of tool calls, over a vocabulary in which the markers are tokens."""

import json
from dataclasses import replace
from functools import cache
from random import Random
from typing import get_args

import jsonschema
import pytest
import xgrammar

from endstop.contract.constraint import JsonSchema, Literals
from endstop.contract.errors import BadRequest
from endstop.gateway.options import ToolCallFamily
from endstop.gateway.protocol.tool_bodies import ToolsBody
from endstop.gateway.tools.parser import CallParser
from endstop.gateway.tools.syntax import HERMES, LLAMA, MISTRAL_ARGS, MISTRAL_LIST, syntax_of
from endstop.gateway.tools.toolset import read_tools
from loadtest import replay
from tests.gateway.tools.test_tools import tool
from tests.grammar_cache.grammars import Bench, record
from tests.tokenizers import with_markers

SYNTAXES = {"hermes": HERMES, "llama": LLAMA, "list": MISTRAL_LIST, "args": MISTRAL_ARGS}
every_syntax = pytest.mark.parametrize("syntax", SYNTAXES.values(), ids=SYNTAXES)
# This vocabulary drops a leading space, which gpt-oss's shortest call has.
OTHER_FAMILIES = [each for each in get_args(ToolCallFamily)[3:] if each != "openai"]
LEVEL = record(level={"$ref": "#/$defs/Level"})
TOOLS = [
    tool("lamp", **LEVEL, **{"$defs": {"Level": {"enum": ["dim", "bright"]}}}),
    tool("fan", **LEVEL, **{"$defs": {"Level": {"type": "integer", "minimum": 1, "maximum": 3}}}),
    tool("note", **record(text={"type": "string"})),
    tool(
        "tag",
        **record(id={"type": ["string", "integer"], "maxLength": 3}),
        additionalProperties={"items": {"type": "string"}},
    ),
    {"function": {"name": "ring"}},
]
LAMP, FAN, RING = ("lamp", '{"level": "dim"}'), ("fan", '{"level": 2}'), ("ring", "{}")


@cache
def bench():
    return Bench(with_markers())


def toolset(syntax=HERMES, **fields):
    return read_tools(ToolsBody.model_validate({"tools": TOOLS} | fields), syntax)


def allows(tools, **options):
    grammar = bench().grammar(tools.tag(), **options)
    return lambda text: grammar.completeness()(text)


def test_empty_properties_mean_no_arguments_only_at_the_root():
    empty = {"type": "object", "properties": {}}
    tools = [tool("ping", **empty), tool("get", **record(headers=empty))]
    allowed, call = (
        allows(toolset(tools=tools)),
        '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>',
    )
    assert allowed(call % ("ping", "{}")) and not allowed(call % ("ping", '{"a": 1}'))
    assert allowed(call % ("get", '{"headers": {"a": 1}}'))


@every_syntax
@pytest.mark.parametrize(
    "backend", [pytest.param("xgrammar", marks=pytest.mark.slow), "llguidance"]
)
def test_text_is_free_until_a_call_opens_and_each_tool_keeps_its_own_defs(syntax, backend):
    allowed = allows(toolset(syntax), backend=backend)
    for call in (LAMP, FAN, RING):
        assert allowed(syntax.write([call]))
        assert allowed("Let me see. " + syntax.write([call]))
    assert allowed("Just <text> [and] {more}.")
    for call in (("lamp", FAN[1]), ("fan", LAMP[1]), ("ring", FAN[1])):
        assert not allowed(syntax.write([call]))
    assert allowed(syntax.write([("other", "{}")])) == syntax.unmarked
    assert not allowed(f"{syntax.triggers[0]} and no call")
    assert allowed(syntax.write([LAMP, RING])) == bool(syntax.separator)


def test_tool_choice_and_parallel_tool_calls_narrow_the_grammar():
    replies = ["Text.", *map(HERMES.write, ([LAMP], [FAN], [LAMP, LAMP]))]
    lamp = {"type": "function", "function": {"name": "lamp"}}
    only_lamp = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [lamp]}}
    for fields, expected in [
        ({}, [True, True, True, True]),
        ({"parallel_tool_calls": False}, [True, True, True, False]),
        ({"tool_choice": "required"}, [False, True, True, True]),
        ({"tool_choice": lamp}, [False, True, False, False]),
        ({"tool_choice": only_lamp}, [True, True, False, True]),
    ]:
        assert list(map(allows(toolset(**fields)), replies)) == expected


@pytest.mark.parametrize(
    ("answer", "text"), [(JsonSchema('{"type":"integer"}'), "12"), (Literals(("a", "b")), "b")]
)
def test_an_answer_s_constraint_replaces_free_text_unless_a_call_is_required(answer, text):
    replies = [text, "Free text.", HERMES.write([FAN])]
    for choice, expected in [("auto", [True, False, True]), ("required", [False, False, True])]:
        tools = toolset(tool_choice=choice).beside(answer, "response_format")
        assert list(map(allows(tools), replies)) == expected


@pytest.mark.parametrize(("family", "syntax"), [("qwen_3", HERMES), ("llama", LLAMA)])
def test_the_syntax_is_what_xgrammar_s_own_tag_for_the_family_takes(family, syntax):
    theirs = xgrammar.get_model_structural_tag(family, TOOLS[:2], "required", reasoning=False)
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([bytes([b]) for b in range(128)]))
    matcher = xgrammar.GrammarMatcher(compiler.compile_structural_tag(theirs))
    assert matcher.accept_string(syntax.write([LAMP, FAN]))
    assert matcher.is_completed()


def test_a_special_marker_may_open_a_call_and_may_not_be_in_a_string():
    vocabulary, ids = bench().vocabulary, with_markers().convert_tokens_to_ids
    grammar = bench().grammar(toolset(MISTRAL_ARGS).tag())
    guide, spell = grammar.guide(None), grammar.tokens.speller.tokens

    def special():
        allowed = vocabulary.special.intersection(replay.allowed_tokens(guide))
        return {vocabulary.tokens[token].decode() for token in allowed}

    assert special() == {"[TOOL_CALLS]"}
    replay.follow(guide, [ids("[TOOL_CALLS]"), *spell(b"note")], [])
    assert special() == {"[ARGS]"}
    replay.follow(guide, [ids("[ARGS]"), *spell(b'{"text": "a')], [])
    assert special() == set()
    assert replay.follow(guide, spell(b'"}'), [])


@pytest.mark.parametrize(
    "syntax",
    [*SYNTAXES.values(), *map(syntax_of, OTHER_FAMILIES)],
    ids=lambda s: s.name,
)
def test_whatever_the_model_does_closed_calls_parse_and_validate(syntax):
    tools, vocabulary = toolset(syntax, tool_choice="required"), bench().vocabulary
    plan, chooser = bench().plan(tools.tag()), replay.wandering(vocabulary)
    grammar, tools = bench().load(plan), replace(tools, value_types=dict(plan.value_types))
    for seed in range(20):
        budget = grammar.shortest_tokens + 7 * seed
        reply = replay.generate(grammar.guide(budget), vocabulary, chooser(Random(seed)), budget)
        parser = CallParser(tools)
        assert (parser.feed(reply.text), *parser.end(cut_off=True)) == ("", "", False)
        for call in parser.calls:
            jsonschema.validate(json.loads(call.arguments), tools.schemas[call.name])


def test_a_keyword_may_be_loosened_and_a_bad_schema_names_its_tool():
    loose = tool("list", **record(word={"type": "string", "pattern": "(?<=a)b"}))
    assert bench().plan(toolset(tools=[loose, *TOOLS]).tag()).loosened == ("pattern",)
    with pytest.raises(BadRequest, match=r"parameters of broken: .*#/\$defs/Level"):
        bench().plan(toolset(tools=[*TOOLS, tool("broken", **LEVEL)]).tag())
