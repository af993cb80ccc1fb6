"""The labelled rows of a fit, and which of them are held out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from random import Random
from typing import Any

from endstop.batch import exact_numbers

FEWEST_ROWS = 3
FEWEST_TO_HOLD_OUT = 16
"""With fewer rows than this, each is held out in turn, and no adapter is trained."""


@dataclass(frozen=True)
class Row:
    number: int
    """The row's position in the input, as in a bulk job's output."""
    texts: tuple[str, ...]
    """The cells, in the order of the prompt's columns."""
    label: Any
    by_teacher: bool = False

    @property
    def key(self) -> str:
        """Rows with one key are copies, which must not be on both sides of a split."""
        return " ".join(" ".join(self.texts).casefold().split())


def held_out_count(rows: int) -> int:
    """A fifth of the rows, or a smaller share where there are many."""
    return max(min(rows // 5, max(rows // 10, 100), 1000), 4)


def hold_out(rows: Sequence[Row]) -> list[Row]:
    """Samples evenly across labels, and prefers the user's labels to a teacher's."""
    distinct = list({row.key: row for row in sorted(rows, key=lambda r: not r.by_teacher)}.values())
    count, own = held_out_count(len(distinct)), [row for row in distinct if not row.by_teacher]
    has_enough_own = len(own) >= min(count, FEWEST_TO_HOLD_OUT)
    pool = own if has_enough_own else distinct
    Random(0).shuffle(pool)
    by_label = defaultdict[str, list[Row]](list)
    for row in pool:
        by_label[exact_numbers.dumps(row.label)].append(row)
    ordered, count = list(chain(*by_label.values())), min(count, len(pool))
    return [ordered[(2 * at + 1) * len(ordered) // (2 * count)] for at in range(count)]
