import asyncio
from types import SimpleNamespace

import pytest

pytest.importorskip("ray")

from endstop.cluster.routing import remote_workers
from endstop.contract.errors import Unavailable


def test_a_gateway_gives_up_waiting_only_if_no_worker_has_taken_the_call(monkeypatch):
    monkeypatch.setattr(remote_workers, "WAIT_SECONDS", 0.01)
    monkeypatch.setattr(remote_workers.RemoteWorkers, "models", lambda _: {})
    workers = remote_workers.RemoteWorkers(None)

    async def slow():
        await asyncio.sleep(0.5)
        yield ["a batch"]

    assert asyncio.run(workers._next(slow(), SimpleNamespace(call=object()))) == ["a batch"]
    with pytest.raises(Unavailable, match="No worker"):
        asyncio.run(workers._next(slow(), SimpleNamespace(call=None)))
