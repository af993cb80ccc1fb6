"""The settings of a server's edge: TLS, a path prefix, browsers, named keys and traces."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from endstop.config.setting_kinds import Count, Keys, Settings, from_json

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+")


def _unless_unset(value: Any) -> Any:
    """vLLM's users turn these flags off in several ways."""
    return None if str(value).lower() in ("", "none", "{}", "[]", "()") else value


def _prefix(value: Any) -> str:
    path = f"/{str(_unless_unset(value) or '').strip('/')}".rstrip("/")
    if not re.fullmatch(r"(/[\w.~-]+)*", path, re.ASCII):
        raise ValueError("It must be a path such as /llm")
    return path


def _origins(value: Any) -> list[str]:
    origins: list[Any] = []
    for given in filter(_unless_unset, value if isinstance(value, list | tuple) else [value]):
        listed = from_json(given)
        origins += listed if isinstance(listed, list) else str(given).replace(",", " ").split()
    origins = [str(each).lower().rstrip("/") for each in origins]
    if not all(map(_ORIGIN.fullmatch, origins)):
        raise ValueError("Each must be * or an origin, such as https://app.example.com")
    return origins


def _named(pairs: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.fullmatch(r"[\w.@-]{1,64}=[^=].*", pair) for pair in pairs):
        raise ValueError("Give each as NAME=KEY, with up to 64 letters, digits and _.@- in NAME")
    if len({pair.partition("=")[2] for pair in pairs}) < len(set(pairs)):
        raise ValueError("A key has two names")
    return pairs


def _collector(address: str | None) -> str | None:
    if address and not re.fullmatch(r"(https?|grpc)://[^/\s]+\S*|[^/\s]+:\d+", address):
        raise ValueError("It must be a URL such as http://HOST:4318 or grpc://HOST:4317")
    return address


_Optional = Annotated[str | None, BeforeValidator(_unless_unset)]


class EdgeSettings(Settings):
    """Edge"""

    ssl_certfile: _Optional = None
    """Serve HTTPS, with this PEM file's certificate chain."""
    ssl_keyfile: _Optional = None
    """Its private key, if that is in another file."""
    root_path: Annotated[str, BeforeValidator(_prefix)] = ""
    """A prefix such as /llm. Every route is served with it and without."""
    allowed_origins: Annotated[tuple[str, ...], BeforeValidator(_origins)] = ()
    """The origins whose pages may call the server, or *. A JSON list works too."""
    named_api_key: Annotated[Keys, AfterValidator(_named)] = Field((), repr=False)
    """NAME=KEY: a key whose name is in the log and in the metrics. May repeat."""
    max_requests_per_key: Count | None = None
    """Requests that one key may have in flight. More get a 429."""
    otlp_traces_endpoint: Annotated[_Optional, AfterValidator(_collector)] = Field(None, repr=False)
    """The URL of an OpenTelemetry collector to send traces to."""
