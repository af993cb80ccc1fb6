"""Runs rows through a model, a bounded number at a time."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from endstop.batch.rows import InputRow
from endstop.batch.tasks import Answer, Line, RequestMaker, Task
from endstop.contract.errors import BadRequest


class BatchModel(Protocol):
    """A local or remote model. A row's error is an `Answer`, and an exception stops the job."""

    concurrency: int

    async def answer(self, route: str, body: dict[str, Any]) -> Answer: ...

    async def watch(self) -> None:
        """Runs beside the requests, until it is cancelled or raises."""


async def answer_row(row: InputRow, make: RequestMaker, model: BatchModel) -> Answer:
    try:
        if row.fault:
            raise BadRequest(row.fault, code="unreadable_row")
        route, body = make(row)
    except BadRequest as error:
        return Answer.of(error)
    return await model.answer(route, body)


async def run_rows(
    rows: Iterator[InputRow], task: Task, model: BatchModel, write: Callable[[Line], None]
) -> None:
    async def work() -> None:
        for row in rows:
            write(task.line(row, await answer_row(row, task.request, model)))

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
