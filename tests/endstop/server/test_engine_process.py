"""The engine's process: what crosses to it and back, and how either process's end is handled."""

import json
import os
import re
import signal
import socket
import time
from contextlib import ExitStack, closing
from functools import partial

import psutil
import pytest

from endstop.contract.batches import MAX_LOGPROBS
from endstop.contract.errors import StartupError
from endstop.server.engine_process.channel import MessageReader, encode, wait_for_message
from endstop.server.engine_process.client import EngineProcess
from endstop.server.engine_process.host import EngineJob
from tests.endstop.server.test_faults import (
    ENDLESS,
    SHORT,
    complete,
    last_events,
    metric,
    status,
    stream,
)
from tests.models import tiny_model
from tests.processes import running, wait_until
from tests.servers import serve, tiny_server

ENDED = "The worker has stopped: its process has ended."
AS_ON_A_GPU = """
import torch
torch.cuda.device_count = lambda: 1
from endstop.cli import main
main()
"""


def engine_of(server):
    [engine] = psutil.Process(server.pid).children()
    return engine


def choices_in(reply):
    events = re.findall(r"^data: ({.*)$", reply.read().decode(), re.MULTILINE)
    return [json.loads(event)["choices"][0] for event in events]


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_messages_arrive_whole_however_their_bytes_are_cut(size):
    messages, received = [[(1, "é" * 300)], (), (2, None, (), [1])], []
    data, reader = b"".join(map(encode, messages)), MessageReader(received.append, lambda: None)
    for start in range(0, len(data), size):
        reader.data_received(data[start : start + size])
    assert received == messages


def test_a_blocking_read_takes_one_message_and_notices_one_that_is_cut_off():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(encode("first") + encode("second")[:-1])
        theirs.close()
        assert wait_for_message(ours) == "first"
        with pytest.raises(EOFError):
            wait_for_message(ours)


def test_logprobs_that_cross_in_parts_equal_those_that_cross_one_at_a_time():
    length = MAX_LOGPROBS + 50
    body = SHORT | {"max_tokens": length, "logprobs": 0, "temperature": 0}
    body |= {"logit_bias": {"1000": 100}}
    whole = complete(tiny_server(), body).json()["choices"][0]["logprobs"]["token_logprobs"]
    with stream(tiny_server(), body) as reply:
        streamed = [p for each in choices_in(reply) for p in each["logprobs"]["token_logprobs"]]
    assert len(whole) == length
    assert whole == pytest.approx(streamed, abs=1e-3)


@pytest.mark.slow
def test_streams_catch_up_after_a_pause_and_end_with_an_error_if_the_engine_dies():
    with serve(tiny_model(), "--cpu-threads", 1, "--no-drafts") as server:
        engine = engine_of(server)
        family = engine.children(recursive=True)
        body = SHORT | {"max_tokens": 1500, "logit_bias": {"300": 100}}
        expected = complete(server, body).json()["choices"][0]["text"]
        with ExitStack() as clients:
            replies = [clients.enter_context(stream(server, body)) for _ in range(20)]
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(0.3)  # The engine goes on, and its events pile up.
            server.process.send_signal(signal.SIGCONT)
            texts = [[each["text"] for each in choices_in(reply)] for reply in replies]
        assert {"".join(each) for each in texts} == {expected}
        assert len(texts[-1]) < 1500

        generated = metric(server, "generation_tokens_total")
        with stream(server, ENDLESS) as endless:
            engine.kill()
            assert last_events(endless) == (ENDED, "data: [DONE]")
        for later in (SHORT, SHORT | {"guided_choice": ["a"], "ignore_eos": False}):
            refused = complete(server, later)
            assert (refused.status_code, refused.json()["error"]["message"]) == (503, ENDED)
        assert (status(server, "/health"), status(server, "/ready")) == (503, 503)
        assert metric(server, "generation_tokens_total") == generated == 21 * 1500
        wait_until(lambda: "the engine's process was killed" in server.output())
        wait_until(lambda: not any(running(member.pid) for member in family))
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.output()


@pytest.mark.slow
def test_a_new_interpreter_serves_outlasts_a_ctrl_c_and_dies_with_its_server():
    flags = ["--cpu-threads", 1, "--log-format", "json"]
    with serve(tiny_model(), *flags, program=("-c", AS_ON_A_GPU)) as server:
        engine = engine_of(server)
        family = [engine, *engine.children(recursive=True)]
        assert "endstop.server.engine_process.host" in engine.cmdline()
        engine.send_signal(signal.SIGINT)
        engine.terminate()
        reply = complete(server, {"prompt": "Go", "guided_choice": ["yes"]})
        assert reply.json()["choices"][0]["text"] == "yes"
        messages = [json.loads(line)["message"] for line in server.output().splitlines()]
        assert "Loading the weights" in messages

        # A suspended process is like one in a native call: it can't see its socket close.
        engine.suspend()
        server.process.kill()
        wait_until(lambda: not any(running(member.pid) for member in family))


@pytest.mark.parametrize(
    ("start", "error", "cause"),
    [
        (partial(os._exit, 3), StartupError, "The engine's process ended with status 3"),
        (partial(signal.raise_signal, signal.SIGKILL), StartupError, "runs out of memory"),
        (partial(int, "x"), RuntimeError, "(?s)Traceback.*ValueError: invalid literal"),
    ],
)
def test_a_start_that_crashes_says_how(start, error, cause, monkeypatch):
    monkeypatch.setattr("endstop.server.engine_process.launch.can_fork", lambda device: False)
    engine = EngineProcess(EngineJob(start, print, "text"), "cpu", None)
    with closing(engine), pytest.raises(error, match=cause):
        engine.wait_until_loaded()
