"""Runs the step loop in a thread, and gives it an asyncio interface."""

import asyncio
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from endstop.contract.errors import BadRequest, EndstopError, Overloaded, Unavailable
from endstop.contract.events import Accepted, Event, Finished, Health
from endstop.contract.guide import GrammarSource
from endstop.contract.request import Request
from endstop.contract.stats import WorkerStats
from endstop.images.processor import NO_TOWER, NoImages
from endstop.worker.decode.continuing import continued
from endstop.worker.decode.labels import LabelGrammar
from endstop.worker.options import WorkerOptions
from endstop.worker.step.core import EngineCore
from endstop.worker.step.image_queue import ImageQueue
from endstop.worker.step.request_table import Outcome, RequestState
from endstop.worker.step.throttle import run_until
from endstop.worker.step.time_slices import TimeSlices
from endstop.worker.weights.adapters import read_adapter

log = logging.getLogger(__name__)

T = TypeVar("T")
_SLICE_SECONDS = 0.005

_EventQueue = asyncio.Queue[Event | EndstopError]
Deliver = Callable[[list[tuple[T, Event | EndstopError]]], None]
"""Takes a step's events, each with the address of its request. Any thread may call it."""


@dataclass(frozen=True)
class LoadedModel:
    core: EngineCore
    max_model_len: int
    model_vocabulary: int
    summary: str
    adaptable_shapes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    images: ImageQueue | NoImages = NO_TOWER


class _LoopEnded(BaseException):
    """Unwinds the step thread, even from inside the vision tower. A crash is its cause."""


