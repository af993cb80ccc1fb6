"""From each row's comparisons to precision, recall and F1, and to the baselines for them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from endstop.evaluation.comparing import Comparison, is_value
from endstop.evaluation.intervals import Estimate, share
from endstop.evaluation.meanings import plain

_Cells = dict[int, list[Comparison]]
"""One field's comparisons, by the index of their row."""
_Label = frozenset[tuple[Hashable, int]]
"""One field's labelled values in a row, each with its count. Only a list has several."""


@dataclass(frozen=True)
class Score:
    """Counts values that aren't null. A wrong value is a false positive and a false negative."""

    labelled: int
    answered: int
    right: int
    precision: Estimate
    recall: Estimate
    f1: Estimate


@dataclass(frozen=True)
class Baseline:
    """The scores of giving every row the same answer."""

    f1: float
    fields_right: float
    rows_right: float


@dataclass(frozen=True)
class Scores:
    rows: int
    overall: Score
    """The micro-average, in which every value counts the same."""
    fields: dict[str, Score]
    fields_right: Estimate
    """The share of all rows' fields that are wholly right. Here a right null counts."""
    rows_right: Estimate
    always_null: Baseline
    always_commonest: Baseline
    """Each field gets its own commonest label, which may be null."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


class _Counts(NamedTuple):
    labelled: int
    answered: int
    right: int


def score(rows: Sequence[Sequence[Comparison]]) -> Scores:
    """Takes each row's comparisons, from `compare`, or from `unanswered` if the row failed."""
    fields = _by_field(rows)
    wrong = Counter(
        row for cells in fields.values() for row, cell in cells.items() if not _is_right(cell)
    )
    labels = [_labels(cells, len(rows)) for cells in fields.values()]
    return Scores(
        len(rows),
        _score(rows),
        {name: _score(cells.values()) for name, cells in fields.items()},
        share((len(fields) - wrong[row], len(fields)) for row in range(len(rows))),
        share((_is_right(row), 1) for row in rows),
        _baseline(labels, [frozenset()] * len(labels), len(rows)),
        _baseline(labels, [Counter(each).most_common(1)[0][0] for each in labels], len(rows)),
    )


def _by_field(rows: Sequence[Sequence[Comparison]]) -> dict[str, _Cells]:
    """A null in place of a list or an object is no field, since the fields inside stand for it."""
    fields = defaultdict[str, _Cells](lambda: defaultdict(list))
    with_values = set[str]()
    for at, row in enumerate(rows):
        for each in row:
            fields[each.field][at].append(each)
            if is_value(each.expected) or is_value(each.answered):
                with_values.add(each.field)
    outer = {name[:at] for name in fields for at, char in enumerate(name) if char == "/"}
    return {name: fields[name] for name in fields if name in with_values or name not in outer}


def _is_right(comparisons: Iterable[Comparison]) -> bool:
    return all(each.right for each in comparisons)


def _score(rows: Iterable[Sequence[Comparison]]) -> Score:
    counts = [
        _Counts(
            sum(is_value(each.expected) for each in row),
            sum(is_value(each.answered) for each in row),
            sum(each.right and is_value(each.answered) for each in row),
        )
        for row in rows
    ]
    return Score(
        sum(row.labelled for row in counts),
        sum(row.answered for row in counts),
        sum(row.right for row in counts),
        share((row.right, row.answered) for row in counts),
        share((row.right, row.labelled) for row in counts),
        share((row.right, (row.labelled + row.answered) / 2) for row in counts),
    )


def _labels(cells: _Cells, rows: int) -> list[_Label]:
    labels: list[_Label] = [frozenset()] * rows
    for row, cell in cells.items():
        values = (each.expected for each in cell if is_value(each.expected))
        keys = (plain(v) if isinstance(v, str) else (isinstance(v, bool), v) for v in values)
        labels[row] = frozenset(Counter(keys).items())
    return labels


def _baseline(labels: list[list[_Label]], answers: list[_Label], rows: int) -> Baseline:
    right, values, wrong = 0, 0, Counter[int]()
    for field, answer in zip(labels, answers, strict=True):
        wrong.update(row for row, label in enumerate(field) if label != answer)
        answered = Counter(dict(answer))
        for label, times in Counter(field).items():
            labelled = Counter(dict(label))
            right += times * (labelled & answered).total()
            values += times * (labelled.total() + answered.total())
    cells = len(labels) * rows
    return Baseline(
        2 * right / (values or 1),
        (cells - wrong.total()) / (cells or 1),
        (rows - len(wrong)) / (rows or 1),
    )
