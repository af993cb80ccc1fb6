"""The playground and the API reference. Neither page holds a secret, so neither needs a key."""

import hashlib
from base64 import b64encode
from importlib.resources import files
from string import Template

from endstop.gateway.http.exchange import Exchange
from endstop.gateway.http.routes import Route


def pages() -> list[Route]:
    return [
        _page(
            "/",
            "playground.html",
            "common.js",
            "storage.js",
            "errors.js",
            "snippets.js",
            "image.js",
            "playground.js",
        ),
        _page("/docs", "docs.html", "common.js", "storage.js", "docs.js"),
    ]


def _page(path: str, template: str, *scripts: str) -> Route:
    """A page has its style and script inside it, so that no path prefix can break a link."""
    style, script = _read("style.css"), "\n".join(map(_read, scripts))
    html = Template(_read(template)).substitute(style=style, script=script).encode()
    policy = (
        f"default-src 'none'; script-src {_source(script)}; style-src {_source(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )

    async def send(exchange: Exchange) -> None:
        exchange.headers |= {"content-security-policy": policy, "cache-control": "no-cache"}
        await exchange.send([html], "text/html; charset=utf-8")

    return Route(send, "GET", path, "A web page", str, probe=True)


def _read(name: str) -> str:
    return (files(__package__) / "static" / name).read_text("utf-8")


def _source(inline: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"
