"""A reply's events in batches, as they cross from a worker's process to a gateway's."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from endstop.contract.errors import EndstopError
from endstop.contract.events import Delta, Event, Logprob

MAX_LOGPROBS = 512
"""Pickling holds the GIL, so a batch ends once it has this many logprobs."""
_LOGPROB_FIELDS = ("logprobs", "constrained_logprobs")


@dataclass(frozen=True)
class _Part:
    """Some of the next event's logprobs, which are too many to pickle at once."""

    field: str
    logprobs: tuple[Logprob, ...]


BatchItem = Event | _Part | EndstopError
EventBatch = list[BatchItem]
"""An error is sent as the last item of the last batch. If it were raised, Ray would wrap it."""


def in_parts(event: Any) -> Iterator[BatchItem]:
    """Yield the event, after any logprobs that are too many to travel with it."""
    for name in _LOGPROB_FIELDS:
        if len(logprobs := getattr(event, name, ())) > MAX_LOGPROBS:
            for start in range(0, len(logprobs), MAX_LOGPROBS):
                yield _Part(name, logprobs[start : start + MAX_LOGPROBS])
            event = replace(event, **{name: ()})
    yield event


def count_logprobs(item: BatchItem) -> int:
    return sum(len(getattr(item, name, ())) for name in _LOGPROB_FIELDS)


class BatchReader:
    """Unpacks one reply's batches into events, and raises the reply's error if it has one."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Logprob]] = {}

    def events(self, batch: EventBatch) -> Iterator[Event]:
        for item in batch:
            if isinstance(item, Exception):
                raise item
            if isinstance(item, _Part):
                self._parts.setdefault(item.field, []).extend(item.logprobs)
                continue
            whole: dict[str, Any] = {name: tuple(parts) for name, parts in self._parts.items()}
            self._parts.clear()
            yield replace(item, **whole) if whole else item


def merge_deltas(events: Iterable[BatchItem]) -> EventBatch:
    """Merge each choice's deltas of one kind into the first of them."""
    batch: EventBatch = []
    runs: dict[tuple[int, bool], tuple[int, list[Delta]]] = {}
    for event in events:
        if isinstance(event, Delta):
            place, run = runs.setdefault((event.choice, event.reasoning), (len(batch), []))
            run.append(event)
            if place < len(batch):
                continue
        batch.append(event)
    for (choice, reasoning), (place, run) in runs.items():
        batch[place] = Delta(
            choice,
            "".join([delta.text for delta in run]),
            tuple([token for delta in run for token in delta.tokens]),
            tuple([logprob for delta in run for logprob in delta.logprobs]),
            reasoning,
        )
    return batch
