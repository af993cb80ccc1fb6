"""Finds the prefixes that several spans of a pass share, from their page tables alone.

Two tables have the same page at the same place only after a fork or a hit in the prefix cache. The
two sequences then have the same tokens up to that page's end, so either one's pages serve both, in
every group of layers. One entry therefore stands for a whole prefix, and no tables are compared.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from endstop.worker.model.batch import Batch
from endstop.worker.schedule.pages import PAGE

MOST_LEVELS = 3
"""Prefixes nest, as a system prompt, a task's examples and the prompt of some beams do."""
_FEWEST_PAGES = 8  # Fewer would save little more than their partial results cost.


class SharedPrefix(NamedTuple):
    spans: list[int]
    end: int
    """The length in tokens. It is whole pages, all of which earlier passes have written."""


def shared_prefixes(batch: Batch, windows: Sequence[int]) -> list[SharedPrefix]:
    """A prefix comes before the longer ones that extend it. `windows` are those of the groups."""
    group, starts = windows.index(max(windows)), batch.positions[batch.bounds[:-1]]
    # Once a window has slid, its table's first entries mean nothing.
    written = np.where(starts < windows[group], starts // PAGE, 0).tolist()
    tables = [each[group] for each in batch.tables]
    return list(_beyond(0, range(len(tables)), tables, written, MOST_LEVELS))


def _beyond(
    first: int, spans: Sequence[int], tables: list[Sequence[int]], written: list[int], levels: int
) -> Iterator[SharedPrefix]:
    """Yield what some of `spans` share after their `first` pages, which all of them share."""
    probe = first + _FEWEST_PAGES - 1
    spans = [span for span in spans if written[span] > probe]
    pages = [tables[span][probe] for span in spans]
    if len(set(pages)) == len(pages):
        return
    by_page = defaultdict(list)
    for span, page in zip(spans, pages, strict=True):
        by_page[page].append(span)
    for sharers in (each for each in by_page.values() if len(each) > 1):
        end, one = min(map(written.__getitem__, sharers)), tables[sharers[0]]
        for other in map(tables.__getitem__, sharers):
            if other[end - 1] != one[end - 1]:
                end = _parting(one, other, probe + 1, end)
        yield SharedPrefix(sharers, end * PAGE)
        if levels > 1:
            yield from _beyond(end, sharers, tables, written, levels - 1)


def _parting(one: Sequence[int], other: Sequence[int], first: int, end: int) -> int:
    """Return a place from `first` on where the tables differ, and agree on the page before."""
    return bisect_left(range(end), True, first, key=lambda index: one[index] != other[index])
