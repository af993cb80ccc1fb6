"""The real gateway on a local Ray, over a SIMULATED worker that runs no model.

Each stream gets 100 tokens a second, whatever the load. It takes the flags of `endstop serve`:

python -m loadtest.studies.simulated_worker serve --port 8001
"""

import asyncio
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import AsyncMock, patch

from endstop.cli import build_parser
from endstop.cluster.launch import serve_on_ray
from endstop.cluster.local_ray import local_ray
from endstop.config.settings import ServeSettings
from endstop.contract.events import Accepted, Delta, Event, Finished, Health
from endstop.contract.request import Request
from endstop.contract.stats import WorkerStats
from endstop.server.logs import start_logging

TOKENS_PER_SECOND = 100


class SimulatedEngine:
    max_model_len = 8192

    def __init__(self) -> None:
        self._step = asyncio.Event()
        self._steps = 0
        self._stepping = asyncio.create_task(self._keep_stepping())

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        yield Accepted()
        first = self._steps
        for token in range(request.max_tokens):
            while self._steps <= first + token:
                await self._step.wait()
            for choice in request.choices:
                yield Delta(choice, " word", (0,))
        for choice in request.choices:
            yield Finished(choice, "length", request.max_tokens)

    async def health(self) -> Health:
        return Health(alive=True, ready=True)

    def stats(self) -> WorkerStats:
        return WorkerStats()

    async def _keep_stepping(self) -> None:
        """Steps follow the clock, as a GPU's do, so a busy event loop finds several done."""
        clock = asyncio.get_running_loop().time
        while True:
            self._steps = int(clock() * TOKENS_PER_SECOND)
            self._step.set()
            self._step.clear()
            await asyncio.sleep(1 / TOKENS_PER_SECOND)


@contextmanager
def _simulating_ray(cores: int) -> Iterator[str]:
    """Starts Ray before the replicas' modules import it, and then swaps the worker's class."""
    with local_ray(cores) as address:
        from endstop.cluster.worker_replica import Worker

        class SimulatedWorker(Worker):
            async def __init__(self, settings: ServeSettings, aggregator: Any) -> None:  # type: ignore[misc]
                engine = SimulatedEngine()
                with patch.multiple(
                    "endstop.cluster.worker_replica",
                    start_grammars=lambda *_: AsyncMock(),
                    start_engine=lambda *_: engine,
                ):
                    await super().__init__(settings, aggregator)

        with patch("endstop.cluster.application.Worker", SimulatedWorker):
            yield address


if __name__ == "__main__":
    given = build_parser().read(sys.argv[1:])
    del given["command"]
    settings = ServeSettings.read(**given)
    start_logging(settings.log_format)
    with patch("endstop.cluster.launch.local_ray", _simulating_ray):
        serve_on_ray(settings)
