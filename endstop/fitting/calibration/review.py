"""Calibrates the best candidate on its held-out values, and says what that guarantees."""

from collections.abc import Sequence
from dataclasses import dataclass

from endstop.fitting.calibration.scaling import fit_scale
from endstop.fitting.calibration.thresholds import (
    REVIEW_ALL,
    Judged,
    fewest_values,
    review_threshold,
)
from endstop.gateway.tasks.task import Calibration


@dataclass(frozen=True)
class Bound:
    """What --max-error came to for one kind of value, on the held-out rows."""

    held_out: int
    needed: int
    """The fewest values that could show the error rate, if none of them were wrong."""
    passed: int
    """How many need no review."""
    wrong: int
    """How many of those are wrong."""


def calibrate(
    values: Sequence[Judged], max_error: float | None, can_bound: bool
) -> tuple[Calibration, Bound | None]:
    """Without `can_bound`, the values weren't written by the very task that is kept."""
    scale = fit_scale(values)
    if max_error is None:
        return Calibration(scale=scale), None
    threshold = review_threshold(values, max_error) if can_bound else REVIEW_ALL
    passed = [each for each in values if each.confidence >= threshold and not each.is_flagged]
    wrong = sum(not each.right for each in passed)
    bound = Bound(len(values), fewest_values(values, max_error), len(passed), wrong)
    return Calibration(scale=scale, review_below=threshold), bound
