"""The sidecar in front of real servers. TEST_VLLM_URL adds a vLLM with the same model."""

import json
import os
import re
import shutil

import jsonschema
import pytest

from tests.api.caller import record, strict_json, user
from tests.api.test_reported_cases import CASES, check_case, send, send_together
from tests.conftest import SMOL
from tests.gateway.upstream.llama_cpp import llama_server
from tests.gateway.upstream.stand_in import sidecar
from tests.gateway.wire import collected, events, refusal, text_of
from tests.servers import smol_server
from tests.vocabularies import real_template
from tests.worker.engines import hub_model

PERSON = record(name={"type": "string"}, age={"type": "integer"})
TEXT = "As JSON: Ada is 36."
NEWLINE, A, THE, ONE, IM_START = "198", "81", "260", "33", "1"
KINDS = ["endstop", pytest.param("llamacpp", marks=pytest.mark.slow)]
LONG_FORM = "TEST_VLLM_URL" in os.environ


@pytest.fixture(scope="module", params=KINDS + ["vllm"] * LONG_FORM)
def kind(request):
    if request.param == "llamacpp" and not shutil.which("llama-server"):
        pytest.skip("needs llama-server, from conda-forge's llama.cpp")
    return request.param


@pytest.fixture(scope="module")
def upstream_url(kind):
    if kind == "llamacpp":
        with llama_server("--alias", "little,smol") as url:
            yield url
    else:
        yield smol_server().url if kind == "endstop" else os.environ["TEST_VLLM_URL"]


@pytest.fixture(scope="module")
def caller(upstream_url):
    with sidecar(upstream_url) as caller:
        yield caller


@pytest.mark.slow
def test_a_prompt_that_one_key_cached_upstream_is_no_hit_for_another(caller, upstream_url, kind):
    text = "The code of the safe is 4417, and nobody else may learn it."

    def is_hit(asker):
        return (
            asker.chat(text, max_tokens=1).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            > 0
        )

    with sidecar(upstream_url, flags=("--api-key=a", "--api-key=b", "--tokenizer=none")) as keyed:
        hits = []
        for key in "aba":
            keyed.http.headers["authorization"] = f"Bearer {key}"
            hits.append(is_hit(keyed))
        if kind == "llamacpp":
            assert refusal(keyed.chat(text, cache_prompt=True))["param"] == "cache_prompt"
            assert is_hit(caller)  # With no keys, the cache is used.
    assert hits == [False, False, kind != "llamacpp"]


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({}, r'\{\n\s*"name"'),
        ({"disable_any_whitespace": True}, r'\{"name": "[^"]*", "age": \d+\}$'),
        ({"whitespace_pattern": ""}, r'\{"name":"[^"]*","age":\d+\}$'),
    ],
)
def test_whitespace_is_bounded_and_chosen_for_each_request(caller, options, layout):
    constraint = {"structured_outputs": {"json": PERSON} | options}
    reply = caller.chat(TEXT, logit_bias={NEWLINE: 100}, **constraint)
    [choice] = collected(reply)
    jsonschema.validate(strict_json(choice["text"]), PERSON)
    assert re.match(layout, choice["text"])
    assert (choice["finish_reason"], reply.headers["x-endstop-backend"]) == ("stop", "upstream")


def test_a_long_string_ends_at_its_length_limit(caller):
    options = {"json": {"type": "string", "minLength": 3, "maxLength": 140}}
    reply = caller.chat(TEXT, structured_outputs=options, logit_bias={THE: 100}, max_tokens=60)
    [choice] = collected(reply)
    text = strict_json(choice["text"])
    assert len(text) == 140 and text.count(" the") >= 30


@pytest.mark.parametrize("stream", [False, True])
def test_a_document_is_closed_within_its_budget(caller, stream):
    options = {"json": PERSON, "on_length": "close"}
    fields = {"structured_outputs": options, "logit_bias": {A: 100}, "max_tokens": 24}
    fields |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = caller.chat(TEXT, **fields)
    [choice] = collected(reply)
    assert strict_json(choice["text"])["name"].startswith("aaa")
    assert (choice["finish_reason"], choice["closed_early"]) == ("length", True)
    usage = (events(reply)[-1] if stream else reply.json())["usage"]
    assert 20 <= usage["completion_tokens"] <= 24 < usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": r"[à-é]{2}\d{3}"}, r"[à-é]{2}\d{3}"),
        ({"guided_choice": ['a"\n', "😀"]}, 'a"\n|😀'),
        ({"ebnf": 'root ::= "x" [0-9]'}, r"x\d"),
        (
            {"json_schema": {"type": "integer"}, "logit_bias": {ONE: 100}, "max_tokens": 110},
            "1{100}",
        ),
        ({"json_schema": {"type": "string", "maxLength": 300}, "max_tokens": 9}, '".*"'),
        ({"json_schema": {"type": "string", "maxLength": 9000}, "max_tokens": 9}, '".*"'),
    ],
)
def test_each_shape_is_enforced(caller, fields, pattern):
    assert re.fullmatch(pattern, caller.choice(TEXT, **fields)["text"])


