"""Measures how often a server's decisions are right, and how well their confidences are calibrated.

Banking77 and SNIPS are JSON Lines files in one folder. The other sets are NLTK's corpora.
"""

import argparse
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from loadtest.client import connection
from loadtest.decisions import data

_SETS = {each.__name__: each for each in (data.banking77, data.snips)}
_CORPORA = {each.__name__: each for each in (data.trec, data.polarity, data.reviews)}
_COLUMNS = ("Data", "Rows", "Right", "Right with no priors", "Calibration error", "Reversed")
_BINS = 10

Table = NDArray[np.float64]
"""A row of probabilities for each text."""


def calibration_error(confidences: Table, right: NDArray[np.bool_]) -> float:
    """The expected calibration error, over bins of equal width."""
    bins = np.minimum((confidences * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


def _ask(http: httpx.Client, texts: Sequence[str], question: Any, **fields: Any) -> Table:
    def ask(text: str) -> list[float]:
        body = {"input": text, "questions": [question], **fields}
        [answer] = http.post("v1/decisions", json=body).raise_for_status().json()["answers"]
        if answer["type"] == "predicate":
            return [answer["probability"], 1 - answer["probability"]]
        return [each["probability"] for each in answer["probabilities"]]

    with ThreadPoolExecutor(4) as pool:
        return np.array(list(pool.map(ask, texts)))


def _row(http: httpx.Client, labelled: data.Labelled, rows: int, reversed_rows: int) -> list[str]:
    question, (texts, labels) = labelled.question, zip(*labelled.examples[:rows], strict=True)
    options = (
        question.get("choices") or question.get("levels") or [{"value": True}, {"value": False}]
    )
    values = [each.get("value", each.get("label")) for each in options]
    wanted = np.array([values.index(label) for label in labels])
    # The correction is one factor for each option, which a blank input shows.
    factors = _ask(http, [""], question) / _ask(http, [""], question, prior_weight=0)
    found = _ask(http, texts, question)
    right, plain = found.argmax(1) == wanted, (found / factors).argmax(1) == wanted
    margin = 1.96 * np.sqrt(right.var() / len(right))
    changed = ""
    if question["type"] == "choice" and (again := texts[:reversed_rows]):
        backwards = _ask(http, again, question | {"choices": options[::-1]})[:, ::-1]
        count = (backwards.argmax(1) != found[: len(again)].argmax(1)).sum()
        changed = f"{count} of {len(again)} change"
    scored = f"{right.mean():.1%} ± {100 * margin:.1f}"
    if question["type"] == "score":
        scored += f", r = {np.corrcoef(found @ np.arange(len(values)), wanted)[0, 1]:.2f}"
    error = calibration_error(found.max(1), right)
    return [str(len(texts)), scored, f"{plain.mean():.1%}", f"{error:.2f}", changed]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m loadtest.decisions.accuracy", description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--data", type=Path, help="the folder of Banking77 and SNIPS")
    parser.add_argument("--corpora", type=Path, help="NLTK's folder of corpora")
    parser.add_argument("--only", nargs="+", choices=[*_SETS, *_CORPORA])
    parser.add_argument("--rows", type=int, default=300, help="of each set (300)")
    parser.add_argument("--reversed-rows", type=int, default=50, help="to ask again (50)")
    args = parser.parse_args(argv)
    print(f"| {' | '.join(_COLUMNS)} |\n{'| --- ' * len(_COLUMNS)}|")
    with httpx.Client(**connection(args.url)) as http:
        for folder, sets in ((args.data, _SETS), (args.corpora, _CORPORA)):
            for name, read in sets.items():
                if folder and name in (args.only or sets):
                    cells = _row(http, read(folder), args.rows, args.reversed_rows)
                    print(f"| {' | '.join([name, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
