"""Gets a constraint's grammar from memory, from Redis, or by a compile in a child process."""

import asyncio
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from endstop.contract.constraint import Constraint, JsonSchema, Plan
from endstop.contract.errors import BadRequest, Unsatisfied
from endstop.contract.request import MatchPrefix
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.compile.compiler import Compiler
from endstop.grammar_cache.compile.limits import check_size, noun
from endstop.grammar_cache.decode.guides import Grammar
from endstop.grammar_cache.options import CacheOptions
from endstop.grammar_cache.processes import jobs
from endstop.grammar_cache.processes.forkserver import CHILD_STACK_BYTES, MAX_CHILD_BYTES
from endstop.grammar_cache.processes.pool import Crashed, ForkServer, Pool
from endstop.grammar_cache.quotes.binding import BoundGrammar, QuotingGrammar
from endstop.grammar_cache.schema.enums import Members
from endstop.grammar_cache.store.keys import constraint_key
from endstop.grammar_cache.store.memory import MemoryTier
from endstop.grammar_cache.validate.checking import CharSpans, Violation

__all__ = ["CacheOptions", "GrammarCache", "LoadedGrammar", "Prepared", "Violation"]

Source = Literal["memory", "redis", "compiled"]
Wanted = Constraint | Plan
"""A gateway asks for any plan of a constraint. A worker asks for the plan the gateway chose."""
LoadedGrammar = Grammar | BoundGrammar
T = TypeVar("T")

COMPILE_NICENESS = 5
"""Compiles yield to the engine, but still get a quarter of a busy core."""
MAX_CONCURRENT_CHECKS = 4
ENTRY_OVERHEAD_BYTES = 1024
LONG_SOURCE = 100_000
CHARACTERS_PER_SECOND = 30_000
"""A check has time to read its source at this rate, a tenth of its speed on a text of numbers."""


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    source: Source
    compile_seconds: float | None = None
    """Set only for the caller that began the compile, so that a shared compile is counted once."""


@dataclass(frozen=True)
class _Entry:
    plan: Plan
    grammar: Grammar
    source: Source


@dataclass
class _Flight:
    """A fetch in progress, shared by all who want the same grammar (single flight)."""

    task: asyncio.Task[_Entry]
    waiters: int = 0


