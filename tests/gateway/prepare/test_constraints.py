import json

import pytest

from endstop.contract.constraint import (
    DEFAULT_WHITESPACE,
    GrammarText,
    JsonSchema,
    Literals,
    Regex,
    StructuralTag,
)
from endstop.contract.errors import BadRequest
from tests.gateway.rig import Rig
from tests.gateway.wire import collected, refusal

SCHEMA = {"type": "object", "properties": {"z": {"maximum": 2**70}, "é": {}}}
COMPACT = JsonSchema('{"type":"object","properties":{"z":{"maximum":%d},"é":{}}}' % 2**70)  # noqa: UP031
OBJECT = JsonSchema('{"type":"object"}')
TAG = {"type": "structural_tag", "format": {"type": "any_text"}}
OLD_TAG = {"type": "structural_tag", "structures": [], "triggers": ["<"]}
GBNF = 'root ::= "a"'


def tag(value):
    return StructuralTag(json.dumps(value, separators=(",", ":")))


def options(**given):
    return {"structured_outputs": given}


def constraint(fields, **defaults):
    rig = Rig(**defaults)
    plan = rig.request(rig.chat(**fields)).plan
    return plan and plan.constraint


@pytest.mark.parametrize(
    ("fields", "shape"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}, COMPACT),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, COMPACT),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, COMPACT),
        ({"response_format": {"type": "json_object"}}, OBJECT),
        ({"response_format": TAG}, tag(TAG)),
        ({"response_format": OLD_TAG}, tag(OLD_TAG)),
        ({"response_format": {"type": "text"}, "guided_json": SCHEMA}, COMPACT),
        (options(json=SCHEMA, regex=None, json_object=False), COMPACT),
        (options(json=json.dumps(SCHEMA, indent=2)), COMPACT),
        (options(json={}), JsonSchema("{}")),
        (options(json=True), JsonSchema("true")),
        (options(json_object=True), OBJECT),
        (options(regex="a+"), Regex("a+")),
        (options(regex=""), Regex("")),
        (options(choice=["b", "a"]), Literals(("b", "a"))),
        (options(grammar=GBNF), GrammarText(GBNF)),
        (options(structural_tag=json.dumps(TAG)), tag(TAG)),
        ({"guided_json": json.dumps(SCHEMA)}, COMPACT),
        ({"guided_regex": "a+"}, Regex("a+")),
        ({"guided_choice": ["a"]}, Literals(("a",))),
        ({"guided_grammar": GBNF}, GrammarText(GBNF)),
        ({"structural_tag": json.dumps(TAG)}, tag(TAG)),
        ({"json_schema": SCHEMA}, COMPACT),
        ({"json_schema": {"name": "answer", "strict": True, "schema": SCHEMA}}, COMPACT),
        ({"json_schema": {"schema": {}, "const": {}}}, JsonSchema('{"schema":{},"const":{}}')),
        ({"regex": "a+"}, Regex("a+")),
        ({"ebnf": GBNF}, GrammarText(GBNF)),
        ({"grammar": GBNF}, GrammarText(GBNF)),
        ({"response_format": {"type": "json_object", "value": SCHEMA}}, COMPACT),
        ({"response_format": {"type": "json", "value": SCHEMA}}, COMPACT),
        ({"response_format": {"type": "regex", "value": "a+"}}, Regex("a+")),
        ({"format": SCHEMA}, COMPACT),
        ({"format": "json"}, OBJECT),
        ({"guided_json": json.dumps(SCHEMA), "json_schema": SCHEMA}, COMPACT),
        ({"guided_json": SCHEMA, "json_schema": json.dumps(SCHEMA, sort_keys=True)}, COMPACT),
    ],
)
def test_every_spelling_gives_the_one_shape(fields, shape):
    assert constraint(fields).shape == shape


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "text"}}, {"grammar": ""}, options(), options(backend="auto")],
)
def test_a_spelling_of_nothing_is_unconstrained(fields):
    assert constraint(fields) is None


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_regex": "a", "regex": "b"}, "regex"),
        (options(regex="a", choice=["a"]), "structured_outputs.choice"),
        ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, "guided_json"),
        ({"guided_json": {"const": 1}, "json_schema": {"const": True}}, "json_schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "regex"}}, "response_format"),
        ({"response_format": {"type": "text", "value": SCHEMA}}, "response_format"),
        ({"format": "yaml"}, "format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
            "response_format.json_schema.schema",
        ),
        ({"guided_json": "{oops"}, "guided_json"),
        ({"guided_json": '{"const": NaN}'}, "guided_json"),
        ({"guided_json": '{"const": 1e999}'}, "guided_json"),
        ({"guided_json": '{"const": "\\ud800"}'}, "guided_json"),
        ({"guided_json": "[" * 100_000}, "guided_json"),
        ({"guided_json": [1]}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_choice": ["a", 1]}, "guided_choice[1]"),
        (options(jsn=SCHEMA), "structured_outputs.jsn"),
        (options(on_length="cut"), "structured_outputs.on_length"),
        (options(backend="fast"), "structured_outputs.backend"),
        ({"guided_decoding_backend": "xgrammar:quick"}, "guided_decoding_backend"),
        (
            options(backend="outlines") | {"guided_decoding_backend": "xgrammar"},
            "guided_decoding_backend",
        ),
        (options(whitespace_pattern="[ a]*"), "structured_outputs.whitespace_pattern"),
        (
            options(whitespace_pattern=" ?", disable_any_whitespace=True),
            "structured_outputs.whitespace_pattern",
        ),
        (
            options(whitespace_pattern=" ?") | {"guided_whitespace_pattern": ""},
            "guided_whitespace_pattern",
        ),
    ],
)
def test_a_wrong_or_conflicting_spelling_is_refused_by_name(fields, param):
    assert refusal(Rig().chat(**fields))["param"] == param


