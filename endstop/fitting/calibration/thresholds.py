"""Finds the lowest confidence that needs no review, for a bound on the error rate.

This is Learn then Test (Angelopoulos et al., 2021). Thresholds are tested from the strictest down
with an exact binomial test, and the search ends at the first that fails. Testing in a fixed order
needs no correction for the number of tests. Values of one row tend to be wrong together, so they
count as fewer values, by Kish's design effect.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.9
"""The least probability that a threshold keeps to its error rate."""
REVIEW_ALL = 2.0
_FIRST_SHARE = 0.25
"""The first test covers this share of the values, since one early error would end a small test."""


@dataclass(frozen=True)
class Judged:
    """A value of a held-out row's answer."""

    row: int
    pointer: str
    confidence: float
    right: bool
    is_null: bool
    is_flagged: bool
    """True if the value needs review at any confidence."""


def review_threshold(values: Sequence[Judged], max_error: float) -> float:
    ranked = sorted((v for v in values if not v.is_flagged), key=lambda v: -v.confidence)
    effect = design_effect(values)
    threshold, allowed, wrong = REVIEW_ALL, -1, 0
    for count, value in enumerate(ranked, 1):
        wrong += not value.right
        is_last = count == len(ranked)
        if not is_last and ranked[count].confidence == value.confidence:
            continue
        # Between two counts that allow the same number of errors, only the first is tested. The
        # later ones would pass as long as no error came, and would otherwise end the search.
        before = allowed
        while _is_bounded(allowed + 1, count, effect, max_error):
            allowed += 1
        if count < _FIRST_SHARE * len(ranked) or (allowed == before and not is_last):
            continue
        if wrong > allowed:
            break
        threshold = value.confidence
    return threshold


def fewest_values(values: Sequence[Judged], max_error: float) -> int:
    """How many values without an error it takes to show the error rate."""
    return math.ceil(design_effect(values) * math.log(1 - CONFIDENCE) / math.log(1 - max_error))


def design_effect(values: Sequence[Judged]) -> float:
    """How many values tell as much as one independent value would."""
    sizes = Counter(each.row for each in values)
    errors = Counter(each.row for each in values if not each.right)
    if not errors.total() < len(values):
        return 1.0
    rate = errors.total() / len(values)
    # The pair that is added makes a row count as one value until some errors show otherwise.
    both_wrong = 1 + sum(count * (count - 1) for count in errors.values())
    first_wrong = 1 + sum(count * (sizes[row] - 1) for row, count in errors.items())
    correlation = max((both_wrong / first_wrong - rate) / (1 - rate), 0)
    return 1 + correlation * (sum(size**2 for size in sizes.values()) / len(values) - 1)


def _is_bounded(wrong: int, count: int, effect: float, max_error: float) -> bool:
    """Whether so few errors would be too unlikely if the error rate were `max_error`.

    Rounding the errors up and the count down keeps the test on the safe side.
    """
    errors, trials = math.ceil(wrong / effect), int(count / effect)
    if errors >= trials:
        return False
    steps = np.arange(errors)
    ratios = np.log((trials - steps) / (steps + 1) * max_error / (1 - max_error))
    log_masses = trials * math.log1p(-max_error) + np.append(0, np.cumsum(ratios))
    return bool(np.exp(log_masses).sum() <= 1 - CONFIDENCE)
