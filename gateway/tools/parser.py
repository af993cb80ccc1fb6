"""Splits a reply that matches a toolset's grammar into text and calls, however it is chunked."""

from dataclasses import dataclass

import regex

from endstop.contract.arguments import ARGUMENT_STYLES, Mark
from endstop.gateway.tools.arguments import read_arguments
from endstop.gateway.tools.scanner import Reading, Scanner
from endstop.gateway.tools.toolset import Toolset

_NEVER = regex.compile("(?!)")


@dataclass
class Call:
    id: str
    name: str
    arguments: str = ""
    """The arguments so far as JSON, whatever style the model writes."""
    whole: bool = False

    def add(self, text: str) -> None:
        self.arguments += text


class CallParser:
    def __init__(self, tools: Toolset) -> None:
        self.calls: list[Call] = []
        self._tools = tools
        self._text = Scanner()
        self._content: list[str] = []
        self._after_call: list[str] = []
        self._in_header = False
        self._reading = self._reply()

    def feed(self, text: str) -> str:
        """Update `calls`, and return the text that is now known to be outside any call."""
        self._text.feed(text)
        next(self._reading)
        content = "".join(self._content)
        self._content.clear()
        return content

    def end(self, cut_off: bool) -> tuple[str, bool]:
        """Return the text that was held back, and whether a call was begun and not finished."""
        syntax, held = self._tools.syntax, self._text.held
        if self.calls:
            rest = "".join(self._after_call) + held
            another = cut_off and not regex.fullmatch(syntax.closing.pattern, rest, partial=True)
            return "", another or not self.calls[-1].whole
        if self._in_header:
            return "", self._tools.required or "to=" in held
        begun = self._tools.required or (cut_off and held.lstrip("\n").startswith(syntax.triggers))
        return ("", True) if begun else (held, False)

    def _reply(self) -> Reading[None]:
        syntax, text = self._tools.syntax, self._text
        if name := (yield from self._text_before_calls()):
            following = self._head(syntax.separator) if syntax.separator else _NEVER
            while True:
                yield from self._call(name)
                name = (yield from text.until(following, self._after_call.append))[1]
                self._after_call.clear()
        yield from text.until(_NEVER, self._content.append)

    def _text_before_calls(self) -> Reading[str | None]:
        """Return the first call's name, or None if the rest of the reply is text."""
        tools, text, syntax = self._tools, self._text, self._tools.syntax
        # Templates put line breaks of their own between text and a call.
        head = self._head(syntax.opening, r"\n{0,2}")
        if channels := syntax.channels:
            self._in_header = True
            if (yield from text.match(regex.compile(regex.escape(channels.preamble)))):
                end = regex.compile(regex.escape(channels.after_preamble))
                yield from text.until(end, self._content.append)
            found = yield from text.match(head)
            if not found:
                yield from text.match(regex.compile(channels.answer.pattern))
            self._in_header = False
            return found[1] if found else None
        while True:
            # With a constrained answer a call can begin only at the start: an answer may quote one.
            reading = text.match(head) if tools.answer else text.until(head, self._content.append)
            if not (found := (yield from reading)) or found[1] in tools.schemas:
                return found[1] if found else None
            self._content.append(found[0])
            if tools.answer:
                return None

    def _head(self, start: Mark, before: str = "") -> regex.Pattern[str]:
        """Build the pattern of a call up to its arguments. Group 1 is the tool's name."""
        middle = self._tools.syntax.middle.pattern
        return regex.compile(rf"{before}(?:{start.pattern})([\w.:/-]++)(?:{middle})(?=[{{<])")

    def _call(self, name: str) -> Reading[None]:
        tools = self._tools
        self.calls.append(call := Call(tools.syntax.new_id(), name))
        style = ARGUMENT_STYLES[tools.syntax.style]
        yield from read_arguments(style, tools.types_of(name), self._text, call.add)
        call.whole = True
