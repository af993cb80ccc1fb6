"""A server alone, beside the same server behind the sidecar: what is mended, and at what cost.

python -m loadtest.studies.sidecar http://127.0.0.1:8001 http://127.0.0.1:8000 --cases CASES.json
"""

import argparse
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import median, quantiles
from typing import Any

import httpx
import jsonschema
import psutil

from loadtest.client import TimedReply, connection, drive, measure
from loadtest.scoring import judge
from loadtest.workloads import Body, extraction, free_text, long_stop


def verdicts(url: str, bodies: list[Body]) -> str:
    counts = Counter(map(judge, bodies, measure(url, bodies, 8).replies))
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())


def holding_back(url: str, bodies: list[Body]) -> str:
    replies = drive(url, bodies, 1).replies
    first = median(reply.arrivals[0] for reply in replies) * 1000
    return f"first text in {first:.0f} ms, {sum(r.empty_chunks for r in replies)} empty chunks"


def as_expected(url: str, case: dict[str, Any]) -> bool:
    """A case has a chat `body`, and `expect` is valid, valid_or_400, 400 or tool_call."""
    body, expect = case["body"], case["expect"]
    [reply] = measure(url, [body], 1, stream=body.get("stream", False)).replies
    if (reply.error or "")[:3] in ("400", "422"):
        return expect in ("400", "valid_or_400")
    return expect != "400" and not reply.error and _obeys(body, reply)


def _obeys(body: Body, reply: TimedReply) -> bool:
    if "tools" in body:
        schemas = [tool["function"]["parameters"] for tool in body["tools"]]
    elif "response_format" in body:
        schemas = [body["response_format"]["json_schema"]["schema"]]
    else:
        return reply.text in body["structured_outputs"]["choice"]
    try:
        document = json.loads(reply.text)
    except ValueError:
        return False
    return any(jsonschema.Draft202012Validator(each).is_valid(document) for each in schemas)


def row(name: str, cells: list[str]) -> None:
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def cpu_seconds(pid: int) -> float:
    """Return the CPU seconds of the process and its children."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return float(sum(sum(each.cpu_times()[:2]) for each in family))


def compare_replies(
    urls: list[str], random: Random, requests: int, cases_file: Path | None
) -> None:
    with httpx.Client(**connection(urls[0])) as client:
        [newline] = client.post(
            "tokenize", json={"prompt": "\n", "add_special_tokens": False}
        ).json()["tokens"]
    for name, fields in (
        ("Newlines favoured by 8", {"logit_bias": {newline: 8}}),
        ("A budget of 48 tokens", {"max_tokens": 48}),
    ):
        bodies = [extraction(random) | fields for _ in range(requests)]
        row(name, [verdicts(url, bodies) for url in urls])
    row(
        "A stop of 1,000 characters",
        [holding_back(url, [long_stop(random) for _ in range(3)]) for url in urls],
    )
    if cases_file:
        cases = json.loads(cases_file.read_bytes())
        passed = (sum(as_expected(url, case) for case in cases) for url in urls)
        row("Reported cases", [f"{count} of {len(cases)} as expected" for count in passed])


def compare_runs(
    urls: list[str], work: Callable[[Random], Body], clients: int, rounds: int, pids: list[int]
) -> None:
    """Both servers get the same seeded requests in a round, and take turns to go first."""
    times: dict[str, list[float]] = {url: [] for url in urls}
    random, spent, tokens = Random(clients), [0.0] * len(pids), 0
    for index in range(rounds):
        bodies = [work(random) | {"seed": index} for _ in range(clients)]
        for url in urls[:: -1 if index % 2 else 1]:
            before = list(map(cpu_seconds, pids))
            run = drive(
                url, [body | {"cache_salt": str(urls.index(url))} for body in bodies], clients
            )
            times[url].append(run.seconds)
            if url == urls[1]:
                spent = [
                    s + cpu_seconds(p) - b for s, p, b in zip(spent, pids, before, strict=True)
                ]
                tokens += sum(reply.tokens for reply in run.replies)
    low, middle, high = quantiles(b / a for a, b in zip(*times.values(), strict=True))
    alone, behind = (f"{median(times[url]):.2f} s" for url in urls)
    ratio = f"{behind}, a ratio of {middle:.3f} ({low:.2f}-{high:.2f})"
    row(f"A run of {work.__name__.replace('_', ' ')}, {clients} at once", [alone, ratio])
    if pids:
        server, sidecar = (f"{1000 * seconds / tokens:.2f} ms" for seconds in spent)
        row("Its CPU time a token", [server, f"{sidecar} more, or {spent[1] / spent[0]:.1%}"])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.studies.sidecar", description=__doc__)
    parser.add_argument("urls", nargs=2, metavar="URL", help="the server's, then the sidecar's")
    parser.add_argument("--cases", type=Path, help="a JSON list of requests and what to expect")
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=6, help="of each timing")
    parser.add_argument("--pids", nargs=2, type=int, help="the server's and the sidecar's, for CPU")
    parser.add_argument("--timings-only", action="store_true")
    args = parser.parse_args(argv)
    random, urls = Random(0), args.urls

    print("| Work | Alone | Behind the sidecar |\n| --- | --- | --- |")
    if not args.timings_only:
        compare_replies(urls, random, args.requests, args.cases)

    # The same cached prompt, so that the server's own time varies least.
    short = [free_text(random) | {"max_tokens": 2, "temperature": 0}] * 21
    waits: dict[str, list[float]] = {url: [] for url in urls}
    for index in range(args.rounds):
        for url in urls[:: -1 if index % 2 else 1]:
            waits[url] += [reply.arrivals[0] for reply in drive(url, short, 1).replies[1:]]
    row("First token, p50", [f"{median(waits[url]) * 1000:.1f} ms" for url in urls])
    for work, clients in ((free_text, 1), (free_text, 16), (extraction, 16)):
        compare_runs(urls, work, clients, args.rounds, args.pids or [])


if __name__ == "__main__":
    main()