class Engine:
    """The `TokenSource` that runs a model in this process."""

    def __init__(
        self, load: Callable[[], LoadedModel], grammars: GrammarSource, options: WorkerOptions
    ) -> None:
        """Run `load` on the step thread, and wait for it.

        OpenMP keeps a team for each thread that uses it, and stops spinning at its barriers once
        there are more members than cores. So all tensor work belongs to one thread.
        """
        self._grammars = grammars
        self._options = options
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._listeners: dict[RequestState, tuple[Deliver[Any], object]] = {}
        self._groups: Counter[str] = Counter()
        self._step_began: float | None = None
        self._stopped = threading.Event()
        self._why_stopped = ""
        loading: Future[LoadedModel] = Future()
        self._thread = threading.Thread(
            target=self._main, args=(load, loading), name="endstop-steps", daemon=True
        )
        self._thread.start()
        try:
            self._loaded = loading.result()
        except BaseException:
            # After a Ctrl-C, the thread would otherwise finish loading and keep the weights.
            self._commands.put(None)
            raise
        self.core = self._loaded.core
        self.max_model_len = self._loaded.max_model_len
        self.summary = self._loaded.summary
        self.capacity = self.core.scheduler.max_sequences + options.max_queue
        """The most requests that may be running or queued. The prompts of a group count as one."""
        threading.Thread(target=self._watch, name="endstop-watchdog", daemon=True).start()

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        queue, unfinished = _EventQueue(), len(request.choices)
        async with self.running(request, _ToLoop(asyncio.get_running_loop()), queue) as state:
            while unfinished:
                event = await queue.get()
                if isinstance(event, EndstopError):
                    raise event
                if isinstance(event, Finished):
                    unfinished = 0 if event.last else unfinished - 1
                    state.finished = not unfinished
                yield event

    @asynccontextmanager
    async def running(
        self, request: Request, deliver: Deliver[T], address: T
    ) -> AsyncIterator[RequestState]:
        """Admit the request, or raise. Leaving the block cancels it, unless it is marked finished.

        Requests whose `deliver` is equal share one call of it in each step.
        """
        self._check(request)
        entrance = self._image_queue(request) if request.images else self.core
        plan = request.plan
        grammar = await self._grammars.load(plan, request.source) if plan else None
        if grammar and request.match_prefix:
            grammar = await self._between_steps(continued(grammar, request, request.match_prefix))
        if grammar and request.label_tokens:
            grammar = LabelGrammar(grammar, request, self.core.vocabulary.mask_words)
        state, group = RequestState(request, grammar), request.group or request.id
        # Register before the check below, so that a loop that stops later still fails the request.
        self._listeners[state] = (deliver, address)
        self._groups[group] += 1
        try:
            if self._stopped.is_set():
                raise Unavailable(self._why_stopped)
            if len(self._groups) > self.capacity:
                limit = self._options.max_queue
                raise Overloaded(f"The queue of {limit} requests is full. Try again shortly.")
            deliver([(address, Accepted())])
            self._commands.put(lambda: entrance.add(state))
            yield state
        finally:
            del self._listeners[state]
            self._groups[group] -= 1
            if not self._groups[group]:
                del self._groups[group]
            if not (state.finished or self._stopped.is_set()):
                self._commands.put(lambda: entrance.cancel(state))

    async def add_adapter(self, name: str, folder: Path) -> None:
        """Load an adapter under a name that no adapter has had. Running requests only pause."""

        def add() -> None:
            adapter = read_adapter(name, folder)
            adapter.check_fits(self._loaded.adaptable_shapes)
            self.core.adapters.add(adapter)

        await self._between_steps(_in_one_slice(add))

    async def remove_adapter(self, name: str) -> None:
        await self._between_steps(_in_one_slice(partial(self.core.remove_adapter, name)))

    async def health(self) -> Health:
        alive = not self._stopped.is_set()
        return Health(alive=alive, ready=alive)

    def stats(self) -> WorkerStats:
        """Return a copy of the step thread's counters, with the scheduler's current figures."""
        scheduler = self.core.scheduler
        batch = list(scheduler.running)
        running = len({sequence.group for sequence in batch})
        return replace(
            deepcopy(self.core.stats),
            running=running,
            waiting=max(len(self._groups) - running, 0),
            sequences=len(batch),
            kv_usage=scheduler.cache.usage,
            preemptions=scheduler.preemptions,
        )

    def close(self) -> None:
        """Stop after the current step. Unfinished requests get `Unavailable`."""
        self._commands.put(None)
        self._stopped.wait()
        self._thread.join(1)  # A stuck thread never ends.

    async def _between_steps(self, work: Generator[None, None, T]) -> T:
        """Run work on the step thread, which owns the grammars' caches, a slice at a time."""
        while True:
            outcome = Future[tuple[T] | None]()
            self._commands.put(partial(_run_slice, work, outcome))
            waiting = asyncio.wrap_future(outcome)
            while not (await asyncio.wait([waiting], timeout=1))[0]:
                if self._stopped.is_set():
                    raise Unavailable(self._why_stopped)
            if result := waiting.result():
                return result[0]

    def _check(self, request: Request) -> None:
        # The kernels index memory with token ids and positions, so no caller is trusted with them.
        prompt, size = request.prompt, self._loaded.model_vocabulary
        self.core.adapters.check(request.adapter)
        if not prompt:
            raise BadRequest("The prompt is empty. Send at least one token.", "prompt")
        if len(prompt) + request.max_tokens > self.max_model_len:
            raise BadRequest(
                f"The prompt's {len(prompt)} tokens and max_tokens of {request.max_tokens} exceed "
                f"the context of {self.max_model_len} tokens. Reduce one of them.",
                "max_tokens",
                "context_length_exceeded",
            )
        if min(prompt) < 0 or max(prompt) >= size:
            raise BadRequest(f"The prompt's token ids must be from 0 to {size - 1}.", "prompt")
        for decoding in self.core.decodings_for(request):
            decoding.check(request, self.max_model_len, size)

    def _image_queue(self, request: Request) -> ImageQueue:
        if isinstance(images := self._loaded.images, NoImages):
            raise images.refusal("messages")
        images.check(request)
        return images

    def _main(self, load: Callable[[], LoadedModel], loading: Future[LoadedModel]) -> None:
        try:
            loaded = load()
        except BaseException as error:
            loading.set_exception(error)
            return
        loading.set_result(loaded)
        images = loaded.images if isinstance(loaded.images, ImageQueue) else None
        if images:
            images.on_prepared = partial(self._commands.put, lambda: None)
        step = partial(self._step, loaded.core)
        pause = TimeSlices(step, loaded.core.wait_for_device).pause
        try:
            while True:
                step(waits=not (images and images.encode_next(pause)))
        except BaseException as error:
            if isinstance(error, _LoopEnded) and not error.__cause__:
                self._stop("The worker is shutting down.")
                return
            log.exception("The step loop has crashed, so this worker can serve no more requests")
            self._stop("The worker has stopped after an internal error.")

    def _step(self, core: EngineCore, waits: bool = False) -> bool:
        """Run the pending commands and a step. If the core is idle, `waits` waits for a command."""
        try:
            self._step_began = None
            if waits and core.idle:
                self._run(self._commands.get())
            while not self._commands.empty():
                self._run(self._commands.get())
            if self._stopped.is_set():
                raise _LoopEnded
            self._step_began = time.monotonic()
            if core.idle:
                return False
            self._deliver(core.step())
            return True
        except Exception as error:
            raise _LoopEnded from error

    def _run(self, command: Callable[[], None] | None) -> None:
        if command is None:
            raise _LoopEnded
        command()

    def _watch(self) -> None:
        limit = self._options.step_timeout
        while not self._stopped.wait(min(limit / 4, 1)):
            if (began := self._step_began) and time.monotonic() - began > limit:
                log.error(
                    "The worker is stopping: a step has run for over %g s (--step-timeout)", limit
                )
                self._stop("The worker has stopped: a step is stuck.")

    def _stop(self, why: str) -> None:
        self._why_stopped = self._why_stopped or why
        self._stopped.set()
        self._deliver([(state, Unavailable(self._why_stopped)) for state in list(self._listeners)])

    def _deliver(self, outcomes: list[Outcome]) -> None:
        batches = defaultdict(list)
        for state, event in outcomes:
            if listener := self._listeners.get(state):
                batches[listener[0]].append((listener[1], event))
        for deliver, events in batches.items():
            deliver(events)


@dataclass(frozen=True)
class _ToLoop:
    """Wakes an event loop once a step, however many streams it serves."""

    loop: asyncio.AbstractEventLoop

    def __call__(self, events: list[tuple[_EventQueue, Event | EndstopError]]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(_post, events)


def _in_one_slice(work: Callable[[], None]) -> Generator[None, None, None]:
    with torch.inference_mode():
        work()
    yield from ()


def _run_slice(work: Generator[None, None, T], outcome: Future[tuple[T] | None]) -> None:
    try:
        outcome.set_result(run_until(work, time.perf_counter() + _SLICE_SECONDS))
    except Exception as error:
        outcome.set_exception(error)


def _post(items: list[tuple[_EventQueue, Event | EndstopError]]) -> None:
    for queue, event in items:
        queue.put_nowait(event)
