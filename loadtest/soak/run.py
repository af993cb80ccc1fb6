"""Sends the mix and the extremes for a time, and counts the outcomes."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from random import Random

import httpx

from loadtest.client import connection
from loadtest.extremes import CHAT, Extreme, encoded_extremes
from loadtest.harness.servers import resident_bytes
from loadtest.images.files import blank
from loadtest.images.receipts import FIRST
from loadtest.soak.judging import DecisionJudge, judge
from loadtest.soak.mix import DECISIONS, REFUSED, Ask, Mix

EXPECTED = frozenset({"ok", "hung up", "refused as expected", "429", "answered"})
_PATIENCE_FOR_EXTREMES = 60
_VOCABULARY = 32_000
"""Every model's vocabulary has at least this many tokens."""
HELD = ("requests_running", "requests_waiting", "requests_in_flight", "kv_cache_usage_perc")


@dataclass
class Soak:
    client: httpx.AsyncClient
    deadline: float
    mix: Mix
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """The keys are a kind of request and an outcome."""
    decisions: DecisionJudge = field(default_factory=DecisionJudge)

    async def work(self, random: Random) -> None:
        while time.monotonic() < self.deadline:
            ask = self.mix.draw(random)
            patience = random.expovariate(0.3) if random.random() < 0.2 else None
            try:
                async with asyncio.timeout(patience):
                    outcome = await self.outcome(ask)
            except TimeoutError:
                outcome = "hung up"
            except httpx.HTTPError as error:
                outcome = type(error).__name__
            self.outcomes[ask.kind, outcome] += 1
            if outcome not in ("ok", "hung up", "refused as expected"):
                await asyncio.sleep(1)

    async def send_extremes(self, extremes: Iterator[tuple[str, Extreme]]) -> None:
        while time.monotonic() < self.deadline:
            name, (route, bodies, patience) = next(extremes)
            seconds = patience or _PATIENCE_FOR_EXTREMES
            outcomes = await asyncio.gather(*(self._send(route, each, seconds) for each in bodies))
            self.outcomes.update(("extreme", outcome) for outcome in outcomes)
            if faults := set(outcomes) - EXPECTED:
                print(f"{name}: {', '.join(faults)}", flush=True)
            await asyncio.sleep(1)

    async def _send(self, route: str, body: bytes, patience: float) -> str:
        """A refusal is as good as a reply. The client disconnects if the reply is slow."""
        try:
            async with (
                asyncio.timeout(patience),
                self.client.stream("POST", route, content=body) as reply,
            ):
                failed = [b'"server_error"' in piece async for piece in reply.aiter_raw()]
        except TimeoutError:
            return "hung up"
        except httpx.HTTPError as error:
            return type(error).__name__
        status = 500 if any(failed) and reply.is_success else reply.status_code
        return "answered" if status < 500 else str(status)

    async def outcome(self, ask: Ask) -> str:
        reply = await self.client.post(ask.route, json=ask.body)
        if ask.kind in REFUSED and reply.status_code in (200, 400):
            return "not refused" if reply.is_success else "refused as expected"
        if reply.status_code != 200:
            outcome = str(reply.status_code)
            if not self.outcomes[ask.kind, outcome]:
                print(f"The first {outcome} for {ask.kind}: {reply.text:.300}", flush=True)
            return outcome
        if ask.route == DECISIONS:
            return self.decisions.judge(ask.body, reply, ask.subject)
        return judge(ask.body, reply, {"type": "object"} if ask.kind == "task" else None)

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


async def mix_for(client: httpx.AsyncClient) -> Mix:
    cards = (await client.get("v1/models")).raise_for_status().json()["data"]
    tasks = [card["id"] for card in cards if "task_fingerprint" in card]
    models = [card["id"] for card in cards if card["id"] not in tasks]
    probe = await client.post(CHAT, json=FIRST.about(blank((64, 64))) | {"max_tokens": 1})
    if probe.status_code == 400:
        print(f"The mix has no images: {probe.json()['error']['message']}")
        return Mix(models, tasks, reads_images=False)
    probe.raise_for_status()
    return Mix(models, tasks, reads_images=True)


async def soak(url: str, seconds: float, clients: int, pid: int | None) -> bool:
    async with httpx.AsyncClient(**connection(url)) as client:
        card = (await client.get("v1/models")).raise_for_status().json()["data"][0]
        extremes = list(encoded_extremes(_VOCABULARY, card["max_model_len"]).items())
        Random().shuffle(extremes)  # A short soak doesn't get through them all.
        mix, turns = await mix_for(client), cycle(extremes)
        run = Soak(client, time.monotonic() + seconds, mix)
        workers = [run.work(Random()) for _ in range(clients)]
        workers += [run.send_extremes(turns) for _ in range(1 + clients // 64)]
        await asyncio.gather(run.watch(pid, seconds / 10), *workers)
        held = await run.still_held()
    for kind in (*mix.weights, "extreme"):
        own = (f"{n} {outcome}" for (of, outcome), n in run.outcomes.most_common() if of == kind)
        print(f"{kind:>15}: {', '.join(own) or 'none sent'}")
    if pid:
        print(f"Once idle: {resident_bytes(pid) / 1e6:.0f} MB resident")
    print(f"Still held: {held}" if held else "Every request has left, and every page is returned.")
    seen = {outcome for _, outcome in run.outcomes}
    return not held and "ok" in seen and EXPECTED.issuperset(seen)
