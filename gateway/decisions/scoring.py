"""Scores a decision's options on a worker, and subtracts a share of each option's prior.

A prior is the option's logprob for a blank input. It depends on the question alone, so it is kept.
The blank input has no image, even if the real one has.
"""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from endstop.contract.errors import EndstopError
from endstop.contract.events import LOWEST_LOGPROB, Finished, TokenSource
from endstop.contract.request import Query, Request, shared_length
from endstop.gateway.decisions.prompts import Scorable
from endstop.gateway.generate.merging import merged, wait_until_accepted
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.protocol.offloading import offload
from endstop.grammar_cache.store.memory import MemoryTier

Logits = NDArray[np.float64]
"""One number for each of a query's options."""
_CACHE_BYTES, _ENTRY_BYTES = 2**24, 512


class CorrectedScorer:
    def __init__(self, source: TokenSource) -> None:
        self._source = source
        self._priors = MemoryTier[Logits](_CACHE_BYTES, lambda _: 0)

    async def score(
        self,
        base: Request,
        asked: Scorable,
        blank: Scorable,
        prior_weights: Sequence[float],
        usage: UsageCounter,
    ) -> list[Logits]:
        """`blank` has the same queries as `asked`, about a blank input. `usage` leaves it out."""
        keys = await offload(lambda: [_key(base, blank, query) for query in blank.queries])
        priors, missing = dict[bytes, Logits](), dict[bytes, Query]()
        for key, query, weight in zip(keys, blank.queries, prior_weights, strict=True):
            if (known := self._priors.get(key)) is not None:
                priors[key] = known
            elif weight:
                missing[key] = query
        parts = [asked, replace(blank, queries=tuple(missing.values()))] if missing else [asked]
        usage.prompt_tokens = asked.tokens
        ends = await self._run([_request(base, *numbered) for numbered in enumerate(parts)])
        usage.finish(0, replace(ends[0], reason="stop"))
        scores, *found = (_by_query(ends[index], part) for index, part in enumerate(parts))
        for key, prior in zip(missing, found[0] if found else (), strict=True):
            priors[key] = prior
            self._priors.put(key, prior, _ENTRY_BYTES + prior.nbytes)
        return [
            own - weight * priors[key] if weight else own
            for own, key, weight in zip(scores, keys, prior_weights, strict=True)
        ]

    async def _run(self, requests: Sequence[Request]) -> dict[int, Finished]:
        streams = [self._source.generate(request) for request in requests]
        async with merged(streams) as events:
            await wait_until_accepted(streams)
            return {index: end async for index, end in events if isinstance(end, Finished)}


def _request(base: Request, index: int, part: Scorable) -> Request:
    """Moves the tokens that start every query to the prompt, which the prefix cache serves."""
    size = shared_length([query.suffix for query in part.queries])
    return replace(
        base,
        id=f"{base.id}-{index}",
        prompt=part.prompt + part.queries[0].suffix[:size],
        images=part.images,
        queries=tuple(replace(query, suffix=query.suffix[size:]) for query in part.queries),
    )


def _key(base: Request, blank: Scorable, query: Query) -> bytes:
    """The salt holds the tenant, so no reply's speed shows what another key has asked."""
    tokens = blank.prompt + query.suffix
    return blake2b(ascii((base.cache_salt, base.adapter, tokens, query.options)).encode()).digest()


def _by_query(end: Finished, part: Scorable) -> list[Logits]:
    edges = list(accumulate(len(query.options) for query in part.queries))
    found = [each.copy() for each in np.split(np.array(end.options), edges[:-1])]
    if any(each.max() <= LOWEST_LOGPROB for each in found):
        raise EndstopError("The model's logits are NaN or infinite for a question's options.")
    return found
