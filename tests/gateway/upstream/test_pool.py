import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.api.caller import user
from tests.gateway.upstream.stand_in import StandIn, chunk, saying, sidecar
from tests.gateway.wire import events, refusal, samples
from tests.processes import free_port, wait_until
from tests.servers import launch

STREAM = {"messages": user("Hi"), "stream": True}


def test_requests_go_to_the_least_busy_and_are_retried_elsewhere_until_text_is_sent():
    with StandIn() as one, StandIn() as two, sidecar(one.url, two.url) as caller:
        one.play(saying("a", finish=None))
        with ExitStack() as stack:
            while not one.bodies:
                stack.enter_context(caller.http.stream("POST", "/v1/chat/completions", json=STREAM))
            assert [caller.choice("Hi")["text"] for _ in range(4)] == ["Hi"] * 4
            assert len(one.bodies) == 1
        wait_until(lambda: one.left)

        for fault in ((500, "text/html", "<html>"), (429, "text/html", ""), [chunk("Hel")]):
            one.play(fault)
            assert [caller.choice("Hi")["text"] for _ in range(4)] == ["Hi"] * 4
            assert one.bodies
        ends = [events(caller.chat("Hi", stream=True))[-1] for _ in range(4)]
        assert 0 < sum("error" in end for end in ends) < 4


def test_no_upstream_answers_for_anothers_model_even_when_that_is_down():
    with ExitStack() as first, StandIn(served_model_name="other") as two:
        one = first.enter_context(StandIn())
        with sidecar(one.url, two.url) as caller:
            assert {caller.chat("Hi").json()["model"] for _ in range(4)} == {"base"}
            assert (len(one.bodies), two.bodies) == (4, [])
            first.close()
            for _ in range(2):
                assert refusal(caller.chat("Hi", model="base"), 503)
            assert caller.chat("Hi").json()["model"] == "other"
            assert [body["model"] for body in two.bodies] == ["other"]


@pytest.mark.slow
def test_it_starts_before_its_upstream_and_follows_it_up_and_down():
    port = free_port()
    with sidecar(f"http://127.0.0.1:{port}", ready=False) as caller:

        def state():
            text = caller.http.get("/metrics").text
            assert "127.0.0.1" not in text
            up = samples(text)["endstop_upstream_up{upstream-1}"]
            return caller.http.get("/health").status_code, caller.http.get("/ready").status_code, up

        assert state() == (200, 503, 0)
        assert refusal(caller.chat("Hi"), 503)
        with StandIn(port=port):
            wait_until(lambda: state() == (200, 200, 1))
            assert caller.choice("Hi")["text"] == "Hi"
        assert refusal(caller.chat("Hi"), 503)
        assert state() == (200, 503, 0)
        with StandIn(port=port, enforces=False):
            wait_until(lambda: "ignores a grammar" in caller.http.server.output())
            assert state() == (200, 503, 0)


@pytest.mark.slow
def test_an_upstream_that_lists_its_models_but_draws_nothing_is_not_ready():
    with StandIn() as upstream, sidecar(upstream.url, flags=("--upstream-timeout", 0.3)) as caller:
        upstream.hung = True
        wait_until(lambda: caller.http.get("/ready").status_code == 503)
        upstream.hung = False
        wait_until(lambda: caller.http.get("/ready").is_success)


def test_with_no_tokenizer_an_upstream_that_eats_calls_gets_no_tools():
    with StandIn(eats_calls=True) as upstream, sidecar(upstream.url) as caller:
        assert "intercepts tool calls" in caller.http.server.output()
        error = refusal(caller.chat("Hi", tools=[{"function": {"name": "f"}}]))
        assert (error["param"], "--tokenizer" in error["message"]) == ("tools", True)
        assert caller.choice("Hi")["text"] == "Hi"


def test_at_the_end_of_the_grace_a_stream_gets_an_error():
    with StandIn() as upstream, sidecar(upstream.url, flags=("--shutdown-timeout", 0)) as caller:
        upstream.play(saying("a", finish=None))
        with caller.http.stream("POST", "/v1/chat/completions", json=STREAM) as reply:
            caller.http.server.process.terminate()
            reply.read()
        assert "shutting down" in events(reply)[-1]["error"]["message"]
        assert caller.http.server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("traits", "flags", "cause"),
    [
        ({"enforces": False}, "--upstream {}", "ignores a grammar"),
        ({"ignores_salts": True}, "--upstream {} --api-key a --api-key b", "ignores cache_salt"),
        ({"owned_by": "someone"}, "--upstream {}", "--upstream-kind"),
        ({}, "--upstream {} --upstream-kind vllm", "ignores a grammar in the dialect of vLLM"),
        ({}, "--upstream localhost:8000", "--upstream: "),
        ({}, "", "--upstream http://HOST:PORT"),
    ],
)
def test_an_upstream_that_cannot_be_used_is_told_in_a_line(traits, flags, cause):
    with (
        StandIn(**traits) as upstream,
        launch(*flags.format(upstream.url).split(), command="sidecar") as server,
    ):
        assert server.process.wait(60) == 1
        assert cause in server.output().splitlines()[-1]
        assert "Traceback" not in server.output()


def test_it_loads_neither_torch_nor_a_tokenizer():
    code = "import sys, endstop.commands.sidecar\n"
    code += "print({'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