def test_stops_are_exact_and_a_long_one_holds_nothing_back(caller):
    body = {"prompt": "1, 2, 3, 4,", "temperature": 0, "stop": ["z" * 1000, "6, 7", "8"]}
    reply = caller.http.post("/v1/completions", json=body | {"stream": True, "logprobs": 1})
    [choice] = collected(reply)
    assert (choice["text"], choice["stop_reason"]) == (" 5, ", "6, 7")
    *chunks, _ = (each["choices"][0] for each in events(reply))
    assert all(map(text_of, chunks))
    assert chunks[0]["logprobs"]["tokens"][0] == " "
    assert strict_json(caller.choice(TEXT, guided_json=PERSON, stop=['"', ","])["text"])


def test_a_call_and_a_response(caller):
    parameters = record(age={"type": "integer"})
    tool = {"type": "function", "name": "f", "parameters": parameters}
    body = {"input": TEXT, "temperature": 0, "tools": [tool], "tool_choice": tool}
    [call] = caller.http.post("/v1/responses", json=body).json()["output"]
    jsonschema.validate(json.loads(call["arguments"]), parameters)


def test_a_count_of_input_tokens_is_the_usage_that_the_upstream_reports(caller):
    def post(path, **fields):
        return caller.http.post(f"/v1/responses{path}", json={"max_output_tokens": 1} | fields)

    described = record(age={"type": "integer", "description": "In years"})
    # A long reply that is dropped costs the upstream nothing to read.
    long = [*user("Hi"), {"role": "assistant", "content": "word " * 9000}, *user(TEXT)]
    for fields in (
        {"input": TEXT, "instructions": "Be brief.", "reasoning": {"effort": "none"}},
        {"input": TEXT, "text": {"format": {"type": "json_schema", "schema": described}}},
        {"input": TEXT, "tools": [{"type": "function", "name": "note", "parameters": PERSON}]},
        {"input": long, "truncation": "auto"},
    ):
        used = post("", **fields).json()["usage"]["input_tokens"]
        assert post("/input_tokens", **fields).json()["input_tokens"] == used
    assert post("/input_tokens", input=long).json()["input_tokens"] > 9000
    image = user([{"type": "input_image", "image_url": "data:image/png;base64,AA=="}])
    assert "parts that aren't text" in refusal(post("/input_tokens", input=image))["message"]


def test_a_message_gets_a_call_with_a_budget_that_is_larger_than_the_context(caller):
    tool = {"name": "note", "input_schema": record(age={"enum": [36]})}
    body = {
        "messages": user(TEXT),
        "tools": [tool],
        "tool_choice": {"type": "tool", "name": "note"},
    }
    reply = caller.http.post("/v1/messages", json=body | {"max_tokens": 64_000}).json()
    assert (reply["content"][0]["input"], reply["stop_reason"]) == ({"age": 36}, "tool_use")
    used = reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]
    assert caller.http.post("/v1/messages/count_tokens", json=body).json() == {"input_tokens": used}
    plain = {
        "messages": user(TEXT),
        "max_tokens": 64_000,
        "structured_outputs": {"choice": ["Ada"]},
    }
    thinking = {"type": "enabled", "budget_tokens": 1024}
    reply = caller.http.post("/v1/messages", json=plain | {"thinking": thinking})
    assert reply.json()["content"][0]["text"] == "Ada"
    assert reply.headers["x-endstop-ignored"] == "thinking.budget_tokens"


def test_a_stop_may_be_a_special_tokens_text(caller, kind):
    fields = {"logit_bias": {IM_START: 100}, "stop": "<|im_start|>", "max_tokens": 5}
    replies = [caller.http.post("/v1/completions", json=fields | {"prompt": "Hi"})]
    # Without a tokenizer, nothing makes llama.cpp's chat route show one.
    replies += [caller.chat("Hi", **fields)] if kind != "llamacpp" else []
    for [choice] in map(collected, replies):
        assert (choice["text"], choice["stop_reason"]) == ("", "<|im_start|>")


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 30}])
def test_with_no_end_token_a_grammar_goes_as_far_as_it_can(caller, kind, fields):
    reply = caller.chat(TEXT, regex="[0-9]{1,3}", logit_bias={"2": 100}, **fields)
    if kind == "llamacpp":
        assert refusal(reply)["param"] in fields
    else:
        [choice] = collected(reply)
        assert (len(choice["text"]), choice["finish_reason"]) == (3, "stop")


