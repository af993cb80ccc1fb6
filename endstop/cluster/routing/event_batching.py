"""Batches a reply's events on their way from a worker to a gateway.

Each item sent through Ray costs about a millisecond of CPU time, more than a token costs on a GPU.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress

from endstop.contract.batches import (
    MAX_LOGPROBS,
    EventBatch,
    count_logprobs,
    in_parts,
    merge_deltas,
)
from endstop.contract.errors import EndstopError
from endstop.contract.events import Accepted, Event

ACCEPTANCE_SECONDS = 1.0
"""How long `Accepted` is held back, so that it can share a batch with the first text."""
STREAMS_AT_FULL_RATE = 48


def scaled_interval(interval: float, streams: int) -> float:
    """Lengthen the interval as streams are added, to bound a worker's batches per second.

    Otherwise a fully loaded GPU's batches would need more than the event loop's one core.
    """
    return interval * max(1, streams / STREAMS_AT_FULL_RATE)


async def batch_events(
    events: AsyncGenerator[Event, None], interval: Callable[[], float] | None
) -> AsyncGenerator[EventBatch, None]:
    """Send the first text and the end at once, and the events in between once per interval.

    With no interval, everything is sent at the end.
    """
    gathered: EventBatch = []
    has_new, over = asyncio.Event(), asyncio.Event()

    async def gather() -> None:
        try:
            async with aclosing(events):
                async for event in events:
                    gathered.append(event)
                    if interval is not None and not isinstance(event, Accepted):
                        has_new.set()
        except EndstopError as error:
            # Unsent text is dropped, so a gateway that has had none can try another worker.
            gathered[:] = [*(each for each in gathered if isinstance(each, Accepted)), error]
        finally:
            has_new.set()
            over.set()

    gathering = asyncio.create_task(gather())
    try:
        await _wait(has_new, ACCEPTANCE_SECONDS)
        while not over.is_set():
            had_new = has_new.is_set()
            has_new.clear()
            for batch in _split(_take(gathered)):
                yield batch
            if had_new and interval:
                await _wait(over, interval())
            await has_new.wait()
        await gathering
        for batch in _split(_take(gathered)):
            yield batch
    finally:
        gathering.cancel()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


def _split(events: EventBatch) -> Iterator[EventBatch]:
    batch: EventBatch = []
    held = 0
    for item in (item for event in events for item in in_parts(event)):
        batch.append(item)
        held += count_logprobs(item)
        if held >= MAX_LOGPROBS:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _take(gathered: EventBatch) -> EventBatch:
    batch = merge_deltas(gathered)
    gathered.clear()
    return batch
