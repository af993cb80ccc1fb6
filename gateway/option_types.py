"""Reads and checks the gateway's settings that are JSON, lists, keys, hosts, origins or paths."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

HOST = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"
"""A host in lower case, with only the characters on which every parser of URLs agrees."""

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+")
_HOST_PATTERN = re.compile(rf"\*|(\*\.)?(?!\.)({HOST})")
_IPV6 = re.compile(r"([0-9a-f]*:){2}[0-9a-f:.]*")


def from_json(value: Any) -> Any:
    """Decodes text that is JSON, and returns anything else unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def none_if_unset(value: Any) -> Any:
    """vLLM's users turn a flag off with any of these spellings."""
    return None if str(value).lower() in ("", "none", "{}", "[]", "()") else value


def _split(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _check_key(key: str) -> str:
    if not re.fullmatch("[!-~]+", key):
        raise ValueError("A key must be printable ASCII with no space, and not empty")
    return key


def _check_named_keys(pairs: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.fullmatch(r"[\w.@-]{1,64}=[^=].*", pair) for pair in pairs):
        raise ValueError("Give each as NAME=KEY, with up to 64 letters, digits and _.@- in NAME")
    if len({pair.partition("=")[2] for pair in pairs}) < len(set(pairs)):
        raise ValueError("A key has two names. Give each name a key of its own")
    return pairs


def _root_path(value: Any) -> str:
    path = f"/{str(none_if_unset(value) or '').strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[\w.~-]+)*", path, re.ASCII):
        raise ValueError("The value must be a path such as /llm")
    return path


def _words(value: Any) -> list[str]:
    """Returns the items of JSON lists, or of text with commas, in lower case."""
    words: list[Any] = []
    for given in filter(none_if_unset, value if isinstance(value, list | tuple) else [value]):
        listed = from_json(given)
        words += listed if isinstance(listed, list) else _split(str(given))
    return [str(each).lower() for each in words]


def _hosts(value: Any) -> list[str]:
    hosts = [f"[{each}]" if _IPV6.fullmatch(each) else each for each in _words(value)]
    if not all(map(_HOST_PATTERN.fullmatch, hosts)):
        raise ValueError("Each value must be a host with no scheme or port, *.example.com, or *")
    return [each.removesuffix(".") for each in hosts]


def _origins(value: Any) -> list[str]:
    origins = [each.rstrip("/") for each in _words(value)]
    if not all(map(_ORIGIN.fullmatch, origins)):
        raise ValueError("Each value must be * or an origin, such as https://app.example.com")
    return origins


FromJson = BeforeValidator(from_json)
Names = Annotated[tuple[str, ...], BeforeValidator(_split)]
Key = Annotated[str, AfterValidator(_check_key)]
Keys = Annotated[tuple[Key, ...], BeforeValidator(_split)]
NamedKeys = Annotated[Keys, AfterValidator(_check_named_keys)]
RootPath = Annotated[str, BeforeValidator(_root_path)]
Hosts = Annotated[tuple[str, ...], BeforeValidator(_hosts)]
Origins = Annotated[tuple[str, ...], BeforeValidator(_origins)]
