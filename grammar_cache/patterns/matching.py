"""Compiles a parsed regex with the `regex` library, so that the final check enforces all of it."""

import functools

import regex

from endstop.grammar_cache.language.notation import char_class
from endstop.grammar_cache.patterns import syntax
from endstop.grammar_cache.patterns.character_sets import WORD


@functools.lru_cache(maxsize=1024)
def compile_pattern(source: str) -> regex.Pattern[str]:
    """Raises `PatternError` if the pattern is invalid."""
    try:
        return regex.compile(_written(syntax.parse(source)))
    except regex.error as error:
        raise syntax.PatternError(str(error).partition(" at position")[0]) from None


def _written(node: syntax.Node) -> str:
    match node:
        case syntax.TEXT_START:
            return r"\A"
        case syntax.Characters():
            return char_class(node.ranges, r"\U{:08x}".format) if node.ranges else "(?!)"
        case syntax.Alternatives():
            options = "|".join("".join(map(_written, parts)) for parts in node.options)
            return f"({options})" if node.group else f"(?:{options})"
        case syntax.Repetition():
            counts = f"{{{node.least},{'' if node.most is None else node.most}}}"
            return f"(?:{_written(node.item)}){counts}" + "?" * node.lazy
        case syntax.Lookaround():
            return f"(?{'<' * node.behind}{'=!'[node.negative]}{_written(node.item)})"
        case syntax.WordBoundary():
            word = _written(syntax.Characters(WORD))
            inside, outside = f"(?={word})", f"(?!{word})"
            after_word, after_other = (inside, outside) if node.negative else (outside, inside)
            return f"(?:(?<={word}){after_word}|(?<!{word}){after_other})"
    # In ECMA-262, a group that took no part in the match stands for the empty text.
    return rf"(?({node.group})(?{'i' * node.any_case}:\g<{node.group}>))"
