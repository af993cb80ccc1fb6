"""What a job does with each row: the requests that it makes, and the line that it writes."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Protocol

from endstop.batch.answers import Answer, Send
from endstop.batch.asking import Extracted
from endstop.batch.inputs.rows import InputRow
from endstop.batch.prompts import Cells
from endstop.contract.errors import EndstopError

Line = dict[str, Any]
Outcome = Extracted | Answer | EndstopError
"""An `EndstopError` says why no request was sent for the row."""
Asker = Callable[[Cells, Send], Awaitable[Outcome]]
"""Makes a row's requests. Ray must be able to pickle it."""


class Operation(Protocol):
    @property
    def columns(self) -> Sequence[str]:
        """The columns that every row must have."""

    @property
    def ask(self) -> Asker: ...

    def line(self, row: InputRow, outcome: Outcome) -> Line: ...

    def row_of(self, line: Line) -> int: ...

    def error_in(self, line: Line) -> str | None:
        """Returns the error's message, if the line's row failed."""

    def revised(self, line: Line) -> Line:
        """Applies this run's settings to a line that an earlier run wrote."""
