"""A model's engine and pipeline, and the event loop that they run on."""

import asyncio
import atexit
import contextlib
import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from endstop.assembly import make_pipeline, open_model, start_engine, start_grammars
from endstop.batch.answers import Answer, Send
from endstop.batch.images.blindness import blindness_of
from endstop.batch.images.sending import ImageSender
from endstop.batch.local_model import whole_reply
from endstop.config.reading import read_settings
from endstop.config.settings import ClusterSettings, ListenerSettings, ServeSettings
from endstop.contract.errors import BadRequest, EndstopError, StartupError, Unavailable
from endstop.llm.loaded_tasks import LoadedTasks, TaskLease

T = TypeVar("T")
Work = Callable[[Send], Coroutine[Any, Any, T]]

_CLOSED = "This LLM is closed."
_SERVER_SETTINGS = ListenerSettings.model_fields.keys() | ClusterSettings.model_fields.keys()


class Runtime:
    """With an event loop of its own, a model can be called from any thread and any other loop."""

    def __init__(self, model: str | PathLike[str] | None, settings: dict[str, Any]) -> None:
        reading = read_settings(
            ServeSettings,
            settings | {"model": model or None},
            unknown="{name} is not a setting of LLM",
            without=_SERVER_SETTINGS,
        )
        reading.log_no_effect()
        self._settings = reading.settings
        self.concurrency = Future[int]()
        """How many requests may run at once. This is done when loading has ended, or has failed."""
        self._resources = contextlib.AsyncExitStack()
        self._lock = threading.RLock()
        self._stopped = False
        self._stopping = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._main, name="endstop-llm", daemon=True)
        self._thread.start()

    def load(self) -> None:
        try:
            self.concurrency.set_result(self._load())
        except BaseException as error:
            self.concurrency.set_exception(error)
            self.close()
            raise

    def check_open(self) -> None:
        if self._stopped:
            raise Unavailable(_CLOSED)

    def submit(self, work: Work[T]) -> Future[T]:
        """Runs `work` on the model's loop. Cancelling the future frees its work in the engine."""
        # The lock keeps work from reaching a loop that has ended, where it would wait for ever.
        with self._lock:
            if not self._stopped:
                return asyncio.run_coroutine_threadsafe(self._run(work), self._loop)
        refused = Future[T]()
        refused.set_exception(Unavailable(_CLOSED))
        return refused

    def lease_task(self, folder: Path) -> Future[TaskLease | Answer]:
        """Loads what is in the folder now, unless that is loaded. An error is an `Answer`."""
        return self.submit(lambda _: self._lease_task(folder))

    def stop(self) -> None:
        """Starts to close, and waits for nothing, so the garbage collector may call this."""
        with self._lock:
            if not self._stopped:
                self._stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _load(self) -> int:
        settings, resources = self._settings, self._resources
        model = open_model(settings)
        self.blindness = blindness_of(model.images)
        grammars = start_grammars(settings, model)
        resources.push_async_callback(grammars.aclose)
        engine = start_engine(settings, model, grammars)
        resources.push_async_callback(_wait_for_other_tasks)
        resources.callback(engine.close)
        self._pipeline = make_pipeline(settings, model, engine.max_model_len, engine, grammars)
        resources.callback(delattr, self, "_pipeline")
        self._tasks = LoadedTasks(model, engine, self._pipeline)
        resources.callback(delattr, self, "_tasks")
        # This many requests keep the batch full, and never overflow the engine's queue.
        concurrency = min(2 * engine.core.scheduler.max_sequences, engine.capacity)
        self._semaphore = asyncio.Semaphore(concurrency)
        self._images = ImageSender()
        # A process that exits while a daemon thread is inside torch can abort.
        atexit.register(self.close)
        return concurrency

    async def _run(self, work: Work[T]) -> T:
        with contextlib.suppress(asyncio.CancelledError):
            return await work(self._images.around(self._send))
        # The caller's future outlives this task. The first error's traceback holds the engine.
        raise asyncio.CancelledError

    async def _send(self, route: str, body: dict[str, Any]) -> Answer:
        """An error comes back as data, since its traceback would keep the weights in memory."""
        try:
            async with self._semaphore:
                self.check_open()
                return Answer(200, await whole_reply(self._pipeline, route, body))
        except EndstopError as error:
            return Answer.of(error)

    async def _lease_task(self, folder: Path) -> TaskLease | Answer:
        try:
            self.check_open()
            return await self._tasks.lease(folder)
        except StartupError as error:
            return Answer.of(BadRequest(error.message, "task"))
        except EndstopError as error:
            return Answer.of(error)

    def _main(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(self._serve())
        _release_memory()
        atexit.unregister(self.close)

    async def _serve(self) -> None:
        async with self._resources:
            await self._stopping.wait()
            await asyncio.gather(asyncio.wrap_future(self.concurrency), return_exceptions=True)


async def _wait_for_other_tasks() -> None:
    """Lets the requests that are still running fail, so that their callers get the reason."""
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def _release_memory() -> None:
    """The engine's objects refer to each other, and both allocators keep the blocks they free."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
