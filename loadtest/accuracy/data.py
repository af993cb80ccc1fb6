"""The study's cases: a data set, a model, and the number of rows to fit."""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"
_QUOTE = {"type": ["string", "null"], "x-quote": True}

Row = dict[str, Any]
"""A `text` and its `answer`."""


@dataclass(frozen=True)
class Split:
    """The data of one task."""

    name: str
    schema: Any
    train: list[Row]
    test: list[Row]


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    splits: Callable[[Path], list[Split]]


def snips(rows: int, folder: Path) -> list[Split]:
    """Each task takes its first rows. Its schema has every slot of its training split."""
    train, test = (_grouped(folder / f"snips-{part}.jsonl", "task") for part in ("train", "test"))
    return [Split(name, _quotes(own), own[:rows], test[name]) for name, own in train.items()]


def banking77(rows: int, folder: Path) -> list[Split]:
    by_label = _grouped(folder / "banking77-train.jsonl", "answer")
    train = [row for own in by_label.values() for row in own[:rows]]
    schema = {"type": "string", "enum": sorted(by_label)}
    return [Split("intents", schema, train, _read(folder / "banking77-test.jsonl"))]


def receipts(rows: int, folder: Path) -> list[Split]:
    """The last 200 receipts are the test split."""
    every = _read(folder / "receipts.jsonl")
    return [Split("receipts", _quotes(every[:100]), every[:rows], every[100:])]


CASES = {
    "snips-0": Case("SNIPS, no fitting", SMOL, partial(snips, 0)),
    "snips-0-granite": Case("SNIPS, no fitting", GRANITE, partial(snips, 0)),
    "snips-8": Case("SNIPS, 8 rows a task", GRANITE, partial(snips, 8)),
    "snips-70": Case("SNIPS, 70 rows a task", SMOL, partial(snips, 70)),
    "snips-300": Case("SNIPS, 300 rows a task", SMOL, partial(snips, 300)),
    "banking77": Case("Banking77, 10 rows a label", SMOL, partial(banking77, 10)),
    "receipts": Case("Receipts, 100 rows", SMOL, partial(receipts, 100)),
}


def _read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _grouped(path: Path, key: str) -> dict[str, list[Row]]:
    groups = defaultdict[str, list[Row]](list)
    for row in _read(path):
        groups[row[key]].append(row)
    return groups


def _quotes(rows: list[Row]) -> Any:
    fields = list({field: None for row in rows for field in row["answer"]})
    return {"type": "object", "properties": dict.fromkeys(fields, _QUOTE), "required": fields}
