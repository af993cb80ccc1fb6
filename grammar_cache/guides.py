"""A backend's matcher with what every backend lacks: closing, and the rules of the vocabulary."""

from collections.abc import Callable, Iterable

import numpy as np

from contract.errors import EndstopError
from contract.vocabulary import Vocabulary
from grammar_cache.backends.interface import Loaded, Mask, Matcher
from grammar_cache.closing import Closer, Closings
from grammar_cache.spelling import Speller


class Tokens:
    """What guides need to know of a vocabulary, worked out once."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.speller = Speller(vocabulary)
        ordinary = [
            bool(t) and i not in vocabulary.special for i, t in enumerate(vocabulary.tokens)
        ]
        self.ordinary = self._mask(ordinary)
        self.unspaced = self._mask(not text.startswith(b" ") for text in vocabulary.tokens)

    def _mask(self, bits: Iterable[bool]) -> Mask:
        packed = np.packbits(list(bits), bitorder="little").tobytes()
        return np.frombuffer(packed.ljust(4 * self.vocabulary.mask_words, b"\0"), np.int32)


class Grammar:
    """A `contract.guide.Grammar`. `closings` is None for a grammar that we can't close."""

    def __init__(self, loaded: Loaded, tokens: Tokens, closings: Closings | None) -> None:
        self.size_bytes = loaded.size_bytes
        self.tokens = tokens
        self._loaded = loaded
        self._closings = closings
        shortest = closings.shortest if closings else None
        if shortest and tokens.vocabulary.drops_leading_space and shortest.startswith(b" "):
            shortest = None  # As a first token, the closing would lose its space.
        self._shortest = None if shortest is None else tokens.speller.spell(shortest)
        self.first_mask = np.zeros_like(tokens.ordinary)
        self._started().fill_mask(self.first_mask)
        if tokens.vocabulary.drops_leading_space:
            spaced = np.zeros_like(self.first_mask)
            loaded.matcher().fill_mask(spaced)
            self.first_mask = self.first_mask & tokens.unspaced | spaced
        self.first_mask &= tokens.ordinary
        self.matches_empty = self._started().complete

    def guide(self, budget: int | None) -> "Guide":
        closer = None
        if (
            budget is not None
            and self._closings
            and self._shortest is not None
            and len(self._shortest) <= budget
        ):
            closer = Closer(self._closings, self.tokens.speller, self._shortest, budget)
        return Guide(self, self._loaded.matcher(), closer)

    def completeness(self) -> Callable[[str], bool]:
        matcher, alive = self._started(), True

        def read(piece: str) -> bool:
            nonlocal alive
            if alive:
                spelled = self.tokens.speller.tokens(piece.encode())
                alive = spelled is not None and all(map(matcher.accept, spelled))
            return alive and matcher.complete

        return read

    def _started(self) -> Matcher:
        """A matcher at the start of the text, past any space that decoding will drop."""
        matcher = self._loaded.matcher()
        if self.tokens.vocabulary.drops_leading_space:
            matcher.accept(self.tokens.speller.ids[b" "])
        return matcher


class Guide:
    """A `contract.guide.Guide`."""

    def __init__(self, grammar: Grammar, matcher: Matcher, closer: Closer | None) -> None:
        self.closed_early = False
        self._grammar = grammar
        self._tokens = grammar.tokens
        self._matcher = matcher
        self._closer = closer
        self._fresh = True

    @property
    def complete(self) -> bool:
        return self._grammar.matches_empty if self._fresh else self._matcher.complete

    def fill_mask(self, mask: Mask) -> None:
        if self._fresh:
            mask[:] = self._grammar.first_mask
        else:
            self._matcher.fill_mask(mask)
            mask &= self._tokens.ordinary

    def advance(self, token: int) -> int | None:
        vocabulary, ids = self._tokens.vocabulary, self._tokens.speller.ids
        dropping = self._fresh and vocabulary.drops_leading_space
        text = vocabulary.tokens[token]
        if self._closer and not self._closer.admit(text.removeprefix(b" ") if dropping else text):
            self.closed_early = True
            if not (text := self._closer.overrule()):
                return None
            token = ids[text]
        if dropping and not text.startswith(b" "):
            self._matcher.accept(ids[b" "])
        self._fresh = False
        if not self._matcher.accept(token):
            raise EndstopError(f"The grammar refused the token {text!r}.")
        return token
