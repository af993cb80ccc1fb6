"""Validates documents in a child process, since a schema's `pattern` may never finish."""

from contextlib import closing
from functools import cache

from endstop.contract.errors import Unsatisfied
from endstop.grammar_cache.processes.pool import Crashed, ForkServer, Pool
from endstop.grammar_cache.validate.checking import Violation, find_violation

SECONDS = 30.0
_CHARACTERS_PER_SECOND = 20_000


class Checker:
    """Checks documents against one schema. A checker belongs to one event loop."""

    def __init__(self, schema: str) -> None:
        self._schema, self._pool = schema, Pool(_fork_server(), 1, niceness=0)

    async def violation(self, document: str) -> Violation | None:
        seconds = SECONDS + len(document) / _CHARACTERS_PER_SECOND
        try:
            return await self._pool.run(seconds, _check, self._schema, document)
        except (TimeoutError, Crashed):
            message = "The document couldn't be checked. Look for a `pattern` that backtracks."
            raise Unsatisfied(message, code="check_failed") from None

    def close(self) -> None:
        self._pool.close()


async def validate(schema: str, document: str) -> None:
    """Raises `Unsatisfied` with the cause, if a merged document is invalid."""
    with closing(Checker(schema)) as checker:
        found = await checker.violation(document)
    if found:
        raise Unsatisfied(
            f"The merged document doesn't satisfy the schema's `{found.keyword}` at "
            f"{found.pointer or 'the root'}: {found.message}",
            code="schema_unsatisfied",
        )


@cache
def _fork_server() -> ForkServer:
    """The first check starts the fork server, which ends with the program."""
    return ForkServer(_no_state)


def _no_state() -> None:
    """The fork server imports this module to find this function, so no child has to."""


def _check(_: None, schema: str, document: str) -> Violation | None:
    return find_violation(schema, document)
