"""Labelled test sets, each as one question for /v1/decisions."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

_TREC = {
    "ABBR": "abbreviation",
    "DESC": "description",
    "ENTY": "entity",
    "HUM": "person",
    "LOC": "location",
    "NUM": "number",
}
_LEVELS = ("very negative", "negative", "neutral", "positive", "very positive")
_LEVEL_OF_RATING = {-3: 0, -2: 1, -1: 1, 0: 2, 1: 3, 2: 3, 3: 4}

Example = tuple[str, str | bool]
"""A text and its label."""


class Labelled(NamedTuple):
    question: dict[str, Any]
    examples: list[Example]
    """In a shuffled order that is the same in every run."""


def banking77(folder: Path) -> Labelled:
    return _choice(
        "What is the customer's intent?", _rows(folder / "banking77-test.jsonl", "answer")
    )


def snips(folder: Path) -> Labelled:
    return _choice("What does the user want to do?", _rows(folder / "snips-test.jsonl", "task"))


def trec(corpora: Path) -> Labelled:
    lines = (line.split(" ", 1) for line in _lines(corpora / "qc/test.txt"))
    examples = [(text, _TREC[label.partition(":")[0]]) for label, text in lines]
    return _choice("What kind of answer does this question ask for?", examples)


def polarity(corpora: Path) -> Labelled:
    """The prompts were chosen on the first 2,000 sentences of each file, so those are left out."""
    files = {part == "pos": f"sentence_polarity/rt-polarity.{part}" for part in ("pos", "neg")}
    examples = [
        (text, yes) for yes, name in files.items() for text in _lines(corpora / name)[2000:]
    ]
    question = {"type": "predicate", "instructions": "Is this review positive?"}
    return Labelled(question, _shuffled(examples))


def reviews(corpora: Path) -> Labelled:
    """Sentences that rate at most one feature of a product, 40 at each level."""
    by_level = [list[Example]() for _ in _LEVELS]
    for path in sorted((corpora / "product_reviews_2").glob("*.txt")):
        for head, _, text in (line.partition("##") for line in _lines(path)):
            ratings = [int(each) for each in re.findall(r"\[([+-][123])\]", head)] or [0]
            if text.strip() and len(ratings) == 1 and path.stem != "README":
                level = _LEVEL_OF_RATING[ratings[0]]
                by_level[level].append((text.strip(), _LEVELS[level]))
    question = {
        "type": "score",
        "instructions": "How does the reviewer feel about the product?",
        "levels": [{"label": label} for label in _LEVELS],
    }
    return Labelled(question, _shuffled(each for own in by_level for each in _shuffled(own)[:40]))


def _choice(instructions: str, examples: Iterable[Example]) -> Labelled:
    shuffled = _shuffled(examples)
    choices = [{"value": label} for label in dict.fromkeys(label for _, label in shuffled)]
    return Labelled({"type": "choice", "instructions": instructions, "choices": choices}, shuffled)


def _shuffled(examples: Iterable[Example]) -> list[Example]:
    Random(0).shuffle(listed := list(examples))
    return listed


def _rows(path: Path, key: str) -> list[Example]:
    return [(row["text"], row[key]) for row in map(json.loads, path.read_bytes().splitlines())]


def _lines(path: Path) -> list[str]:
    return path.read_text("latin-1").split("\n")[:-1]
