"""Choose the tokens of each pass, and find pages for them.

There is no prefill or decode phase. Each sequence has known tokens and computed tokens, and a
pass lets the second catch up with the first.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from worker.pages import PAGE, PagePool, next_digest, pages_for, root_digest


class Sequence:
    def __init__(self, prompt: Iterable[int], salt: str = "") -> None:
        self.tokens = list(prompt)
        self.computed = 0
        """How many tokens have keys and values in `pages`."""
        self.pages: list[int] = []
        self.scores_prompt = False
        """It needs logits for every token, so the prefix cache is of no use to it."""
        self.cached_tokens: int | None = None
        """How many tokens the prefix cache spared it when it first ran."""
        self._digests = [root_digest(salt)]

    def digest(self, page: int) -> bytes:
        while (known := len(self._digests) - 1) <= page:
            tokens = self.tokens[known * PAGE : (known + 1) * PAGE]
            self._digests.append(next_digest(self._digests[-1], tokens))
        return self._digests[page + 1]


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    """First come, first served. The pool must be able to hold any one sequence."""

    def __init__(
        self,
        pool: PagePool,
        copy_page: Callable[[int, int], None],
        max_sequences: int,
        max_tokens: int,
        cache_prefixes: bool = True,
    ) -> None:
        self.pool = pool
        self.running: list[S] = []  # oldest first
        self.waiting: deque[S] = deque()
        self.preemptions = 0
        self._copy_page = copy_page
        self.max_sequences = min(max_sequences, max_tokens)
        self._max_tokens = max_tokens
        self._cache_prefixes = cache_prefixes

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def fork(self, parent: S, child: S) -> None:
        """Start `child`, which has the same tokens, on the pages that `parent` has computed."""
        child.cached_tokens = parent.cached_tokens
        if len(self.running) == self.max_sequences:
            self.waiting.appendleft(child)
            return
        child.computed = parent.computed
        child.pages = parent.pages[: pages_for(parent.computed)]
        self.pool.share(child.pages)
        self.running.insert(self.running.index(parent) + 1, child)

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def plan(self) -> list[tuple[S, int]]:
        """Say how many tokens each sequence computes next. Their pages are ready to write."""
        preemptions = self.preemptions
        for sequence in self.running:  # which may lose its tail meanwhile
            while sequence.pages and not self._make_room(sequence):
                self._preempt(self.running.pop())
        # Every running sequence gets a token, so that a long prompt can't stall the streams.
        spare = self._max_tokens - len(self.running)
        work = []
        for sequence in self.running:
            more = min(len(sequence.tokens) - sequence.computed - 1, spare)
            work.append((sequence, 1 + more))
            spare -= more
        while spare and preemptions == self.preemptions and (admitted := self._admit()):
            work.append((admitted, min(len(admitted.tokens) - admitted.computed, spare)))
            spare -= work[-1][1]
        return work

    def advance(self, sequence: S, count: int) -> None:
        """Record that a pass computed `count` more tokens, and publish the pages that it filled."""
        first = sequence.computed // PAGE
        sequence.computed += count
        if self._cache_prefixes:
            for index in range(first, sequence.computed // PAGE):
                self.pool.publish(sequence.pages[index], sequence.digest(index))

    def _admit(self) -> S | None:
        if not self.waiting or len(self.running) == self.max_sequences:
            return None
        sequence = self.waiting[0]
        hits = self._cached_prefix(sequence)
        kept = sum(self.pool.holders(page) > 0 for page in hits)
        # A page to spare for each of the others, or one of them would preempt it at once. That
        # also covers the copy of a last page that is both shared and recomputed.
        if pages_for(len(sequence.tokens)) - kept + len(self.running) > self.pool.free:
            return None
        self.running.append(self.waiting.popleft())
        self.pool.share(hits)
        sequence.pages = hits
        # The last token is always computed: its logits are what gets sampled.
        sequence.computed = min(len(hits) * PAGE, len(sequence.tokens) - 1)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        self._make_room(sequence)
        return sequence

    def _cached_prefix(self, sequence: S) -> list[int]:
        hits = []
        if self._cache_prefixes and not sequence.scores_prompt:
            for index in range(len(sequence.tokens) // PAGE):
                page = self.pool.find(sequence.digest(index))
                if page is None:
                    break
                hits.append(page)
        return hits

    def _make_room(self, sequence: S) -> bool:
        """Give it pages of its own for every token that is yet to be computed, if there are any."""
        pages, current = sequence.pages, sequence.computed // PAGE
        shared = current < len(pages) and self.pool.holders(pages[current]) > 1
        missing = pages_for(len(sequence.tokens)) - len(pages)
        if missing + shared > self.pool.free:
            return False
        if shared:
            original, pages[current] = pages[current], self.pool.take()
            self._copy_page(original, pages[current])
            self.pool.release([original])
        pages += [self.pool.take() for _ in range(missing)]
        return True

    def _preempt(self, sequence: S) -> None:
        self.preemptions += 1
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed = [], 0
