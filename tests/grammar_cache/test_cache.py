import asyncio
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from endstop.contract.constraint import Constraint, GrammarText, JsonSchema, Literals, Regex
from endstop.contract.errors import BadRequest, Unavailable, Unsatisfied
from endstop.grammar_cache.cache import CacheOptions, GrammarCache
from tests.grammar_cache.scripted import BYTES, ScriptedCompiler, scripted, step_of
from tests.processes import running, until, wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Caches:
    """Makes caches, and reads the log of their scripted compiles."""

    def __init__(self, compiler, stack):
        self.compiler, self.stack = compiler, stack
        (self.log,) = compiler.args
        self.log.write_text("")

    def new(self, **options):
        cache = GrammarCache(BYTES, CacheOptions(**options), self.compiler)
        self.stack.push_async_callback(cache.aclose)
        return cache

    def steps(self):
        return self.log.read_text().split()[::2]

    def pids(self):
        return [int(pid) for pid in self.log.read_text().split()[1::2]]


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    return functools.partial(ScriptedCompiler, tmp_path_factory.mktemp("log") / "compiles")


@pytest.fixture
async def separate_caches(compiler):
    """Each starts its own fork server."""
    async with contextlib.AsyncExitStack() as stack:
        yield Caches(compiler, stack)


@pytest.fixture
def caches(shared_fork_server, separate_caches):
    return separate_caches


def schema(value):
    return Constraint(JsonSchema(json.dumps(value)))


async def test_a_grammar_is_compiled_once_and_then_comes_from_memory(caches):
    cache, constraint = caches.new(), schema({"type": "array", "items": {"type": "integer"}})
    first, second = await cache.prepare(constraint), await cache.prepare(constraint)
    assert (first.source, second.source) == ("compiled", "memory")
    assert (first.compile_seconds > 0, second.compile_seconds) == (True, None)
    grammar = await cache.load(first.plan)
    assert grammar is await cache.load(second.plan)
    assert grammar.completeness()("[1, 2]")
    assert not grammar.completeness()("[1, 2")
    assert (await cache.explain(constraint))["backend"] == first.plan.backend


def chain(links, link):
    rules = {f"r{n}": link({"$ref": f"#/$defs/r{n + 1}"}) for n in range(links)}
    return schema({"$defs": rules | {f"r{links}": {"type": "integer"}}, "$ref": "#/$defs/r0"})


async def test_what_needs_a_deep_stack_is_loaded_or_refused_and_never_overflows_ours(caches):
    cache, usual = caches.new(), threading.stack_size(256 * 1024)
    try:
        for constraint in (
            schema({"multipleOf": 1e-300}),
            chain(250, lambda rest: rest),
            chain(500, lambda rest: {"type": ["array", "integer"], "items": rest}),
        ):
            grammar = await cache.load((await cache.prepare(constraint)).plan)
            assert grammar.completeness()("12")
            assert await cache.check(constraint.shape, "12") is None
    finally:
        threading.stack_size(usual)
    with pytest.raises(BadRequest, match="chain of"):
        await cache.prepare(chain(2000, lambda rest: rest))


async def test_a_worker_rebuilds_the_very_plan_that_the_gateway_chose(caches):
    plan = (await caches.new().prepare(scripted("refuse", "ok"))).plan
    worker = caches.new()
    assert (await worker.load(plan)).completeness()("ok")
    await worker.load(plan)
    assert caches.steps() == ["refuse", "ok", "ok"]


async def test_concurrent_callers_share_a_compile_that_outlives_the_first_of_them(caches):
    cache = caches.new()
    first, *others = [asyncio.create_task(cache.prepare(scripted("slow"))) for _ in range(8)]
    await until(caches.steps)
    first.cancel()
    shared = await asyncio.gather(*others)
    assert {(each.source, each.compile_seconds) for each in shared} == {("compiled", None)}
    assert caches.steps() == ["slow"]


@pytest.mark.parametrize("with_its_parent", [False, True])
@pytest.mark.slow
async def test_a_compile_that_is_killed_is_done_again(separate_caches, with_its_parent):
    caches = separate_caches
    compiling = asyncio.create_task(caches.new().prepare(scripted("slow")))
    await until(caches.steps)
    [pid] = caches.pids()
    os.kill(-os.getpgid(pid) if with_its_parent else pid, signal.SIGKILL)
    assert (await compiling).source == "compiled"
    assert caches.steps() == ["slow", "slow"]


@pytest.mark.slow
async def test_a_killed_compile_is_done_again_though_its_parent_dies_a_moment_later(
    separate_caches,
):
    caches = separate_caches
    compiling = asyncio.create_task(caches.new().prepare(scripted("slow")))
    await until(caches.steps)
    [pid] = caches.pids()
    parent = os.getpgid(pid)
    os.kill(parent, signal.SIGSTOP)
    os.kill(pid, signal.SIGKILL)
    # Meanwhile the parent is asked for another child, and can't answer.
    await asyncio.sleep(0.3)
    os.kill(parent, signal.SIGKILL)
    assert (await compiling).source == "compiled"
    assert caches.steps() == ["slow", "slow"]


async def test_a_hanging_compile_holds_up_no_other_and_dies_with_its_last_caller(caches):
    cache = caches.new(compile_timeout=600)
    hostile = asyncio.create_task(cache.prepare(scripted("hang")))
    await until(caches.steps)
    (pid,) = caches.pids()
    assert psutil.Process(pid).nice() > psutil.Process().nice()
    assert (await cache.prepare(scripted("ok"))).source == "compiled"
    assert await cache.check(schema({"type": "null"}).shape, "null") is None
    assert not hostile.done()
    hostile.cancel()
    await until(lambda: not running(pid))


