"""Load one or more OpenAI-compatible servers, validate every reply, and compare them.

    python -m loadtest http://127.0.0.1:8000
    python -m loadtest endstop=http://127.0.0.1:8000 vllm=http://127.0.0.1:8001 --chart speed.svg

Ratios are to the last server, or to the fastest of the last few (--peers).
A key is read from OPENAI_API_KEY.
"""

import argparse
import json
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import product
from pathlib import Path
from random import Random
from statistics import median

from tqdm import tqdm

from loadtest.client import Run, measure
from loadtest.scoring import Figures, score
from loadtest.workloads import USUAL, WORKLOADS

_HEADINGS = (
    "Work | Load | Server | Headline | Ratio (range) | Tokens/s | Replies | First token, ms | "
    "Between, ms | Empty chunks"
)


def _server(text: str) -> tuple[str, str]:
    name, url = (text, text) if text.startswith("http") else text.partition("=")[::2]
    if not url.startswith(("http://", "https://")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL or NAME=URL")
    return name, url


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m loadtest", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("servers", nargs="+", type=_server, metavar="[NAME=]URL")
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=USUAL,
        metavar="NAME",
        help=", ".join(WORKLOADS),
    )
    loads = parser.add_mutually_exclusive_group()
    loads.add_argument("--clients", nargs="+", type=int, default=[1, 16], help="at once (1 16)")
    loads.add_argument("--rates", nargs="+", type=float, help="Poisson arrivals a second")
    add(
        "--requests",
        type=int,
        help="in a round (3 for each client or 20 s of arrivals, 8 at least)",
    )
    add("--rounds", type=int, default=3, help="in which the servers take turns (3)")
    add("--peers", type=int, default=1, help="how many of the last servers are peers (1)")
    add("--pause", type=float, default=2, help="seconds before a turn, for the last to go idle (2)")
    add("--whole", action="store_true", help="don't stream")
    add("--seed", type=int, default=secrets.randbits(32), help="of the texts")
    add("--json", type=Path, help="write the figures here")
    add("--chart", type=Path, help="draw the headline figures here, as .svg or .png")
    args = parser.parse_args(argv)
    if (
        min(args.rounds, 1 if args.requests is None else args.requests, *args.rates or args.clients)
        <= 0
    ):
        parser.error("--clients, --rates, --requests and --rounds must be positive")
    if not 0 < args.peers <= len(args.servers):
        parser.error("--peers must be from 1 to the number of servers")
    for path in filter(None, (args.json, args.chart)):
        if not path.parent.is_dir():
            parser.error(f"there is no folder {path.parent}")
    return args


def _compare(args: argparse.Namespace) -> Iterator[list[Figures]]:
    servers, random = dict(args.servers), Random(args.seed)
    for workload, level in product(args.workloads, args.rates or args.clients):
        rate = level if args.rates else None
        count = args.requests or max(8, round(level * (20 if rate else 3)))
        load = f"{level:g} a second" if rate else f"{level} client{'s' * (level > 1)}"
        make = WORKLOADS[workload]
        rounds = [[make(random) for _ in range(count)] for _ in range(args.rounds)]
        warm_up = [make(random) | {"max_tokens": 2} for _ in range(min(count, 8))]
        runs: dict[str, list[Run]] = {name: [] for name in servers}
        total = count * args.rounds * len(servers)
        with tqdm(desc=f"{workload}, {load}", total=total, leave=False, disable=None) as bar:
            for index, bodies in enumerate(rounds):
                # The servers take turns to go first, as a machine's speed drifts.
                for name, url in list(servers.items())[:: -1 if index % 2 else 1]:
                    time.sleep(args.pause)
                    if not index:
                        measure(url, warm_up, len(warm_up))
                    clients = count if rate else level
                    runs[name].append(
                        measure(url, bodies, clients, rate, not args.whole, bar.update)
                    )
        yield [score(workload, load, name, rounds, runs[name]) for name in servers]


def _row(ours: Figures, baseline: Figures) -> str:
    ratios = [] if ours is baseline else ours.ratios(baseline)
    cells = (
        ours.workload,
        ours.load,
        ours.server,
        f"{ours.headline:.2f} {ours.unit}",
        f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})" if ratios else "",
        f"{ours.tokens_per_second:.0f}",
        ", ".join(f"{count} {verdict}" for verdict, count in ours.verdicts.items()),
        *(
            " / ".join(f"{ms:.0f}" for ms in each)
            for each in (ours.first_token_ms, ours.between_tokens_ms)
        ),
        str(ours.empty_chunks),
    )
    return f"| {' | '.join(cells)} |"


def main(argv: list[str] | None = None) -> None:
    args = _parse(argv)
    if args.chart:
        from loadtest.chart import draw  # now, in case matplotlib is missing
    print(f"Seed {args.seed}. Medians of {args.rounds} rounds. Times are p50 / p99.\n")
    print(f"| {_HEADINGS} |\n{'| --- ' * (_HEADINGS.count('|') + 1)}|", flush=True)
    results: list[Figures] = []
    for group in _compare(args):
        baseline = max(group[-args.peers :], key=lambda each: each.headline)
        print(*(_row(each, baseline) for each in group), sep="\n", flush=True)
        results += group
    if args.json:
        rows = [asdict(each) | {"headline": each.headline} for each in results]
        args.json.write_text(json.dumps({"seed": args.seed, "results": rows}, indent=1))
    if args.chart:
        draw(results, args.chart)
    if failed := [each for each in results if each.first_error]:
        sys.exit(f"error: requests failed, first on {failed[0].server}: {failed[0].first_error}")


if __name__ == "__main__":
    main()
