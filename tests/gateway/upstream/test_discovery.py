"""What a sidecar learns of an upstream's model, and what it does when that can't be read."""

import json

import pytest

from endstop.gateway.upstream.pool.discovery import _may_hold_files
from endstop.gateway.upstream.pool.probes import _MIXED
from tests.api.caller import user
from tests.gateway.tools.test_families import ASKING, CALLS, TOOLS, as_the_model_writes
from tests.gateway.upstream.stand_in import StandIn, saying, sidecar
from tests.gateway.wire import collected, refusal
from tests.processes import wait_until
from tests.vocabularies import real_template, real_tokenizer

FAMILY = "glm4moe"
DEFAULTS = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.1}
NO_THINKING = {"reasoning_effort": "none"}


def save_model(folder):
    real_tokenizer("smol").save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(real_template(FAMILY))
    (folder / "generation_config.json").write_text(json.dumps(DEFAULTS | {"do_sample": False}))


def sglang(folder, **settings):
    """It has the model from that folder, under another name."""
    upstream = StandIn(model_path=str(folder), tokenizer_path=str(folder), **settings)
    ids = real_tokenizer("smol").apply_chat_template(
        _MIXED, chat_template=real_template(FAMILY), add_generation_prompt=True, return_dict=False
    )
    upstream.prompt_tokens = len(ids)
    return upstream


def call(caller, upstream, **fields):
    """The body that the upstream got, once a call in the model's own syntax has been read."""
    upstream.play(saying(*as_the_model_writes(FAMILY, ("edit", CALLS[1]))))
    body = {"messages": ASKING, "tools": TOOLS, **NO_THINKING, **fields}
    [choice] = collected(caller.http.post("/v1/chat/completions", json=body))
    assert [(name, json.loads(text)) for name, text in choice["calls"]] == [("edit", CALLS[1])]
    [sent] = upstream.bodies
    return sent


def sampling(body):
    return {name: body[name] for name in (*DEFAULTS, "min_p") if name in body}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Gives a caller and an upstream by its model's name. One sidecar is before them all."""
    save_model(folder := tmp_path_factory.mktemp("model"))
    with (
        sglang(folder, context_length=4096, max_req_input_len=3000) as base,
        sglang(folder, served_model_name="openai", sampling_defaults="openai") as openai,
        sglang(folder, served_model_name="retemplated") as retemplated,
    ):
        retemplated.prompt_tokens += 1
        upstreams = {each.cards[0]["id"]: each for each in (base, openai, retemplated)}
        with sidecar(*(each.url for each in upstreams.values())) as caller:
            yield lambda name: (caller, upstreams[name])


def test_tools_are_refused_until_a_tokenizer_that_failed_has_loaded(tmp_path):
    save_model(tmp_path)
    whole = (file := tmp_path / "tokenizer.json").read_bytes()
    file.write_bytes(whole[:1000])
    with sglang(tmp_path) as upstream, sidecar(upstream.url) as caller:
        past = [*ASKING, {"role": "tool", "tool_call_id": "a", "content": "1"}]
        for reply in (
            caller.chat("Hi", tools=TOOLS, stream=True),
            caller.chat("", messages=past),
            caller.http.post("/tokenize", json={"messages": ASKING, "tools": TOOLS}),
            caller.http.post(
                "/v1/responses", json={"input": "Hi", "tools": [{"type": "function", "name": "f"}]}
            ),
        ):
            assert refusal(reply, 503)["code"] == "tokenizer_unavailable"
        assert upstream.bodies == []
        assert caller.choice("Hi")["text"] == "Hi"
        file.write_bytes(whole)
        wait_until(lambda: "Tool calls: glm45" in caller.http.server.output())
        assert sampling(call(caller, upstream)) == DEFAULTS


def test_a_syntax_that_the_user_names_needs_no_tokenizer(tmp_path):
    flags = ("--tool-call-parser", "glm45")
    with sglang(tmp_path) as upstream, sidecar(upstream.url, flags=flags) as caller:
        assert "Can't load the tokenizer" in caller.http.server.output()
        assert "messages" in call(caller, upstream)


def test_an_upstream_with_another_template_still_gets_the_models_own_syntax(pool):
    assert "messages" in call(*pool("retemplated"), model="retemplated")


def test_a_chat_sent_to_sglangs_completions_keeps_the_models_sampling_and_fits(pool):
    caller, upstream = pool("base")
    sent = call(caller, upstream)
    assert (sampling(sent), len(sent["prompt"]) + sent["max_tokens"]) == (DEFAULTS, 3000)
    sent = call(caller, upstream, temperature=1, top_k=0)
    assert sampling(sent) == DEFAULTS | {"temperature": 1, "top_k": -1}
    reply = caller.chat("Hi", tools=TOOLS, separate_reasoning=False, **NO_THINKING)
    assert reply.headers["x-endstop-ignored"] == "separate_reasoning"
    # Its chat route applies them itself, and a completion is the same as without us.
    upstream.play(saying("Hi"))
    caller.http.post("/v1/chat/completions", json={"messages": user("Hi")})
    caller.http.post("/v1/completions", json={"prompt": "Hi"})
    assert list(map(sampling, upstream.bodies)) == [{}, {}]


def test_sglang_that_is_told_to_use_openais_defaults_gets_none_of_the_models(pool):
    sent = call(*pool("openai"), model="openai")
    assert ("prompt" in sent, sampling(sent)) == (True, {})


def test_a_tokenizer_is_expected_on_the_hub_and_in_a_folder_even_one_that_cannot_be_read(tmp_path):
    (unreadable := tmp_path / "loop").symlink_to(unreadable)  # No mode would keep root out.
    for name in ("org/model", tmp_path, unreadable):
        assert _may_hold_files(str(name))
    for name in ("org/model-GGUF:Q4_K_M", tmp_path / "absent", "./absent", "smol"):
        assert not _may_hold_files(str(name))
