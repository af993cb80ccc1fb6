"""The vocabulary as a trie of characters, held in arrays so that a level is visited at once."""

import codecs

import numpy as np
from numpy.typing import NDArray

from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.language.ranges import starting_with

Indices = NDArray[np.intp]
_CODE_POINTS = 0x110000


class TokenTrie:
    """Node 0 is the root, and each node's children have consecutive numbers."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.continuations: list[tuple[int, bytes]] = []
        """The tokens that start in the middle of a character."""
        texts, whole, unfinished = [""] * len(vocabulary), [], []
        for token, data in enumerate(vocabulary.tokens):
            if not data or token in vocabulary.special:
                continue
            try:
                texts[token], used = codecs.utf_8_decode(data)
            except UnicodeDecodeError:
                self.continuations += [(token, data)] * (0x80 <= data[0] < 0xC0)
                continue
            if used == len(data):
                whole.append(token)
            else:
                unfinished += [(token, *span) for span in starting_with(data[used:])]
        self.whole = np.array(whole, np.intp)
        """The tokens that are made of whole characters."""
        self.unfinished = np.array(unfinished, np.intp).reshape(-1, 3)
        """For tokens that end mid-character: rows of the id, and the lowest and highest code."""
        self.node_of = np.zeros(len(texts), np.intp)
        """For each token, the node that its whole characters lead to."""
        self.codes, self._first_child = self._grow(texts)

    def children(self, nodes: Indices) -> Indices:
        starts = self._first_child[nodes]
        counts = self._first_child[nodes + 1] - starts
        ends = counts.cumsum()
        offsets: Indices = np.repeat(starts - ends + counts, counts)
        return offsets + np.arange(len(offsets))

    def _grow(self, texts: list[str]) -> tuple[Indices, Indices]:
        codes = np.frombuffer("".join(texts).encode("utf-32-le"), np.uint32)
        lengths = np.array([len(text) for text in texts])
        offsets, levels, size = lengths.cumsum() - lengths, [np.array([-_CODE_POINTS])], 1
        tokens = np.arange(len(texts))
        for depth in range(lengths.max()):
            tokens = tokens[lengths[tokens] > depth]
            edges = self.node_of[tokens] * _CODE_POINTS + codes[offsets[tokens] + depth]
            level, places = np.unique(edges, return_inverse=True)
            self.node_of[tokens] = size + places
            levels.append(level)
            size += len(level)
        parents, node_codes = np.divmod(np.concatenate(levels), _CODE_POINTS)
        return node_codes, np.searchsorted(parents, np.arange(size + 1))