@pytest.mark.parametrize(
    ("default", "fields", "whitespace"),
    [
        (" ?", {}, " ?"),
        (None, {}, None),
        (" ?", options(disable_any_whitespace=True), None),
        (" ?", options(disable_any_whitespace=False), " ?"),
        (None, options(disable_any_whitespace=False), DEFAULT_WHITESPACE),
        (None, options(whitespace_pattern="\n?"), "\n?"),
        (" ?", options(whitespace_pattern="", disable_any_whitespace=False), ""),
        (None, {"guided_whitespace_pattern": "\n?"}, "\n?"),
        (" ?", {"guided_decoding_backend": "xgrammar:no-fallback,disable-any-whitespace"}, None),
    ],
)
def test_a_requests_whitespace_option_overrides_either_default(default, fields, whitespace):
    assert constraint({"guided_json": {}} | fields, whitespace=default).whitespace == whitespace


@pytest.mark.parametrize(
    ("name", "backend"),
    [(None, "outlines"), ("guidance", "llguidance"), ("lm-format-enforcer", "auto")],
)
def test_backends_have_aliases_and_a_default(name, backend):
    fields = {"guided_json": {}, "guided_decoding_backend": name}
    assert constraint(fields, backend="outlines").backend == backend


@pytest.mark.parametrize("name", ["disable_additional_properties", "strict_property_order"])
@pytest.mark.parametrize("default", [True, False])
@pytest.mark.parametrize("given", [None, True, False])
def test_a_request_overrides_the_default_for_keys(name, default, given):
    found = constraint(options(json={}, **{name: given}), **{name: default})
    assert getattr(found, name) is (default if given is None else given)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("on_length", "close", "finish_reason"),
    [("close", True, "length"), ("truncate", False, "length"), ("close_as_stop", True, "stop")],
)
def test_on_length_sets_closing_and_the_finish_reason(on_length, close, finish_reason, stream):
    rig = Rig(ending={"reason": "length", "closed_early": close})
    response = rig.chat(stream=stream, **options(json={}, on_length=on_length))
    [choice] = collected(response)
    assert rig.request(response).close is close
    assert (choice["finish_reason"], choice["closed_early"]) == (finish_reason, close)


def test_close_as_stop_still_marks_a_reply_that_could_not_be_closed():
    rig = Rig('{"a', {"reason": "length"}, on_length="close_as_stop")
    assert collected(rig.chat(guided_json={}))[0]["finish_reason"] == "length"


def test_a_refused_grammar_names_the_field_that_the_caller_used():
    rig = Rig()
    rig.grammars.refusal = BadRequest("No such rule.")
    error = refusal(rig.chat(ebnf=GBNF, stream=True))
    assert (error["message"], error["param"]) == ("No such rule.", "ebnf")


def test_only_constrained_replies_name_a_backend_and_a_cache_tier():
    rig = Rig()
    for response in (rig.chat(guided_json={}), rig.post("/v1/grammars", guided_json={})):
        assert response.headers["x-endstop-backend"] == "xgrammar"
        assert response.headers["x-endstop-grammar-cache"] == "compiled"
    assert "x-endstop-backend" not in rig.chat().headers


def test_the_grammars_route_explains_a_constraint_and_needs_one():
    assert Rig().post("/v1/grammars", json_schema=SCHEMA).json() == {"schema": SCHEMA}
    assert "no constraint" in refusal(Rig().post("/v1/grammars", **SCHEMA))["message"]
