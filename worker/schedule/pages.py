"""The pools of KV pages (vLLM's blocks) and recurrent slots: ref counts and the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from math import ceil

from endstop.contract.request import PromptImage

PAGE = 16
_WARM_SHARE = 0.75


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def root_digest(salt: str, adapter: str = "") -> bytes:
    # Digests are cryptographic: a collision would show one caller's context to another.
    return hashlib.blake2b(ascii((salt, adapter)).encode(), person=b"salt").digest()[:16]


def next_digest(
    previous: bytes, tokens: Sequence[int], images: Iterable[PromptImage] = ()
) -> bytes:
    """Hash a full page's tokens, and the images that start in it, with all that came before."""
    hashed = hashlib.blake2b(previous + array("I", tokens).tobytes(), digest_size=16)
    for image in images:
        hashed.update(image.digest + image.start.to_bytes(4))
    return hashed.digest()


class PagePool:
    """Reference-counted pages. A freed page keeps its prefix until its memory is needed.

    Blank pages are taken first, then cold ones, then warm ones, each least recently used first.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._ref_counts = [0] * size
        # Blank pages form a stack, so that resident memory is reused before more is touched.
        self._blank = list(reversed(range(size)))
        self._cold: OrderedDict[int, None] = OrderedDict()  # unreferenced, oldest first
        self._warm: OrderedDict[int, None] = OrderedDict()
        self._favoured: set[int] = set()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cold) + len(self._warm)

    @property
    def usage(self) -> float:
        return 1 - self.free / self.size

    def ref_count(self, page: int) -> int:
        return self._ref_counts[page]

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = (self._cold or self._warm).popitem(last=False)
            self.unpublish(page)
        self._ref_counts[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self._ref_counts[page]:
                del (self._warm if page in self._warm else self._cold)[page]
            self._ref_counts[page] += 1

    def release(self, pages: Sequence[int], cold: bool = False) -> None:
        """`cold` says that the pages are unlikely to be used again, unless they are favoured."""
        # Last pages first: they are evicted first, and a prefix is useless without its start.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page not in self._digest_of:
                self._blank.append(page)
            elif cold and page not in self._favoured:
                self._cold[page] = None
            else:
                self._warm[page] = None

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of and page not in self._digest_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def is_published(self, page: int) -> bool:
        return page in self._digest_of

    def unpublish(self, page: int) -> None:
        """Remove a page from the prefix cache, because it is about to be overwritten."""
        del self._page_of[self._digest_of.pop(page)]
        self._favoured.discard(page)

    def find(self, digest: bytes) -> int | None:
        return self._page_of.get(digest)

    def favour(self, digest: bytes) -> None:
        """Keep the page with this digest, if there is one, from going cold."""
        if (page := self.find(digest)) is not None:
            self._favoured.add(page)
            if page in self._cold:
                self._warm[page] = self._cold.pop(page)


class SlotPool(PagePool):
    """Recurrent slots are shared and published as pages are. A published one is a snapshot.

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