class GrammarCache:
    """The constructor starts a fork server in the background. Use a cache from one event loop."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        options: CacheOptions = CacheOptions(),  # noqa: B008 (frozen)
        make_compiler: Callable[[Vocabulary], Compiler] = Compiler,
    ) -> None:
        self._vocabulary = vocabulary
        self._options = options
        self._memory: MemoryTier[_Entry] = MemoryTier(
            options.grammar_cache_bytes, lambda entry: entry.grammar.size_bytes
        )
        self._redis = None
        if options.redis is not None:
            # The client takes a quarter of a second to import, and most servers don't need it.
            from endstop.grammar_cache.store.redis import RedisTier

            self._redis = RedisTier(options.redis, options)
        self._flights: dict[Wanted, _Flight] = {}
        make_state = functools.partial(jobs.warm_compiler, make_compiler, vocabulary)
        self._fork_server = ForkServer(make_state)
        self._compiles = Pool(self._fork_server, options.max_concurrent_compiles, COMPILE_NICENESS)
        # Checks have their own pool at normal priority, since finished replies wait on them.
        self._checks = Pool(self._fork_server, MAX_CONCURRENT_CHECKS, niceness=0)
        self._compiler = make_compiler(vocabulary)
        self._loaders = ThreadPoolExecutor(2, thread_name_prefix="grammar-load")
        # Long sources queue for one thread, so they never delay a grammar or a short source.
        self._indexer = ThreadPoolExecutor(1, thread_name_prefix="source-index")

    async def prepare(self, constraint: Constraint) -> Prepared:
        """Load the constraint's grammar into memory, or raise `BadRequest` with the cause."""
        if entry := self._memory.get(constraint):
            return Prepared(entry.plan, "memory")
        check_size(constraint, self._options.max_schema_bytes)
        first, started = constraint not in self._flights, time.monotonic()
        entry = await self._fetch_once(constraint)
        timed = first and entry.source == "compiled"
        return Prepared(entry.plan, entry.source, time.monotonic() - started if timed else None)

    async def load(self, plan: Plan, source: str = "") -> LoadedGrammar:
        entry = None
        with contextlib.suppress(BadRequest):
            entry = self._memory.get(plan.constraint)
        if not (entry and entry.plan.key == plan.key):
            entry = self._memory.get(plan) or await self._fetch_once(plan)
        if isinstance(grammar := entry.grammar, QuotingGrammar):
            threads = self._indexer if len(source) > LONG_SOURCE else self._loaders
            return await self._in_loader(lambda: grammar.bind(source), threads)
        return grammar

    async def check(self, schema: JsonSchema, text: str) -> Violation | None:
        """Validate a document against its schema. `find_quotes` checks its quotes."""
        return await self._run_check(0, jobs.check, schema.text, text)

    async def find_quotes(
        self, schema: JsonSchema, text: str, source: str
    ) -> Violation | CharSpans:
        """Find where in `source` each quote is from. The document must have passed `check`."""
        reading = len(source) / CHARACTERS_PER_SECOND
        return await self._run_check(reading, jobs.find_quotes, schema.text, text, source)

    async def find_enums(
        self, schema: JsonSchema, text: str, narrow: bool, most: int
    ) -> dict[str, Members]:
        """Find the members allowed for each value that is an enum of at most `most` members."""
        # This repeats a part of the schema's compile, and so gets the time for one.
        walking = self._options.compile_timeout
        return await self._run_check(walking, jobs.find_enums, schema.text, text, narrow, most)

    async def explain(
        self,
        constraint: Constraint,
        examples: Sequence[str] | None = None,
        source: str | None = None,
    ) -> dict[str, Any]:
        plan = (await self.prepare(constraint)).plan
        return await self._run_compile(constraint, jobs.explain, plan, examples, source)

    async def find_begun(
        self, plan: Plan, source: str, message: str, starts: Sequence[int], required: bool
    ) -> MatchPrefix | None:
        """Find the suffix of a continued message that already begins a match."""
        arguments = plan, source, message, starts, required
        return await self._run_compile(plan.constraint, jobs.find_begun, *arguments)

    async def warm_up(self) -> None:
        """Connect and index the vocabulary now, so that the first constrained request is quick."""
        if self._redis:
            self._redis.connect()
        indexed = self._in_loader(lambda: self._compiler.tokens.trie)
        compiled = await self._compile(jobs.WARM_UP)
        await indexed
        await self._load(*compiled)
        await self.check(JsonSchema("{}"), "{}")

    async def aclose(self) -> None:
        tasks = [flight.task for flight in self._flights.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._compiles.close()
        self._checks.close()
        self._fork_server.close()
        for threads in (self._loaders, self._indexer):
            threads.shutdown(wait=False, cancel_futures=True)
        if self._redis:
            await self._redis.aclose()

    async def _fetch_once(self, wanted: Wanted) -> _Entry:
        """Callers share one fetch, which is cancelled only when the last of them has left."""
        flight = self._flights.get(wanted)
        if flight is None:
            flight = self._flights[wanted] = _Flight(asyncio.create_task(self._fetch(wanted)))
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                del self._flights[wanted]
                flight.task.cancel()

    async def _fetch(self, wanted: Wanted) -> _Entry:
        constraint = _constraint_of(wanted)
        key = constraint_key(constraint, self._vocabulary)
        size = ENTRY_OVERHEAD_BYTES + sys.getsizeof(repr(constraint))
        try:
            entry = await self._from_redis(key, wanted) or await self._from_compiler(key, wanted)
        except BadRequest as error:
            self._memory.refuse(wanted, error, size)
            raise
        self._memory.put(wanted, entry, size + sys.getsizeof(entry.plan.source))
        return entry

    async def _from_redis(self, key: str, wanted: Wanted) -> _Entry | None:
        constraint = _constraint_of(wanted)
        if not self._redis or not (stored := await self._redis.get(key, constraint)):
            return None
        plan, compiled = stored
        if wanted not in (constraint, plan):
            return None
        try:
            if compiled is None:
                _, compiled = await self._compile(plan)
            return _Entry(plan, await self._load(plan, compiled), "redis")
        except Exception:
            # An entry that can't be loaded is a miss, and each backend raises its own errors.
            return None

    async def _from_compiler(self, key: str, wanted: Wanted) -> _Entry:
        plan, compiled = await self._compile(wanted)
        grammar = await self._load(plan, compiled)
        if self._redis:
            self._redis.put(key, plan, compiled)
        return _Entry(plan, grammar, "compiled")

    async def _compile(self, wanted: Wanted) -> tuple[Plan, bytes]:
        depth = self._options.max_schema_depth
        return await self._run_compile(_constraint_of(wanted), jobs.compile_first, wanted, depth)

    async def _run_compile(self, about: Constraint, job: Callable[..., T], *arguments: object) -> T:
        seconds = self._options.compile_timeout
        try:
            return await self._compiles.run(seconds, job, *arguments)
        except TimeoutError:
            raise BadRequest(
                f"The {noun(about)} is too slow to compile: it took over {seconds:g} s "
                "(--compile-timeout). Large repeat counts and combinations of `oneOf`, `not` and "
                "`if` cost the most.",
                code="compile_timeout",
            ) from None
        except Crashed:
            raise BadRequest(
                f"The {noun(about)} can't be compiled: the compiler crashed. It has "
                f"{MAX_CHILD_BYTES >> 30} GiB of memory, and the stack for a chain of about "
                "1,000 `$ref`s or rules.",
                code="compile_failed",
            ) from None

    async def _run_check(
        self, extra_seconds: float, job: Callable[..., T], *arguments: object
    ) -> T:
        seconds = self._options.check_timeout
        try:
            return await self._checks.run(seconds + extra_seconds, job, *arguments)
        except TimeoutError:
            cause = (
                f"it took over {seconds:g} s (--check-timeout). Look for a `pattern` that "
                "backtracks, or a deep nest of `oneOf` or `anyOf`"
            )
        except Crashed:
            cause = "the validator failed on this schema"
        raise Unsatisfied(f"The reply couldn't be checked: {cause}.", code="check_failed")

    async def _load(self, plan: Plan, compiled: bytes) -> Grammar:
        return await self._in_loader(lambda: self._compiler.load(plan, compiled))

    def _in_loader(
        self, work: Callable[[], T], threads: Executor | None = None
    ) -> asyncio.Future[T]:
        """llguidance loads recursively, so a loader thread needs at least a child's stack."""
        usual = threading.stack_size(4 * CHILD_STACK_BYTES)
        try:
            return asyncio.get_running_loop().run_in_executor(threads or self._loaders, work)
        finally:
            threading.stack_size(usual)


def _constraint_of(wanted: Wanted) -> Constraint:
    return wanted.constraint if isinstance(wanted, Plan) else wanted
