"""What goes to an upstream and what is made of its replies, on a real sidecar process."""

import json

import pytest

from endstop.gateway.protocol.parsing import parse_body
from endstop.gateway.upstream.bodies import SidecarChatBody, forwarded, ignored
from endstop.gateway.upstream.client.dialects import DIALECTS
from endstop.gateway.upstream.media import MediaGuard
from tests.api.caller import record, user
from tests.gateway.media import MEDIA
from tests.gateway.upstream.stand_in import WAIT, StandIn, chunk, saying, sidecar
from tests.gateway.wire import collected, events, refusal, samples
from tests.processes import wait_until
from tests.servers import COLD

JSON, HTML = "application/json", "text/html"


@pytest.fixture(scope="module")
def pair():
    flags = ("--upstream-timeout", 1.5, "--upstream-api-key", "theirs", "--api-key", "ours")
    # Not forked, so that it runs without torch, as a sidecar does.
    with StandIn() as upstream, sidecar(upstream.url + "/v1/", flags=flags, program=COLD) as caller:
        caller.http.headers["authorization"] = "Bearer ours"
        yield upstream, caller


@pytest.fixture
def caller(pair):
    wait_until(lambda: pair[1].http.get("/ready").is_success)
    return pair[1]


@pytest.fixture
def upstream(pair):
    pair[0].play(saying("Hi"))
    return pair[0]


def test_the_upstreams_own_business_passes_through_and_ours_does_not(caller, upstream):
    parts = [
        {"type": "text", "text": "What?"},
        {"type": "image_url", "image_url": {"url": "data:,"}},
    ]
    theirs = {"messages": user(parts), "model": "base:lora", "top_k": 5, "custom_params": {"a": 1}}
    upstream.play(saying("yes"))
    reply = caller.chat(
        "", **theirs, stop="x", guided_choice=["yes"], upstream="http://127.0.0.1:1"
    )
    assert (reply.json()["model"], reply.json()["usage"]["prompt_tokens"]) == ("base:lora", 7)
    [body], [headers] = upstream.bodies, upstream.headers
    assert body.items() >= (theirs | {"stream": True, "ebnf": 'root ::= "yes"\n'}).items()
    assert not body.keys() & {"stop", "guided_choice", "structured_outputs"}
    assert headers["authorization"] == "Bearer theirs"
    assert "ours" not in str(headers) + caller.http.server.output()
    assert "theirs" not in caller.http.server.output()


ROUTES = {
    "/v1/chat/completions": {"messages": user("Hi")},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
}


@pytest.mark.parametrize("path", [*ROUTES, "/v1/grammars"])
@pytest.mark.parametrize("name", ["nope", "nope:adapter", "base:", "Base"])
def test_a_name_that_sglang_would_answer_as_its_base_model_is_a_404(caller, upstream, path, name):
    body = ROUTES.get(path, {}) | {"model": name, "regex": "Hi"}
    error = refusal(caller.http.post(path, json=body), 404)
    assert (error["code"], error["param"], upstream.bodies) == ("model_not_found", "model", [])


def test_an_adapter_is_sent_as_sglang_takes_it_even_if_it_was_just_loaded(caller, upstream):
    upstream.cards.append({"id": "new", "parent": "base"})
    try:
        names = ["new", "adapter", "base:adapter", "default", "base"]
        assert [caller.chat("Hi", model=name).json()["model"] for name in names] == names
    finally:
        upstream.cards.pop()
    sent = ["base:new", "base:adapter", "base:adapter", "default", "base"]
    assert [body["model"] for body in upstream.bodies] == sent
    wait_until(lambda: caller.http.get("/v1/models/new").status_code == 404)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_a_field_that_the_upstream_lacks_on_this_route_is_named(caller, upstream, path, stream):
    others = {"prompt": "a"} if "chat" in path else {"messages": user("a")}
    fields = {"temprature": 0, "a, b\n": 1, "mirostat": 2, "return_hidden_states": True, **others}
    own = {"custom_params": {"a": 1}, "separate_reasoning": False}
    neutral = {"bad_words": [], "best_of": 1, "absent": None}
    reply = caller.http.post(path, json=ROUTES[path] | fields | own | neutral | {"stream": stream})
    named = {"temprature", "a%2C%20b%0A", "mirostat", "return_hidden_states", *others}
    named |= {"separate_reasoning"} if path == "/v1/completions" else set()
    assert sorted(reply.headers["x-endstop-ignored"].split(", ")) == sorted(named)
    assert upstream.bodies[0].items() >= own.items()
    assert "x-endstop-ignored" not in caller.http.post(path, json=ROUTES[path]).headers


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_no_field_of_an_upstreams_own_is_taken_for_a_misspelt_constraint(dialect):
    own = dict.fromkeys(dialect.extensions.on_both_routes + dialect.extensions.only_in_chats, 2)
    body = parse_body(SidecarChatBody, {"messages": user("Hi"), **own})
    sent = forwarded(body, MediaGuard(()))
    assert (sent, ignored(body, [dialect.extensions], in_chat=True)) == (own, ())


