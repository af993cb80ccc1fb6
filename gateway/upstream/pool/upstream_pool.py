"""The pool of upstreams, with its health checks and load balancing."""

import asyncio
import logging
from collections.abc import Collection, Sequence

from endstop.contract.errors import EndstopError, Overloaded, TimedOut, Unavailable
from endstop.gateway.generate.merging import stop
from endstop.gateway.upstream.client.dialects import DIALECTS
from endstop.gateway.upstream.pool.discovery import Discovery, Tokenizers
from endstop.gateway.upstream.pool.probes import Incompatible, Probes
from endstop.gateway.upstream.pool.upstream import Card, Upstream

log = logging.getLogger("gateway.upstreams")

CHECK_SECONDS = 2.0
NONE_READY = "No upstream that has the model is ready."
_SILENT_SECONDS = 30.0
"""An upstream that has generated no token for this long is probed for a hang."""
_LONGEST_RETRY_SECONDS = 300.0


class UpstreamPool:
    def __init__(
        self,
        urls: Sequence[str],
        key: str | None,
        kind: str | None,
        timeout: float,
        tokenizers: Tokenizers,
        several_keys: bool,
    ) -> None:
        self.upstreams = [Upstream(url, key, timeout) for url in urls]
        self.several_keys = several_keys
        """True if callers must not hit each other's cached prompts."""
        self._kind = kind
        self.tokenizers = tokenizers
        self._watches: list[asyncio.Task[None]] = []
        self._retries: dict[Upstream, asyncio.Task[None]] = {}
        self._turn = 0

    @property
    def healthy(self) -> list[Upstream]:
        return [each for each in self.upstreams if each.dialect]

    async def start(self) -> None:
        """Check each upstream now, and then periodically, since one that is down may come up."""
        await asyncio.gather(*map(self._check, self.upstreams))
        self._watches = [asyncio.create_task(self._watch(each)) for each in self.upstreams]

    def named(self, model: str | None) -> str:
        """Default the model to the first healthy upstream's, or to "" if all are down."""
        return model or next((each.models[0]["id"] for each in self.healthy), "")

    def listing(self, model: str) -> list[Upstream]:
        """Return the upstreams that list the model, healthy or not."""
        return [each for each in self.upstreams if each.card(model)]

    def serving(self, model: str | None) -> list[Upstream]:
        """Return the healthy upstreams that list the model, or else that may serve it unlisted."""
        model = self.named(model)
        if listing := self.listing(model):
            return [each for each in listing if each.dialect]
        return [each for each in self.healthy if each.may_serve_unlisted(model)]

    def choose(self, model: str | None, tried: Collection[Upstream] = ()) -> Upstream | None:
        """Return the least busy untried upstream of the model. Ties go round-robin."""
        if not (serving := self.serving(model)) and not tried:
            raise Unavailable(NONE_READY)
        self._turn += 1
        start = self._turn % max(len(serving), 1)
        fresh = [each for each in serving[start:] + serving[:start] if each not in tried]
        return min(fresh, key=lambda each: each.busy, default=None)

    def mark_down(self, upstream: Upstream, error: EndstopError) -> None:
        """Stop using an upstream. It is probed afresh, since a new server may take its address."""
        if upstream.fault is None or upstream.fault.message != error.message:
            log.warning("Upstream %s is marked down. %s", upstream.name, error.message)
        upstream.dialect, upstream.fault = None, error

    async def aclose(self) -> None:
        await stop([*self._watches, *self._retries.values()])
        for upstream in self.upstreams:
            await upstream.client.aclose()

    async def _watch(self, upstream: Upstream) -> None:
        while True:
            incompatible = isinstance(upstream.fault, Incompatible)
            await asyncio.sleep(CHECK_SECONDS * (15 if incompatible else 1))
            await self._check(upstream)

    async def _check(self, upstream: Upstream) -> None:
        try:
            if upstream.dialect:
                await upstream.refresh_models()
            models = upstream.models if upstream.dialect else await upstream.list_models()
            kind = self._kind or str(models[0].get("owned_by"))
            if kind not in DIALECTS:
                raise Incompatible(
                    f"The server's kind, {kind[:40]!r}, is unknown. Set --upstream-kind."
                )
            probes = Probes(upstream.client, DIALECTS[kind], models[0]["id"])
            if upstream.dialect is None:
                await self._admit(upstream, probes, models)
            await self._check_not_hung(probes)
        except EndstopError as error:
            self.mark_down(upstream, error)

    async def _check_not_hung(self, probes: Probes) -> None:
        """Probe a silent upstream, since a server whose engine hangs still lists its models."""
        last = probes.client.token_at
        if asyncio.get_running_loop().time() - last > min(probes.client.timeout, _SILENT_SECONDS):
            try:
                await probes.check_grammars()
            except (TimedOut, Overloaded):
                if probes.client.token_at == last:  # A new token would mean it is only busy.
                    raise

    async def _admit(self, upstream: Upstream, probes: Probes, models: list[Card]) -> None:
        if retry := self._retries.pop(upstream, None):
            await stop([retry])
        discovery = Discovery(upstream, probes, models[0], self.tokenizers)
        await discovery.run()
        if self.several_keys:
            await probes.check_cache_salt()
        upstream.models, upstream.dialect, upstream.fault = models, probes.dialect, None
        if upstream.lost_tokenizer:
            self._retries[upstream] = asyncio.create_task(self._retry(upstream, discovery))

    async def _retry(self, upstream: Upstream, discovery: Discovery) -> None:
        """Retry a failed tokenizer with backoff, since its files or the hub may come back."""
        seconds = CHECK_SECONDS
        while upstream.lost_tokenizer and upstream.dialect:
            await asyncio.sleep(seconds)
            seconds = min(2 * seconds, _LONGEST_RETRY_SECONDS)
            try:
                await discovery.find_tokenizer(retry=True)
            except EndstopError as error:
                self.mark_down(upstream, error)
