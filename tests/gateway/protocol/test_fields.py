import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from endstop.contract.request import Sampling, Stops
from endstop.gateway.protocol.request_bodies import ChatBody, CompletionBody, StructuredOutputs
from tests.gateway.rig import CHAT, CONTEXT, HELLO, TEXT, Rig, vocabulary
from tests.gateway.wire import refusal

SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 7,
    "min_p": 0.1,
    "presence_penalty": -1.0,
    "frequency_penalty": 2.0,
    "repetition_penalty": 1.2,
    "seed": -5,
}


def test_sampling_and_stop_fields_reach_the_worker():
    rig = Rig()
    request = rig.request(
        rig.chat(
            **SAMPLING,
            logit_bias={"5": -100},
            n=3.0,
            stop="end",
            stop_token_ids=[4],
            include_stop_str_in_output=True,
            ignore_eos=True,
            min_tokens=2,
            skip_special_tokens=False,
            cache_salt="tenant",
        )
    )
    assert request.sampling == Sampling(**SAMPLING, logit_bias=((5, -100.0),))
    assert request.stops == Stops(("end",), frozenset({4}), True, True, 2)
    assert (request.choices, request.skip_special_tokens) == ((0, 1, 2), False)
    assert request.cache_salt == "tenant"


@pytest.mark.parametrize("nulls", [{}, dict.fromkeys(ChatBody.model_fields.keys() - {"messages"})])
def test_omitted_and_null_fields_take_the_models_defaults(nulls):
    rig = Rig(sampling=Sampling(**SAMPLING))
    assert rig.request(rig.chat(**nulls)).sampling == Sampling(**SAMPLING)


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"top_k": -1}, Sampling()),
        ({"top_k": 2**62}, Sampling()),
        ({"top_p": 0}, Sampling(temperature=0)),
        ({"temperature": 1e-40}, Sampling(temperature=0)),
    ],
)
def test_extreme_values_become_their_plain_meaning(fields, sampling):
    rig = Rig()
    assert rig.request(rig.chat(**fields)).sampling == sampling


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": -1},
        {"temperature": "1"},
        {"temperature": 10**400},
        {"top_p": 1.5},
        {"top_k": -2},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"seed": 2**64},
        {"n": 0},
        {"n": 65},
        {"max_tokens": 0},
        {"max_tokens": True},
        {"max_tokens": 1.5},
        {"max_tokens": CONTEXT},
        {"max_completion_tokens": CONTEXT},
        {"min_tokens": 11, "max_tokens": 10},
        {"min_tokens": CONTEXT},
        {"logit_bias": {"word": 1}},
        {"logit_bias": {"-1": 1}},
        {"logit_bias": {str(len(vocabulary())): 1}},
        {"stop": ""},
        {"stop": ["a", ""]},
        {"stop": ["a"] * 65},
        {"stop": "a" * 1025},
        {"stop": [1]},
        {"stop_token_ids": [len(vocabulary())]},
        {"stop_token_ids": [-1]},
        {"stream_options": {"include_usage": True}},
        {"truncate_prompt_tokens": 0},
        {"functions": [{"name": "f"}]},
        {"thinking_token_budget": 5},
        {"tool_choice": "required"},
        {"length_penalty": 2},
        {"bad_words": ["no"]},
        {"prompt_logprobs": 0},
        {"allowed_token_ids": [1]},
        {"best_of": 2},
        {"suffix": "."},
        {"chat_template": "{{ 1 }}"},
        {"stop_regex": "a+"},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_a_value_that_cannot_be_honoured_is_refused_by_name(fields):
    rig = Rig()
    for response in (rig.chat(**fields), rig.complete(**fields)):
        assert refusal(response)["param"] == next(iter(fields))
    assert not rig.source.requests


def test_defaults_of_unsupported_fields_and_unknown_fields_pass():
    harmless = {"tools": [], "tool_choice": "auto", "best_of": 1, "length_penalty": 1.0}
    assert Rig().chat(**harmless, suffix=None, user="me", novel=1).status_code == 200


