"""A sidecar with a tokenizer, before an upstream whose chat route would intercept every call."""

import json

import pytest

from tests.gateway.tools.test_families import ASKING, CALLS, TOOLS, as_the_model_writes, rendered
from tests.gateway.upstream.stand_in import WAIT, StandIn, chunk, saying, sidecar
from tests.gateway.wire import collected, refusal
from tests.vocabularies import real_template, real_tokenizer


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    real_tokenizer("smol").save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    (folder / "chat_template.jinja").write_text(real_template("glm4moe"))
    with (
        StandIn(eats_calls=True) as upstream,
        sidecar(upstream.url, flags=("--tokenizer", folder)) as caller,
    ):
        yield upstream, caller


def sent(upstream):
    return [real_tokenizer("smol").decode(body["prompt"]) for body in upstream.bodies]


def prompt(**options):
    return rendered("glm4moe", ASKING, add_generation_prompt=True, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_is_free_and_then_a_call_is_in_the_models_own_syntax(pair, stream):
    upstream, caller = pair
    call = as_the_model_writes("glm4moe", ("edit", CALLS[1]))
    thought = saying("\n", "<think>", "So", ".</think>", "ignored", finish=None)
    upstream.play(lambda body: saying(*call) if "ebnf" in body else thought)
    reply = caller.chat("", messages=ASKING, tools=TOOLS, max_tokens=2000, stream=stream)
    [choice] = collected(reply)
    assert (choice["reasoning"], choice["finish_reason"]) == ("So.", "tool_calls")
    assert [(name, json.loads(text)) for name, text in choice["calls"]] == [("edit", CALLS[1])]
    assert sent(upstream) == [prompt(), prompt() + "\n<think>So.</think>\n"]
    assert all(body["skip_special_tokens"] is False for body in upstream.bodies)
    assert "Tool calls: glm45. Reasoning: think." in caller.http.server.output()


def test_endless_reasoning_is_closed_and_leaves_the_answer_room(pair):
    upstream, caller = pair

    def script(body):
        if "ebnf" in body:
            return saying("yes")
        return saying("<think>", *[" m"] * (body["max_tokens"] - 1), finish="length")

    upstream.play(script)
    reply = caller.chat("", messages=ASKING, guided_choice=["yes"], max_tokens=40)
    assert collected(reply)[0]["text"] == "yes"
    assert sent(upstream)[1].endswith(" m</think>\n") and upstream.bodies[1]["max_tokens"] >= 18
    assert 20 < reply.json()["usage"]["completion_tokens"] <= 40


def test_a_model_that_does_not_begin_to_reason_answers_under_the_grammar(pair):
    upstream, caller = pair
    upstream.play(lambda body: saying("no") if "ebnf" in body else [chunk("Well", tokens=1), WAIT])
    choice = caller.choice("", messages=ASKING, guided_choice=["no"])
    assert (choice["text"], "reasoning" in choice) == ("no", False)
    assert sent(upstream) == [prompt(tools=None)] * 2
    upstream.play(saying("no"))
    caller.choice("", messages=ASKING, guided_choice=["no"], reasoning_effort="none")
    assert sent(upstream) == [prompt(tools=None, enable_thinking=False)]


def test_a_plain_chat_is_forwarded_and_tools_beside_an_image_are_refused(pair):
    upstream, caller = pair
    upstream.play(saying("Hi"))
    assert caller.chat("", messages=ASKING).is_success and upstream.bodies[0]["messages"] == ASKING
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    assert "would remove the calls" in refusal(caller.chat(image, tools=TOOLS))["message"]


def test_tokens_are_counted_only_in_a_prompt_that_the_sidecar_makes(pair):
    upstream, caller = pair
    upstream.play(saying("Hi"))
    plain = {"input": "Hello"}
    with_tools = plain | {"tools": [{"type": "function", **TOOLS[0]["function"]}]}
    count = caller.http.post("/v1/responses/input_tokens", json=with_tools).json()["input_tokens"]
    assert not upstream.bodies
    caller.http.post("/v1/responses", json=with_tools)
    assert count == len(upstream.bodies[0]["prompt"])
    error = refusal(caller.http.post("/v1/responses/input_tokens", json=plain))
    assert error["message"] == "The upstream, SGLang, has no route that counts a chat's tokens."
    long = with_tools | {"input": [*ASKING, *ASKING], "truncation": "auto"}
    error = refusal(caller.http.post("/v1/responses/input_tokens", json=long))
    assert (error["param"], "context length" in error["message"]) == ("truncation", True)
