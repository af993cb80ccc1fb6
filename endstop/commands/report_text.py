"""The pieces of a report that a person reads in a terminal."""

import json
from collections.abc import Iterator

import regex

from endstop.evaluation.intervals import Estimate

_UNPRINTABLE = regex.compile(r"[\p{C}\p{Zl}\p{Zp}]")


def table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    lines = [list(map(printable, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        yield "  ".join(map(str.ljust, line, widths)).rstrip()


def with_interval(estimate: Estimate) -> str:
    return f"{estimate.value:.2f} [{estimate.low:.2f}, {estimate.high:.2f}]"


def percent(estimate: Estimate, digits: int = 0) -> str:
    return f"{estimate.value:.{digits}%} [{estimate.low:.{digits}%}, {estimate.high:.{digits}%}]"


def count_of_rows(count: int) -> str:
    return f"{count} row{'s' * (count != 1)}"


def cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def printable(line: str) -> str:
    """A cell may hold line breaks and a terminal's escapes. These escapes are valid in JSON too."""
    return _UNPRINTABLE.sub(lambda found: json.dumps(found[0])[1:-1], line)
