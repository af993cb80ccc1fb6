"""How many values need no review, and how many of those are wrong."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from endstop.evaluation.comparing import Comparison, is_value
from endstop.evaluation.intervals import Estimate, share

Reviewed = tuple[Sequence[Comparison], Sequence[str]]
"""An answered row's comparisons, and the pointers in its `review`."""


@dataclass(frozen=True)
class Passed:
    """What is let through without review."""

    total: int
    passed: int
    share: float
    wrong: int
    """How many of those that passed are wrong."""
    error_rate: Estimate


@dataclass(frozen=True)
class Review:
    values: Passed
    """The answers' scalars that aren't null."""
    nulls: Passed
    together: Passed
    rows: Passed
    """A row passes if its `review` is empty, and is wrong if it has any error."""
    left_out: int
    """The labels' values that no answer has a place for, so that no `review` can list them."""


def review_of(rows: Sequence[Reviewed]) -> Review:
    def of_kind(is_counted: Callable[[Comparison], bool]) -> Passed:
        counted = [
            ([each for each in row if each.pointer is not None and is_counted(each)], review)
            for row, review in rows
        ]
        passed = [
            [each.right for each in row if not is_listed(each.pointer or "", review)]
            for row, review in counted
        ]
        return _passed(sum(len(row) for row, _ in counted), passed)

    whole = [[all(each.right for each in row)] for row, review in rows if not review]
    return Review(
        of_kind(lambda each: each.answered is not None),
        of_kind(lambda each: each.answered is None),
        of_kind(lambda _: True),
        _passed(len(rows), whole),
        sum(_is_left_out(each, row) for row, _ in rows for each in row),
    )


def is_listed(pointer: str, review: Sequence[str]) -> bool:
    """A list or an object that was closed is listed in place of its values."""
    return any(pointer == each or pointer.startswith(f"{each}/") for each in review)


def _is_left_out(comparison: Comparison, row: Sequence[Comparison]) -> bool:
    if comparison.pointer is not None or not is_value(comparison.expected):
        return False
    # A null in place of a list or an object can be listed.
    scalars = (each.field for each in row if isinstance(each.expected, dict | list))
    return not any(comparison.field.startswith(f"{field}/") for field in scalars)


def _passed(total: int, rows: list[list[bool]]) -> Passed:
    counts = [(row.count(False), len(row)) for row in rows]
    passed, wrong = sum(size for _, size in counts), sum(errors for errors, _ in counts)
    return Passed(total, passed, passed / (total or 1), wrong, share(counts))
