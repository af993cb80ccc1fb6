"""The rate at which a full batch of streams reaches its clients.

The clients share the server's cores, and httpx would spend more on a chunk than the server does.
So each client reads every chunk as it arrives, but parses them only once all streams have ended.
"""

import asyncio
import json
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple
from urllib.parse import urlsplit

import httptools
import numpy as np
import uvloop

from loadtest.workloads import Body

_TIMEOUT_SECONDS = 600
_SAMPLE_SECONDS = 0.1


class FullBatch(NamedTuple):
    """A run's figures, from when the last stream begins until the first one ends."""

    tokens_per_second: float
    tokens_per_chunk: float
    cores: list[float]
    """How fast each of the given CPU clocks ran."""


class _Stream(asyncio.Protocol):
    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self.chunks: list[tuple[float, int]] = []
        """When each chunk with text arrived, and the length of its text."""
        self.tokens = 0
        self._reads: list[tuple[float, bytes]] = []
        self._body = b""

    def data_received(self, data: bytes) -> None:
        self._reads.append((perf_counter(), data))

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def parse(self) -> None:
        parser = httptools.HttpResponseParser(self)
        for arrived, data in self._reads:
            parser.feed_data(data)
            *events, self._body = self._body.split(b"\n\n")
            for event in (each for each in events if each.startswith(b"data: {")):
                if "error" in (chunk := json.loads(event.removeprefix(b"data: "))):
                    raise SystemExit(f"error: a stream failed: {chunk['error']}")
                self.tokens = (chunk.get("usage") or {}).get("completion_tokens", 0)
                if text := chunk["choices"] and chunk["choices"][0]["delta"].get("content"):
                    self.chunks.append((arrived, len(text)))
        if not (self.tokens and self.chunks):
            raise SystemExit(f"error: a stream had no text, or was cut off. {self._body.decode()}")


async def _ask(url: str, body: Body) -> _Stream:
    address, loop = urlsplit(url), asyncio.get_running_loop()
    assert address.hostname and address.port
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    transport, stream = await loop.create_connection(_Stream, address.hostname, address.port)
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    transport.write((head + content).encode())
    await asyncio.wait_for(stream.ended.wait(), _TIMEOUT_SECONDS)
    return stream


def stream_together(
    url: str, bodies: Sequence[Body], clocks: Sequence[Callable[[], float]] = ()
) -> FullBatch:
    """Stream every chat at once. Each of `clocks` gives the CPU seconds that a process has used."""
    samples: list[list[float]] = []

    async def ask_all() -> list[_Stream]:
        streams = asyncio.gather(*(_ask(url, body) for body in bodies))
        while not streams.done():
            await asyncio.wait([streams], timeout=_SAMPLE_SECONDS)
            samples.append([perf_counter(), *(clock() for clock in clocks)])
        return streams.result()

    for stream in (streams := uvloop.run(ask_all())):
        stream.parse()
    begin = max(each.chunks[0][0] for each in streams)
    end = min(each.chunks[-1][0] for each in streams)
    if end <= begin:
        raise SystemExit("error: a stream ended before the last began, so ask for more tokens")
    tokens, chunks = 0.0, 0
    for each in streams:
        sizes = [size for arrived, size in each.chunks if begin < arrived <= end]
        # A chunk may hold several tokens, so its share goes by its length.
        tokens += each.tokens * sum(sizes) / sum(size for _, size in each.chunks)
        chunks += len(sizes)
    times, *readings = zip(*samples, strict=True)
    used = [float(np.ptp(np.interp([begin, end], times, each))) for each in readings]
    return FullBatch(tokens / (end - begin), tokens / chunks, [s / (end - begin) for s in used])


def full_batch_rate(url: str, bodies: Sequence[Body]) -> float:
    return stream_together(url, bodies).tokens_per_second
