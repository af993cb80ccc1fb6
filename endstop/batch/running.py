"""Rows through a model, a bounded number at a time."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from endstop.batch.rows import InputRow
from endstop.batch.tasks import Answer, Line, RequestMaker, Task
from endstop.contract.errors import BadRequest


class BatchModel(Protocol):
    """It raises only what stops the whole job."""

    concurrency: int

    async def answer(self, route: str, body: dict[str, Any]) -> Answer: ...

    async def watch(self) -> None:
        """Runs beside the requests, until it is cancelled or raises."""


def request_for(make: RequestMaker, row: InputRow) -> tuple[str, dict[str, Any]] | Answer:
    """An answer, for a row that fails before it reaches a model."""
    try:
        if row.fault:
            raise BadRequest(row.fault, code="unreadable_row")
        return make(row)
    except BadRequest as error:
        return Answer.of(error)


async def run_rows(
    rows: Iterator[InputRow], task: Task, model: BatchModel, write: Callable[[Line], None]
) -> None:
    async def work() -> None:
        for row in rows:
            asked = request_for(task.request, row)
            write(
                task.line(row, asked if isinstance(asked, Answer) else await model.answer(*asked))
            )

    try:
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(model.watch())
            await asyncio.wait([group.create_task(work()) for _ in range(model.concurrency)])
            watching.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@contextmanager
def interruptible() -> Iterator[None]:
    """Inside it, SIGTERM and Ctrl-C are a `KeyboardInterrupt` and not an exit."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(number, signal.default_int_handler) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
