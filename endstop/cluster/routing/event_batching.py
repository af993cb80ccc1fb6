"""Batches a reply's events on their way from a worker to a gateway.

Each item sent through Ray costs about a millisecond of CPU time, more than a token costs on a GPU.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any

from endstop.contract.errors import EndstopError
from endstop.contract.events import Accepted, Delta, Event, Logprob


@dataclass(frozen=True)
class _Part:
    """Some of the next event's logprobs, which are too many to pickle at once."""

    field: str
    logprobs: tuple[Logprob, ...]


EventBatch = list[Event | _Part | EndstopError]
"""An error is sent as the last item of the last batch. If it were raised, Ray would wrap it."""

ACCEPTANCE_SECONDS = 1.0
"""How long `Accepted` is held back, so that it can share a batch with the first text."""
STREAMS_AT_FULL_RATE = 48
_MAX_LOGPROBS = 512
_LOGPROB_FIELDS = ("logprobs", "constrained_logprobs")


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


class BatchReader:
    """Unpacks one reply's batches into events, and raises the reply's error if it has one."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Logprob]] = {}

    def events(self, batch: EventBatch) -> Iterator[Event]:
        for item in batch:
            if isinstance(item, EndstopError):
                raise item
            if isinstance(item, _Part):
                self._parts.setdefault(item.field, []).extend(item.logprobs)
                continue
            whole: dict[str, Any] = {name: tuple(parts) for name, parts in self._parts.items()}
            self._parts.clear()
            yield replace(item, **whole) if whole else item


def _split(events: EventBatch) -> Iterator[EventBatch]:
    """Pickling holds the GIL, so a batch has a bounded number of logprobs."""
    batch: EventBatch = []
    held = 0
    for item in (item for event in events for item in _in_parts(event)):
        batch.append(item)
        held += sum(len(getattr(item, name, ())) for name in _LOGPROB_FIELDS)
        if held >= _MAX_LOGPROBS:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _in_parts(event: Any) -> Iterator[Event | _Part | EndstopError]:
    for name in _LOGPROB_FIELDS:
        if len(logprobs := getattr(event, name, ())) > _MAX_LOGPROBS:
            for start in range(0, len(logprobs), _MAX_LOGPROBS):
                yield _Part(name, logprobs[start : start + _MAX_LOGPROBS])
            event = replace(event, **{name: ()})
    yield event


def _take(gathered: EventBatch) -> EventBatch:
    """Empty the list into a batch, merging each choice's deltas of one kind into the first."""
    batch: EventBatch = []
    runs: dict[tuple[int, bool], tuple[int, list[Delta]]] = {}
    for event in gathered:
        if isinstance(event, Delta):
            place, run = runs.setdefault((event.choice, event.reasoning), (len(batch), []))
            run.append(event)
            if place < len(batch):
                continue
        batch.append(event)
    gathered.clear()
    for (choice, reasoning), (place, run) in runs.items():
        batch[place] = Delta(
            choice,
            "".join([delta.text for delta in run]),
            tuple([token for delta in run for token in delta.tokens]),
            tuple([logprob for delta in run for logprob in delta.logprobs]),
            reasoning,
        )
    return batch
