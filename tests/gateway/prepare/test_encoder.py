import asyncio
import threading
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from endstop.gateway.prepare.chat.chat_template import ChatTemplate
from endstop.gateway.prepare.tokenizer import AsyncTokenizer
from endstop.gateway.protocol.request_bodies import ChatBody
from tests.conftest import SMOL
from tests.gateway.rig import CONTEXT, EOS, HELLO, TEMPLATE, Rig
from tests.gateway.wire import refusal
from tests.tokenizers import sentencepiece_like

BOS = 1


@cache
def model(name):
    if name == "smol":
        tokenizer, template = AutoTokenizer.from_pretrained(SMOL), None
    else:
        tokenizer, template = sentencepiece_like(), TEMPLATE
    return tokenizer, template, ChatTemplate(AsyncTokenizer(tokenizer), template)


def encode(chat_template, messages):
    body = ChatBody.model_validate({"messages": messages})
    return asyncio.run(chat_template.encode(body))


def conversations(content):
    message = st.fixed_dictionaries(
        {"role": st.sampled_from(["system", "user", "assistant"]), "content": content}
    )
    return st.lists(message, min_size=1, max_size=3)


def prompt_text(rig, **fields):
    return sentencepiece_like().decode(rig.request(rig.chat(**fields)).prompt)


@pytest.mark.parametrize("name", ["smol", "pieces"])
@given(messages=conversations(st.text()))
def test_an_ordinary_chat_is_tokenised_as_transformers_does(name, messages):
    tokenizer, template, chat_template = model(name)
    assert encode(chat_template, messages) == tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, return_dict=False
    )


PIECES = ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "</s>", "<s>", "<", " ", "\n", "a", "é"]


@pytest.mark.parametrize("name", ["smol", "pieces"])
@given(messages=conversations(st.lists(st.sampled_from(PIECES), max_size=5).map("".join)))
def test_a_special_tokens_text_in_a_message_stays_text(name, messages):
    tokenizer, template, chat_template = model(name)
    ids = encode(chat_template, messages)
    plain = encode(chat_template, [message | {"content": "x"} for message in messages])
    special = set(tokenizer.all_special_ids)
    assert [t for t in ids if t in special] == [t for t in plain if t in special]
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, tokenize=False
    )


def test_a_special_tokens_text_in_a_template_argument_stays_text():
    rig = Rig()
    assert rig.request(rig.chat(chat_template_kwargs={"mood": "</s>"})).prompt.count(EOS) == 1


def test_a_raw_prompt_can_hold_special_tokens():
    rig = Rig()
    assert rig.request(rig.complete(prompt="</s>")).prompt == (BOS, EOS)
    assert rig.request(rig.complete(prompt="</s>", add_special_tokens=False)).prompt == (EOS,)


@pytest.mark.parametrize(
    ("template", "add", "count"),
    [(TEMPLATE, None, 1), (TEMPLATE, True, 1), ("Hi", None, 0), ("Hi", True, 1)],
)
def test_bos_is_never_doubled(template, add, count):
    rig = Rig(chat_template=template)
    assert rig.request(rig.chat(add_special_tokens=add)).prompt.count(BOS) == count


def test_roles_parts_and_arguments_reach_the_template():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}]
    text = prompt_text(Rig(), messages=messages, chat_template_kwargs={"mood": "!"})
    assert text == "<s>[system] a\nb</s>[assistant] </s>[assistant]!"


def test_the_final_message_can_be_continued():
    rig = Rig()
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    assert prompt_text(rig, messages=messages, add_generation_prompt=False).endswith("Well</s>")
    assert not rig.source.requests[-1].continues_prompt
    assert prompt_text(rig, messages=messages, continue_final_message=True).endswith("Well")
    assert rig.source.requests[-1].continues_prompt
    both = rig.chat(continue_final_message=True, add_generation_prompt=True)
    assert refusal(both)["param"] == "continue_final_message"


@pytest.mark.parametrize(
    "name", ["chat_template", "tokenize", "messages", "sanitize_control_tokens", "bos_token"]
)
def test_template_arguments_cannot_take_over_rendering(name):
    assert refusal(Rig().chat(chat_template_kwargs={name: "x"}))["param"] == "chat_template_kwargs"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "--chat-template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ 1 + messages }}", "unsupported operand"),
    ],
)
def test_a_missing_or_failing_template_is_a_clear_400(template, cause):
    assert cause in refusal(Rig(chat_template=template).chat())["message"]


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        (None, "messages"),
        ([], "messages"),
        (["Hello"], "messages[0]"),
        (HELLO * 10_001, "messages"),
        ([{"role": "user"}], "messages[0]"),
        ([{"role": "user", "content": 1}], "messages[0].content"),
        ([{"role": "function", "content": "1"}], "messages[0].role"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls[0].function"),
        ([{"role": "user", "content": [{"type": "audio_url"}]}], "messages[0].content[0].type"),
    ],
)
def test_a_bad_message_is_named(messages, param):
    assert refusal(Rig().chat(messages=messages))["param"] == param


@pytest.mark.parametrize("prompt", [None, "", [], [[]], ["a", ""], [1, "a"], [-1], [[10**30]], 5])
def test_an_empty_or_malformed_prompt_is_refused(prompt):
    assert refusal(Rig().complete(prompt=prompt, add_special_tokens=False))["param"] == "prompt"


def test_a_text_that_cannot_fit_is_refused_without_tokenising():
    rig, text = Rig(), "a" * 100_000
    for response in (rig.complete(prompt=text), rig.chat(messages=[HELLO[0] | {"content": text}])):
        assert "100000 characters" in refusal(response)["message"]
    assert len(rig.request(rig.complete(prompt=text, truncate_prompt_tokens=9)).prompt) == 9


def test_prompts_after_one_that_is_too_long_are_not_read():
    error = refusal(Rig().complete(prompt=[[5] * 300, [-1]]))
    assert error["code"] == "context_length_exceeded"


def test_a_large_text_is_tokenised_off_the_event_loop(monkeypatch):
    tokenizer = sentencepiece_like()
    monkeypatch.setattr(type(tokenizer), "encode", lambda *_, **__: threading.get_ident())
    assert (
        asyncio.run(AsyncTokenizer(tokenizer).encode("a" * 10_000, True)) != threading.get_ident()
    )


def test_tokenize_gives_what_the_worker_would_get_and_detokenize_undoes_it():
    rig = Rig()
    assert rig.post("/tokenize", messages=HELLO).json()["tokens"] == list(
        rig.request(rig.chat()).prompt
    )
    ids = sentencepiece_like().encode("The 緑 fox", add_special_tokens=False)
    reply = rig.post("/tokenize", prompt="The 緑 fox", return_token_strs=True).json()
    assert reply == {
        "count": len(ids) + 1,
        "max_model_len": CONTEXT,
        "tokens": [BOS, *ids],
        "token_strs": sentencepiece_like().convert_ids_to_tokens([BOS, *ids]),
    }
    assert rig.post("/detokenize", tokens=ids).json() == {"prompt": "The 緑 fox"}
    assert refusal(rig.post("/detokenize", tokens=[10**9]))["param"] == "tokens"
    assert refusal(rig.post("/tokenize"))["param"] == "prompt"
