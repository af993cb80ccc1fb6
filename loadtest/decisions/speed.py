"""Times 20 questions about a new text: as one decision, as one question, and as a peer's chats.

Every request has a text that no server has seen. A peer gets the text first in each chat, so that
its prefix cache serves the rest, and is timed in each of three ways of sending the chats.
"""

import argparse
import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from statistics import median
from time import perf_counter
from typing import Any

import httpx

from loadtest.client import connection
from loadtest.texts import CITIES, JOBS, person

Question = dict[str, Any]
_QUESTIONS = 20


def _text(http: httpx.Client, tokens: int, random: Random) -> str:
    text = f"File {secrets.token_hex(4)}."
    while http.post("tokenize", json={"prompt": text}).json()["count"] < tokens - 20:
        text += f" {person(random).text}"
    return text


def _questions(kind: str, random: Random) -> list[Question]:
    pairs = random.sample([(job, city) for job in JOBS for city in CITIES], _QUESTIONS)
    if kind == "predicate":
        return [
            {"type": kind, "instructions": f"Is there a {job} in {city}?"} for job, city in pairs
        ]
    return [
        {
            "type": kind,
            "instructions": f"Who works with the {job} in {city}?",
            "choices": [{"value": each} for each in random.sample(JOBS, 4)],
        }
        for job, city in pairs
    ]


def _decide(http: httpx.Client, questions: Sequence[Question], text: str, **fields: Any) -> None:
    body = {"input": text, "questions": questions, **fields}
    http.post("v1/decisions", json=body).raise_for_status()


def _chats(http: httpx.Client, questions: Sequence[Question], alone: int, text: str) -> None:
    """Sends the first `alone` chats one after another, and the rest at once."""
    model = http.get("v1/models").json()["data"][0]

    def chat(question: Question) -> None:
        labels = [each["value"] for each in question.get("choices", ())] or ["Yes", "No"]
        asked = f"{text}\n\n{question['instructions']} {', '.join(labels)}?"
        choice: dict[str, Any] = {"structured_outputs": {"choice": labels}}
        if model["owned_by"] == "llamacpp":
            choice = {"grammar": f"root ::= {' | '.join(map(json.dumps, labels))}"}
        body = {"model": model["id"], "messages": [{"role": "user", "content": asked}], **choice}
        reply = http.post("v1/chat/completions", json=body | {"temperature": 0, "max_tokens": 16})
        assert reply.raise_for_status().json()["choices"][0]["message"]["content"] in labels

    for question in questions[:alone]:
        chat(question)
    with ThreadPoolExecutor(_QUESTIONS) as pool:
        list(pool.map(chat, questions[alone:]))


def _ways(
    http: httpx.Client, peers: dict[str, httpx.Client], questions: Sequence[Question]
) -> dict[str, Callable[[str], None]]:
    def unseen(count: int, text: str) -> None:
        _decide(http, questions[:count], text, cache_salt=secrets.token_hex())

    ways: dict[str, Callable[[str], None]] = {
        "One question": partial(_decide, http, questions[:1]),
        "20 questions": partial(_decide, http, questions),
        "One question, never asked before": partial(unseen, 1),
        "20 questions, never asked before": partial(unseen, _QUESTIONS),
    }
    for name, peer in peers.items():
        for way, alone in (("at once", 0), ("after the first", 1), ("in turn", _QUESTIONS)):
            ways[f"{name}: 20 chats {way}"] = partial(_chats, peer, questions, alone)
    return ways


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m loadtest.decisions.speed", description=__doc__)
    parser.add_argument("url", help="Endstop's address")
    parser.add_argument("peers", nargs="*", metavar="NAME=URL")
    parser.add_argument("--tokens", type=int, default=1000, help="in each text (1000)")
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up (5)")
    args, random = parser.parse_args(argv), Random(0)
    http = httpx.Client(**connection(args.url))
    named = (peer.split("=", 1) for peer in args.peers)
    peers = {name: httpx.Client(**connection(url)) for name, url in named}
    print("| Questions | Request | Median seconds (range) | Over Endstop's one | Over its 20 |")
    print("| --- " * 5 + "|")
    for kind in ("predicate", "choice"):
        ways, times = (
            _ways(http, peers, _questions(kind, random)),
            defaultdict[str, list[float]](list),
        )
        for round_ in range(1 + args.rounds):
            for name, ask in ways.items():
                text, started = _text(http, args.tokens, random), perf_counter()
                ask(text)
                times[name] += [perf_counter() - started] * bool(round_)
        for name, own in times.items():
            ratios = (
                median(own) / median(times[each]) for each in ("One question", "20 questions")
            )
            cells = (
                f"{median(own):.2f} ({min(own):.2f}-{max(own):.2f})",
                *map("{:.2f}".format, ratios),
            )
            print(f"| {' | '.join((kind, name, *cells))} |", flush=True)


if __name__ == "__main__":
    main()
