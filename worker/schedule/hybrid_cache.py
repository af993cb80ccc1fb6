"""The cache manager of a model with recurrent layers, which keeps slots beside its pages.

A sequence writes its slot in place unless the slot is shared or is a snapshot. Then the pass
reads it and writes a fresh one, so neither a fork nor a snapshot ever copies a slot.

No more sequences run than there are slots. So a slot is always found without preempting anyone,
and one slot is enough to serve any request.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection

from endstop.worker.schedule.cache import CacheManager, PrefixHit, S
from endstop.worker.schedule.layout import LOGGED_TOKENS
from endstop.worker.schedule.pages import PAGE, SlotPool
from endstop.worker.schedule.recurrence import NO_STATE, Recurrence
from endstop.worker.schedule.sequence import Sequence

_RUNNING_SHARE = 7 / 8  # The other slots keep the best snapshots alive when the batch is full.


class HybridCacheManager(CacheManager):
    def __post_init__(self) -> None:
        super().__post_init__()
        slots = self._slot_count
        self.slots = SlotPool(slots)
        running = max(int(slots * _RUNNING_SHARE), 1) if self._cache_prefixes else slots
        self.max_sequences = min(self.max_sequences, running)

    @property
    def usage(self) -> float:
        return max(self.pool.usage, self.slots.usage)

    def request_prefix(
        self, sequence: Sequence, hit: PrefixHit, running: Collection[Sequence]
    ) -> bool:
        # A snapshot can't be taken afterwards, so a prompt must be asked during its prefill.
        if sequence.scores_prompt or not self._cache_prefixes:
            return False
        coming = False
        for other in running:
            if other.pending > 1:
                shared = _shared_tokens(sequence, other)
                if shared > max(hit.tokens, other.computed):
                    other.add_resume_points(shared)
                    coming = True
        return coming

    def admit(self, sequence: Sequence, hit: PrefixHit) -> None:
        if hit.tokens:
            sequence.slot, shared = self.slots.resume(sequence.digest(hit.tokens // PAGE - 1))
            if not shared:
                # This is a conversation's next turn, so the pages past the snapshot hold the last
                # reply. No other prompt is likely to diverge from them at the same place.
                hit = hit._replace(diverges=hit.tokens)
        super().admit(sequence, hit)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        super().fork(parent, child)
        child.slot, child.replay = parent.slot, parent.replay
        self.slots.share([child.slot])

    def hand_over(self, parent: Sequence, child: Sequence) -> None:
        child.slot, child.replay = parent.slot, parent.replay
        super().hand_over(parent, child)

    def release(self, sequence: Sequence) -> None:
        self.slots.release(list({sequence.slot, sequence.target} - {NO_STATE}))
        super().release(sequence)

    def reserve(self, sequence: Sequence, extra: int, running: int) -> bool:
        return extra <= LOGGED_TOKENS and super().reserve(sequence, extra, running)

    def begin_pass(self, sequences: list[S]) -> dict[S, int]:
        self._choose_targets(sequences)
        # A chunk ends where a snapshot is wanted, since only a span's last state is stored.
        return {
            each: each.resume_points[0] - each.computed if each.resume_points else each.pending
            for each in sequences
            if each.target != NO_STATE
        }

    def recurrence(self, sequence: Sequence, draft: int) -> Recurrence:
        return Recurrence(sequence.slot, sequence.replay, sequence.target, draft)

    def overwrites_state(self, sequence: Sequence) -> bool:
        return sequence.target == sequence.slot

    def advance(self, sequence: Sequence, count: int) -> None:
        if sequence.slot not in (NO_STATE, sequence.target):
            self.slots.release([sequence.slot])
        sequence.slot, sequence.replay, sequence.target = sequence.target, 0, NO_STATE
        if (end := sequence.computed + count) in sequence.resume_points:
            digest = sequence.digest(end // PAGE - 1)
            self.slots.publish(sequence.slot, digest)
            if end < sequence.last_boundary:  # Two prompts diverge here, so more may.
                self.slots.favour(digest)
        super().advance(sequence, count)

    def accept_draft_token(self, sequence: Sequence) -> None:
        sequence.replay += 1
        super().advance(sequence, 1)  # The slot stays as it is, since it has logged the token.

    def _choose_targets(self, sequences: list[S]) -> None:
        slots, leaving, last_readers = self.slots, Counter[int](), []
        # First make sure that each sequence has one slot, which can't fail.
        for each in sequences:
            if each.slot == NO_STATE or slots.ref_count(each.slot) - leaving[each.slot] > 1:
                leaving[each.slot] += 1
                each.target = slots.take()
            elif leaving[each.slot] or slots.is_published(each.slot):
                last_readers.append(each)
            else:
                each.target = each.slot
        # Then give a fresh slot, if one is free, to each sequence whose own is useful to others.
        for each in last_readers:
            if leaving[each.slot]:
                # With no free slot the sequence skips this pass, and then has its slot to itself.
                each.target = slots.take() if slots.free else NO_STATE
            elif slots.can_spare_for(each.slot):
                each.target = slots.take()
            else:
                slots.unpublish(each.slot)
                each.target = each.slot

    def _resumable(self, sequence: Sequence, pages: int) -> int:
        pages = min(pages, sequence.last_boundary // PAGE)
        while pages and self.slots.find(sequence.digest(pages - 1)) is None:
            pages -= 1
        return pages


def _shared_tokens(one: Sequence, other: Sequence) -> int:
    """Return the length of the common prefix, in whole pages and short of either's last token."""
    pages = range(min(one.last_boundary, other.last_boundary) // PAGE)
    return PAGE * bisect_left(pages, True, key=lambda page: one.digest(page) != other.digest(page))
