"""What Ray costs. Each figure starts its own servers, and freezes all but the one being timed.

python -m loadtest.studies.ray_figures throughput first-token gateway
"""

import argparse
import asyncio
import json
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from random import Random
from statistics import median
from typing import Any
from urllib.parse import urlsplit

import psutil

from loadtest.client import drive
from loadtest.studies.simulated_worker import TOKENS_PER_SECOND
from loadtest.workloads import USUAL, WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = {
    "one process": ["endstop", "serve", MODEL],
    "ray": ["endstop", "serve", MODEL, "--ray"],
    "empty app": ["loadtest.studies.empty_serve_app"],
    "empty app, no ray": ["loadtest.studies.empty_serve_app", "--no-ray"],
    "simulated": ["loadtest.studies.simulated_worker", "serve", MODEL],
}


class Server:
    """The server is frozen outside `running`, since an idle Ray would slow its rival."""

    def __init__(self, command: list[str]) -> None:
        with tempfile.TemporaryFile("a+") as log:
            arguments = [sys.executable, "-m", *command, "--port", "0"]
            self._process = psutil.Popen(arguments, stdout=log, stderr=subprocess.STDOUT)
            output = ""
            while not (ready := re.search(r"Ready at (\S+)/v1", output)):
                if self._process.poll() is not None:
                    raise SystemExit(f"error: {' '.join(command)} didn't start:\n{output}")
                time.sleep(0.5)
                log.seek(0)
                output = log.read()
        self.url = ready[1]
        self._each(psutil.Process.suspend)

    @contextmanager
    def running(self) -> Iterator[str]:
        self._each(psutil.Process.resume)
        time.sleep(0.5)  # its timers are all overdue
        try:
            yield self.url
        finally:
            self._each(psutil.Process.suspend)

    def cpu_seconds(self) -> dict[str, float]:
        """The figures are keyed by Ray's name for each process."""
        seconds: dict[str, float] = defaultdict(float)
        for process in self._family():
            name = re.search(r"Gateway|Worker|Proxy", " ".join(process.cmdline()[:1]))
            seconds[name[0] if name else "Other"] += sum(process.cpu_times()[:2])
        return seconds

    def close(self) -> None:
        self._each(psutil.Process.resume)
        self._process.terminate()
        self._process.wait()

    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def _each(self, action: Callable[[psutil.Process], None]) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                action(process)


def throughput(servers: dict[str, Server], args: argparse.Namespace) -> None:
    print("| Work | Replies | One process, tokens/s | Ray, tokens/s | Ratio (range) |")
    print("| --- " * 5 + "|")
    random, names = Random(args.seed), ["one process", "ray"]
    for workload in args.workloads:
        make = WORKLOADS[workload]
        for name in names:
            with servers[name].running() as url:
                drive(url, [make(random) | {"max_tokens": 4} for _ in range(12)], 12)
        for replies in args.replies:
            rates: dict[str, list[float]] = {name: [] for name in names}
            for index in range(args.rounds):
                bodies = [make(random) for _ in range(args.clients * args.requests)]
                for name in names[:: -1 if index % 2 else 1]:
                    with servers[name].running() as url:
                        run = drive(url, bodies, args.clients, stream=replies == "streamed")
                    rates[name].append(run.tokens_per_second)
            one, ray = rates.values()
            ratios = [ours / theirs for ours, theirs in zip(ray, one, strict=True)]
            ratio = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
            print(f"| {workload} | {replies} | {median(one):.0f} | {median(ray):.0f} | {ratio} |")