@pytest.mark.parametrize("stream", [False, True])
def test_truncation_asks_again_until_the_upstream_takes_the_prompt(caller, upstream, stream):
    message = "Input length (9 tokens) exceeds the maximum allowed length (8 tokens)."
    too_long = [f"data: {json.dumps({'error': {'message': message, 'code': 400}})}\n\n"]
    upstream.play(lambda body: too_long if len(body["messages"]) > 4 else saying("Hi"))
    turns = [{"role": role, "content": f"{n}"} for n in range(9) for role in ("user", "assistant")]
    body = {"input": turns[:-1], "instructions": "Be brief.", "stream": stream}
    error = refusal(caller.http.post("/v1/responses", json=body))
    assert error["code"] == "context_length_exceeded"
    reply = caller.http.post("/v1/responses", json=body | {"truncation": "auto"})
    assert reply.is_success and '"text":"Hi"' in reply.text
    taken = [body["messages"] for body in upstream.bodies if len(body["messages"]) <= 4]
    assert [[each["content"] for each in chat] for chat in taken] == [["Be brief.", "7", "7", "8"]]


@pytest.mark.parametrize(("responses_part", "chat_part"), MEDIA)
def test_media_passes_through_from_both_routes(caller, upstream, responses_part, chat_part):
    assert caller.http.post("/v1/responses", json={"input": user([responses_part])}).is_success
    assert upstream.bodies[-1]["messages"] == user([chat_part])
    upstream.play(saying("Hi"))
    assert caller.chat("", messages=user([chat_part])).is_success
    assert upstream.bodies[-1]["messages"] == user([chat_part])


