"""Loads an input's rows with their labels, through the readers of a bulk job."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from endstop.batch.inputs.documents.folders import Documents
from endstop.batch.inputs.opening import open_input
from endstop.batch.inputs.rows import InputRow
from endstop.batch.inputs.tabular.input_file import InputFile
from endstop.batch.inputs.tabular.json_rows import JsonRows
from endstop.contract.errors import StartupError
from endstop.evaluation.conversion import Conventions
from endstop.evaluation.labels import UNLABELLED, BadLabel, Labels


@dataclass(frozen=True)
class LabelledRow:
    number: int
    """The row's position under the header, from 0, as in a bulk job's output."""
    cells: dict[str, Any]
    label: Any
    """`UNLABELLED` if the row has no label, or has a fault."""
    fault: str | None = None
    """Why the row or its label can't be read."""


@dataclass(frozen=True)
class LabelledRows:
    rows: list[LabelledRow]
    labels: Labels
    """The reader of the labels, which now knows the columns that the input has."""
    source: InputFile | Documents

    @property
    def labelled(self) -> list[LabelledRow]:
        return [row for row in self.rows if row.label is not UNLABELLED]

    @property
    def unlabelled(self) -> list[LabelledRow]:
        return [row for row in self.rows if row.label is UNLABELLED and not row.fault]

    @property
    def unreadable(self) -> list[LabelledRow]:
        return [row for row in self.rows if row.fault]


def load_labelled(
    name: str,
    columns: Sequence[str],
    labels: Labels,
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    ignored: Collection[Path] = (),
    id_column: str | None = None,
    needs_labels: bool = True,
) -> LabelledRows:
    """Reads every row's label, id and prompt's `columns`. Raises `StartupError` as a job would.

    Some of the schema's fields may have no column: see `Labels.fields_without_column`. Without
    `needs_labels`, an input with no column of labels at all gives rows that are unlabelled.
    """

    def opened(wanted: Sequence[str]) -> InputFile | Documents:
        wanted = list(dict.fromkeys(wanted))
        return open_input(name, wanted, encoding=encoding, sheet=sheet, ignored=ignored)

    def unprompted(names: Sequence[str]) -> list[str]:
        """A column that the model sees is no label, even if a field has its name."""
        return [each for each in names if each not in columns]

    if labels.column in columns:
        raise StartupError("The prompt has the column of --labels, so the model would see them.")
    required = [*columns, *filter(None, [id_column])]
    try:
        # The labels' columns help to find the header, and the sheet.
        source = opened([*required, *labels.columns])
    except StartupError:
        if needs_labels and labels.column is not None:
            raise
        source = opened(required)
    present = [each for each in unprompted(labels.possible_columns) if _has_column(source, each)]
    if needs_labels and not present:
        names = ", ".join(map(repr, labels.columns[:5]))
        raise StartupError(
            f"{name} has no column that is named like one of the schema's fields, such as {names}. "
            "If one column holds the labels, give it as --labels."
        )
    source = source.with_columns(list(dict.fromkeys((*required, *present))))
    if isinstance(source, InputFile):
        source = replace(source, optional=[each for each in present if each not in required])
    known: dict[str, Any] = {
        "present": present or unprompted(labels.columns),
        "is_json": isinstance(source, InputFile) and isinstance(source.reader, JsonRows),
    }
    labels, read = Labels(labels.column, labels.schema, **known), list(source)
    rows = [_with_label(row, labels) for row in read]
    if (shown := labels.conventions_shown) != Conventions():
        labels = Labels(labels.column, labels.schema, **known, conventions=shown)
        rows = [_with_label(row, labels) for row in read]
    return LabelledRows(rows, labels, source)


def _has_column(source: InputFile | Documents, name: str) -> bool:
    try:
        source.with_columns([name])
    except StartupError as error:
        if "more than one column" in error.message:
            raise
        return False
    return True


def _with_label(row: InputRow, labels: Labels) -> LabelledRow:
    if row.fault:
        return LabelledRow(row.number, row.cells, UNLABELLED, row.fault)
    for each in row.documents.values():
        if each.without_sight:  # Only a fit takes a folder, whose rows a teacher then labels.
            fault = f"{each.name}: {each.without_sight} A task is fitted on text only."
            return LabelledRow(row.number, row.cells, UNLABELLED, fault)
    try:
        return LabelledRow(row.number, row.cells, labels.read(row.cells))
    except BadLabel as error:
        return LabelledRow(row.number, row.cells, UNLABELLED, str(error))
