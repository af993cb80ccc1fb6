"""Reads the subset of Lark that OpenAI's custom tools accept, so that a tool call can embed it.

A text matches if any split of it into terminals does, and not only the greedy split.
"""

import json
import re

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.gbnf.reader import GbnfReader
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import NOTHING, Expr, Rules
from endstop.grammar_cache.language.traversal import rewriter
from endstop.grammar_cache.patterns.languages import language_of, read_pattern

_NAME = r"[A-Za-z_][\w-]*"
_HEAD = rf"[?!]{{0,2}}((?>{_NAME}))(?:\.-?\d+)?[ \t]*:"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_DECIMAL = r"\d+\.\d*|\.\d+"
_FLOAT = rf"\d+[eE][+-]?\d+|(?:{_DECIMAL})(?:[eE][+-]?\d+)?"
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?(?:{_FLOAT}|\d+)",
    "ESCAPED_STRING": _STRING,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": r"[A-Za-z_]\w*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}


class LarkReader(GbnfReader):
    _space = r"(?:[\s\ufeff]|(?:#|//)[^\r\n]*)*+"
    _ignoring = "%ignore"
    """The name of a rule for what may come between terminals."""
    _in_terminal = False

    def grammar(self) -> tuple[Expr, Rules]:
        rules: Rules = {}
        ignored = NOTHING
        while not self._token(r"\Z"):
            if head := self._take(_HEAD):
                self._in_terminal = head[1].isupper()
                rules[self._number(head[1])] = self._alternatives()
            elif self._take("%ignore"):
                self._in_terminal = True
                ignored = ex.alt(ignored, self._alternatives())
            elif found := self._take(r"%import common(?:\.(\w+)(?: *-> *(\w+))?| *\(([^)]*)\))"):
                for name in (found[1] or found[3]).replace(",", " ").split():
                    if name not in _COMMON:
                        raise self._error(f"can't import common.{name[:100]}: it isn't supported")
                    rules[self._number(found[2] or name)] = language_of(_COMMON[name])
            else:
                raise self._error("expected a rule, %import common or %ignore")
        root = ex.cat(ex.ref(self._number("start")), gap := ex.ref(self._number(self._ignoring)))
        rules[self._number(self._ignoring)] = ex.repeat(ignored)
        self._check_defined(rules)
        without_gaps = rewriter(lambda e: ex.EMPTY if e is gap and ignored is NOTHING else None)
        return without_gaps(root), {rule: without_gaps(body) for rule, body in rules.items()}

    def _item(self) -> Expr | None:
        self._take(rf"->\s*{_NAME}{self._space}")
        if opening := self._take(r"[(\[]"):
            inside, closing = self._alternatives(), ")" if opening[0] == "(" else "]"
            if not self._take(f"\\{closing}"):
                raise self._error(f"expected {closing}")
            return inside if closing == ")" else ex.optional(inside)
        if name := self._take(rf"(?!{_HEAD}){_NAME}"):
            item: Expr | None = ex.ref(self._number(name[0]))
        else:
            item = self._literal()
        if item is None or self._in_terminal or (name and not name[0].isupper()):
            return item
        return ex.cat(ex.ref(self._number(self._ignoring)), item)

    def _literal(self) -> Expr | None:
        try:
            if found := self._take(rf"({_STRING})\.\.({_STRING})"):
                return ex.chars([(ord(_unquoted(found[1])), ord(_unquoted(found[2])))])
            if found := self._take(rf"({_STRING})(i\b)?"):
                text = _unquoted(found[1])
                escaped = "".join(rf"\u{{{ord(char):x}}}" for char in text)
                return language_of(f"(?i){escaped}") if found[2] else ex.text(text)
            if not (found := self._take(r"/((?:[^/\\]|\\.)+)/([imsxu]*)")):
                return None
            pattern = read_pattern(f"(?{found[2]}){found[1]}", anchored=True)
        except (ValueError, TypeError) as error:
            raise self._error(str(error)) from None
        if pattern.loose:
            raise BadRequest(f"The grammar has {pattern.loose}, which no backend can enforce.")
        return pattern.language

    def _quantified(self, item: Expr) -> Expr:
        if found := self._token(r"~\s*(\d{1,9})(?:\s*\.\.\s*(\d{1,9}))?"):
            return ex.repeat(item, int(found[1]), int(found[2] or found[1]))
        return item if self._token(f"(?={_HEAD})") else super()._quantified(item)


def _unquoted(string: str) -> str:
    as_json = re.sub(r"\\.", lambda escape: escape[0].replace(r"\x", r"\u00"), string)
    return str(json.loads(as_json, strict=False))
