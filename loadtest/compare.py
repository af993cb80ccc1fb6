"""Compare servers' speed in one run. Ratios are to the last server.

python -m loadtest.compare endstop=http://127.0.0.1:8000 vllm=http://127.0.0.1:8001
"""

import argparse
import secrets
import sys
import time
from collections.abc import Iterator
from itertools import product
from random import Random
from statistics import median

from loadtest.client import Run, drive, is_valid_document
from loadtest.workloads import WORKLOADS, Body

_SETTLE_SECONDS = 2  # a server may spin on the cores for a while after its last reply


def _server(text: str) -> tuple[str, str]:
    name, _, url = text.partition("=")
    if not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=URL")
    return name, url


def _rows(results: dict[str, list[Run]], rounds: list[list[Body]]) -> Iterator[list[str]]:
    *_, baseline = results.values()
    for name, runs in results.items():
        ratios = [
            ours.tokens_per_second / theirs.tokens_per_second
            for ours, theirs in zip(runs, baseline, strict=True)
        ]
        verdicts = [
            is_valid_document(body, reply)
            for bodies, run in zip(rounds, runs, strict=True)
            for body, reply in zip(bodies, run.replies, strict=True)
            if "response_format" in body
        ]
        rate = sum(verdicts) / sum(run.seconds for run in runs)
        yield [
            name,
            f"{median(run.tokens_per_second for run in runs):.1f}",
            ""
            if runs is baseline
            else f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
            f"{median(r.first_text_seconds for run in runs for r in run.replies) * 1000:.0f}",
            f"{rate:.2f} ({sum(verdicts)} of {len(verdicts)})" if verdicts else "",
        ]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.compare", description=__doc__)
    parser.add_argument("servers", nargs="+", type=_server, metavar="NAME=URL")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--requests", type=int, default=3, help="for each client in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--whole", action="store_true", help="don't stream")
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="of the texts")
    args = parser.parse_args(argv)
    if min(args.requests, args.rounds, *args.clients) < 1:
        parser.error("--clients, --requests and --rounds must be at least 1")
    servers, random = dict(args.servers), Random(args.seed)

    print(f"Seed {args.seed}. Medians of {args.rounds} rounds.\n")
    print("| Work | Clients | Server | Tokens/s | Ratio (range) | First text, ms | Valid/s |")
    print("| --- " * 7 + "|")
    for workload, clients in product(args.workloads, args.clients):
        make = WORKLOADS[workload]
        warm_up = [make(random) | {"max_tokens": 2} for _ in range(8)]
        rounds = [
            [make(random) for _ in range(clients * args.requests)] for _ in range(args.rounds)
        ]
        results: dict[str, list[Run]] = {name: [] for name in servers}
        for index, bodies in enumerate(rounds):
            # The servers take turns to go first, as a machine's speed drifts.
            for name in list(servers)[:: -1 if index % 2 else 1]:
                time.sleep(_SETTLE_SECONDS)
                drive(servers[name], warm_up, len(warm_up))
                run = drive(servers[name], bodies, clients, stream=not args.whole)
                results[name].append(run)
                progress = f"{workload} x{clients}, round {index + 1}, {name}"
                print(f"{progress}: {run.tokens_per_second:.1f} tokens/s", file=sys.stderr)
        for row in _rows(results, rounds):
            print("|", " | ".join([workload, str(clients), *row]), "|", flush=True)


if __name__ == "__main__":
    main()
