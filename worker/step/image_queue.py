"""Holds each request with images until they are all encoded, and then adds it to the core.

The oldest request takes turns with the one that has the fewest images left, so a long document
neither starves nor holds up a single photo. Threads decode and resize the next few images, and the
tower runs on the step thread.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

from endstop.contract.errors import BadRequest
from endstop.contract.request import Request
from endstop.images.processor import Pixels
from endstop.worker.step.core import EngineCore
from endstop.worker.step.request_table import RequestState
from endstop.worker.vision.cache import FeatureCache, ImageKey, key_of
from endstop.worker.vision.prompt import EncodedImages
from endstop.worker.vision.tower import Tower


class _Unwanted(Exception):
    """Every request for the image has been cancelled."""


class ImageQueue:
    """Only `check` may be called from outside the step thread."""

    def __init__(self, core: EngineCore, tower: Tower, cache_bytes: int, threads: int) -> None:
        self._core, self._tower, self._cache = core, tower, FeatureCache(cache_bytes)
        self._waiting: dict[RequestState, dict[ImageKey, bytes]] = {}
        """Each request's images that aren't encoded yet."""
        self._oldest_is_next = True
        self._pool = ThreadPoolExecutor(threads, "endstop-images")
        self._most_prepared = threads + 1
        self._pixels: dict[ImageKey, Future[Pixels]] = {}
        self.on_prepared: Callable[[], None] = lambda: None
        """Another thread calls this when `encode_next` may have work again."""

    def check(self, request: Request) -> None:
        edges = [0, *chain(*((i.start, i.end) for i in request.images)), len(request.prompt)]
        if edges != sorted(edges):
            raise BadRequest("The images must lie in the prompt, in order.", "messages")
        if request.adapter in self._core.adapters.for_text_only:
            raise BadRequest(
                f"The adapter {request.adapter} changes the vision tower, and Endstop adapts only "
                "the text model. To use it with images, merge it into the checkpoint.",
                "model",
                "unsupported_parameter",
            )
        if request.score_prompt:
            raise BadRequest("A prompt with images has no logprobs.", "prompt_logprobs")

    def add(self, state: RequestState) -> None:
        request, stats = state.request, self._core.stats
        files = {key_of(request, image): image.data for image in request.images}
        self._waiting[state] = {key: data for key, data in files.items() if key not in self._cache}
        stats.images += len(request.images)
        self._admit(state)

    def cancel(self, state: RequestState) -> None:
        self._waiting.pop(state, None)
        self._core.cancel(state)

    def encode_next(self, pause: Callable[[], None]) -> bool:
        """Encode an image, if the next one is prepared. `pause` may add and cancel requests."""
        if not (self._waiting or self._pixels) or not (key := self._prepare()):
            return False

        def pause_if_wanted() -> None:
            pause()
            if not any(key in missing for missing in self._waiting.values()):
                raise _Unwanted

        try:
            features = self._tower.encode(self._pixels.pop(key).result(), pause_if_wanted)
        except Exception as error:
            for state in self._waiting_for(key):
                del self._waiting[state]
                self._core.fail(state, error)
            return True
        self._cache.add(key, features)
        self._core.stats.encoded_images += 1
        # With a full cache, only the oldest request may take more of it.
        self._oldest_is_next = not (self._cache.make_room(self._in_use) and self._oldest_is_next)
        for state in self._waiting_for(key):
            del self._waiting[state][key]
            self._admit(state)
        return True

    def _prepare(self) -> ImageKey | None:
        """Start on the next few images, and return the first if the tower may take it now."""
        wanted: dict[ImageKey, bytes] = {}
        for key, data in self._in_turn():
            wanted[key] = data
            if len(wanted) == self._most_prepared:
                break
        for key in self._pixels.keys() - wanted.keys():
            self._pixels.pop(key).cancel()
        for key, data in wanted.items():
            if key not in self._pixels:
                self._pixels[key] = self._pool.submit(self._tower.processor.pixels, data)
                self._pixels[key].add_done_callback(lambda _: self.on_prepared())
        if not wanted or not self._pixels[first := next(iter(wanted))].done():
            return None
        # Running requests will free their images. With none, the oldest goes on whatever its size.
        may_wait = any(state.images for state in self._core.running())
        return first if self._cache.make_room(self._in_use) or not may_wait else None

    def _in_turn(self) -> Iterator[tuple[ImageKey, bytes]]:
        """Yield the waiting images in about the order in which they will be encoded, twice."""
        by_age, by_length = (
            chain.from_iterable(missing.items() for missing in line)
            for line in (self._waiting.values(), sorted(self._waiting.values(), key=len))
        )
        lines = (by_age, by_length) if self._oldest_is_next else (by_length, by_age)
        return chain.from_iterable(zip(*lines, strict=True))

    def _waiting_for(self, key: ImageKey) -> list[RequestState]:
        return [state for state, missing in self._waiting.items() if key in missing]

    def _in_use(self) -> set[ImageKey]:
        requests = (state.request for state in chain(self._waiting, self._core.running()))
        return {key_of(request, image) for request in requests for image in request.images}

    def _admit(self, state: RequestState) -> None:
        if self._waiting[state]:
            return
        del self._waiting[state]
        request = state.request
        features = [self._cache.use(key_of(request, image)) for image in request.images]
        try:
            state.images = EncodedImages(request, features, self._tower.processor)
        except ValueError as error:
            self._core.fail(state, error)
        else:
            self._core.add(state)
