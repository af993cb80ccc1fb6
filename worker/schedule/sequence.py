"""A sequence's tokens, and the memory that it holds while it runs."""

from array import array
from collections.abc import Iterable
from copy import copy
from typing import Self, TypeAlias

from endstop.contract.request import PromptImage
from endstop.worker.schedule.pages import PAGE, next_digest, root_digest
from endstop.worker.schedule.recurrence import NO_STATE

PageTable: TypeAlias = "array[int]"
"""A page table is an array, so that a batch can copy a long one with a single memcpy."""


class Sequence:
    def __init__(
        self,
        prompt: Iterable[int],
        salt: str = "",
        group: str = "",
        adapter: str = "",
        images: tuple[PromptImage, ...] = (),
    ) -> None:
        self.tokens = list(prompt)
        self.images = images
        self.scores_prompt = False
        self.scored_from = 0
        """If `scores_prompt`, tokens from here on need logits, and so skip the prefix cache."""
        self.is_branch = False
        """Whether the sequence is one of the many forks that score options, and sample nothing."""
        self.cached_tokens: int | None = None
        """How many tokens came from the prefix cache when the sequence first ran."""
        self.repeatable = False
        """Whether the sequence must get the same forward passes each time that it runs alone."""
        self.group = group
        """The API call that the sequence belongs to. Groups share a full batch evenly."""
        self.overtaken = 0
        self._digests = [root_digest(salt, adapter)]
        self.hold_nothing()

    def hold_nothing(self) -> None:
        """Reset the fields that the cache manager owns."""
        self.computed = 0
        """How many tokens have their state in the sequence's pages and slot."""
        self.tables: list[PageTable] = []
        """A page table for each group of layers. A waiting sequence has none."""
        self.resume_points: tuple[int, ...] = ()
        """Page boundaries past `computed`, in order, where other prompts' hits will likely end."""
        self.slot = NO_STATE
        self.replay = 0
        """How many of the computed tokens are only in the slot's log."""
        self.target = NO_STATE
        """The slot that the planned pass writes."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def last_boundary(self) -> int:
        """The last page boundary before the last token."""
        return (len(self.tokens) - 1) // PAGE * PAGE

    @property
    def longest_hit(self) -> int:
        """The most tokens that can come from the prefix cache. The last is always computed."""
        return min(len(self.tokens) // PAGE * PAGE, len(self.tokens) - 1)

    def scored(self, count: int) -> int:
        """Return how many of the next `count` tokens need a row of logits to be scored."""
        unscored = max(self.scored_from - self.computed, 0)
        return max(count - unscored, 0) if self.scores_prompt else 0

    def fork(self) -> Self:
        """Return a sequence with the same tokens, which holds no memory yet."""
        clone = copy(self)
        clone.tokens, clone._digests = self.tokens.copy(), self._digests.copy()
        clone.hold_nothing()
        return clone

    def take_digests(self, parent: "Sequence") -> None:
        """Copy the parent's page hashes, so that a fork doesn't hash the whole prompt again."""
        if len(self._digests) == 1:
            self._digests = parent._digests[: 1 + parent.computed // PAGE]

    def digest(self, page: int) -> bytes:
        while (known := len(self._digests) - 1) <= page:
            tokens = self.tokens[known * PAGE : (known + 1) * PAGE]
            images = [image for image in self.images if image.start // PAGE == known]
            self._digests.append(next_digest(self._digests[-1], tokens, images))
        return self._digests[page + 1]

    def image_around(self, edge: int) -> PromptImage | None:
        """Return the image that a chunk would cut in two if it ended before this position."""
        return next((image for image in self.images if image.start < edge < image.end), None)

    def add_resume_points(self, *positions: int) -> None:
        ahead = {each for each in (*self.resume_points, *positions) if each > self.computed}
        self.resume_points = tuple(sorted(ahead))
