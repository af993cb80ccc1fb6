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
from math import prod
from typing import Any, TypeVar

from endstop.contract.errors import BadRequest
from endstop.contract.request import PromptImage, TokenPrompt
from endstop.gateway.options import GatewayOptions
from endstop.gateway.prepare.images.data_urls import is_data_url, read_data_url
from endstop.gateway.prepare.images.fetching import Fetching
from endstop.gateway.prepare.images.spans import place_images
from endstop.gateway.prepare.long_texts import refuse_excess
from endstop.gateway.protocol.callers import caller
from endstop.gateway.protocol.image_parts import FilePart, ImageFile, ImagePart
from endstop.gateway.protocol.messages import Message
from endstop.gateway.protocol.offloading import offload
from endstop.images.processor import ImageProcessor, NoImages

T = TypeVar("T")

NO_TOWER = NoImages("it has no vision tower that Endstop knows")
LARGEST_IN_A_REQUEST = 8
"""A request's images together may have this many times --max-image-pixels."""
_REMEMBERED = 16_384
_MANY_PIXELS = 2**23
# Large images have a thread of their own, which bounds their memory and lets small ones pass.
_quick, _slow = ThreadPoolExecutor(2, "images"), ThreadPoolExecutor(1, "large-images")


class ImageReader:
    def __init__(self, options: GatewayOptions, processor: ImageProcessor | NoImages) -> None:
        self.processor = processor
        self._options = options
        self._proven = OrderedDict[tuple[str, bytes], tuple[int, int]]()
        """The size of each image that has been decoded, by tenant and digest."""
        self._lock = threading.Lock()

    async def open(self, messages: list[Message]) -> list[Message]:
        """Return the messages with a `FilePart` for each `ImagePart`, or else the same list."""
        if not (parts := await offload(lambda: dict(_image_parts(messages)))):
            return messages
        files = await self._files({_param(*place): part for place, part in parts.items()})

        def with_files() -> list[Message]:
            contents: dict[int, list[Any]] = {index: [] for index, _ in parts}
            for index, content in contents.items():
                for at, part in enumerate(messages[index].content):
                    file = files.get(_param(index, at))
                    content.append(FilePart(type="image", file=file) if file else part)
            return [
                each.model_copy(update={"content": contents[index]}) if index in contents else each
                for index, each in enumerate(messages)
            ]

        return await offload(with_files)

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

    async def _files(self, parts: dict[str, ImagePart]) -> dict[str, ImageFile]:
        options, processor, params = self._options, self.processor, list(parts)
        if isinstance(processor, NoImages):
            raise processor.refusal(params[0])
        if len(parts) > (limit := options.max_images):
            message = (
                f"The request has {len(parts)} images, and --limit-mm-per-prompt allows {limit}."
            )
            raise BadRequest(message, params[limit], "too_many_images")
        urls = {param: part["image_url"]["url"] for param, part in parts.items()}
        fetched = {}
        if addresses := {url: at for at, url in reversed(urls.items()) if not is_data_url(url)}:
            domains, seconds = options.allowed_media_domains, options.client_timeout
            fetching = Fetching(domains, options.max_body_bytes, seconds)
            fetched = await fetching.fetch(dict(reversed(addresses.items())))
        files, pixels, tokens = dict[str, ImageFile](), 0, 0
        for param, url in urls.items():
            source = url if is_data_url(url) else fetched[url]
            read = partial(self._read, processor, caller.get().tenant, source, param)
            file = files[param] = replace(await _run(_quick, read), ignored=_ignored(parts[param]))
            refuse_excess(tokens := tokens + file.placeholders, "messages")
            if (
                pixels := pixels + prod(file.size)
            ) > LARGEST_IN_A_REQUEST * options.max_image_pixels:
                raise BadRequest(
                    f"With {param}, the request's images have {pixels} pixels, which is over "
                    f"{LARGEST_IN_A_REQUEST} times --max-image-pixels. Send fewer or smaller ones.",
                    param,
                    "invalid_image",
                )
        return files

    def _read(
        self, processor: ImageProcessor, tenant: str, source: str | bytes, param: str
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
        return ImageFile(
            data, digest, size, spelling, spelling.count(processor.family.token), param
        )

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


def _image_parts(messages: Sequence[Message]) -> Iterator[tuple[tuple[int, int], ImagePart]]:
    for index, message in enumerate(messages):
        for at, part in enumerate(message.content):
            if part["type"] == "image_url":
                yield (index, at), part


def _param(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}]"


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
