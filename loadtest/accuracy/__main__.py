"""Fits tasks to SNIPS, Banking77 and SROIE's receipts, and scores them on the test splits.

Each task's result is kept, so a study that was stopped goes on from there. With --peer, the tasks
of snips-70 are then timed beside those servers.
"""

import argparse
from pathlib import Path

from loadtest.accuracy import chart, fits
from loadtest.accuracy.data import CASES
from loadtest.accuracy.speed import Entrant, race
from loadtest.harness.servers import serving

_TIMED = "snips-70"
_COLUMNS = ("Server", "F1", "Documents a second", "Wholly right ones", "The fitted tasks' lead")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data sets, as JSON Lines")
    parser.add_argument("results", type=Path, help="the folder for the tasks and their results")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        nargs=3,
        metavar=("NAME", "URL", "EXAMPLES"),
        help="a server with an unfitted model, and the number of examples in its prompt",
    )
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--chart", type=Path, metavar="FILE")
    args = parser.parse_args(argv)
    if args.peer and _TIMED not in args.cases:
        parser.error(f"--peer needs the case {_TIMED}")
    print(fits.HEADER)
    for name in args.cases:
        case, folder = CASES[name], args.results / name
        results = [fits.result_of(case.model, s, folder / s.name) for s in case.splits(args.data)]
        print(fits.table_row(case, results), flush=True)
    if args.peer:
        _time_beside_peers(args)


def _time_beside_peers(args: argparse.Namespace) -> None:
    splits = CASES[_TIMED].splits(args.data)
    tasks = [f"--task={each.name}={args.results / _TIMED / each.name / 'task'}" for each in splits]
    peers = [
        Entrant(f"{name}, {count} examples", url, int(count)) for name, url, count in args.peer
    ]
    with serving(*tasks) as (url, _):
        fitted = Entrant("Endstop, SmolLM2-135M, fitted", url, None)
        tallies = race([fitted, *peers], splits, args.clients)
    print(f"\n| {' | '.join(_COLUMNS)} |\n{'| --- ' * len(_COLUMNS)}|")
    for each in tallies:
        lead = f"{tallies[0].rate / each.rate:.1f}" if each.rate and not each.is_fitted else ""
        speed = sum(len(split.test) for split in splits) / each.seconds
        print(f"| {each.name} | {each.f1:.3f} | {speed:.1f} | {each.rate:.2f} | {lead} |")
    if args.chart:
        chart.draw(tallies, args.chart)


if __name__ == "__main__":
    main()
