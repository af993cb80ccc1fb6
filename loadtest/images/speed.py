"""Documents a second from the pictures of receipts in a folder, under a schema.

    python -m loadtest.images.speed receipts/ Endstop=URL vLLM=URL --transformers MODEL

Each server gets every image once, so start it afresh. Every reply counts as a document, even if it
isn't valid. Transformers has no grammar to end its replies, so each stops at the fewest tokens that
any server wrote for that image.
"""

import argparse
import json
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

from loadtest.client import Run, drive
from loadtest.images.receipts import FIRST, MOST_TOKENS, SECOND
from loadtest.scoring import judge

_SUFFIXES = (".jpg", ".jpeg", ".png")


class Result(NamedTuple):
    seconds: float
    valid: int
    prompt_tokens: list[int]
    completion_tokens: list[int]

    @classmethod
    def of(cls, run: Run) -> "Result":
        valid = sum(judge(FIRST.about(), reply) == "valid" for reply in run.replies)
        prompts = [reply.prompt_tokens for reply in run.replies]
        return cls(run.seconds, valid, prompts, [reply.tokens for reply in run.replies])

    @property
    def rate(self) -> float:
        return len(self.prompt_tokens) / self.seconds


def _generate(model: str, dtype: str, files: list[bytes], budgets: list[int], batch: int) -> Run:
    """This runs in a process of its own, and only that process imports torch."""
    from loadtest.images.generate import generate

    return generate(model, dtype, files, budgets, batch)


def _ask_twice(name: str, url: str, data: bytes) -> None:
    first, second = (drive(url, [each.about(data)], 1, stream=False) for each in (FIRST, SECOND))
    costs = [f"{run.seconds:.2f} s for {run.replies[0].tokens} tokens" for run in (first, second)]
    ratio = second.seconds / first.seconds
    print(f"{name}: a first question takes {costs[0]}, and a second {costs[1]}: {ratio:.3f} of it")


def table(results: dict[str, Result]) -> str:
    head = ("Server", "Valid", "Seconds", "Prompt tokens", "Completion tokens", "Documents/s")
    rows: list[Sequence[object]] = [(*head, "Over the fastest other"), ["---"] * 7]
    for name, own in results.items():
        valid = f"{own.valid} of {len(own.prompt_tokens)}"
        tokens = (f"{sum(each):,}" for each in (own.prompt_tokens, own.completion_tokens))
        fastest = max((results[other].rate for other in results if other != name), default=None)
        ratio = f"{own.rate / fastest:.2f}" if fastest else ""
        rows.append((name, valid, f"{own.seconds:.1f}", *tokens, f"{own.rate:.4f}", ratio))
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m loadtest.images.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("folder", type=Path)
    add("servers", nargs="*", metavar="NAME=URL")
    add("--count", type=int, default=12, help="images, in the order of their names (12)")
    add("--clients", type=int, default=12, help="requests at once (12)")
    add("--twice", type=int, default=1, help="further images that get two questions in turn (1)")
    add("--transformers", metavar="MODEL", help="time its `generate` on this model too")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="for transformers")
    add("--batch", type=int, default=4, help="images in each call of `generate` (4)")
    add("--results", type=Path, help="a JSON file to add to, so that servers can start in turn")
    return parser


def main(argv: list[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    paths = sorted(path for path in args.folder.glob("*") if path.suffix.lower() in _SUFFIXES)
    if len(paths) < (needed := args.count + args.twice * bool(args.servers)):
        raise SystemExit(f"error: {args.folder} has {len(paths)} images, and {needed} are needed")
    files = [path.read_bytes() for path in paths[:needed]]
    files, further = files[: args.count], files[args.count :]
    saved = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    results = {name: Result(*fields) for name, fields in saved.items()}
    if any(len(each.prompt_tokens) != args.count for each in results.values()):
        raise SystemExit(f"error: {args.results} is from a run with another --count")
    if not (results or args.servers or args.transformers):
        raise SystemExit("error: name a server, or pass --transformers")
    for name, url in (server.split("=", 1) for server in args.servers):
        # The warm-up compiles the schemas. It has no image, which would take many seconds.
        drive(url, [each.about() | {"max_tokens": 8} for each in (FIRST, SECOND)], 1, stream=False)
        bodies = [FIRST.about(data) for data in files]
        results[name] = Result.of(drive(url, bodies, args.clients, stream=False))
        for data in further:
            _ask_twice(name, url, data)
    if args.transformers:
        results.pop("transformers", None)
        counts = [each.completion_tokens for each in results.values()]
        budgets = [min(own) for own in zip([MOST_TOKENS] * args.count, *counts, strict=True)]
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            job = pool.submit(_generate, args.transformers, args.dtype, files, budgets, args.batch)
            results["transformers"] = Result.of(job.result())
    if args.results:
        args.results.write_text(json.dumps(results))
    print(table(results), flush=True)


if __name__ == "__main__":
    main()
