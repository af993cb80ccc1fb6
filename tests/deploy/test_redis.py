"""The Redis that the chart and Compose ship, as a real server with their arguments."""

import asyncio
import random
import shutil

import pytest

from endstop.config.settings import ServeSettings
from endstop.gateway.options import GatewayOptions
from endstop.gateway.responses import redis_storage, store
from endstop.grammar_cache.options import CacheOptions
from endstop.grammar_cache.store.redis import RedisTier
from tests.deploy.kuberay import quantity
from tests.deploy.tools import compose, only, rendered
from tests.redis_server import redis_server

pytestmark = pytest.mark.slow

MIB = 2**20
STORING = "settings.store_responses=true"
NAME = "a-endstop-redis"


def pod_of(objects):
    return only("StatefulSet", objects, NAME)["spec"]["template"]["spec"]


def option(words, name):
    return words[words.index(name) + 1]


def max_memory(*values):
    [container] = pod_of(rendered("cpu", *values))["containers"]
    mebibytes = int(option(container["args"], "--maxmemory").removesuffix("mb"))
    assert quantity(container["resources"]["limits"]["memory"]) == 2 * mebibytes * MIB
    return mebibytes * MIB


def test_the_chart_and_compose_run_one_command_whose_folder_is_a_lasting_volume():
    objects, service = rendered("cpu", STORING), compose()["redis"]
    pod = pod_of(objects)
    [container], [volume], [mount] = pod["containers"], pod["volumes"], service["volumes"]
    assert container["args"] == service["command"]
    folder = option(service["command"], "--dir")
    assert container["volumeMounts"] == [{"name": volume["name"], "mountPath": folder}]
    claim = only("PersistentVolumeClaim", objects, volume["persistentVolumeClaim"]["claimName"])
    assert quantity(claim["spec"]["resources"]["requests"]["storage"]) > 4 * max_memory(STORING)
    assert (mount["type"], mount["source"], mount["target"]) == ("volume", "redis", folder)


@pytest.mark.parametrize(
    ("values", "saves"),
    [
        ((), False),
        (("settings.store_responses=false",), False),
        (("settings.store-responses=on", "mode=server"), True),
        (("env[0].name=ENDSTOP_STORE_RESPONSES", "env[0].value=yes"), True),
        (("env[0].name=ENDSTOP_STORE_RESPONSES", "env[0].valueFrom.secretKeyRef.key=a"), True),
    ],
)
def test_storage_is_needed_only_where_responses_are_stored(values, saves):
    objects = rendered("cpu", *values)
    assert any(each["kind"] == "PersistentVolumeClaim" for each in objects) == saves
    assert ("--appendonly" in pod_of(objects)["containers"][0]["args"]) == saves


@pytest.mark.parametrize("size", [None, "3000000000", "3g", "3G", "1.5GiB", "700 mb", "90000K"])
def test_the_memory_follows_the_budgets_as_the_server_reads_them(size):
    given = {"stored_response_bytes": size, "redis_max_bytes": size} if size else {}
    settings = ServeSettings.read(**given)
    budgets = settings.stored_response_bytes + settings.redis_max_bytes
    values = [f"settings.{name}={value}" for name, value in given.items()]
    assert 64 * MIB <= max_memory(STORING, *values) - 1.5 * budgets < 65 * MIB


@pytest.mark.parametrize(
    ("value", "cause"),
    [("redis.resources.limits.memory=512Mi", "1664Mi"), ("settings.redis_max_bytes=much", "1GiB")],
)
def test_a_redis_that_could_not_hold_its_budgets_is_refused(value, cause):
    with pytest.raises(AssertionError, match=f"{value.partition('=')[0].split('.')[-1]}.*{cause}"):
        rendered("cpu", STORING, value)


def test_full_budgets_push_out_no_response_and_a_killed_redis_forgets_none(tmp_path, monkeypatch):
    monkeypatch.setattr(redis_storage, "_REDIS_SECONDS", 60)  # The disk may be slow.
    _, *arguments = pod_of(rendered("cpu", STORING))["containers"][0]["args"]
    arguments[arguments.index("--dir") + 1] = tmp_path
    # Redis's allocator rounds this size up by a quarter, which is its worst.
    size = 2**19
    words = random.Random(0).randbytes(size // 2).hex()
    count = GatewayOptions.stored_response_bytes // (size * 5 // 4 + 1100)
    responses = [{"id": f"resp_{number}", "output": [words]} for number in range(count)]

    async def check(redis):
        kept = store.ResponseStore(GatewayOptions(("any",), 1, redis=redis.url))
        grammars = RedisTier(redis.url, CacheOptions())
        for response in responses[:-1]:
            assert await kept.put(b"key", response, [response["id"]])
        for number in range(count + 250):
            await grammars.put_entry(f"{number:064}", words.encode())
        assert await kept.put(b"key", responses[-1], [responses[-1]["id"]])
        assert redis.client.info()["used_memory"] > 550 * MIB
        redis.stop()
        redis.start()
        for response in responses:
            assert await kept.conversation(b"key", response["id"]) == [response["id"], words]
        lives = [redis.client.ttl(key) for key in redis.client.keys(f"{store.PREFIX}*")]
        assert 80_000 < min(lives) <= max(lives) <= GatewayOptions.stored_response_ttl

    with redis_server(*arguments) as redis:
        asyncio.run(check(redis))
        redis.stop()
        shutil.rmtree(tmp_path)