def test_an_image_from_a_tool_is_refused_and_not_dropped(caller):
    item = {"type": "function_call_output", "call_id": "a", "output": [MEDIA[0][0]]}
    error = refusal(caller.http.post("/v1/responses", json={"input": [item]}))
    assert "Only a user message" in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True},
        {"truncate_prompt_tokens": 5},
        {"grammar": 'start: "a"'},
        {"stop_token_ids": [5], "regex": "a"},
        {"bootstrap_host": "127.0.0.1"},
        {"kv_transfer_params": {"remote_host": "127.0.0.1"}},
        {"stop_regex": "a"},
        {"n_cmpl": 5},
        {"bad_words": ["a"]},
        {"allowed_token_ids": [5]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_kept_is_refused_and_never_sent(caller, upstream, fields):
    assert refusal(caller.chat("Hi", **fields))["param"] == next(iter(fields))
    assert upstream.bodies == []


def test_the_upstream_is_left_at_a_stop_or_when_the_client_leaves(caller, upstream):
    upstream.play(saying("one ", "tw", "o three", finish=None))
    choice = caller.choice("Hi", stop="two", include_stop_str_in_output=True)
    assert (choice["text"], choice["stop_reason"]) == ("one two", "two")
    wait_until(lambda: upstream.left == 1)
    body = {"messages": user("Hi"), "stream": True, "n": 2}
    with caller.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        wait_until(lambda: len(upstream.bodies) == 3)
        next(reply.iter_lines())
    wait_until(lambda: upstream.left == 3)


@pytest.mark.parametrize("stream", [False, True])
def test_unicode_line_separators_reach_the_caller(caller, upstream, stream):
    upstream.play(saying("a\u2028", "b\x85c\u2029"))
    assert caller.choice("Hi", stream=stream)["text"] == "a\u2028b\x85c\u2029"


def test_reasoning_is_passed_on_free_of_the_constraint_and_the_stops(caller, upstream):
    upstream.play([chunk(reasoning_content="so, no"), chunk("yes"), chunk(finish="stop")])
    choice = caller.choice("Hi", guided_choice=["yes"], stop="no")
    assert (choice["reasoning"], choice["text"]) == ("so, no", "yes")


def test_reasoning_that_runs_long_is_ended_by_asking_again_without(caller, upstream):
    def script(body):
        if "chat_template_kwargs" in body:
            return saying("yes")
        return [*(chunk(reasoning_content="m", tokens=n) for n in range(1, 40)), WAIT]

    upstream.play(script)
    reply = caller.chat("Hi", guided_choice=["yes"], max_tokens=40)
    [choice] = collected(reply)
    assert (choice["reasoning"], choice["text"]) == ("m" * 20, "yes")
    assert (upstream.bodies[1]["max_tokens"], reply.json()["usage"]["completion_tokens"]) == (
        20,
        21,
    )


def test_a_reply_that_is_cut_for_repeating_itself_is_marked_as_cut_off(caller, upstream):
    upstream.play(saying('["a', "a", finish="repetition"))
    choice = caller.choice("Hi", guided_json={"items": {"type": "string"}})
    assert (choice["text"], choice["finish_reason"]) == ('["aa', "length")


@pytest.mark.parametrize(
    "rest", [chunk(tool_calls=[{"index": 0}]), chunk(finish="stop", tokens=26)]
)
def test_a_call_that_the_upstream_parses_or_drops_is_an_error(caller, upstream, rest):
    upstream.play([chunk("So", tokens=1), rest])
    assert (
        "own parser"
        in refusal(caller.chat("Hi", tools=[{"function": {"name": "f"}}]), 502)["message"]
    )


def test_an_invalid_document_is_redrawn_with_another_seed(caller, upstream):
    upstream.play(lambda body: saying("[1,1]" if body["seed"] == 1 else "[1,2]"))
    schema = {"items": {"type": "integer"}, "uniqueItems": True}
    fields = {"guided_json": schema, "seed": 1, "temperature": 0.2, "stream": True}
    assert caller.choice("Hi", **fields)["text"] == "[1,2]"
    assert [body["temperature"] for body in upstream.bodies] == [0.2, 0.2]
    assert upstream.bodies[0]["seed"] == 1 != upstream.bodies[1]["seed"]
    upstream.play(saying("[1,1]"))
    assert "uniqueItems" in refusal(caller.chat("Hi", guided_json=schema), 422)["message"]


def test_a_document_that_meets_the_contexts_end_is_closed(caller, upstream):
    upstream.play(saying('{"a": "x', "y", finish="length"))
    options = {"json": record(a={"type": "string"}, b={}), "on_length": "close"}
    choice = caller.choice("Hi", structured_outputs=options, max_tokens=None)
    assert (json.loads(choice["text"])["a"], choice["closed_early"]) == ("xy", True)


@pytest.mark.parametrize("texts", [["no"], ["ye"]])
@pytest.mark.parametrize("fields", [{"regex": "yes"}, {"ebnf": 'root ::= "yes"'}])
def test_a_reply_that_ignores_the_grammar_is_never_a_success(caller, upstream, texts, fields):
    upstream.play(saying(*texts))
    assert refusal(caller.chat("Hi", **fields), 502)["code"] == "grammar_ignored"


FAULTS = {
    "html": ((200, HTML, "<html>"), 502),
    "html error": ((500, HTML, "<html>"), 502),
    "html 404": ((404, HTML, "<html>"), 502),
    "redirect": ((307, HTML, ""), 502),
    "wrong key": ((401, JSON, '{"error": "Unauthorized"}'), 502),
    "unavailable": ((503, JSON, "{}"), 503),
    "bad request": ((400, JSON, '{"object": "error", "message": "Too long"}'), 400),
    "unknown model": ((404, JSON, '{"error": {"message": "No such model"}}'), 404),
    "overloaded": ((429, HTML, "<html>"), 429),
    "nothing": (["data: [DONE]\n\n"], 502),
    "only comments": ([WAIT], 504),
    "broken JSON": (["data: {oh\n\n"], 502),
    "wrong shape": (['data: {"choices": [{"delta": {"content": 5}}]}\n\n'], 502),
    "no shape": (["data: [1]\n\n"], 502),
    "error event": (['data: {"error": {"message": "Out of memory", "code": 500}}\n\n'], 502),
    "abort": ([chunk(finish="abort")], 502),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_before_any_text_has_a_status(caller, upstream, name):
    script, status = FAULTS[name]
    upstream.play(script)
    reply = caller.chat("Hi", stream=True)
    assert upstream.url[7:] not in refusal(reply, status)["message"]
    assert ("retry-after" in reply.headers) == (status == 429)


@pytest.mark.parametrize("rest", [[], ["data: {oh\n\n"], [WAIT]], ids=["cut", "broken", "stalled"])
def test_a_fault_in_a_stream_is_an_error_event(caller, upstream, rest):
    upstream.play([chunk("Hello"), *rest])
    _, text, error = events(caller.chat("Hi", stream=True))
    assert text["choices"][0]["delta"] == {"content": "Hello"}
    assert "upstream" in error["error"]["message"]
    assert caller.chat("Hi").status_code == (504 if rest == [WAIT] else 502)


def test_models_and_metrics(caller, upstream):
    assert [card["id"] for card in caller.http.get("/v1/models").json()["data"]] == [
        "base",
        "adapter",
    ]
    assert refusal(caller.http.post("/tokenize", json={"prompt": "a"}))
    before = samples(caller.http.get("/metrics").text)
    upstream.play(saying("a", "b", "c"))
    assert len(collected(caller.chat("Hi", n=2))) == 2
    after = samples(caller.http.get("/metrics").text)
    name = "endstop_generation_tokens_total"
    assert (after[name] - before[name], after["endstop_upstream_up{upstream-1}"]) == (
        6,
        1,
    )


@pytest.mark.parametrize(("fields", "budget"), [({}, 16), ({"regex": "Hi"}, 2048)])
def test_each_prompt_of_a_completion_is_forwarded_and_echoed(caller, upstream, fields, budget):
    body = {"prompt": ["a", "b"], "echo": True, "n": 2, **fields}
    reply = caller.http.post("/v1/completions", json=body)
    assert [choice["text"] for choice in collected(reply)] == ["aHi", "aHi", "bHi", "bHi"]
    sent = sorted((each["prompt"], each["max_tokens"]) for each in upstream.bodies)
    assert sent == [("a", budget)] * 2 + [("b", budget)] * 2
    assert reply.json()["usage"]["prompt_tokens"] == 2 * 7


def test_a_quote_that_the_upstream_invents_is_never_a_success(caller, upstream):
    options = {"json": {"type": "string", "x-quote": True}, "field_report": True}
    upstream.play(saying('"Ada"'))
    [choice] = caller.chat("I am Ada.", structured_outputs=options).json()["choices"]
    assert choice["fields"] == [{"pointer": "", "confidence": None, "span": [5, 8], "message": 0}]
    assert refusal(caller.chat("I am Adam.", structured_outputs=options), 422)


def test_an_enum_has_no_options_and_costs_no_second_request(caller, upstream):
    upstream.play(saying('"b"'))
    options = {"json": {"enum": ["a", "b"]}, "field_report": True}
    [choice] = caller.chat("Hi", structured_outputs=options).json()["choices"]
    assert (choice["fields"], len(upstream.bodies)) == ([{"pointer": "", "confidence": None}], 1)


def test_results_are_forwarded_in_the_order_of_their_calls(caller, upstream):
    calls = [{"id": each, "function": {"name": "f", "arguments": "{}"}} for each in "ab"]
    results = [{"role": "tool", "tool_call_id": each, "content": f"<{each}>"} for each in "ba"]
    thought = [{"type": "thinking", "thinking": "Hm."}]
    asked = {"role": "assistant", "content": thought, "tool_calls": calls}
    assert caller.chat("", messages=[*user("Hi"), asked, *results]).is_success
    _, assistant, shown = upstream.bodies[-1]["messages"]
    assert shown["content"].index("<a>") < shown["content"].index("<b>")
    assert assistant["reasoning_content"] == "Hm."


def test_a_key_that_an_upstream_writes_twice_is_never_a_good_reply(caller, upstream):
    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    tag = {"format": {"type": "json_schema", "json_schema": schema}}
    for options in ({"json": schema}, {"structural_tag": json.dumps(tag)}):
        upstream.play(saying('{"a":1,"b":2,"a":3}'))
        assert "twice" in refusal(caller.chat("Hi", structured_outputs=options), 422)["message"]


def test_decisions_are_refused_by_name(caller):
    body = {"input": "Hi", "questions": [{"type": "predicate", "instructions": "Is it?"}]}
    error = refusal(caller.http.post("/v1/decisions", json=body))
    assert error["message"].startswith("A sidecar doesn't support /v1/decisions")
