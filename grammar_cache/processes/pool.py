"""A pool of child processes, for work that can't be interrupted or would hold the GIL for long."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from endstop.contract.errors import EndstopError, Unavailable
from endstop.grammar_cache.processes.forkserver import LENGTH

T = TypeVar("T")

RETIRE_SECONDS = 1.0
RETIRE_BYTES = 512 * 1024
"""A child isn't reused after a longer or larger job, since it may now hold much memory."""
START_SECONDS = 120.0
FORK_TRIES = 3
"""A dying fork server can drop two requests: one that it has read, and one sent before its socket
closes. The third request finds the socket closed, and restarts the fork server."""


class Crashed(Exception):
    """The child died before it answered."""


class Child:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._channel.setblocking(False)
        self._pid: int | None = None

    async def start(self, niceness: int) -> None:
        self._pid = pid = await self._receive()
        with contextlib.suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + niceness)

    @property
    def alive(self) -> bool:
        try:
            return self._channel.recv(1, socket.MSG_PEEK) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    async def run(self, request: bytes, seconds: float) -> Any:
        """Run a pickled job. A timeout or a cancellation kills the child."""
        started = time.monotonic()
        try:
            async with asyncio.timeout(seconds):
                await asyncio.get_running_loop().sock_sendall(self._channel, request)
                result = await self._receive()
        except BaseException as failure:
            self.kill()
            if isinstance(failure, ConnectionError):
                raise Crashed from None
            raise
        if time.monotonic() - started > RETIRE_SECONDS or len(request) > RETIRE_BYTES:
            self.kill()
        return result

    def kill(self) -> None:
        # If the child has died, another process may have its id by now.
        if self._pid is not None and self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._channel.close()

    async def _receive(self) -> Any:
        (length,) = LENGTH.unpack(await self._read(LENGTH.size))
        return pickle.loads(await self._read(length))

    async def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            count = await asyncio.get_running_loop().sock_recv_into(self._channel, rest)
            if not count:
                raise ConnectionResetError
            rest = rest[count:]
        return data


class ForkServer:
    """Starts `endstop.grammar_cache.processes.forkserver` at once, and again if it dies."""

    def __init__(self, make_state: Callable[[], object]) -> None:
        # The fork server unpickles the factory only after it has imported xgrammar with stubs.
        self._factory = pickle.dumps(make_state)
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            # A process group of its own gets no Ctrl-C, and one signal kills all of the group.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "endstop.grammar_cache.processes.forkserver"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                process_group=0,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            )
        self._stop = weakref.finalize(self, _stop, self._process, self._control)
        self._control.sendall(pickle.dumps(self._factory))
        # Wait until the factory is read, or that buffered read could swallow a fork request.
        self._control.recv(1)

    async def fork(self, niceness: int) -> Child:
        try:
            for _ in range(FORK_TRIES - 1):
                with contextlib.suppress(ConnectionError):
                    return await self._fork(niceness)
            return await self._fork(niceness)
        except OSError as failure:
            raise Unavailable(
                "The grammar compiler's process didn't start. Try again."
            ) from failure

    async def _fork(self, niceness: int) -> Child:
        if self._closed:
            raise Unavailable("The server is shutting down.")
        ours, theirs = socket.socketpair()
        child = Child(ours)
        try:
            with theirs:
                self._request(theirs)
            async with asyncio.timeout(START_SECONDS):
                await child.start(niceness)
        except BaseException:
            child.kill()
            raise
        return child

    def _request(self, channel: socket.socket) -> None:
        try:
            socket.send_fds(self._control, [b"\0"], [channel.fileno()])
        except ConnectionError:
            self._stop()
            self._start()
            socket.send_fds(self._control, [b"\0"], [channel.fileno()])

    def close(self) -> None:
        self._closed = True
        self._stop()


def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    control.close()


class Pool:
    """Runs up to `size` jobs at once, each in a child. An idle pool keeps one child."""

    def __init__(self, fork_server: ForkServer, size: int, niceness: int) -> None:
        self._fork_server = fork_server
        self._niceness = niceness
        self._slots = asyncio.Semaphore(size)
        self._idle: list[Child] = []
        self._busy = 0

    async def run(self, seconds: float, job: Callable[..., T], *arguments: object) -> T:
        """Call `job(state, *arguments)` in a child. The wait for a slot is outside `seconds`.

        Raises the job's `EndstopError`, or else `TimeoutError` or `Crashed` once the child is dead.
        """
        async with self._slots:
            self._busy += 1
            try:
                result: T = await self._run(pickle.dumps((job, arguments)), seconds)
            finally:
                self._busy -= 1
                if not self._busy:
                    self._trim(1)
        if isinstance(result, EndstopError):
            raise result
        return result

    def close(self) -> None:
        self._trim(0)

    async def _run(self, request: bytes, seconds: float) -> Any:
        try:
            child = self._take_idle() or await self._fork_server.fork(self._niceness)
            result = await child.run(request, seconds)
        except Crashed:
            # A child may be killed through no fault of its job, so the job gets one fresh child.
            child = await self._fork_server.fork(self._niceness)
            result = await child.run(request, seconds)
        if child.alive:
            self._idle.append(child)
        else:
            child.kill()
        return result

    def _take_idle(self) -> Child | None:
        while self._idle:
            if (child := self._idle.pop()).alive:
                return child
            child.kill()
        return None

    def _trim(self, keep: int) -> None:
        while len(self._idle) > keep:
            self._idle.pop().kill()
