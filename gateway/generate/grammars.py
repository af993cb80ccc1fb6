"""What the pipeline asks of a grammar cache, which may be in another process."""

from collections.abc import Sequence
from typing import Any, Protocol

from endstop.contract.constraint import Constraint, JsonSchema, Plan
from endstop.contract.request import MatchPrefix
from endstop.grammar_cache.cache import Prepared
from endstop.grammar_cache.schema.enums import Members
from endstop.grammar_cache.validate.checking import CharSpans, Violation


class Grammars(Protocol):
    """`GrammarCache` describes each method."""

    async def prepare(self, constraint: Constraint) -> Prepared: ...

    async def check(self, schema: JsonSchema, text: str) -> Violation | None: ...

    async def find_quotes(
        self, schema: JsonSchema, text: str, source: str
    ) -> Violation | CharSpans: ...

    async def find_enums(
        self, schema: JsonSchema, text: str, narrow: bool, most: int
    ) -> dict[str, Members]: ...

    async def explain(
        self,
        constraint: Constraint,
        examples: Sequence[str] | None = None,
        source: str | None = None,
    ) -> dict[str, Any]: ...

    async def find_begun(
        self, plan: Plan, source: str, message: str, starts: Sequence[int], required: bool
    ) -> MatchPrefix | None: ...

    async def warm_up(self) -> None: ...

    async def aclose(self) -> None: ...
