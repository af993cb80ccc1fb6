import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pydantic import BaseModel

import endstop
from endstop.llm import calls
from tests.api.caller import user
from tests.conftest import SMOL
from tests.servers import smol_server


class Person(BaseModel):
    age: int


@pytest.fixture(scope="module")
def llm():
    settings = {"max_num_seqs": 4, "max_queue": 1, "reasoning_parser": "qwen3", "cpu_threads": 1}
    with endstop.LLM(SMOL, **settings) as llm:
        yield llm


def text(reply):
    return reply["choices"][0]["text"]


def test_a_reply_is_the_one_that_a_server_gives(llm):
    fields = {"prompt": "1, 2, 3,", "max_tokens": 9, "seed": 1, "n": 2, "logit_bias": {28: 1}}
    served = httpx.post(f"{smol_server().url}/v1/completions", json=fields, timeout=60).json()
    ours = llm.complete(**fields)
    assert (ours.keys(), ours["choices"]) == (served.keys(), served["choices"])


def test_a_pydantic_class_is_a_response_format(llm):
    one = llm.chat(user("As JSON: Ada is 36."), response_format=Person, temperature=0)
    [same] = llm.chat([user("As JSON: Ada is 36.")], response_format=Person, temperature=0)
    assert one["choices"] == same["choices"]
    assert Person.model_validate_json(one["choices"][0]["message"]["content"])


def test_a_list_longer_than_the_queue_keeps_its_order_and_shows_progress(llm, monkeypatch, capsys):
    monkeypatch.setattr(calls, "PROGRESS_AFTER_SECONDS", 0)
    prompts = [f"{number}:" for number in range(30)]
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(lambda _: llm.complete(prompts, max_tokens=1, echo=True), range(2))
        for replies in runs:
            assert [text(reply).partition(":")[0] + ":" for reply in replies] == prompts
    assert "30/30" in capsys.readouterr().err
    assert llm.complete([]) == llm.chat([]) == []


def test_a_failed_item_raises_or_takes_its_place(llm):
    prompts = [[1, 2], [10**9], [3, 4]]
    with pytest.raises(endstop.EndstopError, match="Token ids"):
        llm.complete(prompts, max_tokens=1)
    first, failed, last = llm.complete(prompts, max_tokens=1, return_exceptions=True)
    assert (failed.status, failed.param) == (400, "prompt")
    assert first["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("fields", [{"stream": True}, {"stop": {"a"}}, {"bad_words": ["a"]}])
def test_what_it_cannot_do_is_refused(llm, fields):
    with pytest.raises(endstop.EndstopError):
        llm.complete("a", **fields)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 0}, "temprature is not an argument of .*. Did you mean temperature"),
        ({"temprature": None}, "Did you mean temperature"),
        ({"max_new_tokens": 1}, "Did you mean max_tokens"),
        ({"return_exception": True}, "Did you mean return_exceptions"),
        ({"temperature": 9}, "temperature: "),
        ({"max_tokens": 1, "n_predict": 2}, "no effect: n_predict"),
        ({"guided_regex": "a", "structured_outputs": {"source": "a"}}, "source would have no"),
        ({"response_format": {"type": "text", "colour": 1}}, "no effect: response_format.colour"),
    ],
)
def test_an_argument_that_would_do_nothing_is_refused_before_any_item_is_read(llm, fields, message):
    for method in (llm.chat, llm.complete):
        items = iter(["a"])
        with pytest.raises(endstop.EndstopError, match=message):
            method(items, return_exceptions=True, **fields)
        assert list(items) == ["a"]


def test_chat_takes_a_string_and_any_iterable(llm):
    def replies(given):
        result = llm.chat(given, max_tokens=np.int64(2), temperature=0)
        return result["choices"] if isinstance(result, dict) else [r["choices"] for r in result]

    def reusing_one_list():
        messages = user("")
        for messages[0]["content"] in ("Hi", "Name a fruit."):
            yield messages

    both = replies([user("Hi"), user("Name a fruit.")])
    assert both[0] != both[1]
    assert replies("Hi") == replies(iter(user("Hi"))) == both[0]
    assert replies(pd.Series(["Hi", "Name a fruit."], index=[1, 0])) == both
    assert replies(reusing_one_list()) == both
    assert llm.chat(iter([])) == []


def test_complete_takes_token_ids_in_any_array(llm):
    def echoed(given):
        result = llm.complete(given, max_tokens=0, echo=True)
        return text(result) if isinstance(result, dict) else [text(reply) for reply in result]

    ids = [[504, 2644], [49, 2767]]
    both = echoed(ids)
    assert echoed(np.array(ids)) == echoed(pa.array(ids)) == echoed(iter(both)) == both
    assert echoed(np.array(ids[0])) == echoed(iter(ids[0])) == echoed(pa.array(ids)[0]) == both[0]


@pytest.mark.parametrize("bad", [None, float("nan"), pd.NA, b"ab", pd.DataFrame({"a": [1]})])
def test_an_item_of_the_wrong_type_is_named_by_its_position(llm, bad):
    for method in (llm.chat, llm.complete):
        with pytest.raises(endstop.EndstopError, match="at position 1 is "):
            method(["a", bad])
        with pytest.raises(endstop.EndstopError):
            method(bad)


def test_thinking_ends_in_time_for_a_valid_answer(llm):
    thought = {"role": "assistant", "content": "<think>Ada's age is"}
    reply = llm.chat(
        [*user("How old is Ada? She is 36."), thought],
        continue_final_message=True,
        response_format=Person,
        thinking_token_budget=6,
        stop=["e"],
        temperature=0,
        max_tokens=40,
    )
    message = reply["choices"][0]["message"]
    assert message["reasoning"] == message["reasoning_content"] != ""
    assert json.loads(message["content"]).keys() == {"age"}
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] <= 6 + 5


def test_a_server_setting_or_a_misspelt_one_is_refused():
    for name in ("port", "max_len"):
        with pytest.raises(endstop.EndstopError, match=f"{name} is not a setting"):
            endstop.LLM(SMOL, **{name: 1})
