"""Each extreme request beside a plain stream: the longest pause, the status, and memory.

It starts `endstop serve` with the arguments that follow `--`, and ends it if it passes the memory
cap. Use a tiny model, so that a pause isn't the model's own time.
"""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from random import Random

import httpx
import psutil

from loadtest.client import connection, measure
from loadtest.extremes import TEXT, Extreme, encoded_extremes
from loadtest.harness.servers import resident_bytes, serving
from loadtest.images.extremes import crowd
from loadtest.workloads import extraction

LONGEST_PAUSE = 0.25
MOST_GROWTH = 1.1
_SETTLING_SECONDS = 8


class Neighbour:
    """Streams one reply after another, and watches the server's memory."""

    def __init__(self, url: str, pid: int, cap: float) -> None:
        self.arrivals: list[float] = []
        self.peak = 0
        self._done = threading.Event()
        self._threads = [
            threading.Thread(target=self._stream, args=(url,)),
            threading.Thread(target=self._watch, args=(pid, cap)),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _stream(self, url: str) -> None:
        body = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with httpx.Client(**connection(url)) as client, suppress(httpx.HTTPError):
            while not self._done.is_set():
                with client.stream("POST", TEXT, json=body) as reply:
                    self.arrivals.extend(time.monotonic() for _ in reply.iter_raw())

    def _watch(self, pid: int, cap: float) -> None:
        while not self._done.wait(0.2):
            self.peak = max(self.peak, resident_bytes(pid))
            if self.peak > cap:
                psutil.Process(pid).kill()
                return


def send(client: httpx.Client, extreme: Extreme) -> set[str]:
    """Return the statuses of the replies, with "left" if a client ran out of patience."""

    def status(body: bytes) -> str:
        timeout, tail = extreme.patience or client.timeout, b""
        try:
            with client.stream("POST", extreme.route, content=body, timeout=timeout) as reply:
                for piece in reply.iter_raw():
                    tail = (tail + piece[-2000:])[-2000:]
        except httpx.TimeoutException:
            if not extreme.patience:
                raise
            return "left"
        return "500" if b'"server_error"' in tail else str(reply.status_code)

    with ThreadPoolExecutor(len(extreme.bodies)) as pool:
        return set(pool.map(status, extreme.bodies))


def _fill_caches(url: str, context: int) -> None:
    """Send ordinary work, so that a full batch's KV pool and buffers count before and after."""
    random = Random(0)
    measure(url, [extraction(random) for _ in range(64)], 64)
    measure(url, crowd(Random(1), 4), 4)  # A text model refuses these.
    prompts = [random.choices(range(100, 256), k=min(context - 1, 1000)) for _ in range(64)]
    with httpx.Client(**connection(url)) as client:
        client.post(TEXT, json={"prompt": prompts, "max_tokens": 1}).raise_for_status()
    time.sleep(3)


def study(url: str, pid: int, vocabulary: int, cap: float, only: list[str]) -> bool:
    with httpx.Client(**connection(url)) as client:
        context = client.get("v1/models").json()["data"][0]["max_model_len"]
        requests = encoded_extremes(vocabulary, context, only)
        neighbour, passed = Neighbour(url, pid, cap), True
        try:
            _fill_caches(url, context)
            before = resident_bytes(pid)
            print("| Request | Status | Seconds | Longest pause, ms | Chunks/s | Peak, MB more |")
            print("| --- " * 6 + "|")
            for name, extreme in requests.items():
                del neighbour.arrivals[:-1]
                started, neighbour.peak = time.monotonic(), before
                statuses, seconds = send(client, extreme), time.monotonic() - started
                time.sleep(0.3)
                times = [*neighbour.arrivals, time.monotonic()]
                pause = max(later - earlier for earlier, later in pairwise(times))
                rate, more = len(times) / (seconds + 0.3), (neighbour.peak - before) / 1e6
                figures = f"{seconds:.1f} | {1000 * pause:.0f} | {rate:.0f} | {more:.0f}"
                print(f"| {name} | {', '.join(sorted(statuses))} | {figures} |", flush=True)
                passed &= pause <= LONGEST_PAUSE and not any(s.startswith("5") for s in statuses)
            time.sleep(_SETTLING_SECONDS)
            after = resident_bytes(pid)
        finally:
            neighbour.close()
    print(f"Memory went from {before / 1e6:.0f} MB to {after / 1e6:.0f}: {after / before - 1:+.0%}")
    return passed and after <= MOST_GROWTH * before


def main(argv: list[str] | None = None) -> None:
    prog = "python -m loadtest.studies.neighbours"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=49_152, help="the model's size")
    parser.add_argument("--cap-gb", type=float, default=3, help="for all the server's processes")
    parser.add_argument("--only", action="append", default=[], help="a word of a request's name")
    parser.add_argument("serve", nargs="+")
    args = parser.parse_args(argv)
    with serving(*args.serve) as (url, pid):
        passed = study(url, pid, args.vocabulary, args.cap_gb * 1e9, args.only)
    if not passed:
        raise SystemExit("error: a pause was too long, a request failed, or memory stayed up")


if __name__ == "__main__":
    main()