def first_token(servers: dict[str, Server], args: argparse.Namespace) -> None:
    body = {"prompt": "Once upon a time", "max_tokens": 3, "temperature": 0, "stream": True}
    waits: dict[str, list[float]] = {name: [] for name in FIGURES["first-token"][1]}
    for _ in range(args.rounds):
        for name in waits:
            with servers[name].running() as url:
                waits[name] += asyncio.run(_streams(url, body, 25, pause=0.02))[5:]
    ms = {name: median(seconds) * 1000 for name, seconds in waits.items()}
    ours, empty = ms["ray"] - ms["one process"], ms["empty app"] - ms["empty app, no ray"]
    print("| Server | Without Ray, ms | With Ray, ms | Added, ms |")
    print("| --- " * 4 + "|")
    print(f"| Endstop | {ms['one process']:.1f} | {ms['ray']:.1f} | {ours:.1f} |")
    print(f"| Empty app | {ms['empty app, no ray']:.1f} | {ms['empty app']:.1f} | {empty:.1f} |")


def gateway(servers: dict[str, Server], args: argparse.Namespace) -> None:
    body = {"prompt": "Once upon a time", "max_tokens": args.tokens, "stream": True}
    server, parts = servers["simulated"], ("Proxy", "Gateway", "Worker", "Other")

    async def load(url: str, streams: int) -> None:
        await asyncio.gather(*(_streams(url, body, 1) for _ in range(streams)))

    print(f"The worker is SIMULATED: each stream is offered {TOKENS_PER_SECOND} tokens a second.\n")
    print("| Streams | Tokens/s |", " | ".join(f"{part}, cores" for part in parts), "|")
    print("| --- " * (2 + len(parts)) + "|")
    with server.running() as url:
        asyncio.run(_streams(url, body | {"max_tokens": 2}, 10))
        for streams in args.streams:
            before, started = server.cpu_seconds(), time.perf_counter()
            asyncio.run(load(url, streams))
            seconds, after = time.perf_counter() - started, server.cpu_seconds()
            cores = " | ".join(f"{(after[part] - before[part]) / seconds:.2f}" for part in parts)
            print(f"| {streams} | {streams * args.tokens / seconds:,.0f} | {cores} |")


async def _streams(url: str, body: dict[str, Any], count: int, pause: float = 0) -> list[float]:
    """Seconds to each stream's first event. A raw socket takes least CPU from the server."""
    content, address = json.dumps(body).encode(), urlsplit(url)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
    head += f"Content-Length: {len(content)}\r\n\r\n"
    reader, writer = await asyncio.open_connection(address.hostname, address.port, limit=2**24)
    waits = []
    with closing(writer):
        for _ in range(count):
            await asyncio.sleep(pause)
            started = time.perf_counter()
            writer.write(head.encode() + content)
            if b" 200 " not in (status := await reader.readuntil(b"\r\n\r\n")):
                raise SystemExit(f"error: {url} answered {status.splitlines()[0].decode()}")
            await reader.readuntil(b"data: ")
            waits.append(time.perf_counter() - started)
            rest = await reader.readuntil(b"\r\n0\r\n\r\n")
            if b'"error"' in rest or b"[DONE]" not in rest:
                raise SystemExit(f"error: {url} failed in a stream: {rest[-300:].decode()}")
    return waits


FIGURES: dict[str, tuple[Callable[[dict[str, Server], argparse.Namespace], None], list[str]]] = {
    "throughput": (throughput, ["one process", "ray"]),
    "first-token": (first_token, ["one process", "ray", "empty app", "empty app, no ray"]),
    "gateway": (gateway, ["simulated"]),
}


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m loadtest.studies.ray_figures", description=__doc__
    )
    parser.add_argument("figures", nargs="+", choices=FIGURES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=secrets.randbits(32), help="of the texts")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=USUAL)
    kinds = ["whole", "streamed"]
    parser.add_argument("--replies", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--requests", type=int, default=2, help="for each client in a round")
    parser.add_argument("--streams", nargs="+", type=int, default=[25, 60, 120, 240])
    parser.add_argument("--tokens", type=int, default=500, help="in a simulated stream")
    return parser.parse_args(argv)


def main() -> None:
    args = parse()
    for name in args.figures:
        measure, needed = FIGURES[name]
        with ExitStack() as stack:
            servers = {
                each: stack.enter_context(closing(Server(COMMANDS[each]))) for each in needed
            }
            measure(servers, args)
        print(flush=True)


if __name__ == "__main__":
    main()
