"""Merges the events of a request's prompts into one stream."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import Any

from endstop.contract.events import Event

Numbered = AsyncGenerator[tuple[int, Event], None]
"""Events, each with the index of its prompt."""
_STARTED_AT_ONCE = 32
_SECONDS_BETWEEN_STARTS = 0.003
"""Starting a thousand prompts at once would stall the event loop, and on Ray a worker's too."""


async def wait_until_accepted(streams: Sequence[AsyncIterator[Event]]) -> None:
    """Wait for every stream's first event concurrently, since a remote source is slow."""
    if len(streams) == 1:
        await anext(streams[0])
        return
    firsts: list[asyncio.Future[Event]] = []
    try:
        for stream in streams:
            firsts.append(asyncio.ensure_future(anext(stream)))
            if len(firsts) > _STARTED_AT_ONCE:
                await asyncio.sleep(_SECONDS_BETWEEN_STARTS)
        await asyncio.gather(*firsts)
    finally:
        await stop(firsts)


async def stop(tasks: Sequence[asyncio.Future[Any]]) -> None:
    """Cancel the tasks that are still running, and wait until all have cleaned up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def merged(streams: Sequence[AsyncGenerator[Event, None]]) -> AsyncIterator[Numbered]:
    """An error in any stream ends the result. Leaving the context closes all the streams."""
    async with AsyncExitStack() as stack:
        for stream in streams:
            stack.push_async_callback(stream.aclose)
        events = _alone(streams[0]) if len(streams) == 1 else _interleaved(streams)
        yield await stack.enter_async_context(aclosing(events))


async def _alone(stream: AsyncIterator[Event]) -> Numbered:
    async for event in stream:
        yield 0, event


async def _interleaved(streams: Sequence[AsyncIterator[Event]]) -> Numbered:
    # `max_tokens` bounds this queue. A reader's task is queued when its stream has ended.
    queue: asyncio.Queue[tuple[int, Event] | asyncio.Task[None]] = asyncio.Queue()

    async def read(index: int, stream: AsyncIterator[Event]) -> None:
        async for event in stream:
            queue.put_nowait((index, event))

    readers = [asyncio.create_task(read(*numbered)) for numbered in enumerate(streams)]
    for reader in readers:
        reader.add_done_callback(queue.put_nowait)
    try:
        for _ in readers:
            while isinstance(item := await queue.get(), tuple):
                yield item
            item.result()
    finally:
        await stop(readers)
