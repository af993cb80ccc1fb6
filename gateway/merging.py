"""The events of a request's several prompts as one stream."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from contract.events import Event

Numbered = AsyncGenerator[tuple[int, Event], None]
"""Events, each with the index of its prompt."""


def merge(streams: Sequence[AsyncIterator[Event]]) -> Numbered:
    """The first error ends them all. The caller closes the streams, after the merged one."""
    return _alone(streams[0]) if len(streams) == 1 else _interleaved(streams)


async def _alone(stream: AsyncIterator[Event]) -> Numbered:
    async for event in stream:
        yield 0, event


async def _interleaved(streams: Sequence[AsyncIterator[Event]]) -> Numbered:
    # Unbounded, since the token budgets bound it. A task stands for the end of its stream.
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
        for reader in readers:
            reader.cancel()
        await asyncio.gather(*readers, return_exceptions=True)
