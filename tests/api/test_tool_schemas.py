"""Tools and histories as real clients send them. Each schema leaves one right call."""

import pytest

from tests.api.caller import record, strict_json, user
from tests.gateway.wire import collected, refusal

LETTERS = r"^[\p{L}\p{N} '-]+$"


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


LIFT = tool("lift", record(floor={"const": 3}))


def ask(tiny, *tools, **fields):
    """Require a call. The bias makes it one to `lift`, so every other tool is compiled too."""
    defaults = {"tool_choice": "required", "logit_bias": tiny.favouring("lift"), "max_tokens": 120}
    return tiny.chat("Go.", tools=tools, parallel_tool_calls=False, **defaults | fields)


def call_in(response):
    [choice] = collected(response)
    [(name, arguments)] = choice["calls"]
    assert choice["finish_reason"] == "tool_calls"
    return name, strict_json(arguments)


ARGUMENTS = {
    "none": ({"type": "object", "properties": {}}, {}),
    "null-required": ({"type": "object", "properties": {}, "required": None}, {}),
    "unicode-class": (record(to={"enum": ["Zoë 2", "a/b"], "pattern": LETTERS}), {"to": "Zoë 2"}),
    "empty-branches": (
        {
            "properties": {"never": {"not": {}}, "to": {"anyOf": [{"not": {}}, {"const": 1}]}},
            "required": ["to"],
        },
        {"to": 1},
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("parameters", "arguments"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_a_named_tool_gets_the_only_arguments_that_fit(tiny, parameters, arguments, stream):
    named = {"type": "function", "function": {"name": "page"}}
    response = ask(tiny, LIFT, tool("page", parameters), tool_choice=named, stream=stream)
    assert call_in(response) == ("page", arguments)


@pytest.mark.parametrize(("name", "value"), [("lift", 3), ("door", "open")])
def test_tools_that_define_the_same_name_each_keep_their_own(tiny, name, value):
    tools = [
        tool(each, record(to={"$ref": "#/$defs/To"}) | {"$defs": {"To": {"const": only}}})
        for each, only in (("lift", 3), ("door", "open"))
    ]
    assert call_in(ask(tiny, *tools, logit_bias=tiny.favouring(name))) == (name, {"to": value})


NEIGHBOURS = {
    "bounded-unicode-classes": [
        tool(f"name{most}", record(to={"type": "string", "pattern": LETTERS, "maxLength": most}))
        for most in (40, 64, 80)
    ],
    "null-required": [tool("wait", {"type": "object", "properties": {}, "required": None})],
    "over-128": [tool(f"t{number}", {}) for number in range(140)],
}


@pytest.mark.parametrize("others", NEIGHBOURS.values(), ids=NEIGHBOURS)
def test_other_tools_do_not_stand_in_the_way_of_a_call(tiny, others):
    assert call_in(ask(tiny, *others, LIFT)) == ("lift", {"floor": 3})


def test_a_set_in_a_call_has_no_repeat(tiny):
    floors = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "uniqueItems": True}
    response = ask(tiny, tool("lift", record(floors=floors)), logit_bias=tiny.favouring("2"))
    assert call_in(response) == ("lift", {"floors": [2, 1]})


def test_a_reference_to_definitions_that_are_not_at_the_root_names_its_tool(tiny):
    misplaced = record(to={"$defs": {"Room": {"type": "integer"}}, "$ref": "#/$defs/Room"})
    message = refusal(ask(tiny, LIFT, tool("page", misplaced)))["message"]
    assert "page" in message and "#/$defs/Room" in message


def history(name, arguments):
    call = {"id": "a1", "type": "function", "function": {"name": name, "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "a1", "content": "Failed."}
    return [*user("Up."), {"role": "assistant", "tool_calls": [call]}, result, *user("Again.")]


def test_a_past_call_that_was_cut_off_does_not_prevent_the_next(tiny):
    assert call_in(ask(tiny, LIFT, messages=history("lift", '{"flo'))) == ("lift", {"floor": 3})


def test_a_past_call_with_no_name_is_refused_by_its_field(tiny):
    error = refusal(ask(tiny, LIFT, messages=history("", "{}")))
    assert error["param"] == "messages[1].tool_calls[0].function.name"
