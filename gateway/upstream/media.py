"""Limits what a request can make an upstream open: inline data, and URLs on the allowed hosts.

Upstreams differ in which fields they read, and SGLang opens a bare path. So no list of spellings
is trusted: each string in a part must be data, an allowed address or a plain label.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from endstop.contract.errors import BadRequest
from endstop.gateway.protocol.callers import scoped
from endstop.gateway.protocol.host_names import host_of, is_listed
from endstop.gateway.protocol.messages import Message

_DATA_URL = re.compile(r"data:(\w[\w.+-]*/[\w.+-]+)?(;[^,]{0,256})?,", re.ASCII | re.IGNORECASE)
_WEB_URL = re.compile(r"(https?)://([^/]*)(/.*)?", re.ASCII | re.DOTALL | re.IGNORECASE)
_BASE64 = re.compile(r"[\w+/=\r\n-]*", re.ASCII)
_IMAGE_STARTS = ("/9j/", "iVBORw0K", "R0lGOD", "UklGR")
"""How JPEG, PNG, GIF and WebP begin in base64. No path begins so."""
_LONGEST_PATH = 4096
_LABEL = re.compile(r"[\w-]*", re.ASCII)
_ADDRESS = re.compile(r"\s*([a-z][a-z0-9+.-]*:[/\\]|file:|https?:|[/\\~]|\.\.?[/\\])", re.I)
"""How a URL or a path begins."""

_SOURCE_KEY = re.compile(r"(.*_)?(url|uri|path|src|source|image|audio|video|file|media)s?")
_DATA_KEY = re.compile(r"(.*_)?(data|embeds|base64|bytes)")
_TEXT_KEYS = ("text", "filename", "title", "media_type", "mime_type", "mimeType")
_MEDIA_FIELD = re.compile(r"(^|_)(image|audio|video|file|media|mm|multimodal)s?(_|$)")
_DEEPEST = 16


@dataclass(frozen=True)
class MediaGuard:
    """Each method returns what to forward, or raises `BadRequest`."""

    domains: Collection[str]

    def message(self, message: Message, index: int) -> Message:
        if isinstance(message.shown, str):
            return message
        content = [
            self._part(part, f"messages[{index}].content[{at}]")
            for at, part in enumerate(message.content)
        ]
        return message.model_copy(update={"content": content})

    def fields(self, fields: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
        """A field that isn't `known` is left out if it holds an address: its use is unknown."""
        kept = {}
        for name, value in fields.items():
            if _MEDIA_FIELD.search(name):
                kept[name] = self._checked(value, name, name[:100])
            elif name in known or not any(map(_ADDRESS.match, _strings(value))):
                kept[name] = value
        return kept

    def _part(self, part: Mapping[str, Any], param: str) -> Any:
        if part.get("type") == "text":  # vLLM reads a text part that has a `uuid` as media.
            return {"type": "text", "text": part["text"]}
        checked = self._checked({key: part[key] for key in part if key != "uuid"}, "", param)
        if (uuid := part.get("uuid")) is not None:
            # vLLM serves the media that it has cached under a uuid to whoever names it.
            checked["uuid"] = scoped(str(uuid))
        return checked

    def _checked(self, value: Any, key: str, param: str, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            raise BadRequest(f"{param} is nested too deeply.", param)
        if isinstance(value, dict):
            return {k: self._checked(v, _inner(key, k), param, depth + 1) for k, v in value.items()}
        if isinstance(value, list):
            return [self._checked(each, key, param, depth + 1) for each in value]
        if not isinstance(value, str) or _is_data(value, key) or _is_label(value, key):
            return value
        return self._address(value, param)

    def _address(self, text: str, param: str) -> str:
        """The address, spelt so that every upstream finds the same host in it."""
        url = _WEB_URL.fullmatch(text)
        if not (url and (host := host_of(url[2]))):
            cause = "it isn't data, or an http or https URL with a plain host and no user"
        elif not is_listed(host, self.domains):
            cause = f"its host, {host[:255]}, isn't in --allowed-media-domains"
        else:
            # llama.cpp takes what follows an @ for the host, even in the path.
            rest = quote(url[3] or "", safe="/?#[]!$&'()*+,;=:%", errors="replace")
            return f"{url[1]}://{url[2]}".lower() + rest
        message = f"The address in {param} can't be forwarded: {cause}. Send a data: URL."
        raise BadRequest(message, param, "media_not_allowed")


def _inner(outer: str, key: str) -> str:
    """vLLM's embeddings may be a mapping, whose values are all data."""
    return outer if outer.endswith("_embeds") else key


def _is_data(text: str, key: str) -> bool:
    if _DATA_URL.match(text):
        return "/../" not in text  # SGLang opens any text that ends like an image's name.
    # The alphabet of base64 can spell a path.
    is_no_path = not text.startswith("/") or len(text) > _LONGEST_PATH
    is_meant = text.startswith(_IMAGE_STARTS) or (is_no_path and _DATA_KEY.fullmatch(key))
    return bool(is_meant and _BASE64.fullmatch(text))


def _is_label(text: str, key: str) -> bool:
    if key in _TEXT_KEYS or not text:
        return True
    return bool(_LABEL.fullmatch(text) and not _SOURCE_KEY.fullmatch(key.lower()))


def _strings(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(each := waiting.pop(), str):
            yield each
        elif isinstance(each, dict | list):
            waiting += each.values() if isinstance(each, dict) else each