def test_the_most_and_longest_stops_pass():
    assert Rig().chat(stop=["é" * 1024] * 64).status_code == 200


@pytest.mark.parametrize(
    ("path", "sdk", "body"),
    [(CHAT, chat_create_params, ChatBody), (TEXT, completion_create_params, CompletionBody)],
)
def test_each_of_openais_fields_is_honoured_refused_or_without_effect(path, sdk, body):
    without_effect = {"metadata", "store", "user", "safety_identifier", "service_tier"}
    without_effect |= {"prediction", "parallel_tool_calls", "verbosity"}
    others = sdk.CompletionCreateParamsBase.__annotations__.keys() - body.model_fields.keys()
    for name in others - without_effect:
        if not name.startswith("prompt_cache_"):
            response = Rig().post(path, messages=HELLO, prompt="a", **{name: "something"})
            assert refusal(response)["param"] == name


def test_logprobs_are_limited():
    rig = Rig(max_logprobs=3)
    assert refusal(rig.chat(top_logprobs=1))["param"] == "top_logprobs"
    assert refusal(rig.chat(logprobs=True, top_logprobs=4))["param"] == "top_logprobs"
    assert refusal(rig.complete(logprobs=4))["param"] == "logprobs"


def test_prompts_times_n_are_limited():
    rig = Rig(max_choices=6)
    assert rig.complete(prompt=["a"] * 3, n=2).status_code == 200
    assert refusal(rig.complete(prompt=["a"] * 4, n=2))["param"] == "prompt"


def test_the_default_budget_is_the_rest_of_the_context_under_a_cap():
    rig, capped = Rig(), Rig(default_max_tokens=40)
    for request in (rig.request(rig.chat()), rig.request(rig.complete(guided_json={}))):
        assert len(request.prompt) + request.max_tokens == CONTEXT
    assert capped.request(capped.chat()).max_tokens == 40
    assert capped.request(capped.chat(max_tokens=50)).max_tokens == 50
    assert rig.request(rig.complete()).max_tokens == 16
    assert rig.request(rig.complete(min_tokens=20)).max_tokens == 20
    assert rig.request(rig.complete(prompt=[5] * (CONTEXT - 3))).max_tokens == 3


def test_the_context_can_be_filled_exactly_and_no_further():
    rig = Rig()
    assert rig.complete(prompt=[5] * 200, max_tokens=CONTEXT - 200).status_code == 200
    assert rig.complete(prompt=[5] * CONTEXT, max_tokens=0, echo=True).status_code == 200
    for fields in ({"prompt": [5] * 200, "max_tokens": CONTEXT - 199}, {"prompt": [5] * CONTEXT}):
        assert refusal(rig.complete(**fields))["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 3}, range(297, 300)),
        ({"truncate_prompt_tokens": 3, "truncation_side": "right"}, range(3)),
        ({"truncate_prompt_tokens": -1, "max_tokens": CONTEXT - 10}, range(290, 300)),
    ],
)
def test_truncation_keeps_what_was_asked_for(fields, kept):
    rig = Rig()
    assert rig.request(rig.complete(prompt=list(range(300)), **fields)).prompt == tuple(kept)


NAMES = sorted({*ChatBody.model_fields, *CompletionBody.model_fields, "tokens"})
KEYS = [field.alias or name for name, field in StructuredOutputs.model_fields.items()]
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(st.characters(), max_size=5)
    | st.sampled_from([10**400, "\ud800", "user", "text", "json_schema"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from([*KEYS, "type", "role", "content", "5"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(NAMES), JSON, min_size=1, max_size=2))
def test_no_value_of_any_field_is_a_server_error(fields):
    rig = Rig(ending={"reason": "length"})
    body = json.dumps({"messages": HELLO, "prompt": "a", "tokens": [5]} | fields)
    for path in (CHAT, TEXT, "/tokenize", "/detokenize"):
        assert rig.send("POST", path, content=body).status_code in (200, 400, 404)
