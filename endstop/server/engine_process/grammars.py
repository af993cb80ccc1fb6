"""The gateway's view of the grammar cache, which is in the engine's process.

Guides need the loaded grammar and the gateway needs only its plan. With one cache beside the
engine, a grammar is compiled once and loaded once.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from endstop.contract.constraint import Constraint, JsonSchema, Plan
from endstop.contract.errors import Unavailable
from endstop.contract.request import MatchPrefix
from endstop.grammar_cache.cache import Prepared
from endstop.grammar_cache.schema.enums import Members
from endstop.grammar_cache.validate.checking import CharSpans, Violation
from endstop.server.engine_process.client import EngineProcess


class RemoteGrammars:
    def __init__(self, engine: EngineProcess) -> None:
        self._call = engine.call

    async def prepare(self, constraint: Constraint) -> Prepared:
        prepared: Prepared = await self._call("grammars.prepare", constraint)
        return prepared

    async def check(self, schema: JsonSchema, text: str) -> Violation | None:
        found: Violation | None = await self._call("grammars.check", schema, text)
        return found

    async def find_quotes(
        self, schema: JsonSchema, text: str, source: str
    ) -> Violation | CharSpans:
        arguments = schema, text, source
        found: Violation | CharSpans = await self._call("grammars.find_quotes", *arguments)
        return found

    async def find_enums(
        self, schema: JsonSchema, text: str, narrow: bool, most: int
    ) -> dict[str, Members]:
        found: dict[str, Members] = await self._call(
            "grammars.find_enums", schema, text, narrow, most
        )
        return found

    async def explain(
        self,
        constraint: Constraint,
        examples: Sequence[str] | None = None,
        source: str | None = None,
    ) -> dict[str, Any]:
        report: dict[str, Any] = await self._call("grammars.explain", constraint, examples, source)
        return report

    async def find_begun(
        self, plan: Plan, source: str, message: str, starts: Sequence[int], required: bool
    ) -> MatchPrefix | None:
        arguments = plan, source, message, starts, required
        prefix: MatchPrefix | None = await self._call("grammars.find_begun", *arguments)
        return prefix

    async def warm_up(self) -> None:
        await self._call("warm_up")

    async def aclose(self) -> None:
        with suppress(Unavailable):
            await self._call("grammars.aclose")
