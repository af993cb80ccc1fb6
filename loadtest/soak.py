"""Soak a server with mixed requests, cancels, new schemas and extremes, and check for leaks.

    python -m loadtest.soak http://127.0.0.1:8000 --pid PID

It fails on a 5xx or an error in a stream, on an invalid document, on a request that gets no
reply, or if work or KV pages are still held at the end. With the server's process id it reports
memory too. That rises until the prefix and grammar caches are full, so to see it flat, serve with
a small --kv-cache-memory-bytes and --grammar-cache-bytes.
"""

import argparse
import asyncio
import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, takewhile
from random import Random

import httpx
import jsonschema
from httpx_sse import EventSource

from endstop.grammar_cache.source.folding import folded
from loadtest.client import connection
from loadtest.extremes import encoded_extremes
from loadtest.harness.servers import resident_bytes
from loadtest.scoring import schema_of
from loadtest.studies.grammar_latency import made_up_schemas
from loadtest.workloads import Body, extraction, free_text, tool_calls, with_quotes

EXPECTED = frozenset(
    {"ok", "hung up", "refused as expected", "429", "extreme answered", "extreme hung up"}
)
_PATIENCE_FOR_EXTREMES = 60
_VOCABULARY = 32_000
"""Every model's vocabulary has at least this many tokens."""
HELD = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


def _request(random: Random) -> tuple[str, Body]:
    kinds = {"extraction": 4, "free text": 2, "new schema": 2, "choices": 1, "bad schema": 1}
    kinds |= {"quotes": 2, "tool": 2}
    (kind,) = random.choices(list(kinds), list(kinds.values()))
    body = extraction(random)
    if kind == "free text":
        body = free_text(random) | {"max_tokens": random.randint(1, 48), "stop": ["the end"]}
    elif kind == "choices":
        body |= {"n": 3, "temperature": 1, "logprobs": True}
    elif kind == "new schema":
        body["response_format"]["json_schema"]["schema"] = next(made_up_schemas())
        body["max_tokens"] = random.randint(40, 120)
        body["structured_outputs"] = {"on_length": "close"}
    elif kind == "quotes":
        body["response_format"]["json_schema"]["schema"] = with_quotes(schema_of(body))
        body["structured_outputs"] = {"field_report": True, "stop_repetition": True}
    elif kind == "tool":
        body = tool_calls(random) | {"structured_outputs": {"on_length": "close"}}
    elif kind == "bad schema":
        body["response_format"]["json_schema"]["schema"] = {"$ref": f"#/{random.random()}"}
    return kind, body | {"stream": random.random() < 0.5}


def judge(body: Body, response: httpx.Response) -> str:
    """The outcome of a 200 response that has been read to its end."""
    if body["stream"]:
        events = [event.data for event in EventSource(response).iter_sse() if event.data]
    else:
        events = [response.text, "[DONE]"]
    if events[-1:] != ["[DONE]"]:
        return "stream cut short"
    texts = [""] * body.get("n", 1)
    whole = {}
    for message in map(json.loads, events[:-1]):
        if "error" in message:
            return "error in a stream"
        for choice in message["choices"]:
            part = choice["delta" if body["stream"] else "message"]
            calls = [call["function"]["arguments"] for call in part.get("tool_calls") or ()]
            texts[choice["index"]] += "".join(calls) or part.get("content") or ""
            if reason := choice.get("finish_reason"):
                whole[choice["index"]] = reason != "length" or choice.get("closed_early")
    if len(whole) < len(texts):
        return "choice missing"
    if schema := schema_of(body):
        try:
            for index in filter(whole.get, whole):
                jsonschema.validate(document := json.loads(texts[index]), schema)
                fields = schema.get("properties", {}).items()
                quotes = [document.get(name, "") for name, its in fields if "x-quote" in its]
                source = folded(body["messages"][-1]["content"])
                if any(folded(quote) not in source for quote in quotes):
                    return "invented quote"
        except (ValueError, jsonschema.ValidationError):
            return "invalid document"
    return "ok"


