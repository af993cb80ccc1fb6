"""Reads the objects of JSON Lines or of a JSON array, one at a time."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Self

from endstop.batch import exact_numbers
from endstop.batch.inputs.rows import InputRow, lacking, missing_columns
from endstop.batch.inputs.text_files import LONGEST_TEXT, UNDECODED, TextFile, too_long
from endstop.contract.errors import BadRequest
from endstop.gateway.protocol.surrogates import LoneSurrogateError, replace_surrogates

_SEARCHED_ROWS = 10_000
_BLOCK = 2**16
_MOST_CONTAINERS = 2**21
"""Parsing makes an empty list's two bytes into sixty."""
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_ARRAY_START = re.compile(r"\s*\[\s*(\{|\]\s*$)")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(parse_float=exact_numbers.number, parse_constant=lambda _: None)
_SKIPPER = json.JSONDecoder(parse_float=len, parse_int=len, strict=False)
"""Finds where a value ends, even if the value's own row is going to fail."""


@dataclass(frozen=True)
class JsonRows:
    text: TextFile
    is_array: bool

    @classmethod
    def of(cls, text: TextFile) -> Self:
        with text.open() as file:
            return cls(text, is_array=bool(_ARRAY_START.match(file.read(_BLOCK))))

    def check(self, columns: Sequence[str]) -> None:
        """Refuses the file if no row has a wanted key. Otherwise rows that lack it fail alone."""
        seen, first_fault = dict[str, None](), None
        for row in islice(self.rows((), ()), _SEARCHED_ROWS):
            seen |= dict.fromkeys(row.cells)
            first_fault = first_fault or row.fault
            if all(name in seen for name in columns):
                return
        if seen:
            raise missing_columns(columns, list(seen))
        if first_fault:
            raise BadRequest(f"The file must be JSON Lines or an array of objects. {first_fault}")

    def rows(self, columns: Sequence[str], required: Sequence[str]) -> Iterator[InputRow]:
        unit = "Item" if self.is_array else "Line"
        sources = enumerate(self._items() if self.is_array else self.text.lines(), 1)
        for number, (place, source) in enumerate(each for each in sources if each[1].strip()):
            cells, fault = {}, None
            try:
                cells = _object(source)
            except BadRequest as error:
                fault = error.message
            if not fault and self.text.fault_in([source]):
                fault = self.text.fault_in(exact_numbers.dumps(cells.get(name)) for name in columns)
            fault = fault or lacking(required, cells)
            yield InputRow(number, cells, fault and f"{unit} {place}: {fault}")

    def _items(self) -> Iterator[str]:
        """Yields the text of each item of the array, so that an item is read just as a line is."""
        with self.text.open() as file:
            text = file.read(_BLOCK)
            at = text.index("[") + 1
            for number in count(1):
                while isinstance(found := _next_item(text, at), str):
                    if len(text) - at > LONGEST_TEXT:
                        raise too_long(f"Item {number} is not valid JSON, or")
                    if not (more := file.read(max(_BLOCK, len(text) - at))):
                        raise BadRequest(f"Item {number} is not valid JSON: {found}.")
                    text, at = text[at:] + more, 0
                item, at = found
                yield item
                if text[at - 1] == "]":
                    if (text[at:] + file.read(_BLOCK)).strip():
                        raise BadRequest("The file goes on after the end of its array.")
                    return


def _next_item(text: str, at: int) -> tuple[str, int] | str:
    """Returns an item and the place after its comma or bracket, or else what is wrong so far."""
    start = end = _after_space(text, at)
    if text[start : start + 1] != "]":
        try:
            _, end = _SKIPPER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            return error.msg.removesuffix(" at").removesuffix(" starting")
    after = _after_space(text, end)
    return (
        (text[start:end], after + 1)
        if text[after : after + 1] in (",", "]")
        else "Expecting ',' or ']' after it"
    )


def _after_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _object(source: str) -> dict[str, Any]:
    if len(source) > _MOST_CONTAINERS and source.count("[") + source.count("{") > _MOST_CONTAINERS:
        raise BadRequest(f"The row has over {_MOST_CONTAINERS:,} lists and objects.")
    try:
        value = _DECODER.decode(source.removeprefix("\ufeff"))
        if _SURROGATE_ESCAPE.search(source) and not UNDECODED.search(source):
            value = replace_surrogates(value, "row")
    except LoneSurrogateError as error:
        raise BadRequest(f"The row has half a character at {error.path[1:200]}.") from None
    except RecursionError:
        raise BadRequest("The row is nested too deeply.") from None
    except ValueError as error:
        raise BadRequest(f"The row is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise BadRequest("The row isn't an object.")
    return value
