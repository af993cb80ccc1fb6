"""Reads a request's images in two steps: headers for the prompt, and pixels once the prompt fits.

The gateway decodes an image only to prove that a worker can. So a broken file gets its 400 before
it is queued, and the pixels are dropped at once.
"""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from hashlib import sha256
from importlib import import_module
from math import prod
from typing import Any, NamedTuple, TypeVar

from endstop.contract.errors import BadRequest
from endstop.contract.request import PromptImage, TokenPrompt
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.images.data_urls import is_data_url, read_data_url
from endstop.gateway.prepare.images.spans import place_images
from endstop.gateway.prepare.long_texts import refuse_excess
from endstop.gateway.protocol.callers import caller
from endstop.gateway.protocol.image_parts import TOO_MANY_IMAGES, FilePart, ImageFile, ImagePart
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.offloading import offload
from endstop.images.processor import ImageProcessor, NoImages

T = TypeVar("T")

NO_TOWER = NoImages("it has no vision tower that Endstop knows")
_LARGEST_IMAGES = 8
"""A request's images together may have this many times --max-image-pixels."""
_REMEMBERED = 16_384
_MANY_PIXELS = 2**23
# Large images have a thread of their own, which bounds their memory and lets small ones pass.
_quick, _slow = ThreadPoolExecutor(2, "images"), ThreadPoolExecutor(1, "large-images")


class _Slot(NamedTuple):
    """Where an image is in a message's content, and in the caller's request."""

    content: list[Any]
    at: int
    param: str


class ImageReader:
    def __init__(self, options: GatewayOptions, processor: ImageProcessor | NoImages) -> None:
        self.processor = processor
        self._options = options
        self._proven = OrderedDict[tuple[str, bytes], tuple[int, int]]()
        """The size of each image that has been decoded, by tenant and digest."""
        self._lock = threading.Lock()
        if isinstance(processor, ImageProcessor):
            # A text model never needs these, and importing them later would stall streams.
            import_module("endstop.images.decoding")
            import_module("endstop.gateway.prepare.images.fetching")

    async def open(self, messages: Sequence[Message]) -> None:
        """Replace each `ImagePart` with a `FilePart`, in place.

        A chat that is tried again, without its notes or its oldest messages, reads no image twice.
        """
        if not (slots := await offload(lambda: list(_slots(messages)))):
            return
        options, processor = self._options, self.processor
        if isinstance(processor, NoImages):
            raise processor.refusal(slots[0].param)
        if len(slots) > (limit := options.max_images):
            message = f"--limit-mm-per-prompt allows {limit} images, and there are {len(slots)}."
            raise BadRequest(message, slots[limit].param, TOO_MANY_IMAGES)
        fetched, tenant, pixels, tokens = await self._fetch(slots), caller.get().tenant, 0, 0
        by_address = dict[str, ImageFile]()
        for content, at, param in slots:
            if (part := content[at])["type"] == "image_url":
                read = partial(self._read, processor, tenant, param)
                if is_data_url(url := part["image_url"]["url"]):
                    file = await _run(_quick, partial(read, url))
                elif url in by_address:
                    file = by_address[url]
                else:
                    file = by_address[url] = await _run(_quick, partial(read, fetched[url]))
                file = replace(file, param=param, ignored=_ignored(part))
                content[at] = FilePart(type="image", file=file)
            file = content[at]["file"]
            refuse_excess(tokens := tokens + file.placeholders, "messages")
            if (pixels := pixels + prod(file.size)) > _LARGEST_IMAGES * options.max_image_pixels:
                raise BadRequest(
                    f"With {param}, the request's images have {pixels} pixels, which is over "
                    f"{_LARGEST_IMAGES} times --max-image-pixels. Send fewer or smaller ones.",
                    param,
                    TOO_MANY_IMAGES,
                )

    async def place(
        self, prompt: TokenPrompt, files: Sequence[ImageFile], cut_at: int | None = None
    ) -> tuple[PromptImage, ...]:
        """Find the images in a prompt that fits, and decode those that are new to this caller."""
        if not files or isinstance(processor := self.processor, NoImages):
            return ()
        find = partial(place_images, prompt, processor.token_id, files, cut_at)
        images, tenant = await offload(find, len(prompt)), caller.get().tenant
        for file in files:
            if not self._proven_size(tenant, file.digest):
                pool = _slow if prod(file.size) > _MANY_PIXELS else _quick
                await _run(pool, partial(self._decode, tenant, file))
        return images

    async def _fetch(self, slots: Sequence[_Slot]) -> dict[str, bytes]:
        from endstop.gateway.prepare.images.fetching import Fetching

        params, options = dict[str, str](), self._options
        for content, at, param in slots:
            if (given := content[at].get("image_url")) and not is_data_url(given["url"]):
                params.setdefault(given["url"], param)
        domains, seconds = options.allowed_media_domains, options.client_timeout
        fetching = Fetching(domains, options.max_body_bytes, seconds)
        return await fetching.fetch(params) if params else {}

    def _read(
        self, processor: ImageProcessor, tenant: str, param: str, source: str | bytes
    ) -> ImageFile:
        from endstop.images.decoding import upright_size

        with _refusing(param):
            data = read_data_url(source) if isinstance(source, str) else source
            digest = sha256(data).digest()
            width, height = size = self._proven_size(tenant, digest) or upright_size(data)
            if width * height > (limit := self._options.max_image_pixels):
                raise ValueError(
                    f"it has {width} by {height} pixels, and --max-image-pixels allows {limit} in "
                    "all. Scale it down"
                )
        with _refusing(param, f"the model can't take {width} by {height} pixels: "):
            spelling = processor.spell(width, height)
        placeholders = spelling.count(processor.family.token)
        return ImageFile(data, digest, size, spelling, placeholders, param)

    def _decode(self, tenant: str, file: ImageFile) -> None:
        from endstop.images.decoding import decode

        # Several questions about one image often arrive together.
        if self._proven_size(tenant, file.digest):
            return
        with _refusing(file.param):
            if decode(file.data).size != file.size:
                raise ValueError("its pixels don't have the size that its header gives")
        with self._lock:
            self._proven[tenant, file.digest] = file.size
            if len(self._proven) > _REMEMBERED:
                self._proven.popitem(last=False)

    def _proven_size(self, tenant: str, digest: bytes) -> tuple[int, int] | None:
        with self._lock:
            if size := self._proven.get((tenant, digest)):
                self._proven.move_to_end((tenant, digest))
            return size


def ignored_fields(files: Sequence[ImageFile]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for file in files for name in file.ignored))


def _slots(messages: Sequence[Message]) -> Iterator[_Slot]:
    for index, message in enumerate(messages):
        for at, part in enumerate(message.content):
            if part["type"] != "text":
                named = part["file"].param if part["type"] == "image" else part.get("param")
                yield _Slot(message.content, at, str(named or f"messages[{index}].content[{at}]"))


def _ignored(part: ImagePart) -> tuple[str, ...]:
    is_low = part["image_url"].get("detail") == "low"
    return ("detail",) * is_low + ("uuid",) * ("uuid" in part)


async def _run(pool: ThreadPoolExecutor, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(pool, work)


@contextmanager
def _refusing(param: str, lead: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, ArithmeticError) as error:
        message = f"The image in {param} can't be read: {lead}{str(error).rstrip('.'):.300}."
        raise BadRequest(message, param, "invalid_image") from None
