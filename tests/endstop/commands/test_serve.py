"""Real server processes, from their flags to their exit."""

import json
import re
import signal
import subprocess

import httpx
import psutil
import pytest

from tests.conftest import SMOL
from tests.models import tiny_model
from tests.processes import running, wait_until
from tests.redis_server import PASSWORD, redis_server
from tests.servers import COLD, launch, serve, smol_server

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
}
QUESTION = [{"role": "user", "content": "Name a city in France, as JSON."}]


def post(server, route, **body):
    return httpx.post(server.url + route, json=body, timeout=120)


def chat(server, **fields):
    return post(server, "/v1/chat/completions", messages=QUESTION, **fields)


def text_of(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def family_of(server):
    return psutil.Process(server.pid).children(recursive=True)


def test_the_request_that_start_up_suggests_works():
    example = re.search(r"curl .*?}'", smol_server().output(), re.DOTALL)[0]
    reply = subprocess.run(example, shell=True, capture_output=True, check=True, timeout=120)
    assert json.loads(reply.stdout)["choices"][0]["message"]["content"] in ("yes", "no")


def test_a_second_server_gets_the_grammar_from_redis_and_gives_the_same_reply():
    with (
        redis_server() as redis,
        launch(tiny_model(), "--cpu-threads", 1, "--redis", redis.url) as first,
        launch(tiny_model(), "--cpu-threads", 1, env={"ENDSTOP_REDIS": redis.url}) as second,
    ):
        assert first.url != second.url
        replies = []
        for server in (first, second, second):
            replies.append(chat(server, guided_json=SCHEMA, temperature=0, max_tokens=40))
            wait_until(redis.entries)
        tiers = [reply.headers["x-endstop-grammar-cache"] for reply in replies]
        assert tiers == ["compiled", "redis", "memory"]
        assert len({text_of(reply) for reply in replies}) == 1

        redis.stop()
        assert text_of(chat(first, guided_choice=["Paris"])) == "Paris"
        assert PASSWORD not in first.output() + second.output()

        family = family_of(first) + family_of(second)
        first.process.send_signal(signal.SIGINT)
        second.process.kill()
        assert first.process.wait(60) == 0
        assert "Traceback" not in first.output()
        wait_until(lambda: not any(running(member.pid) for member in family))


@pytest.mark.slow
def test_flags_reach_the_server_and_sigterm_lets_a_stream_finish(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("Q: {{ messages[0].content }}", encoding="utf-8-sig")
    (tmp_path / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 7}')
    flags = "--served-model-name one two --max-model-len 200 --max-n 2 --disable-any-whitespace"
    flags += " --enforce-eager --enable-auto-tool-choice --tool-call-parser hermes"
    flags += " --shutdown-timeout 100 --cpu-threads 1"
    files = ["--chat-template", template, "--generation-config", tmp_path]
    with serve(SMOL, *flags.split(), *files) as server:
        models = httpx.get(f"{server.url}/v1/models").json()["data"]
        assert [model["id"] for model in models] == ["one", "two"]
        tokens = post(server, "/tokenize", messages=QUESTION).json()["tokens"]
        prompt = post(server, "/detokenize", tokens=tokens).json()["prompt"]
        assert prompt == "Q: " + QUESTION[0]["content"]

        first, second = (chat(server, model="two", ignore_eos=True) for _ in range(2))
        assert text_of(first) == text_of(second)
        assert first.json()["usage"]["completion_tokens"] == 7
        document = text_of(chat(server, guided_json=SCHEMA, max_tokens=60))
        assert re.fullmatch(r'{"city": ".*", "big": \w+}', document)
        for refused in ({"max_tokens": 200}, {"n": 3}):
            assert chat(server, **refused).status_code == 400

        body = {"prompt": "Once", "max_tokens": 30, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=120) as stream:
            server.process.terminate()
            events = stream.read().decode()
        assert re.search(r'"finish_reason": ?"length"', events)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.output()


def test_ctrl_c_during_start_up_leaves_no_traceback():
    with launch(SMOL, program=COLD) as server:
        wait_until(lambda: "Reading" in server.output())
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 128 + signal.SIGINT
        assert "Traceback" not in server.output()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-cache-memory-bytes", "900T"], "memory"),
        (["--chat-template", "a\n{% if %}"], "--chat-template, line 2"),
    ],
)
def test_a_start_that_fails_late_ends_with_one_line(flags, cause):
    with launch(tiny_model(), *flags) as server:
        assert server.process.wait(240) == 1
        last = server.output().splitlines()[-1]
        assert last.startswith("endstop: ")
        assert cause in last
        assert "Traceback" not in server.output()
