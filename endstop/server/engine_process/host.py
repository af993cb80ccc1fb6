"""The engine's process, which loads the model and then answers the gateway's calls.

The event loop only admits requests and runs the grammar cache. The step thread writes its events
straight to the gateway's socket, so a step wakes no other thread here.
"""

import asyncio
import ctypes
import gc
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import uvloop

from endstop.config.settings import LogFormat
from endstop.contract.batches import MAX_LOGPROBS, count_logprobs, in_parts
from endstop.contract.errors import EndstopError
from endstop.contract.events import Delta, Event
from endstop.contract.request import Request
from endstop.contract.stats import WorkerStats
from endstop.server.engine_process.channel import MessageReader, encode, wait_for_message
from endstop.server.logs import start_logging
from endstop.server.memory import start_trimming

if TYPE_CHECKING:
    from endstop.grammar_cache.cache import GrammarCache
    from endstop.worker.engine import Engine

_PR_SET_PDEATHSIG = 1
_OBJECTS_BETWEEN_COLLECTIONS = 10_000
"""A step of a full batch holds a few thousand new objects, and frees them without a collection."""


@dataclass(frozen=True)
class EngineJob:
    """What the process is to run. A new interpreter gets this as a pickle."""

    start_grammars: Callable[[], "GrammarCache"]
    start_engine: Callable[["GrammarCache"], "Engine"]
    log_format: LogFormat


class _Host:
    _grammars: "GrammarCache"
    _engine: "Engine"

    def __init__(self, answers: socket.socket) -> None:
        self._answers = answers
        self._sending = threading.Lock()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._finished: dict[int, asyncio.Event] = {}

    async def serve(self, job: EngineJob, calls: socket.socket) -> None:
        """The first answer is the model's context length, or the error that stopped its load."""
        # The socket closes however the server ends, even in the middle of the load.
        reader = MessageReader(self._on_call, partial(os._exit, 0))
        await asyncio.get_running_loop().create_unix_connection(lambda: reader, sock=calls)
        try:
            self._grammars = job.start_grammars()
            self._engine = await asyncio.to_thread(job.start_engine, self._grammars)
        except Exception as error:
            self._send(_portable(error))
        else:
            self._send(self._engine.max_model_len)
        await asyncio.Event().wait()

    def _on_call(self, message: tuple[int, str | None, tuple[Any, ...], list[int]]) -> None:
        number, name, arguments, finished = message
        for each in finished:
            self._finished[each].set()
        if name:
            task = self._tasks[number] = asyncio.create_task(self._answer(number, name, arguments))
            task.add_done_callback(lambda _: self._tasks.pop(number))
        elif number in self._tasks:
            self._tasks[number].cancel()

    async def _answer(self, number: int, name: str, arguments: tuple[Any, ...]) -> None:
        owner, _, method = name.rpartition(".")
        call: Callable[..., Awaitable[object]] = getattr(self._grammars if owner else self, method)
        try:
            result = await call(*arguments)
            if name != "generate":
                self._send([(number, result)])
        except Exception as error:
            self._send([(number, _portable(error))])

    async def generate(self, number: int, request: Request) -> None:
        """The request holds its place until the gateway has read all of it, or cancels it."""
        async with self._engine.running(request, self._send_events, number) as state:
            finished = self._finished[number] = asyncio.Event()
            try:
                state.finished = await finished.wait()
            finally:
                del self._finished[number]

    async def warm_up(self) -> None:
        await self._grammars.warm_up()
        # Objects that survive start-up are permanent. Scanning them again would stall streams.
        gc.collect()
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()
        start_trimming()

    async def is_alive(self) -> bool:
        return (await self._engine.health()).alive

    async def stats(self) -> WorkerStats:
        return self._engine.stats()

    async def stop_steps(self) -> None:
        await asyncio.to_thread(self._engine.close)

    def _send_events(self, events: list[tuple[int, Event | EndstopError]]) -> None:
        message, logprobs = list[tuple[Any, ...]](), 0
        for number, event in events:
            if type(event) is Delta and not event.logprobs:
                message.append((number, event.choice, event.text, event.tokens, event.reasoning))
                continue
            for item in in_parts(event):
                message.append((number, item))
                if (logprobs := logprobs + count_logprobs(item)) >= MAX_LOGPROBS:
                    self._send(message)
                    message, logprobs = [], 0
        if message:
            self._send(message)

    def _send(self, message: object) -> None:
        """This blocks only while the gateway's event loop does, since a slow client has a queue."""
        data = encode(message)
        with self._sending, suppress(ConnectionError):
            self._answers.sendall(data)


def _portable(error: Exception) -> Exception:
    """An unexpected error may not survive a pickle, and would lose its traceback in one."""
    if isinstance(error, EndstopError):
        return error
    if isinstance(error, MemoryError):
        return MemoryError()
    return RuntimeError(f"In the engine's process:\n{''.join(traceback.format_exception(error))}")


def run(job: EngineJob, calls: socket.socket, answers: socket.socket) -> NoReturn:
    # A terminal or a service manager signals every process, but the server drains before it stops.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if sys.platform == "linux":
        # The event loop can't see its socket close while a native call holds the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    start_logging(job.log_format)
    uvloop.new_event_loop().run_until_complete(_Host(answers).serve(job, calls))
    raise AssertionError("The process ends when its socket closes.")


def main() -> None:
    gc.disable()
    calls, answers = (socket.socket(fileno=int(each)) for each in sys.argv[1:])
    for each in (calls, answers):
        each.set_inheritable(False)
    with suppress(EOFError):
        run(wait_for_message(calls), calls, answers)


if __name__ == "__main__":
    main()
