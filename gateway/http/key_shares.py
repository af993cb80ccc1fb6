"""Each API key's share of the requests in flight."""

from collections import Counter
from contextlib import ExitStack

from endstop.contract.errors import Overloaded


class KeyShares:
    """Counts the requests in this gateway alone. A cluster's subclass counts across gateways."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._in_flight = Counter[str]()

    async def take(self, share: str, held: ExitStack) -> None:
        """Hold a place until `held` closes, or raise `Overloaded`."""
        if self.limit and self._in_flight[share] >= self.limit:
            raise self.refusal()
        self._in_flight[share] += 1
        held.callback(self._in_flight.subtract, [share])

    def refusal(self) -> Overloaded:
        message = f"This API key already has {self.limit} requests in flight. Retry later."
        return Overloaded(message, code="too_many_requests_for_key")
