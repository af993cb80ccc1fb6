"""The gateway's end of the engine's process: a `TokenSource` that makes calls over a socket."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import psutil

from endstop.contract.batches import BatchReader, merge_deltas
from endstop.contract.errors import StartupError, Unavailable
from endstop.contract.events import Delta, Event, Finished, Health
from endstop.contract.request import Request
from endstop.contract.stats import WorkerStats
from endstop.server.engine_process import launch
from endstop.server.engine_process.channel import MessageReader, encode, wait_for_message
from endstop.server.engine_process.host import EngineJob

log = logging.getLogger("endstop")

_ENDED = "The worker has stopped: its process has ended."
_LONGEST_HOLD_SECONDS = 1.0
"""How long the engine may keep a finished request in memory, if no other call follows."""
_FEW_STREAMS = 16
"""With more calls open than this, a stream that is behind sends its waiting text as one chunk."""


class _Inbox:
    """The answers to one call. This costs a chunk less than an `asyncio.Queue` does."""

    __slots__ = ("_items", "_waiter")

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._waiter: asyncio.Future[None] | None = None

    def put(self, item: object) -> None:
        self._items.append(item)
        if (waiter := self._waiter) and not waiter.done():
            waiter.set_result(None)

    def wait(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        self._waiter = waiter = loop.create_future()
        if self._items:
            waiter.set_result(None)
        return waiter

    def take(self) -> list[Any]:
        items, self._items = self._items, []
        return items


class EngineProcess:
    """Call `wait_until_loaded`, then `connect` on the server's event loop, and `close` last."""

    _loop: asyncio.AbstractEventLoop
    _writer: asyncio.WriteTransport
    _reminder: asyncio.TimerHandle

    def __init__(self, job: EngineJob, device: str, listener: socket.socket) -> None:
        """Start the process, which loads the model while this one goes on."""
        (self._calls, calls), (self._answers, answers) = socket.socketpair(), socket.socketpair()
        with calls, answers:
            if launch.can_fork(device):
                pid = launch.fork(job, calls, answers, [self._calls, self._answers, listener])
            else:
                pid = launch.spawn(job, calls, answers, self._calls)
        self._process = psutil.Process(pid)
        self._numbers = count()
        self._inboxes: dict[int, _Inbox] = {}
        self._finished: list[int] = []
        self._stats = WorkerStats()
        self._has_ended = False

    def wait_until_loaded(self) -> int:
        """Return the model's context length, or raise the error that stopped its load."""
        try:
            answer: int | Exception = wait_for_message(self._answers)
        except EOFError:
            raise StartupError(f"The engine's process {self._end()}.") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def connect(self) -> None:
        self._loop = loop = asyncio.get_running_loop()
        reader = MessageReader(self._on_answers, self._on_end)
        await loop.create_unix_connection(lambda: reader, sock=self._answers)
        self._writer, _ = await loop.create_unix_connection(asyncio.Protocol, sock=self._calls)

    def close(self) -> None:
        self._has_ended = True
        self._end()
        self._calls.close()
        self._answers.close()

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        number, loop = next(self._numbers), self._loop
        inbox = self._begin(number, "generate", (number, request))
        unfinished, reader = len(request.choices), BatchReader()
        try:
            while unfinished:
                await inbox.wait(loop)
                batch = inbox.take()
                if len(batch) == 1 and type(batch[0]) is Delta and request.logprobs is None:
                    yield batch[0]
                    continue
                if len(self._inboxes) > _FEW_STREAMS and request.logprobs is None:
                    batch = merge_deltas(batch)
                for event in reader.events(batch):
                    if isinstance(event, Finished):
                        unfinished = 0 if event.last else unfinished - 1
                    yield event
        finally:
            del self._inboxes[number]
            if unfinished:
                self._write(number)
            else:
                self._note_finished(number)

    async def health(self) -> Health:
        try:
            alive: bool = await self.call("is_alive")
        except Unavailable:
            alive = False
        return Health(alive=alive, ready=alive)

    async def stats(self) -> WorkerStats:
        """Once the process has ended, the counters stay as they were last read."""
        try:
            stats: WorkerStats = await self.call("stats")
        except Unavailable:
            return replace(self._stats, running=0, waiting=0, sequences=0, kv_usage=0.0)
        self._stats = stats
        return stats

    async def stop_steps(self) -> None:
        """Unfinished requests get `Unavailable`. Finished replies can still be checked."""
        with suppress(Unavailable):
            await self.call("stop_steps")

    async def call(self, name: str, *arguments: object) -> Any:
        """Await a method in the engine's process. Cancelling this cancels it there."""
        inbox = self._begin(number := next(self._numbers), name, arguments)
        try:
            await inbox.wait(self._loop)
        except asyncio.CancelledError:
            self._write(number)
            raise
        finally:
            del self._inboxes[number]
        if isinstance(result := inbox.take()[0], Exception):
            raise result
        return result

    def _begin(self, number: int, name: str, arguments: tuple[object, ...]) -> _Inbox:
        if self._has_ended:
            raise Unavailable(_ENDED)
        self._write(number, name, arguments)
        inbox = self._inboxes[number] = _Inbox()
        return inbox

    def _note_finished(self, number: int) -> None:
        """The next message takes this along, which saves waking the other process."""
        if not self._finished:
            self._reminder = self._loop.call_later(_LONGEST_HOLD_SECONDS, self._write, number)
        self._finished.append(number)

    def _write(
        self, number: int, name: str | None = None, arguments: tuple[object, ...] = ()
    ) -> None:
        """With no name, the message cancels the call."""
        if not self._writer.is_closing():
            self._writer.write(encode((number, name, arguments, self._finished)))
        if self._finished:
            self._finished.clear()
            self._reminder.cancel()

    def _on_answers(self, answers: list[tuple[Any, ...]]) -> None:
        find = self._inboxes.get
        for answer in answers:
            if inbox := find(answer[0]):
                if len(answer) == 2:
                    inbox.put(answer[1])
                else:
                    _, choice, text, tokens, reasoning = answer
                    inbox.put(Delta(choice, text, tokens, (), reasoning))

    def _on_end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        for inbox in self._inboxes.values():
            inbox.put(Unavailable(_ENDED))
        self._loop.run_in_executor(None, self._log_end)

    def _log_end(self) -> None:
        log.error("No more requests can be served: the engine's process %s", self._end())

    def _end(self) -> str:
        """Kill the process if it still runs, wait for it, and say how it ended."""
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        status = self._process.wait() or 0
        if status == -signal.SIGKILL:
            return "was killed, as happens when the machine runs out of memory"
        if status < 0:
            return f"was ended by a signal ({signal.strsignal(-status)})"
        return f"ended with status {status}"
