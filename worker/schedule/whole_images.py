"""The scheduler of a model whose image tokens attend to each other in both directions.

Such a token needs the keys of its whole image, so no chunk may end inside one. A chunk may start
inside one after a prefix hit, since the cached pages were computed with the whole image too.
"""

from endstop.worker.schedule.cache import S
from endstop.worker.schedule.scheduler import Scheduler


class WholeImageScheduler(Scheduler[S]):
    """A pass must have room for the longest image, beside a token for every other sequence."""

    def _least_counts(self, limits: dict[S, int]) -> dict[S, int]:
        counts = super()._least_counts(limits)
        spare = self._max_tokens - len(counts)
        left_for_text, is_first = spare // 2, True
        for sequence in limits:
            if not (image := sequence.image_around(sequence.computed + 1)):
                continue
            rest = image.end - sequence.computed
            if is_first or spare - (rest - 1) >= left_for_text:
                counts[sequence], limits[sequence] = rest, max(limits[sequence], rest)
                spare, is_first = spare - (rest - 1), False
            else:
                del counts[sequence]
        return counts

    def _share_tokens(self, in_flight: set[S]) -> list[tuple[S, int]]:
        work = []
        for sequence, count in super()._share_tokens(in_flight):
            image = sequence.image_around(sequence.computed + count)
            work.append((sequence, image.start - sequence.computed if image else count))
        return work
