"""A translated constraint, and the bytes in which a server gets it from a child process or Redis.

The bytes are a JSON table of expressions, each listed after its parts. The table includes the
result of every search, so loading it takes linear time and no recursion.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import Texts
from endstop.grammar_cache.language.expressions import Expr, Rules
from endstop.grammar_cache.language.traversal import children

_KINDS: list[type[Expr]] = [
    *(ex.Text, ex.Chars, ex.Cat, ex.Alt, ex.Repeat, ex.And, ex.Not, ex.Ref),
    *(ex.Lexeme, ex.Filled, ex.Escaped, ex.Delimited, ex.AnyOrder, ex.SourceRun),
    *(ex.Opens, ex.Fresh),
]
_FIELDS = {kind: [field.name for field in fields(kind) if not field.kw_only] for kind in _KINDS}
_PARTS = {"head", "tail", "item", "before", "other", "separator"}
_LISTS_OF_PARTS = {"options", "parts", "items"}
_TUPLES: dict[str, Callable[[Any], Any]] = {
    "ranges": lambda spans: tuple(map(tuple, spans)),
    "order": ex.Order._make,
    "rule": ex.QuoteRule._make,
}


@dataclass(frozen=True)
class Language:
    root: Expr
    rules: Rules
    solved: Texts
    """The shortest text of each rule, intersection and complement."""
    lexes_greedily: bool
    """Whether a lexer that always takes the longest match reads the language correctly."""
    quoting: "Language | None" = None
    """If there are quotes, the narrower language in which each quote is a `SourceRun`."""


def to_bytes(language: Language) -> bytes:
    return json.dumps(_table(language), separators=(",", ":")).encode()


def from_bytes(data: bytes) -> Language:
    return _language(*json.loads(data))


def _table(language: Language) -> list[Any]:
    rows: list[list[Any]] = []
    row_of: dict[Expr, int] = {}

    def cell(name: str, value: Any) -> Any:
        if name in _LISTS_OF_PARTS:
            return [row(part) for part in value]
        return row(value) if name in _PARTS else value

    def row(root: Expr) -> int:
        stack = [root]
        while root not in row_of:
            if missing := [part for part in children(stack[-1]) if part not in row_of]:
                stack += missing
            elif (expr := stack.pop()) not in row_of:
                cells = [cell(name, getattr(expr, name)) for name in _FIELDS[type(expr)]]
                row_of[expr] = len(rows)
                rows.append([_KINDS.index(type(expr)), expr.nullable, *cells])
        return row_of[root]

    rules = [(rule, row(body)) for rule, body in language.rules.items()]
    solved = [(row(expr), text) for expr, text in language.solved.items()]
    quoting = language.quoting and _table(language.quoting)
    return [row(language.root), rules, solved, language.lexes_greedily, rows, quoting]


def _language(
    root: int, rules: Any, solved: Any, lexes_greedily: bool, rows: Any, quoting: Any
) -> Language:
    made: list[Expr] = []
    for number, nullable, *cells in rows:
        kind, values, parts = _KINDS[number], list[Any](), list[Expr]()
        for name, cell in zip(_FIELDS[kind], cells, strict=True):
            if name in _LISTS_OF_PARTS:
                parts += (value := tuple(made[row] for row in cell))
                values.append(value)
            elif name in _PARTS:
                parts.append(made[cell])
                values.append(made[cell])
            elif isinstance(cell, list):
                values.append(_TUPLES[name](cell))
            else:
                values.append(cell)
        made.append(ex.make(kind, tuple(values), parts, nullable))
    bodies = {rule: made[row] for rule, row in rules}
    texts = {made[row]: text for row, text in solved}
    return Language(made[root], bodies, texts, lexes_greedily, quoting and _language(*quoting))