@dataclass
class Soak:
    client: httpx.AsyncClient
    deadline: float
    models: list[str]
    """The base model and its adapters."""
    outcomes: Counter[str] = field(default_factory=Counter)

    async def work(self, random: Random) -> None:
        while time.monotonic() < self.deadline:
            kind, body = _request(random)
            body["model"] = random.choice(self.models)
            patience = random.expovariate(0.3) if random.random() < 0.2 else None
            try:
                async with asyncio.timeout(patience):
                    outcome = await self._ask(kind, body)
            except TimeoutError:
                outcome = "hung up"
            except httpx.HTTPError as error:
                outcome = type(error).__name__
            self.outcomes[outcome] += 1
            if outcome not in ("ok", "hung up", "refused as expected"):
                await asyncio.sleep(1)

    async def send_extremes(self, requests: Iterator[tuple[str, bytes]]) -> None:
        """A refusal is as good as a reply. The client disconnects if the reply is slow."""
        for route, body in takewhile(lambda _: time.monotonic() < self.deadline, requests):
            try:
                async with (
                    asyncio.timeout(_PATIENCE_FOR_EXTREMES),
                    self.client.stream("POST", route, content=body) as reply,
                ):
                    failed = [b'"server_error"' in piece async for piece in reply.aiter_raw()]
                status = 500 if any(failed) and reply.is_success else reply.status_code
                self.outcomes["extreme answered" if status < 500 else f"extreme {status}"] += 1
            except TimeoutError:
                self.outcomes["extreme hung up"] += 1
            except httpx.HTTPError as error:
                self.outcomes[f"extreme {type(error).__name__}"] += 1
            await asyncio.sleep(1)

    async def _ask(self, kind: str, body: Body) -> str:
        reply = await self.client.post("v1/chat/completions", json=body)
        if kind == "bad schema" and reply.status_code == 400:
            return "refused as expected"
        return judge(body, reply) if reply.status_code == 200 else str(reply.status_code)

    async def watch(self, pid: int | None, interval: float) -> None:
        started = time.monotonic()
        while time.monotonic() < self.deadline:
            await asyncio.sleep(min(interval, self.deadline - time.monotonic()))
            memory = f", {resident_bytes(pid) / 1e6:.0f} MB resident" if pid else ""
            elapsed = time.monotonic() - started
            print(f"{elapsed:4.0f} s: {self.outcomes.total()} requests{memory}", flush=True)

    async def still_held(self) -> dict[str, float]:
        """Return the gauges that don't fall to 0. Other processes report theirs with a lag."""
        for _ in range(20):
            text = (await self.client.get("metrics")).raise_for_status().text
            samples = re.findall(rf"^(\S*(?:{'|'.join(HELD)})\S*) (\S+)$", text, re.MULTILINE)
            if not samples:
                raise SystemExit("error: /metrics has no gauges of a worker")
            if not (held := {name: float(value) for name, value in samples if float(value)}):
                break
            await asyncio.sleep(0.5)
        return held


async def soak(url: str, seconds: float, clients: int, pid: int | None) -> bool:
    async with httpx.AsyncClient(**connection(url)) as client:
        cards = (await client.get("v1/models")).raise_for_status().json()["data"]
        turns = cycle(encoded_extremes(_VOCABULARY, cards[0]["max_model_len"]).values())
        run = Soak(client, time.monotonic() + seconds, [card["id"] for card in cards])
        workers = [run.work(Random()) for _ in range(clients)]
        workers += [run.send_extremes(turns) for _ in range(1 + clients // 64)]
        await asyncio.gather(run.watch(pid, seconds / 10), *workers)
        held = await run.still_held()
    for outcome, count in run.outcomes.most_common():
        print(f"{count:7} {outcome}")
    print(f"Still held: {held}" if held else "Every request has left, and every page is returned.")
    return not held and run.outcomes["ok"] > 0 and EXPECTED.issuperset(run.outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url")
    parser.add_argument("--seconds", type=float, default=600, help="how long to send for (600)")
    parser.add_argument("--clients", type=int, default=160, help="requests at once (160)")
    parser.add_argument("--pid", type=int, help="the server's process, if it is on this machine")
    arguments = parser.parse_args()
    if not asyncio.run(soak(arguments.url, arguments.seconds, arguments.clients, arguments.pid)):
        raise SystemExit("error: the soak failed")


if __name__ == "__main__":
    main()
