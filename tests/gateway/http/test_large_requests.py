"""What is refused for its size, and that a large reply is the same in pieces."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop.gateway.http import encoding
from endstop.gateway.prepare.budgets import MAX_LOGPROBS_HELD
from endstop.gateway.protocol.parsing import MAX_CONTAINERS, MAX_VALUES
from tests.gateway.rig import Rig
from tests.gateway.wire import refusal

VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=7) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=30,
)
CALL = {"function": {"name": "f", "arguments": "{}"}}


@given(VALUES, VALUES)
def test_pieces_join_to_the_value(value, ahead):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "_ITEMS_AT_ONCE", 3)
        pieces = encoding.pieces_of({"a": value, "b": [encoding.encoded_ahead(ahead)] * 5})
        assert json.loads(b"".join(pieces)) == {"a": value, "b": [ahead] * 5}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (lambda: {"unknown": [[]] * MAX_CONTAINERS}, "lists and objects"),
        (lambda: {"unknown": [0] * MAX_VALUES}, "values"),
        (lambda: {"messages": [{"role": "assistant", "tool_calls": [CALL] * 1001}] * 20}, "calls"),
    ],
)
def test_too_many_parts_are_a_400_that_names_the_limit(fields, cause):
    assert cause in refusal(Rig().chat(**fields()))["message"]


def test_brackets_and_commas_in_a_string_are_not_counted():
    assert Rig().chat(unknown=["\\", '\\"' + "[{," * MAX_VALUES]).status_code == 200


def test_held_logprobs_are_bounded_and_an_open_budget_is_cut_to_fit():
    rig, many = Rig(max_model_len=20_000), {"n": 64, "logprobs": True, "top_logprobs": 20}
    assert refusal(rig.chat(**many, max_tokens=4000))["param"] == "logprobs"
    assert rig.request(rig.chat(**many, max_tokens=4000, stream=True)).max_tokens == 4000
    assert rig.request(rig.chat(**many)).max_tokens == MAX_LOGPROBS_HELD // (64 * 21)
    echoed = rig.complete(prompt=[5] * 4000, echo=True, logprobs=20, n=64, stream=True)
    assert refusal(echoed)["param"] == "logprobs"


def test_what_each_prompt_would_copy_is_bounded():
    response = Rig().complete(prompt=["a"] * 1000, stop_token_ids=[5] * 2000)
    assert "fewer prompts" in refusal(response)["message"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_long_prompt_is_truncated_as_a_short_one_is(side):
    rig, fields = Rig(), {"truncate_prompt_tokens": 30, "truncation_side": side}
    short, long = (f"Hello {'and so on ' * count}goodbye" for count in (100, 40_000))
    for ask in (
        lambda text: rig.complete(prompt=text, **fields),
        lambda text: rig.chat(messages=[{"role": "user", "content": f"</s>{text}</s>"}], **fields),
    ):
        assert rig.request(ask(long)).prompt == rig.request(ask(short)).prompt


def test_a_long_text_goes_to_tokens_and_back():
    rig, text = Rig(), "Hello and so on é" * 20_000
    ids = rig.post("/tokenize", prompt=text, add_special_tokens=False).json()["tokens"]
    assert len(ids) > 65_536
    assert rig.post("/detokenize", tokens=ids).json()["prompt"] == text
