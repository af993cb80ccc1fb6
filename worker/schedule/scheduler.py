"""Chooses the tokens of each forward pass, and has the cache manager find memory for them.

There is no prefill or decode phase. Each sequence has known tokens and computed tokens, and a
pass lets the computed tokens catch up with the known ones.
"""

from collections import Counter, deque
from collections.abc import Collection
from heapq import nsmallest
from typing import Generic

from endstop.worker.schedule.cache import CacheManager, PrefixHit, S

_LOOKAHEAD = 16  # waiting sequences that are tried in one round of admission
_PATIENCE = 64  # how often a sequence that doesn't fit may be overtaken before all wait for it
_FAR_LONGER = 4  # a prompt doesn't queue behind one that is this many times its length
_SPARE_OUTPUTS = 256


def most_outputs(max_sequences: int, max_tokens: int) -> int:
    """Return a pass's limit on rows of logits: one per sequence, and some for drafts and scoring.

    A row for every token of a long pass would take gigabytes that the KV pool needs.
    """
    return min(max(max_sequences, _SPARE_OUTPUTS) + _SPARE_OUTPUTS, max_tokens)


class Scheduler(Generic[S]):
    """First come, first served, except that no long prompt or large group may starve the rest.

    The pool must be able to hold any one sequence.
    """

    def __init__(self, cache: CacheManager, max_sequences: int) -> None:
        self.cache = cache
        self.running: list[S] = []  # oldest first
        self.waiting: deque[S] = deque()
        self.preemptions = 0
        self.max_sequences = min(max_sequences, cache.max_sequences)
        self.max_outputs = most_outputs(self.max_sequences, cache.max_tokens)
        self._max_tokens = cache.max_tokens

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def fork(self, parent: S, child: S) -> None:
        """Start `child`, which has the same tokens, on what `parent` has computed."""
        child.cached_tokens = parent.cached_tokens
        if len(self.running) == self.max_sequences:
            self.waiting.appendleft(child)
            return
        self.cache.fork(parent, child)
        self.running.insert(self.running.index(parent) + 1, child)

    def hand_over(self, parent: S, children: list[S]) -> None:
        """Replace `parent` with sequences that continue its tokens. The first takes its place."""
        if not children or parent not in self.running:
            self.remove(parent)
            self.waiting.extendleft(children)
            return
        first, *others = children
        self.cache.hand_over(parent, first)
        self.running[self.running.index(parent)] = first
        for child in others:
            self.fork(first, child)

    def remove(self, sequence: S) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def rewind(self, failed: list[S]) -> list[S]:
        """After a failed pass, requeue and return the sequences whose state it may have spoiled."""
        spoiled = set(filter(self.cache.overwrites_state, failed))
        rewound = [sequence for sequence in self.running if sequence in spoiled]
        for sequence in reversed(rewound):
            self._requeue(sequence)
        return rewound

    def plan(self, being_sampled: Collection[S] = ()) -> list[tuple[S, int]]:
        """Return how many tokens each sequence computes next, with their memory allocated.

        Each sequence must be advanced, rewound or removed before the next plan. A sequence in
        `being_sampled` has a token still on the device. It gets a count of 0, and room for a draft.
        """
        preemptions = self.preemptions
        for sequence in self.running:  # Preemption may shorten this list meanwhile.
            while sequence.tables and not self.cache.make_room(sequence):
                self._preempt(self.running[-1])
        in_flight = {each for each in being_sampled if each.tables and self.reserve(each, 1)}
        if preemptions == self.preemptions:
            while self.waiting and self._admit_one():
                pass
        return self._share_tokens(in_flight)

    def reserve(self, sequence: S, extra: int) -> bool:
        """After `plan`, find memory for a draft of `extra` tokens, if some is to spare."""
        return self.cache.reserve(sequence, extra, len(self.running))

    def _share_tokens(self, in_flight: set[S]) -> list[tuple[S, int]]:
        # A beam that waits for its siblings has none to compute.
        limits = self.cache.begin_pass(
            [each for each in self.running if each.pending or each in in_flight]
        )
        counts = self._least_counts(limits)
        spare = self._max_tokens - sum(count or 1 for count in counts.values())
        outputs = self.max_outputs - len(counts)
        if not all(each.scores_prompt for each in counts):
            # Scoring a token costs a row of logits, which the streams would wait for.
            outputs = min(outputs, self._max_tokens // 4)
        prompts = [sequence for sequence in counts if limits[sequence] > 1]
        # The oldest prompt gets half of the spare tokens. The rest go to the shortest first.
        offers = [(oldest, spare // 2) for oldest in prompts[:1]]
        offers += [(each, spare) for each in sorted(prompts, key=lambda each: each.pending)]
        for sequence, offer in offers:
            more = min(limits[sequence] - counts[sequence], offer, spare)
            if rows := sequence.scored(counts[sequence] + more):
                rows -= sequence.scored(counts[sequence]) or 1
                more -= max(rows - outputs, 0)
                outputs -= min(rows, outputs)
            counts[sequence] += more
            spare -= more
        return list(counts.items())

    def _least_counts(self, limits: dict[S, int]) -> dict[S, int]:
        """Every sequence gets a token, so that no prompt can stall the streams."""
        return {sequence: min(limit, 1) for sequence, limit in limits.items()}

    def _admit_one(self) -> bool:
        held = Counter([sequence.group for sequence in self.running])
        if len(held) == self.max_sequences:
            return False
        candidates = nsmallest(_LOOKAHEAD, self.waiting, key=lambda each: held.get(each.group, 0))
        for index, candidate in enumerate(candidates):
            if self._admit(candidate, held):
                for overtaken in candidates[:index]:
                    overtaken.overtaken += 1
                return True
            if candidate.overtaken >= _PATIENCE:
                break
        return False

    def _admit(self, sequence: S, held: Counter[str]) -> bool:
        hit = self.cache.find(sequence)
        # If the next pass is full, admit the sequence later, when its prefix may be cached.
        # Far longer prompts don't count, so that a short one never waits for them. Nor do a tree's
        # branches, since more of them start as soon as there is room.
        longest = _FAR_LONGER * (len(sequence.tokens) - hit.tokens)
        rivals = [each for each in self.running if each.pending <= longest and not each.is_branch]
        backlog = sum(each.pending for each in rivals) + len(self.running) - len(rivals)
        if self.cache.request_prefix(sequence, hit, rivals) or backlog >= self._max_tokens:
            return False
        if not self._fits(sequence, hit) and not self._may_evict_for(sequence, held):
            return False
        while not self._fits(sequence, hit):
            [(largest, _)] = held.most_common(1)
            self._preempt(next(each for each in reversed(self.running) if each.group == largest))
            held[largest] -= 1
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self.cache.admit(sequence, hit)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = hit.tokens
        return self.cache.make_room(sequence)

    def _may_evict_for(self, sequence: S, held: Counter[str]) -> bool:
        """Whether the sequence would fit if larger groups were preempted to its group's size."""
        allowed, counted = held[sequence.group] + 1, Counter[str]()
        if max(held.values()) <= allowed:
            return False
        staying = []
        for each in self.running:
            counted[each.group] += 1
            if counted[each.group] <= allowed:
                staying.append(each)
        return len(staying) < self.max_sequences and self.cache.would_fit(sequence, staying)

    def _fits(self, sequence: S, hit: PrefixHit) -> bool:
        running = self.running
        return len(running) < self.max_sequences and self.cache.fits(sequence, hit, running)

    def _preempt(self, sequence: S) -> None:
        self.preemptions += 1
        self._requeue(sequence)

    def _requeue(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
