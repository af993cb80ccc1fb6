"""Computes a mask from our own automaton, for the positions where a backend can't be relied on."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from endstop.grammar_cache.decode.token_trie import Indices, TokenTrie
from endstop.grammar_cache.decode.tracking import Position, Tracker
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import Expr

_MOST_THREADS = 4000
"""Bounds one walk. Tokens longer than it got are left out, and shorter ones can spell them."""
_FEW_NODES = 12


def allowed_tokens(trie: TokenTrie, tracker: Tracker, position: Position) -> NDArray[np.bool_]:
    allowed = np.zeros(len(trie.node_of), bool)
    if position.partial:
        for token, data in trie.continuations:
            allowed[token] = tracker.is_viable(tracker.after(position, data))
        return allowed
    states, state_of = _walk(trie, tracker, position.state)
    allowed[trie.whole] = state_of[trie.node_of[trie.whole]] >= 0
    tokens, lows, highs = trie.unfinished.T
    before = state_of[trie.node_of[tokens]]
    for number in np.unique(before[before >= 0]):
        here = before == number
        for ranges in tracker.moves(states[number]).values():
            firsts, lasts = np.array(ranges).T
            # A span meets a range unless all ranges that begin by its end also end before it.
            begun = np.searchsorted(firsts, highs[here], "right")
            allowed[tokens[here][begun > np.searchsorted(lasts, lows[here])]] = True
    return allowed


def _walk(trie: TokenTrie, tracker: Tracker, start: Expr) -> tuple[list[Expr], NDArray[np.int32]]:
    """The states that were reached, and for each node the index of its state, or -1."""
    states, state_of = {start: 0}, np.full(len(trie.codes), -1, np.int32)
    state_of[0], level, threads = 0, {start: np.zeros(1, np.intp)}, 0
    while level and threads < _MOST_THREADS:
        reached = defaultdict(list)
        for state, nodes in level.items():
            for after, children in _split(trie, tracker, state, trie.children(nodes)):
                reached[after].append(children)
        level = {state: np.concatenate(parts) for state, parts in reached.items()}
        for state, nodes in level.items():
            state_of[nodes] = states.setdefault(state, len(states))
            threads += len(state.options) if isinstance(state, ex.Alt) else 1
    return list(states), state_of


def _split(
    trie: TokenTrie, tracker: Tracker, state: Expr, nodes: Indices
) -> Iterator[tuple[Expr, Indices]]:
    """The nodes whose character can come next, by the state that it leads to."""
    codes = trie.codes[nodes]
    if len(nodes) <= _FEW_NODES:
        for index, code in enumerate(codes.tolist()):
            after = tracker.after(Position(state), chr(code).encode())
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
