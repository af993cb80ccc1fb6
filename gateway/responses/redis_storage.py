"""Stored responses in Redis, with an index that keeps each share and the total within bounds."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

from endstop.contract.errors import Unavailable
from endstop.gateway.responses.shares import (
    ENTRY_OVERHEAD_BYTES,
    INPUT,
    PREFIX,
    STRING_HEADER_BYTES,
    Shares,
    cost,
)
from endstop.grammar_cache.store.redis import redis_client

log = logging.getLogger("endstop")

T = TypeVar("T")

_REDIS_SECONDS = 2.0
_STEPS = 500
"""A script blocks Redis, so it returns after moving or dropping this many entries, and is rerun."""
_UNFINISHED = -1

# Version 2 of the index has two keys, which expire together, after every entry.
#   `order`   A sorted set, ordered by its members' text. A member is a response's place, then its
#             name. A place is its share, its expiry in microseconds and its cost, 16 bytes each.
#   `ledger`  A hash from a response's name to its place, from a share to its bytes, and the
#             fields `total` and `ends`, which is when the index expires.
# Version 1 is a sorted set of the entries' keys. It doesn't record their owners.
_INDEX_KEYS = (
    "endstop:responses:2:order",
    "endstop:responses:2:ledger",
    "endstop:responses",
    f"{PREFIX}gaps",
)
_COMMON = f"""
local order, ledger, index_1, gaps_1 = unpack(KEYS)
local prefix, input, name, steps = '{PREFIX}', '{INPUT}', ARGV[1], {_STEPS}
local function number(field) return tonumber(redis.call('HGET', ledger, field)) or 0 end
local function count(share, bytes)
    for _, field in ipairs({{share, 'total'}}) do
        if redis.call('HINCRBY', ledger, field, bytes) == 0 then
            redis.call('HDEL', ledger, field)
        end
    end
end
local function forget(name)
    local place = redis.call('HGET', ledger, name)
    if place then
        redis.call('ZREM', order, place .. name)
        redis.call('HDEL', ledger, name)
        count(place:sub(1, 16), -tonumber(place:sub(33, 48)))
    end
end
local function drop(name)
    local found = redis.call('DEL', prefix .. name, prefix .. name .. input)
    forget(name)
    return found
end
"""
_DELETE = _COMMON + "return drop(name)"
_PUT = f"""{_COMMON}
local share, response, given, live_shares = ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local size, ttl = tonumber(ARGV[6]), tonumber(ARGV[7])
local bytes_each, bytes_in_all = tonumber(ARGV[8]), tonumber(ARGV[9])
local clock = redis.call('TIME')
local now = clock[1] * 1000000 + clock[2]

local function enter(share, name, ttl, size)
    local place = share .. string.format('%016.0f%016.0f', now + ttl * 1000, size)
    redis.call('ZADD', order, 0, place .. name)
    redis.call('HSET', ledger, name, place)
    count(share, size)
    local ends = math.max(number('ends'), math.floor(now / 1000) + ttl + 1000)
    redis.call('HSET', ledger, 'ends', ends)
    redis.call('PEXPIREAT', order, ends)
    redis.call('PEXPIREAT', ledger, ends)
end
local function first(from, to)
    return redis.call('ZRANGEBYLEX', order, from, to, 'LIMIT', 0, 1)[1]
end
local function oldest(share) return first('[' .. share, '(' .. share .. '~') end
local function cost(key)
    local size, step = redis.call('STRLEN', key) + {STRING_HEADER_BYTES}, 16
    while step * 8 <= size do step = step * 2 end
    return math.ceil(size / step) * step + {ENTRY_OVERHEAD_BYTES}
end

-- Migrate from version 1: measure each entry, and put it in a share that belongs to no API key.
for _, key in ipairs(redis.call('ZRANGE', index_1, 0, steps - 1)) do
    redis.call('ZREM', index_1, key)
    redis.call('DEL', gaps_1)
    local old, left = key:sub(#prefix + 1, #prefix + 64), redis.call('PTTL', key)
    if left ~= -2 then
        local bytes = cost(prefix .. old) + cost(prefix .. old .. input)
        forget(old)
        enter('version-1-------', old, left < 0 and ttl or left, bytes)
    end
end
if redis.call('EXISTS', index_1) == 1 then return {_UNFINISHED} end

-- The shares add up to the total, so the total is exceeded only after a migration or a change of
-- keys or budget. Evict an expired entry first, and otherwise the oldest in an overfull share.
local function surplus()
    local chosen
    local member = first('-', '+')
    while member do
        local other, expires = member:sub(1, 16), member:sub(17, 32)
        if tonumber(expires) <= now then return member end
        local room = live_shares:find(other, 1, true) and bytes_each or 0
        if number(other) > room and not (chosen and chosen:sub(17, 32) <= expires) then
            chosen = member
        end
        member = first('(' .. other .. '~', '+')
    end
    return chosen
end

-- Dropping comes first, since a Redis that is out of memory refuses a script that begins by adding.
forget(name)
for _ = 1, steps do
    local member = oldest(share)
    local expired = member and tonumber(member:sub(17, 32)) <= now
    if not expired and number(share) + size <= bytes_each then
        if number('total') + size <= bytes_in_all then
            redis.call('SET', prefix .. name, response, 'PX', ttl)
            redis.call('SET', prefix .. name .. input, given, 'PX', ttl)
            enter(share, name, ttl, size)
            return 1
        end
        member = surplus()
    end
    if not member then return 0 end
    redis.call('ZREM', order, member)
    drop(member:sub(49))
end
return {_UNFINISHED}
"""


class RedisStorage:
    def __init__(self, url: str, shares: Shares) -> None:
        self._client = redis_client(url)
        self._shares = shares
        self._live_shares = " ".join(shares.names)
        self._failing = False

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(await self._run(self._client.mget(keys)))

    async def put(self, share: str, key: str, response: bytes, given: bytes) -> bool:
        shares = self._shares
        size, ttl = cost(response) + cost(given), max(1, round(shares.seconds * 1000))
        arguments = share, response, given, self._live_shares, size, ttl
        bounds = shares.bytes_each, shares.bytes_in_all
        while (stored := await self._eval(_PUT, key, *arguments, *bounds)) == _UNFINISHED:
            pass
        return bool(stored)

    async def delete(self, key: str) -> bool:
        return bool(await self._eval(_DELETE, key))

    async def _eval(self, script: str, key: str, *arguments: str | bytes | int) -> Any:
        inputs = *_INDEX_KEYS, key.removeprefix(PREFIX), *arguments
        return await self._run(self._client.eval(script, len(_INDEX_KEYS), *inputs))

    async def _run(self, command: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(_REDIS_SECONDS):
                result = await command
        except Exception as error:
            if not self._failing:
                cause = str(error).partition(", with args")[0][:200] or "no answer"
                log.warning("Redis failed (%s). Responses aren't stored.", cause)
            self._failing = True
            raise Unavailable("The store of responses can't be reached.") from None
        self._failing = False
        return result
