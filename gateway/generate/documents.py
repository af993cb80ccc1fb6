"""The JSON documents in a reply: its answer, or each call's arguments."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field

from endstop.contract.constraint import JsonSchema, Shape
from endstop.gateway.prepare.constraints import RequestedConstraint
from endstop.gateway.tools.parser import CallParser
from endstop.gateway.tools.toolset import Toolset
from endstop.grammar_cache.validate.checking import CharSpans


@dataclass
class ReplyDocument:
    owner: str
    """What an error calls the document's schema: "the schema", or a tool's name."""
    shape: Shape
    text: str
    whole: bool
    call: int | None = None
    quotes: CharSpans = field(default_factory=dict)
    """Where each quoted value is in the source, which the final check finds."""

    @property
    def schema(self) -> JsonSchema | None:
        return self.shape if isinstance(self.shape, JsonSchema) else None


def documents_in(text: str, requested: RequestedConstraint, cut_off: bool) -> list[ReplyDocument]:
    answer: Shape | None = requested.constraint.shape
    if tools := requested.tools:
        parser = CallParser(tools)
        text, answer = parser.feed(text) + parser.end(cut_off)[0], tools.answer
        if parser.calls:
            return [
                ReplyDocument(c.name, tools.schema(c.name), c.arguments, c.whole or not cut_off, at)
                for at, c in enumerate(parser.calls)
            ]
    return [ReplyDocument("the schema", answer, text, not cut_off)] if answer else []


def reply_offsets(text: str, tools: Toolset) -> list[list[int]]:
    """For each byte of each call's JSON arguments, the offset in the reply that produced it."""
    parser, offsets, offset = CallParser(tools), list[list[int]](), 0
    known = 0  # The characters of the last call's arguments that have offsets.
    for char in text:
        parser.feed(char)
        offset += len(char.encode())
        if len(offsets) < len(parser.calls):
            offsets.append([])
            known = 0
        if offsets:
            arguments = parser.calls[-1].arguments
            offsets[-1] += [offset] * len(arguments[known:].encode())
            known = len(arguments)
    return offsets


def in_reply(offsets: Sequence[int], start: int, end: int) -> tuple[int, int]:
    """The part of the reply that a span of the arguments was read from."""
    earlier = bisect_left(offsets, offsets[start])
    return offsets[earlier - 1] if earlier else offsets[0] - 1, offsets[end - 1]
