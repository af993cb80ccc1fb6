"""Plans and compiled grammars shared through Redis. Any failure counts as a cache miss."""

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import fields
from typing import Any
from urllib.parse import urlsplit

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ResponseError

from endstop.contract.constraint import Constraint, Plan
from endstop.contract.errors import StartupError
from endstop.grammar_cache.options import CacheOptions

log = logging.getLogger("endstop")

PREFIX = "endstop:grammar:"
INDEX = "endstop:grammars"
READ_SECONDS = 0.08
"""How long a request waits for Redis."""
COMMAND_SECONDS = 2.0
"""How long a command may run in the background, so that a slow connection still completes."""
BACKOFF_SECONDS = 1.0
"""How long requests skip Redis after it has failed."""
_MAX_COMMANDS = 64
_FORMAT = b"endstop-grammar-1\n"
_ENTRY_OVERHEAD_BYTES = 300
"""The approximate memory for an entry's key, its slots in Redis's tables and its index entry."""

# The entries form a ring buffer. Each one's score in the index is the bytes written before it.
# Eviction comes first, since a Redis that is out of memory refuses a script that begins by adding.
_PUT = """
local index, key, overhead = KEYS[1], KEYS[2], tonumber(ARGV[1])
local value, ttl, bound = ARGV[2], ARGV[3], tonumber(ARGV[4])
local last = redis.call('ZRANGE', index, -1, -1, 'WITHSCORES')
local start = last[1] and last[2] + overhead + (tonumber(redis.pcall('STRLEN', last[1])) or 0) or 0
while true do
    local oldest = redis.call('ZRANGE', index, 0, 0, 'WITHSCORES')
    if not oldest[1] or start + overhead + #value - oldest[2] <= bound then break end
    redis.call('DEL', oldest[1])
    redis.call('ZREM', index, oldest[1])
end
redis.call('SET', key, value, 'PX', ttl)
redis.call('ZADD', index, start, key)
redis.call('PEXPIRE', index, ttl)
"""


def encode_entry(key: str, plan: Plan, compiled: bytes | None) -> bytes:
    """An entry is a checksum, the plan without its constraint as JSON, and the compiled form."""
    names = (field.name for field in fields(plan) if field.name != "constraint")
    head = {"plan": {name: getattr(plan, name) for name in names}, "whole": compiled is not None}
    body = json.dumps(head).encode() + b"\n" + (compiled or b"")
    return _header(key, body) + body


def decode_entry(
    key: str, constraint: Constraint, entry: bytes
) -> tuple[Plan, bytes | None] | None:
    start = len(_header(key, b""))
    if entry[:start] != _header(key, body := entry[start:]):
        return None
    line, _, compiled = body.partition(b"\n")
    try:
        head = json.loads(line)
        values = {name: _frozen(value) for name, value in head["plan"].items()}
        return Plan(constraint=constraint, **values), compiled if head["whole"] else None
    except (ValueError, TypeError, KeyError):
        return None


def _header(key: str, body: bytes) -> bytes:
    # The checksum includes the key, so an entry for another vocabulary or version never passes.
    return _FORMAT + hashlib.sha256(key.encode() + b"\n" + body).digest()


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


class RedisTier:
    def __init__(self, url: str, options: CacheOptions) -> None:
        self._client = redis_client(url)
        self._options = options
        self._max_entry = min(options.redis_max_entry_bytes, options.redis_max_bytes)
        self._commands: set[asyncio.Task[Any]] = set()
        self._skip_until = 0.0
        self._failing = self._has_refused = False

    async def get(self, key: str, constraint: Constraint) -> tuple[Plan, bytes | None] | None:
        if time.monotonic() < self._skip_until:
            return None
        read = self._start(lambda: self._client.getrange(PREFIX + key, 0, self._max_entry - 1))
        if read is None:
            return None
        await asyncio.wait([read], timeout=READ_SECONDS)
        if not read.done():
            self._skip_until = time.monotonic() + BACKOFF_SECONDS
            return None
        entry = read.result()
        return await asyncio.to_thread(decode_entry, key, constraint, entry) if entry else None

    def put(self, key: str, plan: Plan, compiled: bytes) -> None:
        """Store in the background: the plan, and the compiled form if it fits in an entry."""
        self._start(lambda: self._store(key, plan, compiled))

    async def put_entry(self, key: str, entry: bytes) -> None:
        """Add an expiring entry, and evict the oldest ones to stay within `redis_max_bytes`."""
        ttl = max(1, round(self._options.redis_ttl * 1000))
        arguments = _ENTRY_OVERHEAD_BYTES, entry, ttl, self._options.redis_max_bytes
        await self._client.eval(_PUT, 2, INDEX, PREFIX + key, *arguments)

    def connect(self) -> None:
        """Open a connection in the background, so that a wrong URL shows in the log at once."""
        self._start(self._client.ping)

    async def aclose(self) -> None:
        await asyncio.gather(*self._commands)
        await self._client.aclose()

    async def _store(self, key: str, plan: Plan, compiled: bytes) -> None:
        for form in (compiled, None):
            entry = await asyncio.to_thread(encode_entry, key, plan, form)
            if len(entry) <= self._max_entry:
                await self.put_entry(key, entry)
                return

    def _start(self, command: Callable[[], Awaitable[Any]]) -> asyncio.Task[Any] | None:
        if len(self._commands) >= _MAX_COMMANDS:
            return None
        task = asyncio.create_task(self._run(command))
        self._commands.add(task)
        task.add_done_callback(self._commands.discard)
        return task

    async def _run(self, command: Callable[[], Awaitable[Any]]) -> Any:
        try:
            async with asyncio.timeout(COMMAND_SECONDS):
                result = await command()
        except ResponseError as error:
            # Redis is up and other commands still work, so there is no backoff.
            if not self._has_refused:
                log.warning(
                    "Redis refused a command (%s), so grammars may not be shared. Redis must be "
                    "writable, allow EVAL, and not be in cluster mode.",
                    str(error).partition(", with args")[0][:200],
                )
            self._has_refused = True
            return None
        except Exception as error:
            if not self._failing:
                cause = str(error) or "no answer"
                log.warning("Redis failed (%s). Grammars aren't shared until it is back.", cause)
            self._failing, self._skip_until = True, time.monotonic() + BACKOFF_SECONDS
            return None
        if self._failing:
            log.info("Redis is back.")
        self._failing, self._skip_until = False, 0.0
        return result


def redis_client(url: str) -> Any:
    try:
        # An unescaped "/" would turn the start of a password into a host, which errors quote.
        if url.count("@") == urlsplit(url).netloc.count("@"):
            return Redis.from_url(url, retry=Retry(NoBackoff(), 1))
    except ValueError:
        pass
    raise StartupError(
        "--redis must look like redis://[[USER]:PASSWORD@]HOST[:PORT][/DB], rediss://... or "
        "unix://PATH, with the password percent-encoded."
    )