async def test_a_compile_is_killed_at_its_limit_and_the_refusal_is_remembered(caches):
    cache = caches.new(compile_timeout=1)
    for _ in range(2):
        with pytest.raises(BadRequest, match=r"too slow to compile.* 1 s"):
            await cache.prepare(scripted("hang"))
    (pid,) = caches.pids()
    await until(lambda: not running(pid))
    assert (await cache.prepare(scripted("ok"))).source == "compiled"


async def test_a_compile_waits_for_a_slot_and_the_wait_is_outside_its_limit(caches):
    cache = caches.new(compile_timeout=1, max_concurrent_compiles=1)
    hanging, waiting = (asyncio.create_task(cache.prepare(scripted(s))) for s in ("hang", "ok"))
    await until(lambda: "ok" in caches.steps())
    assert hanging.done()
    assert (hanging.exception().code, (await waiting).source) == ("compile_timeout", "compiled")


async def test_a_plan_that_is_large_or_refused_gives_way_to_the_next(caches):
    cache = caches.new()
    for fault in ("large", "refuse"):
        assert step_of((await cache.prepare(scripted(fault, "ok"))).plan) == "ok"


async def test_the_failure_of_the_last_plan_is_named(caches):
    cache = caches.new()
    for fault, cause in [("large", "too large"), ("refuse", "to order"), ("crash", "crashed")]:
        with pytest.raises(BadRequest, match=cause):
            await cache.prepare(scripted(fault))


async def test_size_and_depth_are_limited_for_every_shape(caches):
    cache = caches.new(max_schema_bytes=2000, max_schema_depth=3)
    for shape, cause in [
        (Literals(("é" * 600, "ü" * 600)), "choice is too large"),
        (JsonSchema('{"items":{"items":{"items":{}}}}'), "schema is too deep"),
        (Regex("((((a))))"), "regex is too deep"),
        (GrammarText('root ::= (((("a"))))'), "grammar is too deep"),
    ]:
        with pytest.raises(BadRequest, match=cause):
            await cache.prepare(Constraint(shape))
    for shape in [
        JsonSchema(r'{"items":{"items":{"const":"\"{{{{[[[["}}}'),
        Regex(r"(((\([(])))"),
        GrammarText('# ((((\nroot ::= ((("((" [(])))'),
    ]:
        assert (await cache.prepare(Constraint(shape))).source == "compiled"


async def test_a_schema_at_the_depth_limit_is_compiled_and_checked(caches):
    cache, nested = caches.new(), {"type": "null"}
    for _ in range(127):
        nested = {"type": "array", "items": nested}
    plan = (await cache.prepare(schema(nested))).plan
    violation = await cache.check(plan.constraint.shape, "[" * 127 + "1" + "]" * 127)
    assert (violation.keyword, violation.pointer) == ("type", "/0" * 127)
    with pytest.raises(BadRequest, match="too deep"):
        await cache.prepare(Constraint(JsonSchema('{"items":' * 50_000 + "{}" + "}" * 50_000)))


async def test_a_grammar_that_was_dropped_for_room_is_compiled_again(caches):
    cache = caches.new(grammar_cache_bytes=1)
    constraints = [Constraint(Regex(pattern)) for pattern in "aaba"]
    sources = [(await cache.prepare(constraint)).source for constraint in constraints]
    assert sources == ["compiled", "memory", "compiled", "compiled"]


async def test_a_catastrophic_pattern_is_stopped_and_later_checks_work(caches):
    cache = caches.new(check_timeout=0.5)
    shape = schema({"type": "string", "pattern": "^(a|aa)+$"}).shape
    with pytest.raises(Unsatisfied, match="--check-timeout"):
        await cache.check(shape, json.dumps("a" * 100 + "b"))
    assert (await cache.check(shape, '"b"')).keyword == "pattern"


async def test_a_dead_fork_server_is_replaced_and_closing_ends_every_process(separate_caches):
    caches = separate_caches
    cache = caches.new()
    await cache.prepare(scripted("ok"))
    child = psutil.Process(caches.pids()[0])
    processes = [child.ppid(), child.pid]
    os.killpg(child.ppid(), signal.SIGKILL)
    await until(lambda: not any(map(running, processes)))

    assert (await cache.prepare(scripted("ok", "ok"))).source == "compiled"
    child = psutil.Process(caches.pids()[1])
    processes = [child.ppid(), child.pid]
    await cache.aclose()
    await until(lambda: not any(map(running, processes)))
    with pytest.raises(Unavailable):
        await cache.prepare(scripted("slow"))


SERVER = """
import asyncio, functools, sys
from endstop.grammar_cache.cache import CacheOptions, GrammarCache
from tests.grammar_cache.scripted import BYTES, ScriptedCompiler, scripted
compiler = functools.partial(ScriptedCompiler, sys.argv[1])
cache = GrammarCache(BYTES, CacheOptions(compile_timeout=60), compiler)
asyncio.run(cache.prepare(scripted("hang")))
"""


def test_no_process_outlives_a_server_that_is_killed_in_mid_compile(tmp_path):
    log = tmp_path / "compiles"
    with subprocess.Popen([sys.executable, "-c", SERVER, log]) as server:
        try:
            wait_until(log.exists)
            processes = psutil.Process(server.pid).children(recursive=True)
        finally:
            server.kill()
    assert len(processes) == 2
    wait_until(lambda: not any(running(process.pid) for process in processes))
