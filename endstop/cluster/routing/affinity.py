"""Cache-aware routing, which weighs a worker's cached prefixes and grammars against its load."""

import random
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

from endstop.contract.request import Request

TOKENS_PER_REQUEST = 256
"""Recomputing this many prompt tokens is assumed to cost as much as one more request's load."""
GRAMMAR_TOKENS = 256
"""The assumed cost of loading a grammar, in prompt tokens."""
IMAGE_TOKENS = 1024
"""The assumed cost of encoding an image, in prompt tokens."""
KEYS_PER_WORKER = 4096


@dataclass(frozen=True)
class CacheKeys:
    """Hashes of a request's prompt prefixes, grammar and images, the same in every process."""

    prefixes: tuple[tuple[int, int], ...]
    """Each prefix's length and hash, shortest first. Each length is about 1.5 times the last."""
    grammar: int | None
    images: tuple[int, ...] = ()

    @classmethod
    def of(cls, request: Request) -> Self:
        # No page is shared between salts or between adapters.
        key = _stable_hash(ascii((request.cache_salt, request.adapter)))
        images = [_stable_hash(ascii((request.cache_salt, each.digest))) for each in request.images]
        starts = [each.start for each in request.images]
        prefixes, start, end = [], 0, 16
        while end <= len(request.prompt):
            begun = images[bisect_left(starts, start) : bisect_left(starts, end)]
            key = hash((key, request.prompt[start:end], *begun))
            prefixes.append((end, key))
            start, end = end, end + max(16, end // 32 * 16)
        grammar = _stable_hash(request.plan.key) if request.plan else None
        return cls(tuple(prefixes), grammar, tuple(set(images)))


class Affinity:
    """Guesses what each worker has cached, from what this gateway has recently sent to it."""

    def __init__(self) -> None:
        self._cached: dict[str, OrderedDict[int, None]] = {}

    def choose(self, keys: CacheKeys, loads: Mapping[str, int]) -> str:
        """Picks a worker from `loads`, which maps each candidate to its requests in flight."""
        saved = self._tokens_saved(keys, loads)
        most = max(saved.values())
        # The advantage of a cache is capped, so that no worker is overloaded while others idle.
        leeway = 4 + min(loads.values()) / 4
        costs = {
            worker: load + min((most - saved[worker]) / TOKENS_PER_REQUEST, leeway)
            for worker, load in loads.items()
        }
        least = min(costs.values())
        # Ties are broken at random, or every gateway would pick the same worker.
        chosen = random.choice([worker for worker, cost in costs.items() if cost == least])
        self._remember(keys, chosen)
        return chosen

    def keep_only(self, workers: Collection[str]) -> None:
        for gone in self._cached.keys() - workers:
            del self._cached[gone]

    def _tokens_saved(self, keys: CacheKeys, workers: Collection[str]) -> dict[str, int]:
        prefixes = keys.prefixes
        depths = {worker: self._depth(keys, worker) for worker in workers}
        lengths = [0, *(tokens for tokens, _ in prefixes)]
        saved = {worker: lengths[depth] for worker, depth in depths.items()}
        if (known := max(depths.values())) < len(prefixes):
            # Another gateway may have routed the rest of this prompt. All gateways hash its first
            # unknown prefix to the same worker, which is credited with half of those tokens.
            key = prefixes[known][1]
            deepest = [worker for worker, depth in depths.items() if depth == known]
            home = max(deepest, key=lambda worker: _stable_hash(f"{worker} {key}"))
            saved[home] += (lengths[-1] - lengths[known]) // 2
        for worker in workers:
            cached = self._cached.get(worker, ())
            saved[worker] += GRAMMAR_TOKENS * (keys.grammar in cached)
            saved[worker] += IMAGE_TOKENS * sum(key in cached for key in keys.images)
        return saved

    def _depth(self, keys: CacheKeys, worker: str) -> int:
        """How many of the request's prefixes the worker is believed to have."""
        cached = self._cached.get(worker, ())
        for depth, (_, key) in enumerate(keys.prefixes):
            if key not in cached:
                return depth
        return len(keys.prefixes)

    def _remember(self, keys: CacheKeys, worker: str) -> None:
        cached = self._cached.setdefault(worker, OrderedDict())
        # Longest first, so that a prompt's longer prefixes are evicted before its shorter ones.
        for key in (*(key for _, key in reversed(keys.prefixes)), keys.grammar, *keys.images):
            if key is not None:
                cached[key] = None
                cached.move_to_end(key)
        while len(cached) > KEYS_PER_WORKER:
            cached.popitem(last=False)


def _stable_hash(text: str) -> int:
    """Gives the same hash in every process, which Python's `hash` does only for integers."""
    return int.from_bytes(blake2b(text.encode(errors="surrogatepass"), digest_size=7).digest())
