"""Decides where the mask at each position of a grammar comes from."""

from enum import Enum, auto

from endstop.grammar_cache.backends.interface import GrammarBackend
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.language.traversal import (
    irregular_parts,
    leading_to_recursion,
    references,
)


class MaskSource(Enum):
    BACKEND = auto()
    """The backend, at a position where its mask is exact."""
    AUTOMATON = auto()
    """A walk of the token trie through our own automaton, which is exact but slower."""
    BACKEND_ALONE = auto()
    """The backend, where our automaton can't follow. This mask may be inexact, so isn't cached."""


class MaskPlan:
    """Knows where one backend's masks are exact for one language."""

    def __init__(self, backend: GrammarBackend, language: Language) -> None:
        self._tracks = backend.tracks
        self._mislexes = backend.lexes_greedily and not language.lexes_greedily
        self._has_relaxed_lists = any(map(self._is_relaxed, language.rules.values()))
        self._recursive = set() if backend.recurses else leading_to_recursion(language.rules)

    def source(self, state: ex.Expr) -> MaskSource:
        if self._recursive and not self._recursive.isdisjoint(references(state)):
            return MaskSource.AUTOMATON
        if self._mislexes:
            # A greedy lexer can be trusted only inside a JSON document.
            head = state.head if isinstance(state, ex.Cat) else state
            if head.nullable or not isinstance(head, ex.Delimited):
                return MaskSource.AUTOMATON
        if self._has_relaxed_lists and self._is_relaxed(state):
            return MaskSource.AUTOMATON
        return MaskSource.BACKEND

    def _is_relaxed(self, expr: ex.Expr) -> bool:
        """Whether `expr` holds an `AnyOrder` for which the backend was given a looser grammar."""
        lists = (part for part in irregular_parts(expr) if isinstance(part, ex.AnyOrder))
        return not all(map(self._tracks, lists))
