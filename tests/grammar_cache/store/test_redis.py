import asyncio
import contextlib
import signal
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from endstop.contract.constraint import Constraint, JsonSchema, Plan, Regex
from endstop.contract.errors import StartupError
from endstop.grammar_cache.cache import CacheOptions, GrammarCache
from endstop.grammar_cache.store import keys
from endstop.grammar_cache.store import redis as redis_tier
from endstop.grammar_cache.store.redis import (
    INDEX,
    PREFIX,
    RedisTier,
    decode_entry,
    encode_entry,
)
from tests.grammar_cache.scripted import BYTES
from tests.processes import until
from tests.redis_server import PASSWORD, redis_server

pytestmark = pytest.mark.anyio

CONSTRAINT = Constraint(JsonSchema('{"type":"array","items":{"enum":["é",1]}}'), backend="xgrammar")
KEY = keys.constraint_key(CONSTRAINT, BYTES)
PLAN = Plan("key", CONSTRAINT, "xgrammar", 'root ::= "é"\n', ("not",))


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def redis(monkeypatch, shared_fork_server):
    # On a busy machine a healthy Redis may miss the real deadline.
    monkeypatch.setattr(redis_tier, "READ_SECONDS", 1.0)
    with redis_server() as server:
        yield server


async def source_in_new_cache(redis, constraint=CONSTRAINT, vocabulary=BYTES, **options):
    cache = GrammarCache(vocabulary, CacheOptions(redis=redis.url, **options))
    async with contextlib.aclosing(cache):
        prepared = await cache.prepare(constraint)
        grammar = await cache.load(prepared.plan)
    assert grammar.completeness()('["é", 1]')
    assert not grammar.completeness()('["é", 1')
    return prepared.source


@given(st.none() | st.binary(), st.data())
def test_an_entry_is_read_back_only_if_whole_and_under_its_own_key(compiled, data):
    entry = encode_entry(KEY, PLAN, compiled)
    assert decode_entry(KEY, CONSTRAINT, entry) == (PLAN, compiled)
    at = data.draw(st.integers(0, len(entry) - 1))
    flipped = entry[:at] + bytes([entry[at] ^ data.draw(st.integers(1, 255))]) + entry[at + 1 :]
    for key, damaged in [(KEY, entry[:at]), (KEY, flipped), (KEY, entry + b"x"), ("other", entry)]:
        assert decode_entry(key, CONSTRAINT, damaged) is None


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance", "outlines"])
async def test_a_second_cache_gets_the_grammar_from_redis(redis, backend):
    constraint = replace(CONSTRAINT, backend=backend)
    sources = [await source_in_new_cache(redis, constraint) for _ in range(2)]
    assert sources == ["compiled", "redis"]


async def test_a_bad_entry_is_a_miss_and_is_replaced(redis):
    await source_in_new_cache(redis)
    good = redis.client.get(PREFIX + KEY)
    plan, _ = decode_entry(KEY, CONSTRAINT, good)
    for bad in (good[:-10], encode_entry(KEY, plan, b"the backend can't read this")):
        redis.client.set(PREFIX + KEY, bad)
        assert await source_in_new_cache(redis) == "compiled"
        assert decode_entry(KEY, CONSTRAINT, redis.client.get(PREFIX + KEY))[0] == plan
    redis.client.delete(PREFIX + KEY)
    redis.client.lpush(PREFIX + KEY, "another type")
    assert await source_in_new_cache(redis) == "compiled"
    assert await source_in_new_cache(redis) == "redis"


async def test_an_entry_of_another_vocabulary_or_library_version_is_a_miss(redis, monkeypatch):
    await source_in_new_cache(redis)
    permuted = replace(BYTES, tokens=(*BYTES.tokens[255::-1], BYTES.tokens[256]))
    redis.client.copy(PREFIX + KEY, PREFIX + keys.constraint_key(CONSTRAINT, permuted))
    assert await source_in_new_cache(redis, vocabulary=permuted) == "compiled"

    monkeypatch.setattr(keys, "library_versions", lambda: ("9", "9", "9"))
    redis.client.copy(PREFIX + KEY, PREFIX + keys.constraint_key(CONSTRAINT, BYTES))
    assert await source_in_new_cache(redis) == "compiled"


async def test_only_the_plan_is_shared_when_the_compiled_form_is_too_large(redis):
    await source_in_new_cache(redis)
    bound = redis.client.strlen(PREFIX + KEY) - 1
    assert await source_in_new_cache(redis, redis_max_entry_bytes=bound) == "compiled"
    assert decode_entry(KEY, CONSTRAINT, redis.client.get(PREFIX + KEY))[1] is None
    assert await source_in_new_cache(redis, redis_max_entry_bytes=bound) == "redis"


async def store(redis, key, size, **options):
    async with contextlib.aclosing(RedisTier(redis.url, CacheOptions(**options))) as tier:
        tier.put(key, PLAN, bytes(size))


