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


def sequence_bytes(layout: StateLayout, page_bytes: int, max_len: int, max_tokens: int) -> int:
    """Return the bytes that one longest sequence needs."""
    return layout.pages_needed(max_len, max_tokens) * page_bytes + layout.slot_bytes


def wanted_bytes(
    layout: StateLayout, page_bytes: int, max_len: int, max_sequences: int, max_tokens: int
) -> int:
    """Return the bytes for one longest sequence, plus recurrent slots to batch short ones."""
    pages = layout.pages_needed(max_len, max_tokens) * page_bytes
    slots = min(_useful_slots(max_sequences) * layout.slot_bytes, pages)
    return pages + max(slots, layout.slot_bytes)


def size_pools(
    room: int,
    layout: StateLayout,
    page_bytes: int,
    max_len: int,
    max_sequences: int,
    max_tokens: int,
    context_asked: bool,
    ways_to_make_room: Callable[[], list[str]] = list,
) -> PoolSizes:
    """A default context that doesn't fit is shortened. One that the user set is an error."""
    needed, slots = layout.pages_needed(max_len, max_tokens), 0
    if layout.slot_bytes:
        share = min(room // 2 // layout.slot_bytes, _useful_slots(max_sequences))
        beside_context = (room - needed * page_bytes) // layout.slot_bytes
        # The context has priority over slots, but a default context leaves half of their share.
        slots = max(min(share, beside_context), 0 if context_asked else share // 2, 1)
    pages = min((room - slots * layout.slot_bytes) // page_bytes, max_sequences * needed)
    if pages >= needed:
        return PoolSizes(pages, slots, max_len)

    lengths = range(PAGE, max_len, PAGE)
    held = PAGE * bisect_right(lengths, pages, key=lambda n: layout.pages_needed(n, max_tokens))
    if context_asked or not held:
        size = show_bytes(sequence_bytes(layout, page_bytes, max_len, max_tokens))
        state = "KV pages and recurrent state," if slots else "KV pages"
        advice = [f"lower --max-model-len to {held}"] if held else []
        advice += ways_to_make_room()
        raise StartupError(
            f"too little memory: a context of {max_len:,} tokens needs {size} of {state} "
            f"and there is room for {held:,} tokens{show_advice(advice)}"
        )
    log.warning(
        "The context is cut from %d to %d tokens so that its KV cache fits in memory", max_len, held
    )
    return PoolSizes(pages, slots, held)


def show_advice(ways: list[str]) -> str:
    return "; " + ", or ".join(ways or ["use a device with more memory"])


def show_bytes(size: int) -> str:
    return f"{size / _GIB:.2f} GiB" if size >= _GIB else f"{size / 2**20:.1f} MiB"


def _useful_slots(max_sequences: int) -> int:
    """Count a slot for each sequence, plus extras for snapshots and for beams' parents."""
    return max_sequences + max(max_sequences // 2, _FEWEST_SNAPSHOTS)
