"""The pool of recurrent state slots, some of which are snapshots for the prefix cache."""

from collections.abc import Sequence
from math import ceil

from endstop.worker.schedule.pages import PagePool

_WARM_SHARE = 0.75


class SlotPool(PagePool):
    """Slots are shared and published as pages are. A published one is a snapshot.

    Eviction is segmented LRU. Snapshots that several prompts share are favoured. They outlive the
    rest, but keep only a share of the free slots, or old ones would leave no room for new ones.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._resumed: set[int] = set()

    def unpublish(self, page: int) -> None:
        super().unpublish(page)
        self._resumed.discard(page)

    def resume(self, digest: bytes) -> tuple[int, bool]:
        """Hold a snapshot, and say whether several prompts share it.

        That takes two hits, since a single conversation hits each turn's snapshot once.
        """
        slot = self._page_of[digest]
        if slot in self._resumed:
            self.favour(digest)
        self._resumed.add(slot)
        self.share([slot])
        return slot, slot in self._favoured

    def release(self, pages: Sequence[int], cold: bool = True) -> None:
        super().release(pages, cold)
        while len(self._warm) > ceil(_WARM_SHARE * self.free):
            slot, _ = self._warm.popitem(last=False)
            self._favoured.remove(slot)
            self._cold[slot] = None

    def can_spare_for(self, snapshot: int) -> bool:
        """Whether a slot can be taken without evicting a better snapshot than this one."""
        return bool(self._blank or self._cold or (self._warm and snapshot in self._favoured))
