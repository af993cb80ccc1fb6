"""Finds the tokens with which a quote may begin, mostly without stepping the automaton.

A source has many ways to begin a quote, and each step from there moves hundreds of cursors.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial

import numpy as np

from endstop.grammar_cache.decode.masking import TokenTables
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, Position, Tracker
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr, SourceRun
from endstop.grammar_cache.quotes.automaton import RunsByQuote
from endstop.grammar_cache.quotes.prefix_trie import Indices, PrefixTrie, trie_of
from endstop.grammar_cache.quotes.runs import Runs

_PLAIN = re.compile(rb'([!#-\[\]-~]+)("[^"]*)?')
"""Text that no escape or folded space can be part of, and then perhaps the end of the string."""


class Openings:
    """The tokens that may be the first of a quote, given the character that follows the quote."""

    def __init__(self, runs: Runs, follower: str, tokens: TokenTables) -> None:
        allowed = np.zeros(len(tokens.vocabulary) + 1, bool)
        # The extra flag, at -1, is for the nodes that aren't tokens.
        allowed[runs.encoded.trie.tokens.take(runs.openings)] = True
        self.inside = tokens.mask(allowed[:-1])
        ids, nodes = _leaving(tokens, follower)
        self.leaving: list[int] = ids[runs.opens_with_each(nodes)].tolist()
        """The tokens that may hold a whole quote and its follower. They must be verified."""


class Entries:
    """Tokens that reach a quote in one state, sorted by what a source must have to allow them.

    Where a token reaches the quote, its text must open a run, as a token that starts there must.
    """

    def __init__(
        self, state: Expr, rests: Mapping[int, bytes], trie: PrefixTrie, tracker: Tracker
    ) -> None:
        """`rests` has each token's text from where the quote starts. `tracker` has no source."""
        assert isinstance(state, ex.Cat) and isinstance(state.head, SourceRun)
        self._quote = state.head.item, state.head.rule
        may_follow = cache(partial(_may_follow, tracker, state.tail))
        staying, leaving = list[tuple[int, int]](), list[tuple[int, int]]()
        self._values: dict[int, str] = {}
        self._others: list[tuple[int, int, int]] = []
        """A token that the automaton may have to verify, its rest's first byte, and its node."""
        for token, rest in rests.items():
            plain = _PLAIN.fullmatch(rest)
            if not (plain and (node := trie.find(plain[1]))):
                self._others.append((token, rest[0], trie.find(rest)))
            elif not plain[2]:
                staying.append((token, node))
            elif may_follow(plain[2]) is None:
                self._others.append((token, rest[0], 0))
            elif may_follow(plain[2]):
                leaving.append((token, node))
                self._values[token] = plain[1].decode()
        self._ids, self._nodes = np.array(staying + leaving, np.intp).reshape(-1, 2).T
        self.size_bytes = 100 * len(rests)

    def sift(self, by_quote: RunsByQuote) -> tuple[list[int], list[int]]:
        """The tokens that a source surely allows, and those that its automaton must verify."""
        runs, sure, unsure = by_quote[self._quote], list[int](), list[int]()
        for token in self._ids[runs.opens_with_each(self._nodes)].tolist():
            is_sure = token not in self._values or runs.surely_has(self._values[token])
            (sure if is_sure else unsure).append(token)
        for token, first, node in self._others:
            if first in runs.first_bytes:
                (sure if runs.opens_with(node) else unsure).append(token)
        return sure, unsure


def starts_with_json_quote(position: Position) -> bool:
    """Whether all that can come next is a quote in a JSON string, with nothing written of it."""
    head = position.state.head if isinstance(position.state, ex.Cat) else None
    return type(head) is SourceRun and head.rule.spelling == "json" and not position.partial


def _may_follow(tracker: Tracker, state: Expr, text: bytes) -> bool | None:
    """Whether the text may come in the state, or None if that could depend on the source."""
    position = Position(state)
    with suppress(*TOO_HARD):
        for at in range(len(text)):
            if tracker.next_quotes(position.state) or text[at] == ord("["):
                return None
            if (position := tracker.step(position, text[at : at + 1])) is LOST:
                return False
        return (position.state.plain and not position.partial) or None
    return None


@lru_cache(maxsize=16)
def _leaving(tokens: TokenTables, follower: str) -> tuple[Indices, Indices]:
    """The tokens with `follower` after their first byte, and the node of the text before it."""
    find = trie_of(tokens.speller).find
    pairs = [(t, find(text)) for text, ids in tokens.by_text_before(follower).items() for t in ids]
    ids, nodes = np.array(pairs, np.intp).reshape(-1, 2).T
    return ids, nodes
