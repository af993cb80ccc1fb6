"""Computes a mask from our own automaton, for the positions where a backend can't be relied on."""

from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from endstop.grammar_cache.decode.token_trie import Indices, TokenTrie
from endstop.grammar_cache.decode.tracking import TOO_HARD, Position, Tracker
from endstop.grammar_cache.language.expressions import Expr

_MAX_STATES = 2000
_DEEPER_WORK = 0.25
"""A walk stops at either limit. It then masks the longer tokens, which shorter ones can spell."""
_FEW_NODES = 12


def allowed_tokens(
    trie: TokenTrie, tracker: Tracker, position: Position
) -> Generator[None, None, NDArray[np.bool_]]:
    """Yields wherever it can be paused. Raises `TOO_HARD` if even one character is too costly."""
    allowed = np.zeros(len(trie.node_of), bool)
    tracker.start_task(4)
    if position.partial:
        for token, data in trie.continuations:
            allowed[token] = tracker.is_viable(tracker.step(position, data))
        return allowed
    first_moves = tracker.moves(position.state)
    states, state_of = yield from _walk(trie, tracker, position.state)
    allowed[trie.whole] = state_of[trie.node_of[trie.whole]] >= 0
    tokens, lows, highs = trie.unfinished.T
    before = state_of[trie.node_of[tokens]]
    with suppress(*TOO_HARD):
        for number in np.unique(before[before >= 0]):
            here = before == number
            for ranges in (tracker.moves(states[number]) if number else first_moves).values():
                firsts, lasts = np.array(ranges).T
                # A span overlaps a range if more ranges start by its end than end before its start.
                begun = np.searchsorted(firsts, highs[here], "right")
                allowed[tokens[here][begun > np.searchsorted(lasts, lows[here])]] = True
    return allowed


def _walk(
    trie: TokenTrie, tracker: Tracker, start: Expr
) -> Generator[None, None, tuple[list[Expr], NDArray[np.int32]]]:
    """Returns the states reached, and for each trie node the index of its state, or -1."""
    states, state_of = {start: 0}, np.full(len(trie.codes), -1, np.int32)
    state_of[0] = 0

    def descend(level: dict[Expr, Indices]) -> Generator[None, None, dict[Expr, Indices]]:
        reached = defaultdict(list)
        for state, nodes in level.items():
            for after, children in _split(trie, tracker, state, trie.children(nodes)):
                state_of[children] = states.setdefault(after, len(states))
                reached[after].append(children)
            yield from tracker.pause()
        return {state: np.concatenate(parts) for state, parts in reached.items()}

    level = yield from descend({start: np.zeros(1, np.intp)})
    tracker.start_task(_DEEPER_WORK)
    with suppress(*TOO_HARD):
        while level and len(states) < _MAX_STATES:
            level = yield from descend(level)
    return list(states), state_of


def _split(
    trie: TokenTrie, tracker: Tracker, state: Expr, nodes: Indices
) -> Iterator[tuple[Expr, Indices]]:
    """Group the nodes whose character can come next by the state that it leads to."""
    codes = trie.codes[nodes]
    if len(nodes) <= _FEW_NODES:
        for index, code in enumerate(codes.tolist()):
            after = tracker.step(Position(state), chr(code).encode())
            if tracker.is_viable(after):
                yield after.state, nodes[index : index + 1]
        return
    for target, ranges in tracker.moves(state).items():
        if len(ranges) == 1:
            inside = (codes >= ranges[0][0]) & (codes <= ranges[0][1])
        else:
            edges = np.add(ranges, (0, 1)).ravel()
            inside = np.searchsorted(edges, codes, "right") & 1 == 1
        if len(found := nodes[inside]):
            yield target, found
