"""Turns a worker's events for one choice into typed events, with its tool calls parsed."""

from collections.abc import Sequence

from endstop.contract.events import Delta, Finished, Logprob
from endstop.contract.request import MatchPrefix
from endstop.gateway.generate.reports.field_reports import Reported
from endstop.gateway.prepare.constraints import RequestedConstraint
from endstop.gateway.protocol.reply_bodies import FinishReason
from endstop.gateway.tools.parser import CallParser
from endstop.gateway.writers.events import (
    CallFragment,
    ChoiceEnd,
    ChoiceStart,
    OutputEvent,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    WholeChoice,
)


class OutputParser:
    """A stream calls `start`, `feed` and `finish`. A whole reply calls only `whole`."""

    def __init__(
        self,
        index: int,
        echo: str,
        requested: RequestedConstraint | None,
        prefix: MatchPrefix | None,
    ) -> None:
        self._index = index
        self._echo = echo
        self._started = False
        self._close_as_stop = requested is not None and requested.on_length == "close_as_stop"
        self._parser = CallParser(requested.tools) if requested and requested.tools else None
        # The parser must read the continued start of the answer, which the caller already has.
        self._to_skip = 0
        if self._parser and prefix:
            self._to_skip = len(prefix.text) - len(self._parser.feed(prefix.text))
        self._sent: list[int] = []  # The characters sent of each call's arguments.
        self._unsent: tuple[Logprob, ...] = ()  # The logprobs of held text, or of a call's syntax.

    def start(self) -> list[OutputEvent]:
        """The `ChoiceStart`, unless it has been given already."""
        started, self._started = self._started, True
        return [] if started else [ChoiceStart(self._index, self._echo)]

    def feed(self, delta: Delta) -> list[OutputEvent]:
        events = [] if self._started else self.start()
        if delta.reasoning:
            events.append(ReasoningDelta(self._index, delta.text, delta.logprobs))
        elif not self._parser:
            events.append(TextDelta(self._index, delta.text, delta.logprobs))
        else:
            self._unsent += delta.logprobs
            events += self._answer(self._content(delta.text))
        return events

    def finish(self, finished: Finished) -> list[OutputEvent] | None:
        """The last events, or None if a tool call was cut short."""
        held, end = self._end(finished)
        if end.call_cut_short:
            return None
        events = self.start() + self._answer(held)
        end.logprobs = self._unsent + finished.logprobs
        return [*events, end]

    def whole(self, deltas: Sequence[Delta], finished: Finished) -> WholeChoice:
        reasoning = "".join(delta.text for delta in deltas if delta.reasoning)
        text = self._content("".join(delta.text for delta in deltas if not delta.reasoning))
        held, end = self._end(finished)
        parsed = self._parser.calls if self._parser else []
        calls = [call for call in self._fragments() if parsed[call.position].whole]
        logprobs = [*(each for delta in deltas for each in delta.logprobs), *finished.logprobs]
        return WholeChoice(reasoning, self._echo + text + held, calls, logprobs, end)

    def _content(self, text: str) -> str:
        """The text that is now known to be no part of a call."""
        if not self._parser:
            return text
        content = self._parser.feed(text)
        skipped = 0 if self._parser.calls else min(self._to_skip, len(content))
        self._to_skip -= skipped
        return content[skipped:]

    def _answer(self, text: str) -> list[OutputEvent]:
        calls = self._fragments()
        if not (text or calls):
            return []
        logprobs, self._unsent = self._unsent, ()
        if calls:
            return [ToolCallDelta(self._index, text, logprobs, calls)]
        return [TextDelta(self._index, text, logprobs)]

    def _fragments(self) -> list[CallFragment]:
        """The parts of the calls that haven't been sent yet."""
        fragments, calls = [], self._parser.calls if self._parser else []
        for position in range(max(len(self._sent) - 1, 0), len(calls)):
            call = calls[position]
            if is_first := position == len(self._sent):
                self._sent.append(0)
            if (more := call.arguments[self._sent[position] :]) or is_first:
                fragments.append(CallFragment(position, call.id, call.name, more, is_first))
            self._sent[position] = len(call.arguments)
        return fragments

    def _end(self, finished: Finished) -> tuple[str, ChoiceEnd]:
        """The text that the parser still held, and the choice's end."""
        closed, held, cut_short = finished.closed_early, "", False
        reason: FinishReason = "stop" if closed and self._close_as_stop else finished.reason
        if self._parser:
            held, cut_short = self._parser.end(cut_off=reason == "length" or closed)
            if self._parser.calls and reason == "stop" and not (closed or cut_short):
                reason = "tool_calls"
        reports = finished.reports if isinstance(finished, Reported) else {}
        end = ChoiceEnd(self._index, reason, finished.stop_reason, closed, reports, (), cut_short)
        return held[self._to_skip :], end
