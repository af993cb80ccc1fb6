"""How the memory beside the weights is divided into KV pages and recurrent slots."""

import logging
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from endstop.contract.errors import StartupError
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.schedule.pages import PAGE

log = logging.getLogger(__name__)

_GIB = 2**30
_FEWEST_SNAPSHOTS = 16


class PoolSizes(NamedTuple):
    pages: int
    slots: int
    max_len: int


class PoolSizer(NamedTuple):
    layout: StateLayout
    page_bytes: int
    max_len: int
    max_sequences: int
    max_tokens: int

    def wanted_bytes(self) -> int:
        """Return the bytes for one longest sequence, plus recurrent slots to batch short ones."""
        pages = self._pages_needed(self.max_len) * self.page_bytes
        slots = min(self._useful_slots() * self.layout.slot_bytes, pages)
        return pages + max(slots, self.layout.slot_bytes)

    def divide(
        self, room: int, context_asked: bool, ways_to_make_room: Callable[[], list[str]]
    ) -> PoolSizes:
        """A default context that doesn't fit is shortened. One that the user set is an error."""
        max_len, page_bytes, slot_bytes = self.max_len, self.page_bytes, self.layout.slot_bytes
        needed, slots = self._pages_needed(max_len), 0
        if slot_bytes:
            share = min(room // 2 // slot_bytes, self._useful_slots())
            beside_context = (room - needed * page_bytes) // slot_bytes
            # The context has priority over slots, but a default context leaves half of their share.
            slots = max(min(share, beside_context), 0 if context_asked else share // 2, 1)
        pages = min((room - slots * slot_bytes) // page_bytes, self.max_sequences * needed)
        if pages >= needed:
            return PoolSizes(pages, slots, max_len)

        held = PAGE * bisect_right(range(PAGE, max_len, PAGE), pages, key=self._pages_needed)
        if context_asked or not held:
            size = show_bytes(needed * page_bytes + slot_bytes)
            state = "KV pages and recurrent state," if slots else "KV pages"
            advice = [f"lower --max-model-len to {held}"] if held else []
            raise StartupError(
                f"too little memory: a context of {max_len:,} tokens needs {size} of {state} "
                f"and there is room for {held:,} tokens{show_advice(advice + ways_to_make_room())}"
            )
        log.warning(
            "The context is cut from %d to %d tokens so that its KV cache fits in memory",
            max_len,
            held,
        )
        return PoolSizes(pages, slots, held)

    def _pages_needed(self, tokens: int) -> int:
        return self.layout.pages_needed(tokens, self.max_tokens)

    def _useful_slots(self) -> int:
        """Count a slot for each sequence, plus extras for snapshots and for beams' parents."""
        return self.max_sequences + max(self.max_sequences // 2, _FEWEST_SNAPSHOTS)


def show_advice(ways: list[str]) -> str:
    return "; " + ", or ".join(ways or ["use a device with more memory"])


def show_bytes(size: int) -> str:
    return f"{size / _GIB:.2f} GiB" if size >= _GIB else f"{size / 2**20:.1f} MiB"
