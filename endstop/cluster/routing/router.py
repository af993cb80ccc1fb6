"""Ray Serve's router for the workers. A gateway has one, which runs on its event loop."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from endstop.cluster.routing.affinity import Affinity, CacheKeys
from endstop.cluster.routing.worker_models import WorkerModel
from endstop.contract.request import Request

log = logging.getLogger("endstop")

EXCLUDE_SECONDS = 10.0
"""How long a failed worker is avoided. Serve's health checks remove it sooner than this."""
LOAD_STALE_SECONDS = 5.0
"""Seconds for which the load that a worker reported from other gateways is still counted."""


@dataclass
class Dispatch:
    """Where one attempt at a request went."""

    keys: CacheKeys
    tried: Collection[ReplicaID]
    identity: str
    on_superseded: Callable[[], None] = lambda: None
    """The router calls this if there are workers, but none has the request's model."""
    worker: ReplicaID | None = None
    call: Any = None
    """Serve's own record of the call, once the worker has it."""


class WorkerRouter(RequestRouter):
    in_this_process: ClassVar["WorkerRouter"]
    """Serve creates the router, and a handle gives no access to it."""

    def initialize_state(self, **_: Any) -> None:
        self._affinity = Affinity()
        self._dispatches: dict[int, Dispatch] = {}
        # We count a request as soon as its worker is chosen. Serve counts it later, which
        # would send a whole burst to one worker.
        self._ours: Counter[ReplicaID] = Counter()
        self._others: dict[ReplicaID, tuple[int, float]] = {}
        self._excluded_until: dict[ReplicaID, float] = {}
        self._identities: dict[ReplicaID, str] = {}
        self.models: dict[str, list[WorkerModel]] = {}
        """Maps each model's identity to one entry for each worker that has the model."""
        WorkerRouter.in_this_process = self

    def usable(self, identity: str | None = None) -> list[ReplicaID]:
        now, excluded = time.monotonic(), self._excluded_until
        matching = (each for each, its in self._identities.items() if identity in (None, its))
        return [
            each for each in matching if each in self.curr_replicas and excluded.get(each, 0) < now
        ]

    @contextmanager
    def dispatch(self, request: Request, tried: Collection[ReplicaID]) -> Iterator[Dispatch]:
        """Send `request` inside this block. The router prefers workers that are not in `tried`."""
        dispatch = Dispatch(CacheKeys.of(request), tried, request.model_identity)
        self._dispatches[id(request)] = dispatch
        try:
            yield dispatch
        finally:
            self._assign(self._dispatches.pop(id(request)), None)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        assert pending_request is not None
        # Without this, Serve would retry at once and starve the event loop.
        pending_request.routing_context.should_backoff = True
        dispatch = self._dispatch_of(pending_request)
        if dispatch is None:
            return [candidate_replicas]
        self._assign(dispatch, None)
        if self.models and dispatch.identity not in self.models:
            dispatch.on_superseded()
        usable, now = self.usable(dispatch.identity), time.monotonic()
        if not (workers := [each for each in usable if each not in dispatch.tried] or usable):
            return []
        loads = {each.unique_id: self._load(each, now) for each in workers}
        name = self._affinity.choose(dispatch.keys, loads)
        chosen = next(each for each in workers if each.unique_id == name)
        self._assign(dispatch, chosen)
        return [[self.curr_replicas[chosen]]]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        if dispatch := self._dispatch_of(pending_request):
            dispatch.call = result

    def on_new_queue_len_info(self, replica_id: ReplicaID, num_ongoing_requests: int) -> None:
        super().on_new_queue_len_info(replica_id, num_ongoing_requests)
        others = max(num_ongoing_requests - self._ours[replica_id], 0)
        self._others[replica_id] = (others, time.monotonic() + LOAD_STALE_SECONDS)

    def on_replica_actor_unavailable(self, replica_id: ReplicaID) -> None:
        super().on_replica_actor_unavailable(replica_id)
        if replica_id in self.usable():
            log.warning("Worker %s has failed. Requests go to the others.", replica_id.unique_id)
            self._excluded_until[replica_id] = time.monotonic() + EXCLUDE_SECONDS

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._identities, self.models = {}, {}
        for each in replicas:
            model = WorkerModel(**each.replica_metadata)
            self._identities[each.replica_id] = model.identity
            self.models.setdefault(model.identity, []).append(model)
        self._affinity.keep_only([each.unique_id for each in self.curr_replicas])
        for table in (self._others, self._excluded_until):
            for gone in table.keys() - self.curr_replicas.keys():
                del table[gone]

    def _dispatch_of(self, pending: PendingRequest) -> Dispatch | None:
        return self._dispatches.get(id(pending.args[0])) if pending.args else None

    def _load(self, worker: ReplicaID, now: float) -> int:
        others, until = self._others.get(worker, (0, 0))
        return self._ours[worker] + (others if now < until else 0)

    def _assign(self, dispatch: Dispatch, worker: ReplicaID | None) -> None:
        if dispatch.worker:
            self._ours[dispatch.worker] -= 1
            if not self._ours[dispatch.worker]:
                del self._ours[dispatch.worker]
        if worker:
            self._ours[worker] += 1
        dispatch.worker = worker