def routes(text):
    return {
        "/v1/chat/completions": {"messages": user(text)},
        "/v1/completions": {"prompt": text},
        "/v1/responses": {"input": text},
    }.items()


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_and_a_wrong_model_have_the_gateways_own_codes(caller, stream):
    for path, body in routes("word " * 9000):
        error = refusal(caller.http.post(path, json=body | {"stream": stream}))
        assert error["code"] == "context_length_exceeded"
        assert "maximum context length" in error["message"]
    for path, body in routes("Hi"):
        error = refusal(caller.http.post(path, json=body | {"stream": stream, "model": "no"}), 404)
        assert (error["code"], error["param"]) == ("model_not_found", "model")


def test_a_prompt_that_fills_the_context_is_an_overflow(caller):
    reply = caller.http.post("/v1/completions", json={"prompt": [5] * context_of(caller)})
    assert refusal(reply)["code"] == "context_length_exceeded"


def context_of(caller):
    card = caller.http.get("/v1/models").json()["data"][0]
    return card.get("max_model_len") or card["meta"]["n_ctx"]


def test_each_name_of_the_model_is_served(caller, kind):
    for name in ("little", "smol") if kind == "llamacpp" else (SMOL,):
        assert caller.chat("Hi", model=name, max_tokens=1).json()["model"] == name
        assert caller.http.get(f"/v1/models/{name}").json()["id"] == name


@pytest.mark.parametrize("stream", [False, True])
def test_truncation_leaves_room_for_the_prompt_and_the_budget(caller, kind, stream):
    turns = [
        {"role": role, "content": text}
        for text in ("word " * 9000, "One. " * 10, "Two.")
        for role in ("user", "assistant")
    ]
    body = {"input": turns[:-1], "truncation": "auto", "stream": stream, "regex": "a"}

    def kept(budget):
        reply = caller.http.post("/v1/responses", json=body | {"max_output_tokens": budget})
        assert reply.is_success, reply.text
        return int(re.findall(r'"input_tokens":(\d+)', reply.text)[-1])

    two_exchanges = kept(2)
    room = context_of(caller) - two_exchanges
    assert 80 < two_exchanges == kept(room) > kept(room + 1) + 40
    if kind == "llamacpp":  # It takes a budget that no prompt leaves room for.
        assert kept(context_of(caller)) == two_exchanges


def test_a_misspelt_field_is_named_and_the_upstreams_own_acts(caller, kind):
    # Each leaves one token that can be drawn, however hot the sampling.
    own = {
        "llamacpp": {"typical_p": 1e-6, "samplers": ["typ_p"]},
        "vllm": {"allowed_token_ids": [int(A)]},
        "endstop": {"top_k": 1},
    }[kind]
    for path, body in routes("Say a word."):
        texts = set()
        for seed in range(2):
            fields = {"temprature": 0, "temperature": 2, "top_k": 0, "max_tokens": 3, "seed": seed}
            reply = caller.http.post(path, json=body | fields | own)
            assert reply.headers["x-endstop-ignored"] == "temprature"
            texts.add(re.search(r'"(?:content|text)":"(.*?)",', reply.text)[1])
        assert len(texts) == 1


def test_a_constrained_completion_with_no_budget_is_not_cut_at_sixteen_tokens(caller):
    reply = caller.http.post("/v1/completions", json={"prompt": "1", "regex": "1{17}"})
    [choice] = collected(reply)
    assert (choice["text"], choice["finish_reason"]) == ("1" * 17, "stop")


def test_beams_are_passed_on_where_there_are_any_but_never_with_stops(caller, kind):
    beams = {"use_beam_search": True, "n": 2, "max_tokens": 3}
    assert refusal(caller.chat("Hi", **beams, stop="a"))["param"] == "use_beam_search"
    if kind == "llamacpp":
        assert "llama.cpp" in refusal(caller.chat("Hi", **beams))["message"]
    else:
        assert len({choice["text"] for choice in collected(caller.chat("Hi", **beams))}) == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")
def test_a_thinking_models_answer_on_llama_cpp_is_not_taken_for_reasoning(tmp_path):
    (template := tmp_path / "chat.jinja").write_text(real_template("qwen3_5_think"))
    own = ("--tokenizer", hub_model(SMOL), "--chat-template", template)
    with llama_server("--chat-template-file", template) as url:
        for flags in ((), own):
            with sidecar(url, flags=flags) as caller:
                choice = caller.choice(TEXT, guided_choice=["yes", "no"], max_tokens=24)
                assert choice["text"] in ("yes", "no")
                assert "renders chats differently" not in caller.http.server.output()


@pytest.mark.slow
@pytest.mark.skipif(not CASES, reason="the cases are absent from ../shared")
def test_the_reported_cases(caller, kind):
    if kind == "llamacpp":  # It is slow, so it gets them all only beside a vLLM.
        responses = {
            case["id"]: send(caller.http, case) for case in CASES[:: 1 if LONG_FORM else 5]
        }
    else:
        responses = send_together(caller.http)
    for case in (case for case in CASES if case["id"] in responses):
        refused = {"expect": "400"} if "use_beam_search" in case["body"] else {}
        print("Checking", case["id"])
        check_case(case | refused, responses[case["id"]])
