"""A trie of the tokens' bytes, which NumPy walks from many offsets of a text at once."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from endstop.grammar_cache.decode.spelling import Speller

Indices = NDArray[np.intp]

END = b"\xff"
"""No UTF-8 text has this byte, and the trie has no edge for it. A text to walk must end with it."""


class PrefixTrie:
    """Each node is a prefix of a token, and node 0 is the empty one. Shorter prefixes come first.

    The trie is a double array: a node's child for a byte is in the slot `base + byte`, if the node
    in that slot has it as its parent.
    """

    def __init__(self, speller: Speller) -> None:
        self._texts = texts = [text for text in speller.ids if END not in text]
        lengths = np.array(list(map(len, texts)))
        data, starts = np.frombuffer(b"".join(texts), np.uint8), np.cumsum(lengths) - lengths
        node_of, going = np.zeros(len(texts), np.intp), np.arange(len(texts))
        edges, owners, count = [np.array([-256])], [going[:1]], 1
        while len(going):
            depth = len(edges) - 1
            wanted = node_of[going] * 256 + data[starts[going] + depth]
            level, firsts, which = np.unique(wanted, return_index=True, return_inverse=True)
            edges.append(level)
            owners.append(going[firsts])
            node_of[going], count = count + which, count + len(level)
            going = going[lengths[going] > depth + 1]
        self.depths = np.repeat(np.arange(len(edges), dtype=np.int32), list(map(len, edges)))
        self.parents, last_bytes = np.divmod(np.concatenate(edges), 256)
        self.tokens = np.full(count, -1, np.int32)
        """The token that each node spells, or -1."""
        self.tokens[node_of] = [speller.ids[text] for text in texts]
        self._owners = np.concatenate(owners)
        """For each node, one of the texts that start with it."""
        # A node's children take the slots from its lowest byte to its highest.
        parents, last_bytes = self.parents[1:], last_bytes[1:]
        lowest, highest = np.full(count, 255), np.zeros(count, np.intp)
        np.minimum.at(lowest, parents, last_bytes)
        np.maximum.at(highest, parents, last_bytes)
        widths = np.maximum(highest - lowest + 1, 0)
        self._bases = 256 + np.cumsum(widths) - widths - lowest
        self._slots = np.zeros(512 + widths.sum(), np.int32)
        self._slots[self._bases[parents] + last_bytes] = np.arange(1, count)

    def texts(self, nodes: Indices) -> set[bytes]:
        pairs = zip(self._owners[nodes].tolist(), self.depths[nodes].tolist(), strict=True)
        return {self._texts[owner][:length] for owner, length in pairs}

    def find(self, text: bytes) -> int:
        """The node of a text, or 0 if no token starts with it."""
        node = 0
        for byte in text:
            node, parent = int(self._slots[self._bases[node] + byte]), node
            if self.parents[node] != parent:
                return 0
        return node

    def longest(self, data: bytes, starts: Indices) -> Indices:
        """For each start, the node of the longest text there that is a prefix of a token."""
        codes, going = np.frombuffer(data, np.uint8), np.arange(len(starts))
        found = np.zeros(len(starts), np.intp)
        nodes = found.copy()
        while len(going):
            slots = self._bases.take(nodes) + codes.take(starts)
            children = self._slots.take(slots).astype(np.intp)
            kept = np.flatnonzero(self.parents.take(children) == nodes)
            going, nodes, starts = going.take(kept), children.take(kept), starts.take(kept)
            found[going], codes = nodes, codes[1:]
        return found

    def shortened(self, nodes: Indices, lengths: NDArray[np.int32]) -> Indices:
        """The nodes of at most the first `lengths` bytes of each node."""
        nodes, going = nodes.copy(), np.flatnonzero(self.depths.take(nodes) > lengths)
        while len(going):
            nodes[going] = shorter = self.parents.take(nodes.take(going))
            going = going[self.depths.take(shorter) > lengths.take(going)]
        return nodes

    def with_prefixes(self, flags: NDArray[np.bool_]) -> Indices:
        """The flagged nodes and their prefixes, in order and without node 0. Modifies `flags`."""
        flags[0] = True
        nodes = np.flatnonzero(flags)[1:]
        while len(nodes):
            nodes = self.parents.take(nodes)
            flags[nodes := nodes[~flags.take(nodes)]] = True
        return np.flatnonzero(flags)[1:]


@lru_cache(maxsize=2)
def trie_of(speller: Speller) -> PrefixTrie:
    return PrefixTrie(speller)
