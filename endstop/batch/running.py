"""Runs rows through a model, a bounded number at a time."""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from endstop.batch.answers import Answer, Send
from endstop.batch.images.sending import ImageSender
from endstop.batch.inputs.rows import InputRow
from endstop.batch.operations import Asker, Outcome
from endstop.contract.errors import BadRequest

Record = Callable[[InputRow, Outcome], None]
_READING_SECONDS = 0.02


class BatchModel(Protocol):
    """A local or remote model. A row's error is an `Answer`, and an exception stops the job."""

    concurrency: int
    """The most requests that are in flight. `answer` makes any more wait."""

    async def answer(self, route: str, body: dict[str, Any]) -> Answer: ...

    async def watch(self) -> None:
        """Runs beside the requests, until it is cancelled or raises."""


async def answer_row(row: InputRow, ask: Asker, send: Send) -> Outcome:
    if row.fault:
        return BadRequest(row.fault, code="unreadable_row")
    return await ask(row.for_prompt, send)


async def run_rows(rows: Iterator[InputRow], ask: Asker, model: BatchModel, record: Record) -> None:
    ready, reading = deque[InputRow](), asyncio.Lock()
    send = ImageSender().around(model.answer)

    def read_some() -> None:
        deadline = time.monotonic() + _READING_SECONDS
        for row in rows:
            ready.append(row)
            if len(ready) >= model.concurrency or time.monotonic() > deadline:
                return

    async def next_row() -> InputRow | None:
        """Rows are read in a thread, so that a slow document holds up no reply."""
        async with reading:
            if not ready:
                await asyncio.to_thread(read_some)
            return ready.popleft() if ready else None

    async def work() -> None:
        while row := await next_row():
            record(row, await answer_row(row, ask, send))

    try:
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(model.watch())
            await asyncio.wait([group.create_task(work()) for _ in range(model.concurrency)])
            watching.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@contextmanager
def interruptible() -> Iterator[None]:
    """Makes SIGTERM and Ctrl-C raise `KeyboardInterrupt`, and not end the process at once."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, signal.default_int_handler) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
