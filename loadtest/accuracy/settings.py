"""Compares servers of one unfitted model on labelled data, to show what a setting costs.

Each set is asked for greedily under a plain schema, with no examples. Every server after the first
is compared with the first, reply by reply.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from loadtest.accuracy import data
from loadtest.accuracy.speed import Tally
from loadtest.client import drive
from loadtest.texts import Case
from loadtest.workloads import Body, asking_for

Question = tuple[Body, dict[str, Any]]
_COLUMNS = ("Data", "Server", "F1", "Right values", "Replies with the first's values", "Tokens")


def _questions(splits: Sequence[data.Split], rows: int) -> list[Question]:
    """Take rows at even steps through the test splits. A single label becomes an object's field."""
    every = [(split, row) for split in splits for row in split.test]
    questions = []
    for split, row in every[:: max(len(every) // rows, 1)][:rows]:
        properties, label = {"intent": split.schema}, {"intent": row["answer"]}
        if "properties" in split.schema:
            properties = {field: {"type": ["string", "null"]} for field in split.schema["required"]}
            label = row["answer"]
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        questions.append((asking_for(Case(row["text"], schema, label)), label))
    return questions


def _parsed(reply: str) -> Any:
    try:
        return json.loads(reply)
    except ValueError:
        return None


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m loadtest.accuracy.settings", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data sets, as JSON Lines")
    parser.add_argument("urls", nargs="+", metavar="URL")
    for name, rows in (("snips", 700), ("banking77", 1000), ("receipts", 100)):
        parser.add_argument(f"--{name}", type=int, default=rows, help=f"test rows ({rows})")
    args = parser.parse_args(argv)
    print(f"| {' | '.join(_COLUMNS)} |\n{'| --- ' * len(_COLUMNS)}|")
    for splits in (data.snips, data.banking77, data.receipts):
        if not (rows := getattr(args, splits.__name__)):
            continue
        bodies, labels = zip(*_questions(splits(0, args.data), rows), strict=True)
        first: list[Any] = []
        for url in args.urls:
            replies, tally = drive(url, bodies, 16, stream=False).replies, Tally(url, False)
            for reply, label in zip(replies, labels, strict=True):
                tally.add(reply.text, label)
            values = [_parsed(reply.text) for reply in replies]
            first = first or values
            same = sum(a == b for a, b in zip(first, values, strict=True))
            tokens = sum(reply.tokens for reply in replies) / len(replies)
            scores = f"{tally.f1:.3f} | {tally.right_values} | {same} of {len(replies)}"
            print(f"| {splits.__name__} | {url} | {scores} | {tokens:.1f} |", flush=True)


if __name__ == "__main__":
    main()
