"""An image in a message: as a request gives it, and once its file has been read."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

IMAGE_TYPES = ("image_url", "input_image", "image")
Detail = Literal["auto", "low", "high", "original"]
TOO_MANY_IMAGES = "too_many_images"
"""The code of an error that a request with fewer images would avoid."""


class ImageUrl(TypedDict):
    url: Annotated[
        str, Field(description="A data: URL, or an address on a host in --allowed-media-domains.")
    ]
    detail: NotRequired[
        Annotated[Detail, Field(description="`low` has no effect: the model picks the size.")]
    ]


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageUrl
    uuid: NotRequired[
        Annotated[str, Field(description="It has no effect, since an image is known by its hash.")]
    ]


class NamedImagePart(ImagePart):
    """An API whose items don't map to a chat's messages gives each image's place itself."""

    param: str


@dataclass(frozen=True, eq=False)
class ImageFile:
    """An image whose header has been read. Its pixels may yet turn out to be broken."""

    data: bytes = field(repr=False)
    digest: bytes
    size: tuple[int, int]
    spelling: str = field(repr=False)
    """The text that replaces the chat template's marker."""
    placeholders: int
    param: str
    """The part's place in the caller's request."""
    ignored: tuple[str, ...] = ()
    """The part's fields that have no effect."""


class FilePart(TypedDict):
    """Takes the place of an `ImagePart` once the image has been read. No request can hold one."""

    type: Literal["image"]
    file: ImageFile


def as_image_part(part: dict[str, Any]) -> dict[str, Any]:
    """Converts any client's spelling of an image to that of OpenAI's chat API."""
    given = next((part[key] for key in ("image_url", "image", "url") if part.get(key)), None)
    if given is None and part.get("file_id"):
        raise ValueError("This server stores no files, so give the image as a data: URL")
    if given is None:
        raise ValueError("An image needs an image_url, such as data:image/png;base64,...")
    address = {"detail": part.get("detail")} | (
        given if isinstance(given, dict) else {"url": given}
    )
    inner = {key: value for key, value in address.items() if value is not None}
    named = {} if part.get("uuid") is None else {"uuid": part["uuid"]}
    return {"type": "image_url", "image_url": inner, **named}