async def test_entries_expire_and_leave_nothing_behind(redis):
    await store(redis, "lasting", 10, redis_ttl=600)
    assert 0 < redis.client.ttl(PREFIX + "lasting") <= 600
    redis.client.flushall()
    await store(redis, "brief", 10, redis_ttl=0.2)
    await until(lambda: not redis.client.keys())


async def test_the_oldest_entries_go_to_keep_redis_within_its_bound(redis):
    redis.client.set("someone else's", "stays")
    for number in range(40):
        await store(redis, str(number % 25), number * 97 % 3000, redis_max_bytes=10_000)
        assert redis.client.exists(PREFIX + str(number % 25))
        held = sum(redis.client.strlen(key) + 300 for key in redis.entries())
        assert (5000 if number > 20 else 0) < held <= 10_000
    assert redis.client.zcard(INDEX) == len(redis.entries())
    assert redis.client.get("someone else's") == b"stays"


@pytest.mark.parametrize("size", [30, 450, 4100])
async def test_a_full_ring_takes_at_most_half_as_much_again_as_its_bound(redis, size):
    """The chart and Compose size Redis by this."""
    options = CacheOptions(redis_max_bytes=60_000)
    async with contextlib.aclosing(RedisTier(redis.url, options)) as tier:
        for number in range(120_000 // (size + 300)):
            await tier.put_entry(f"{number:064}-llguidance", bytes(size))
    keys = [INDEX, *redis.entries()]
    used = sum(redis.client.memory_usage(key, samples=0) for key in keys)
    # That leaves out each key's place in the table of expiry times.
    assert 45_000 < used + 48 * len(keys) < 90_000


async def test_a_redis_that_is_out_of_memory_takes_an_entry_in_place_of_the_oldest(redis):
    options = CacheOptions(redis_max_bytes=10_000)
    async with contextlib.aclosing(RedisTier(redis.url, options)) as tier:
        await tier.put_entry("old", bytes(6000))
        redis.client.config_set("maxmemory", 1)
        await tier.put_entry("new", bytes(6000))
    assert redis.entries() == [f"{PREFIX}new".encode()]


@pytest.mark.parametrize("fault", ["down", "hanging"])
async def test_requests_succeed_without_redis_and_sharing_resumes(
    redis, fault, caplog, monkeypatch
):
    monkeypatch.setattr(redis_tier, "BACKOFF_SECONDS", 0)
    cache = GrammarCache(BYTES, CacheOptions(redis=redis.url))
    async with contextlib.aclosing(cache):
        await cache.prepare(Constraint(Regex("before")))
        await until(redis.entries)
        redis.stop() if fault == "down" else redis.process.send_signal(signal.SIGSTOP)
        with monkeypatch.context() as outage:
            outage.setattr(redis_tier, "COMMAND_SECONDS", 0.05)
            for number in range(3):
                assert (await cache.prepare(Constraint(Regex(f"a{number}")))).source == "compiled"
            await until(lambda: "Redis failed" in caplog.text)
            # The last write must have given up, or it could fail after Redis is back.
            await asyncio.sleep(2 * redis_tier.COMMAND_SECONDS)

        redis.start() if fault == "down" else redis.process.send_signal(signal.SIGCONT)
        assert await source_in_new_cache(redis) == "compiled"
        assert (await cache.prepare(CONSTRAINT)).source == "redis"
    assert caplog.text.count("Redis failed") == 1
    assert PASSWORD not in caplog.text


async def test_a_read_gives_up_on_a_hanging_redis_and_the_next_does_not_ask(redis, monkeypatch):
    monkeypatch.setattr(redis_tier, "READ_SECONDS", 0.05)
    monkeypatch.setattr(redis_tier, "COMMAND_SECONDS", 600)
    monkeypatch.setattr(redis_tier, "BACKOFF_SECONDS", 600)
    async with contextlib.aclosing(RedisTier(redis.url, CacheOptions())) as tier:
        redis.process.send_signal(signal.SIGSTOP)
        assert [await tier.get(KEY, CONSTRAINT) for _ in range(5)] == [None] * 5
        redis.process.send_signal(signal.SIGCONT)
    assert redis.client.info("commandstats")["cmdstat_getrange"]["calls"] == 1


@pytest.mark.parametrize("url", ["http://:hunter2@h", "redis://:hunter2/x@h", "redis://h:hunter2"])
def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(StartupError, match="--redis must look like") as raised:
        RedisTier(url, CacheOptions(redis=url))
    assert "hunter2" not in raised.value.message + repr(CacheOptions(redis=url))


async def test_a_redis_without_eval_is_named_once_and_still_read(redis, caplog):
    caplog.set_level("INFO", "endstop")
    tier = RedisTier(redis.url, CacheOptions())
    await tier._store(KEY, PLAN, b"kept")
    await tier._client.execute_command("ACL", "SETUSER", "default", "-eval")
    for _ in range(3):
        tier.put("other", PLAN, b"")
        await asyncio.gather(*tier._commands)
        assert await tier.get(KEY, CONSTRAINT) == (PLAN, b"kept")
    await tier.aclose()
    assert ["allow EVAL" in each.message for each in caplog.records] == [True]
