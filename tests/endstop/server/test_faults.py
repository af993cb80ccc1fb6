"""A real server without Ray, under clients that leave, stall or crowd it, and under signals."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import psutil
import pytest

from tests.gateway.wire import refusal
from tests.models import CONTEXT, tiny_model
from tests.processes import running, wait_until
from tests.servers import serve

ENDLESS = {"prompt": "Once", "max_tokens": CONTEXT - 100, "ignore_eos": True}
SHORT = {"prompt": "Once", "max_tokens": 5, "ignore_eos": True}
# A client is slow to make, and tests ask in a loop. It keeps no connection, so each is new.
HTTP = httpx.Client(timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


@pytest.fixture(scope="module")
def crowded():
    flags = "--max-num-seqs 4 --max-queue 2 --client-timeout 2 --cpu-threads 1 --shutdown-timeout 0"
    flags += " --compile-timeout 2"
    with serve(tiny_model(), *flags.split()) as server:
        yield server


@pytest.fixture
def server(crowded):
    yield crowded
    wait_until(lambda: is_idle(crowded))
    assert "Traceback" not in crowded.output()


def metric(server, name):
    text = HTTP.get(f"{server.url}/metrics").text
    return sum(map(float, re.findall(rf"^endstop_{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE)))


def is_idle(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    return not any(metric(server, name) for name in (*gauges, "num_requests_in_flight"))


def status(server, route):
    return HTTP.get(server.url + route).status_code


def complete(server, body, headers=None):
    return HTTP.post(f"{server.url}/v1/completions", json=body, headers=headers)


def stream(server, body):
    url = f"{server.url}/v1/completions"
    return HTTP.stream("POST", url, json=body | {"stream": True})


@contextmanager
def unread(server, body):
    """Send a request and read nothing. Leaving the block hangs up."""
    content = json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Length: {len(content)}\r\n\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", httpx.URL(server.url).port))
        connection.sendall(head.encode() + content)
        yield


def last_events(reply):
    *_, error, done = reply.read().decode().strip().split("\n\n")
    return json.loads(error.removeprefix("data: "))["error"]["message"], done


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_stops_its_work_and_frees_its_pages(server, streamed):
    with unread(server, ENDLESS | {"stream": streamed, "n": 2}):
        wait_until(lambda: metric(server, "kv_cache_usage_perc"))
    wait_until(lambda: is_idle(server))
    before = metric(server, "generation_tokens_total")
    assert complete(server, SHORT).status_code == 200
    wait_until(lambda: is_idle(server))
    assert metric(server, "generation_tokens_total") == before + SHORT["max_tokens"]


@pytest.mark.slow
def test_a_client_that_stops_reading_is_dropped_while_others_are_served(server):
    # The echo is megabytes, which fills the sockets' buffers at once.
    fat = {"prompt": [300] * 2000, "echo": True, "logprobs": 20, "n": 16, "max_tokens": 100_000}
    with unread(server, ENDLESS | fat | {"stream": True}):
        wait_until(lambda: metric(server, "num_requests_running"))
        assert complete(server, SHORT).status_code == 200
        wait_until(lambda: is_idle(server))


def test_a_full_queue_answers_429_and_capacity_returns(server):
    with ExitStack() as clients:
        for _ in range(6):
            clients.enter_context(unread(server, ENDLESS))
        gauges = ("num_requests_running", "num_requests_waiting")
        wait_until(lambda: sum(metric(server, name) for name in gauges) == 6)
        refused = complete(server, SHORT)
        assert (refused.status_code, int(refused.headers["retry-after"]) > 0) == (429, True)
        assert status(server, "/health") == 200
    wait_until(lambda: is_idle(server))
    assert complete(server, SHORT).status_code == 200


def test_every_request_of_a_burst_gets_a_reply_or_a_429(server):
    before = metric(server, "request_success_total")
    with ThreadPoolExecutor(30) as pool:
        replies = pool.map(lambda _: complete(server, SHORT | {"max_tokens": 50}), range(60))
        statuses = [reply.status_code for reply in replies]
    assert statuses.count(200) + statuses.count(429) == 60
    assert statuses.count(200) >= 4 + 2
    wait_until(lambda: metric(server, "request_success_total") == before + statuses.count(200))


@pytest.mark.parametrize("hog", [ENDLESS | {"n": 64}, SHORT | {"prompt": [5] * (CONTEXT - 100)}])
def test_a_large_n_or_a_long_prompt_does_not_starve_a_short_request(server, hog):
    with unread(server, hog):
        wait_until(lambda: metric(server, "num_requests_running"))
        assert complete(server, SHORT).status_code == 200
        wait_until(lambda: metric(server, "num_requests_in_flight") == 1)


def test_a_slow_grammar_is_refused_while_another_request_is_served(server):
    slow = {"regex": r"(a|b)*a(a|b){24}(\w+\s?){1,50}", "backend": "outlines"}
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(complete, server, {"prompt": "Go", "structured_outputs": slow})
        wait_until(lambda: metric(server, "num_requests_in_flight"))
        assert complete(server, SHORT).status_code == 200
        assert not refused.done()
        assert refusal(refused.result())["code"] == "compile_timeout"


@pytest.mark.slow
def test_sigterm_fails_ready_and_ends_with_an_error_what_outlasts_the_grace():
    with serve(tiny_model(), "--shutdown-timeout", "2", "--cpu-threads", "1") as server:
        family = psutil.Process(server.pid).children(recursive=True)
        with stream(server, ENDLESS) as endless:
            server.process.terminate()
            wait_until(lambda: status(server, "/ready") == 503)
            assert status(server, "/health") == 200
            assert last_events(endless) == ("The worker is shutting down.", "data: [DONE]")
        assert server.process.wait(60) == 0
        assert server.output().splitlines()[-1].startswith("/v1/completions")
        wait_until(lambda: not any(running(member.pid) for member in family))


STICKING = """
import threading
from endstop.worker.step.core import EngineCore
EngineCore.step = lambda self: threading.Event().wait()
from endstop.cli import main
main()
"""


@pytest.mark.slow
def test_a_stuck_step_fails_health_and_the_json_log_holds_no_key_or_prompt():
    flags = "--step-timeout 1 --log-format json --api-key hunter2 --metrics-prefix acme_"
    flags += " --cpu-threads 1 --device cpu"
    with serve(tiny_model(), *flags.split(), program=("-c", STICKING)) as server:
        assert status(server, "/health") == 200
        assert "acme_generation_tokens_total" in HTTP.get(f"{server.url}/metrics").text
        assert complete(server, SHORT).status_code == 401
        body = SHORT | {"prompt": "my private prompt"}
        stuck = complete(server, body, {"Authorization": "Bearer hunter2"})
        assert (stuck.status_code, status(server, "/health")) == (503, 503)

        server.process.terminate()
        assert server.process.wait(60) == 0
        lines = [json.loads(line) for line in server.output().splitlines()]
        (line,) = [
            each for each in lines if each.get("request_id") == stuck.headers["x-request-id"]
        ]
        assert line["status"] == 503
        assert not re.search("hunter2|private", server.output())
