"""Time to the first token with no grammar, and with a new, Redis-cached and memory-cached one.

    python -m loadtest.studies.grammar_latency http://127.0.0.1:8000 http://127.0.0.1:8001

The servers share a Redis and a model. Each schema goes to the first server, which compiles it,
then twice to the second. With one URL there is no Redis case. A sample is filed under the tier
that the reply's header names, whichever was expected.

With `--tools`, the time is that of `POST /v1/grammars`, since their prompt would hide the compile.
"""

import argparse
import json
import random
import secrets
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import httpx
from httpx_sse import EventSource

Timed = Callable[[httpx.Client, str, Any], tuple[str, float]]

NO_GRAMMAR = "none"
FIELD_SCHEMAS: list[dict[str, Any]] = [
    {"type": "string"},
    {"type": "integer"},
    {"type": "boolean"},
    {"enum": ["low", "medium", "high"]},
    {"type": "array", "items": {"type": "string"}},
    {"anyOf": [{"type": "number"}, {"type": "null"}]},
]


def made_up_schemas(count: int = 10) -> Iterator[dict[str, Any]]:
    """Objects of required fields, as extraction uses."""
    while True:
        names = (f"field_{secrets.token_hex(3)}" for _ in range(count))
        fields = {name: random.choice(FIELD_SCHEMAS) for name in names}
        yield {"type": "object", "properties": fields, "required": list(fields)}


def made_up_tools(count: int, pattern: str | None) -> Iterator[list[dict[str, Any]]]:
    """Each tool has eight parameters, of which three are required."""
    while True:
        tools = []
        for schema in islice(made_up_schemas(8), count):
            del schema["required"][3:]
            if pattern:
                text = {"type": "string", "pattern": pattern, "maxLength": random.randint(64, 256)}
                schema["properties"][schema["required"][0]] = text
            function = {"name": f"tool_{secrets.token_hex(4)}", "parameters": schema}
            tools.append({"type": "function", "function": function})
        yield tools


def schemas_in(path: Path) -> Iterator[dict[str, Any]]:
    """Each schema gets a comment, which makes it new to servers that have seen the file."""
    for line in cycle(path.read_bytes().splitlines()):
        if line.strip():
            yield json.loads(line)["schema"] | {"$comment": secrets.token_hex(8)}


def first_token(client: httpx.Client, url: str, schema: Any, max_tokens: int) -> tuple[str, float]:
    """The tier and the milliseconds until the first text. A 400 counts as "refused"."""
    body = {
        # Digits are one token each in most vocabularies, so fresh prompts are of one length.
        "prompt": f"{secrets.randbelow(10**8):08d} Reply in JSON:",
        "stream": True,
        "max_tokens": max_tokens,
        "min_tokens": 1,
        "structured_outputs": None if schema is None else {"json": schema},
    }
    started = time.perf_counter()
    with client.stream("POST", f"{url}/v1/completions", json=body) as reply:
        if reply.status_code == 400 and schema is not None:
            return "refused", (time.perf_counter() - started) * 1000
        reply.raise_for_status()
        for event in EventSource(reply).iter_sse():
            if event.data.startswith("{"):
                tier = reply.headers.get("x-endstop-grammar-cache", NO_GRAMMAR)
                return tier, (time.perf_counter() - started) * 1000
    raise RuntimeError(f"{url} ended a stream with no text.")


def prepared(client: httpx.Client, url: str, tools: Any) -> tuple[str, float]:
    """Time a set of tools in the same way. With no tools, time a route that does no work."""
    started = time.perf_counter()
    if tools is None:
        reply = client.get(f"{url}/v1/models")
    else:
        reply = client.post(f"{url}/v1/grammars", json={"tools": tools})
    tier = reply.raise_for_status().headers.get("x-endstop-grammar-cache", NO_GRAMMAR)
    return tier, (time.perf_counter() - started) * 1000


def measure(
    urls: list[str], schemas: Iterator[Any], timed: Timed, pause: float
) -> dict[str, list[float]]:
    samples = defaultdict(list)
    with httpx.Client(timeout=120) as client:
        for url in urls:
            timed(client, url, None)
        for schema in schemas:
            requests = [*((url, schema) for url in urls), (urls[-1], schema), (urls[-1], None)]
            for url, constraint in requests:
                # We disconnected from the previous reply, and its last step may still be running.
                time.sleep(pause)
                tier, milliseconds = timed(client, url, constraint)
                samples[tier].append(milliseconds)
    return samples


def table(samples: dict[str, list[float]]) -> str:
    baseline = statistics.median(samples[NO_GRAMMAR])
    rows = ["| Grammar | Requests | p50 ms | p90 ms | Added at p50 |", "| --- " * 5 + "|"]
    for tier in (NO_GRAMMAR, "memory", "redis", "compiled", "refused"):
        if times := sorted(samples.get(tier, ())):
            median, p90 = statistics.median(times), times[int(len(times) * 0.9)]
            rows.append(
                f"| {tier} | {len(times)} | {median:.1f} | {p90:.1f} | {median - baseline:+.1f} |"
            )
    return "\n".join(rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("urls", nargs="+", metavar="URL")
    parser.add_argument("--schemas", type=Path, help='JSON Lines, each with a "schema"')
    parser.add_argument("--tools", type=int, help="time sets of this many tools")
    parser.add_argument("--pattern", help="for one bounded string in each tool")
    parser.add_argument("--count", type=int, default=30, help="schemas to try (30)")
    parser.add_argument("--max-tokens", type=int, default=256, help="each reply's budget (256)")
    parser.add_argument("--pause", type=float, default=0.15, help="seconds between requests (0.15)")
    arguments = parser.parse_args()
    urls = [url.rstrip("/").removesuffix("/v1") for url in arguments.urls]
    schemas: Iterator[Any] = (
        schemas_in(arguments.schemas) if arguments.schemas else made_up_schemas()
    )
    timed: Timed = partial(first_token, max_tokens=arguments.max_tokens)
    if arguments.tools:
        schemas, timed = made_up_tools(arguments.tools, arguments.pattern), prepared
    print(table(measure(urls, islice(schemas, arguments.count), timed, arguments.pause)))


if __name__ == "__main__":
    main()
