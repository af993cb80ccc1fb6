"""A gateway's `TokenSource` under Ray, which reaches all the workers through one handle."""

import asyncio
import contextvars
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

from grpc import RpcError
from ray.exceptions import RayActorError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.request_router import ReplicaID

from endstop.cluster.routing.router import Dispatch, WorkerRouter
from endstop.cluster.routing.worker_models import Superseded, WorkerModel
from endstop.contract.batches import BatchReader, EventBatch
from endstop.contract.errors import Overloaded, Unavailable
from endstop.contract.events import Accepted, Event, Health, TokenSource
from endstop.contract.request import Request

ATTEMPTS = 3
"""A request gets few attempts, since the request itself may be what crashes the workers."""
WAIT_SECONDS = 60.0
"""How long a request waits for a worker to take it. The only worker may be restarting."""


class RemoteWorkers:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._deadline: float | None = None
        self._waits: set[asyncio.Timeout] = set()
        self.refusing = False

    async def connect(self) -> None:
        """Waits for the first worker."""
        # The router shares its tables with this object, so they must share a thread.
        self._handle._init(_run_router_in_separate_loop=False)
        await self._handle.record_replica_metadata.remote()
        self._generate = self._handle.options(method_name="generate", stream=True)
        self._router = WorkerRouter.in_this_process

    def models(self) -> dict[str, list[WorkerModel]]:
        return self._router.models

    def of(self, identity: str) -> TokenSource:
        """Returns a `TokenSource` for the workers whose model has this identity."""
        return _OneModel(self, identity)

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        """Retries a failure on another worker, unless the caller has had more than `Accepted`."""
        if self.refusing and not request.attempt:
            raise _ShuttingDown
        tried: list[ReplicaID] = []
        accepted = begun = False
        while True:
            with self._router.dispatch(request, tried) as dispatch:
                try:
                    async with aclosing(self._events(request, dispatch)) as events:
                        async for event in events:
                            if not isinstance(event, Accepted):
                                begun = True
                            elif accepted:
                                continue
                            accepted = True
                            yield event
                    return
                except (Overloaded, Unavailable) as error:
                    if dispatch.worker is None or isinstance(error, _ShuttingDown | Superseded):
                        raise
                    tried.append(dispatch.worker)
                    if isinstance(error, Unavailable):
                        self._router.on_replica_actor_unavailable(dispatch.worker)
                    elif set(self._router.usable(dispatch.identity)) <= set(tried):
                        raise
                    if begun or len(tried) == ATTEMPTS:
                        raise

    async def health(self) -> Health:
        # Serve replaces the workers. Restarting a gateway would not help.
        return Health(alive=True, ready=self._deadline is None and bool(self._router.usable()))

    def end_by(self, deadline: float) -> None:
        """Reports not ready from now on, and fails what still runs at `deadline`, in loop time."""
        self._deadline = deadline
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(deadline)

    async def _events(self, request: Request, dispatch: Dispatch) -> AsyncGenerator[Event, None]:
        # In the HTTP request's context, the calls for its prompts would all get the same id,
        # and Serve's router finds a waiting call by its id.
        reply = contextvars.Context().run(self._generate.remote, request)
        reader = BatchReader()
        try:
            while batch := await self._next(reply, dispatch):
                for event in reader.events(batch):
                    yield event
        except BaseException:
            reply.cancel()
            # `reply.cancel()` misses a call that a worker has accepted but we haven't yet seen.
            if dispatch.call:
                dispatch.call.cancel()
            raise

    async def _next(self, reply: Any, dispatch: Dispatch) -> EventBatch:
        """Returns the next batch, or an empty one when the stream has ended."""
        try:
            async with asyncio.timeout_at(self._deadline) as wait:

                def give_up() -> None:
                    # Once a worker has the call, a long wait may be only a slow compile.
                    if dispatch.call is None and not wait.expired():
                        wait.reschedule(0)

                dispatch.on_superseded = give_up
                timer = asyncio.get_running_loop().call_later(WAIT_SECONDS, give_up)
                self._waits.add(wait)
                try:
                    return await anext(reply, [])
                finally:
                    timer.cancel()
                    dispatch.on_superseded = lambda: None
                    self._waits.remove(wait)
        except (TimeoutError, DeploymentUnavailableError):
            if self._deadline:
                raise _ShuttingDown from None
            if self.models() and dispatch.identity not in self.models():
                raise Superseded from None
            raise Unavailable("No worker is ready to generate.") from None
        except (RayActorError, RpcError):
            raise Unavailable("The worker was lost. Send the request again.") from None


@dataclass(frozen=True)
class _OneModel:
    workers: RemoteWorkers
    identity: str

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        return self.workers.generate(replace(request, model_identity=self.identity))

    async def health(self) -> Health:
        return await self.workers.health()


class _ShuttingDown(Unavailable):
    def __init__(self) -> None:
        super().__init__("The server is shutting down.")
