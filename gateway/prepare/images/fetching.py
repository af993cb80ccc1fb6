"""Fetches a request's images from the hosts in --allowed-media-domains, and from no others."""

import asyncio
from collections.abc import Collection, Mapping

import aiohttp
from yarl import URL

from endstop.contract.errors import BadRequest, EndstopError
from endstop.gateway.protocol.host_names import host_of, is_listed
from endstop.gateway.protocol.offloading import hold_bytes

MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_LONGEST_ADDRESS = 8192
_CONNECTIONS = 4
# An image is compressed already, and a body that is never inflated can't outgrow its limit.
_HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "endstop"}


class Fetching:
    """The downloads of one request, which share its limits on bytes and on time."""

    def __init__(self, domains: Collection[str], most_bytes: int, seconds: float) -> None:
        self._domains, self._most_bytes, self._seconds = domains, most_bytes, seconds
        self._received = 0

    async def fetch(self, params: Mapping[str, str]) -> dict[str, bytes]:
        """`params` maps each address to its part. All are checked before any is fetched."""
        urls = [(self._allowed(url, param, "its"), param) for url, param in params.items()]
        deadline = asyncio.get_running_loop().time() + self._seconds
        # A session reads no proxy variables and no .netrc, unless it is told to.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            headers=_HEADERS,
            auto_decompress=False,
        ) as session:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(self._one(session, *url, deadline)) for url in urls]
            except* EndstopError as errors:
                raise errors.exceptions[0] from None
        return {url: task.result() for url, task in zip(params, tasks, strict=True)}

    async def _one(
        self, session: aiohttp.ClientSession, url: URL, param: str, deadline: float
    ) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                for _ in range(MOST_REDIRECTS + 1):
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                            return await self._body(reply, param)
                        url = self._allowed(reply.headers["Location"], param, "a redirect's", url)
        except TimeoutError:
            raise _failure(param, f"it took over {self._seconds:g} seconds") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The error's own text may have the address, whose query may be a secret.
            raise _failure(param, f"the connection failed ({type(error).__name__})") from None
        raise _failure(param, f"it has over {MOST_REDIRECTS} redirects")

    async def _body(self, reply: aiohttp.ClientResponse, param: str) -> bytes:
        if reply.status != 200:
            raise _failure(param, f"its host answered with status {reply.status}")
        if reply.headers.get("Content-Encoding", "").lower() not in ("", "identity"):
            raise _failure(param, "its host compressed it, though it was asked not to")
        excess = _failure(param, f"a request may fetch {self._most_bytes} bytes (--max-body-bytes)")
        if self._received + (reply.content_length or 0) > self._most_bytes:
            raise excess
        body = bytearray()
        async for chunk in reply.content.iter_any():
            self._received += len(chunk)
            if self._received > self._most_bytes:
                raise excess
            hold_bytes.get()(len(chunk))
            body += chunk
        return bytes(body)

    def _allowed(self, address: str, param: str, whose: str, base: URL | None = None) -> URL:
        """The host is read from the same object that aiohttp connects to."""
        try:
            # A signed address stops working if its escapes are rewritten.
            is_escaped = address.isascii() and address.isprintable() and " " not in address
            url = URL(address if len(address) <= _LONGEST_ADDRESS else "", encoded=is_escaped)
            url = base.join(url) if base else url
            is_web = url.scheme in ("http", "https") and url.port
            host = host_of(url.raw_authority) if is_web else None
        except ValueError:
            host = None
        if not host:
            cause = f"{whose} address isn't an http or https URL with a plain host and no user"
        elif not is_listed(host, self._domains):
            cause = f"{whose} host, {host[:255]}, isn't in --allowed-media-domains"
        else:
            return url
        message = f"The image in {param} can't be fetched: {cause}. Send a data: URL."
        raise BadRequest(message, param, "media_not_allowed")


def _failure(param: str, cause: str) -> BadRequest:
    return BadRequest(
        f"The image in {param} can't be fetched: {cause}.", param, "invalid_image_url"
    )
