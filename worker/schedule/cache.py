"""The KV cache manager: which pages each sequence holds, and how much of a prompt is cached.

A sequence has a page table for each group of layers. It holds the pages from the first that its
next token can see, which is page 0 in a group with no window.
"""

from array import array
from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NamedTuple, TypeVar

from endstop.worker.schedule.layout import NO_WINDOW, StateLayout
from endstop.worker.schedule.pages import PAGE, PagePool, pages_for
from endstop.worker.schedule.recurrence import NO_RECURRENCE, Recurrence
from endstop.worker.schedule.sequence import Sequence

S = TypeVar("S", bound=Sequence)

_UNSEEN = 0  # The entry for a page that has slid out of its window. It is never read.


class PrefixHit(NamedTuple):
    """The part of a sequence that is in the prefix cache."""

    tokens: int
    pages: list[list[int]]
    """Each group's pages, from the first that the next token attends to."""
    diverges: int
    """Where the sequence departs from cached prompts. This exceeds `tokens` if state is missing."""


@dataclass(eq=False)
class CacheManager:
    """Serves models with no recurrent layers. The pool must be able to hold any one sequence."""

    _layout: StateLayout
    _page_count: int
    _slot_count: int
    _copy_page: Callable[[int, int], None]
    max_tokens: int
    """The token budget of one forward pass."""
    _cache_prefixes: bool = True

    def __post_init__(self) -> None:
        self.pool = PagePool(self._page_count)
        self.max_sequences = self.max_tokens
        self._windows = self._layout.windows
        self._sliding = [(group, w) for group, w in enumerate(self._windows) if w != NO_WINDOW]

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return self.pool.usage

    def find(self, sequence: Sequence) -> PrefixHit:
        """Return the longest prefix for which every layer has what the next token needs."""
        wanted = sequence.scored_from if sequence.scores_prompt else len(sequence.tokens)
        count = wanted // PAGE if self._cache_prefixes else 0
        found: dict[int, list[int]] = {}
        for group, window in enumerate(self._windows):
            if window == NO_WINDOW:
                found[group] = self._run_of_pages(sequence, group, 0, count)
                count = len(found[group])
        diverges = count * PAGE
        while True:
            count = self._resumable(sequence, count)
            # The last token is always computed: its logits are what gets sampled.
            tokens = min(count * PAGE, len(sequence.tokens) - 1)
            for group, window in self._sliding:
                first = _first_seen(tokens, window)
                found[group] = self._run_of_pages(sequence, group, first, count)
                if first + len(found[group]) < count:
                    count = first + len(found[group])  # Any longer hit needs the missing page too.
                    break
            else:
                pages = [found[group][:count] for group in sorted(found)]
                return PrefixHit(tokens, pages, diverges)

    def request_prefix(
        self, sequence: Sequence, hit: PrefixHit, running: Collection[Sequence]
    ) -> bool:
        """Ask running prompts to cache a shared prefix. Return True if the sequence should wait."""
        return False

    def fits(self, sequence: Sequence, hit: PrefixHit, running: Collection[Sequence]) -> bool:
        # A page that others hold costs nothing, unless it slides out and has to be replaced.
        kept, last = 0, len(sequence.tokens) - 1
        for pages, window in zip(hit.pages, self._windows, strict=True):
            sliding_out = _first_seen(last, window) - _first_seen(hit.tokens, window)
            kept += sum(self.pool.ref_count(page) > 0 for page in pages[sliding_out:])
        return self._peak(sequence, hit.tokens) - kept + self._headroom(running) <= self.pool.free

    def would_fit(self, sequence: Sequence, staying: Collection[Sequence]) -> bool:
        """Whether the sequence would fit, even with no hit, if only `staying` were running."""
        held = set(chain.from_iterable(map(self.pages_of, staying)))
        return self._peak(sequence, 0) + self._headroom(staying) <= self.pool.size - len(held)

    def admit(self, sequence: Sequence, hit: PrefixHit) -> None:
        sequence.computed = hit.tokens
        for pages, window in zip(hit.pages, self._windows, strict=True):
            self.pool.share(pages)
            sequence.tables.append(array("q", [_UNSEEN] * _first_seen(hit.tokens, window) + pages))
        self._favour_windows(sequence, hit.tokens)
        if self._cache_prefixes:
            last = sequence.last_boundary
            sequence.add_resume_points(min(hit.diverges, last), last)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.computed = parent.computed
        child.take_digests(parent)
        child.tables = [table[: pages_for(parent.computed)] for table in parent.tables]
        self.pool.share(self.pages_of(child))

    def hand_over(self, parent: Sequence, child: Sequence) -> None:
        child.computed, child.tables = parent.computed, parent.tables
        parent.hold_nothing()

    def release(self, sequence: Sequence) -> None:
        self.pool.release(self.pages_of(sequence))
        sequence.hold_nothing()

    def pages_of(self, sequence: Sequence) -> list[int]:
        """Return the sequence's pages. The pages of its last tokens come last, in every group."""
        held = [
            table[_first_seen(sequence.computed, window) :]
            for table, window in zip(sequence.tables, self._windows, strict=False)
        ]
        if len(held) == 1:
            return held[0].tolist()
        from_the_end = chain.from_iterable(zip_longest(*map(reversed, held)))
        return [page for page in from_the_end if page is not None][::-1]

    def make_room(self, sequence: Sequence) -> bool:
        """Allocate unshared pages for the pending tokens, or for one pass of them in a window."""
        current, wanted = sequence.computed // PAGE, pages_for(len(sequence.tokens))
        for table in sequence.tables:
            if len(table) < wanted or (
                current < wanted and self.pool.ref_count(table[current]) > 1
            ):
                return self._grow(sequence, len(sequence.tokens), 0)
        return True

    def reserve(self, sequence: Sequence, extra: int, running: int) -> bool:
        """Find room for a draft, if that leaves enough for every running sequence to grow."""
        end = len(sequence.tokens) + extra
        if len(sequence.tables[0]) >= pages_for(end):
            return True
        return self._grow(sequence, end, running * len(self._windows))

    def begin_pass(self, sequences: list[S]) -> dict[S, int]:
        """Return the sequences that can be in the next pass, each with its limit on tokens."""
        limits = {sequence: sequence.pending for sequence in sequences}
        for each in sequences:
            # A repeat will start from the cache, so the first run starts a chunk there too.
            if each.repeatable and each.computed < each.longest_hit:
                limits[each] = each.longest_hit - each.computed
        return limits

    def recurrence(self, sequence: Sequence, draft: int) -> Recurrence:
        return NO_RECURRENCE

    def overwrites_state(self, sequence: Sequence) -> bool:
        """Whether the planned pass overwrites the state that it reads, and so can't be retried."""
        return False

    def accept_draft_token(self, sequence: Sequence) -> None:
        """Record that the next token matches the draft, so the last pass has computed it."""
        self.advance(sequence, 1)

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that a pass computed `count` more tokens, not counting a draft.

        Pages that are now full are published, and those that slid out of a window are released.
        """
        start, end = sequence.computed, sequence.computed + count
        sequence.computed = end
        if self._cache_prefixes:
            for index in range(start // PAGE, end // PAGE):
                for group, table in enumerate(sequence.tables):
                    self.pool.publish(table[index], _key(sequence, group, index))
        while sequence.resume_points and (point := sequence.resume_points[0]) <= end:
            self._favour_windows(sequence, point)
            sequence.resume_points = sequence.resume_points[1:]
        for group, window in self._sliding:
            if end > window:
                table = sequence.tables[group]
                for index in range(_first_seen(start, window), _first_seen(end, window)):
                    self.pool.release([table[index]], cold=True)
                    table[index] = _UNSEEN

    def _favour_windows(self, sequence: Sequence, position: int) -> None:
        """Keep the pages that a hit of `position` tokens needs from going cold as they slide."""
        for group, window in self._sliding:
            for index in range(_first_seen(position, window), pages_for(position)):
                self.pool.favour(_key(sequence, group, index))

    def _grow(self, sequence: Sequence, end: int, leave_free: int) -> bool:
        pool, current = self.pool, sequence.computed // PAGE
        shared, missing = [], []
        for table, window in zip(sequence.tables, self._windows, strict=True):
            if current < len(table) and pool.ref_count(table[current]) > 1:
                shared.append(table)
            reach = end if window == NO_WINDOW else min(end, sequence.computed + self.max_tokens)
            missing += [table] * (pages_for(reach) - len(table))
        if len(shared) + len(missing) + leave_free > pool.free:
            return False
        for table in shared:
            original, table[current] = table[current], pool.take()
            self._copy_page(original, table[current])
            pool.release([original])
        for table in missing:
            table.append(pool.take())
        return True

    def _peak(self, sequence: Sequence, computed: int) -> int:
        """Return the most pages that the sequence holds at once, from `computed` to its end."""
        length = len(sequence.tokens)
        return self._layout.pages_needed(length, min(length - computed, self.max_tokens))

    def _headroom(self, running: Collection[Sequence]) -> int:
        """Count the pages to leave free, so that running sequences don't preempt a new one.

        The headroom also covers copying a last page that is both shared and recomputed.
        """
        pages = len(running) * len(self._windows)
        if self._sliding:  # A long prompt takes its windows' pages as it goes.
            for each in running:
                if each.pending > self.max_tokens:
                    pages += self._peak(each, each.computed) - self._count_held(each)
        return pages

    def _count_held(self, sequence: Sequence) -> int:
        unseen = sum(_first_seen(sequence.computed, window) for window in self._windows)
        return sum(map(len, sequence.tables)) - unseen

    def _resumable(self, sequence: Sequence, pages: int) -> int:
        """Shorten a prefix of `pages` pages to one whose recurrent state is cached too."""
        return pages

    def _run_of_pages(self, sequence: Sequence, group: int, first: int, end: int) -> list[int]:
        """Return the cached pages from `first`, up to `end` or the first that is missing."""
        pages = []
        for index in range(first, end):
            if (page := self.pool.find(_key(sequence, group, index))) is None:
                break
            pages.append(page)
        return pages


def _first_seen(position: int, window: int) -> int:
    """Return the first page that the token at `position` attends to. A window includes it."""
    return max(position - window + 1, 0) // PAGE


def _key(sequence: Sequence, group: int, index: int) -> bytes:
    return sequence.digest(index) + group.to_bytes(2)
