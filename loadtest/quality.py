"""Perplexity and extraction accuracy, to compare servers of one model, such as with int8.

Perplexity is on Python's language reference, which comes with the interpreter. The change in a
logprob is from the first server's.
"""

import argparse
import json
import math
from pydoc_data.topics import topics
from random import Random
from statistics import fmean

import httpx

from loadtest.client import connection, drive
from loadtest.scoring import judge
from loadtest.texts import CASES
from loadtest.workloads import asking_for

_PASSAGE_CHARACTERS = 1500


def logprobs(url: str, passages: int) -> list[float]:
    texts = [text for _, text in sorted(topics.items()) if len(text) > _PASSAGE_CHARACTERS]
    prompts = [text[:_PASSAGE_CHARACTERS] for text in texts[:passages]]
    with httpx.Client(**connection(url)) as client:
        body = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 0}
        choices = client.post("v1/completions", json=body).raise_for_status().json()["choices"]
    return [value for each in choices for value in each["logprobs"]["token_logprobs"][1:]]


def perplexity(values: list[float]) -> float:
    return math.exp(-fmean(values))


def accuracy(url: str, count: int) -> float:
    """The share of facts that come out exactly, apart from their case."""
    random = Random(0)
    cases = [random.choice(CASES)(random) for _ in range(count)]
    bodies = [asking_for(case) for case in cases]
    right = []
    for case, body, reply in zip(cases, bodies, drive(url, bodies, 16).replies, strict=True):
        found = json.loads(reply.text) if judge(body, reply) == "valid" else {}
        right += [str(found.get(k)).lower() == str(v).lower() for k, v in case.facts.items()]
    return fmean(right)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.quality", description=__doc__)
    parser.add_argument("urls", nargs="+", metavar="URL")
    parser.add_argument("--passages", type=int, default=24)
    parser.add_argument("--documents", type=int, default=150)
    args = parser.parse_args(argv)
    print("| Server | Perplexity | Mean change in a logprob | Facts right |\n" + "| --- " * 4 + "|")
    first: list[float] = []
    for url in args.urls:
        values = logprobs(url, args.passages)
        first = first or values
        change = fmean(abs(a - b) for a, b in zip(first, values, strict=True))
        scores = f"{perplexity(values):.3f} | {change:.4f} | {accuracy(url, args.documents):.1%}"
        print(f"| {url} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
