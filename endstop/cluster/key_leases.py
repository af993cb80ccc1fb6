"""Enforces --max-requests-per-key across gateways.

Each request in flight holds a lease from the aggregator. A dead gateway's leases expire.
"""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from endstop.contract.errors import Unavailable
from endstop.gateway.http.key_shares import KeyShares

LEASE_SECONDS = 6.0
_SECOND_TRY_SECONDS = 0.1


class Leases:
    """The aggregator's record of leases. Calls to it may arrive in any order."""

    def __init__(self) -> None:
        self._held: defaultdict[str, dict[str, float]] = defaultdict(dict)
        self._returned: dict[str, float] = {}

    def take(self, share: str, lease: str, limit: int) -> bool:
        now = time.monotonic()
        if len(self._held[share]) >= limit:
            self._held[share] = {each: end for each, end in self._held[share].items() if end > now}
        if granted := len(self._held[share]) < limit:
            self.renew({lease: share})
        return granted

    def renew(self, shares: Mapping[str, str]) -> None:
        """`shares` maps each lease to its share. A restarted aggregator learns of leases here."""
        for lease in shares.keys() - self._returned.keys():
            self._held[shares[lease]][lease] = time.monotonic() + LEASE_SECONDS

    def release(self, share: str, lease: str) -> None:
        self._held[share].pop(lease, None)
        self._returned[lease] = now = time.monotonic()
        while self._returned[oldest := next(iter(self._returned))] < now - LEASE_SECONDS:
            del self._returned[oldest]


class LeasedShares(KeyShares):
    """A gateway's leases. While the aggregator is down, each gateway applies the limit alone."""

    def __init__(self, limit: int, call: Callable[..., Awaitable[Any]]) -> None:
        """`call` takes the name of a method of `Leases`, and its arguments."""
        super().__init__(limit)
        self._call = call
        self._leases: dict[str, str] = {}
        self._tasks = {asyncio.create_task(self._keep_renewing())}

    async def take(self, share: str, held: ExitStack) -> None:
        await super().take(share, held)
        held.callback(self._release, share, lease := secrets.token_hex(8))
        with suppress(Unavailable):
            if not await self._call("take", share, lease, self.limit):
                # The caller's last request may have ended, with its release still in transit.
                await asyncio.sleep(_SECOND_TRY_SECONDS)
                if not await self._call("take", share, lease, self.limit):
                    raise self.refusal()
        self._leases[lease] = share

    def _release(self, share: str, lease: str) -> None:
        self._leases.pop(lease, None)
        self._tasks.add(task := asyncio.create_task(self._tell("release", share, lease)))
        task.add_done_callback(self._tasks.discard)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            if self._leases:
                await self._tell("renew", dict(self._leases))

    async def _tell(self, *message: Any) -> None:
        with suppress(Unavailable):
            await self._call(*message)
