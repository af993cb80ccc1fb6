"""A backend's matcher with what every backend lacks: closing, and the rules of the vocabulary."""

from collections.abc import Callable, Iterable

import numpy as np

from contract.errors import BadRequest, EndstopError
from contract.vocabulary import Vocabulary
from grammar_cache.backends.interface import Loaded, Mask, Matcher
from grammar_cache.closing import LOST, Closer, Closings, Position
from grammar_cache.spelling import Speller

_KEPT_MASKS = 192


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
    """A `contract.guide.Grammar`. `closings` is None for a caller's own grammar."""

    def __init__(self, loaded: Loaded, tokens: Tokens, closings: Closings | None) -> None:
        self.tokens = tokens
        self.closings = closings
        self.masks: dict[Position, Mask] = {}
        """Replies to one schema pass through the same few positions. The oldest goes first."""
        self.size_bytes = loaded.size_bytes + _KEPT_MASKS * tokens.ordinary.nbytes
        self._loaded = loaded
        shortest = closings.shortest if closings else None
        self._shortest = None if shortest is None else tokens.speller.spell(shortest)
        self.first_mask = self._first_mask()
        self.matches_empty = self._started().complete
        if not (self.matches_empty or self.first_mask.any()):
            raise BadRequest("The constraint is unsatisfiable: no token can start a match.")

    def guide(self, budget: int | None) -> "Guide":
        closer = None
        if budget is not None and self.closings and self._shortest is not None:
            # A space that is dropped can't be the closing's own.
            extra = self.tokens.vocabulary.drops_leading_space and self._shortest.text[:1] == b" "
            if len(self._shortest) <= budget and not extra:
                closer = Closer(self.closings, self.tokens.speller, self._shortest, budget)
        return Guide(self, self._loaded.matcher(), closer)

    def _first_mask(self) -> Mask:
        mask, spaced = np.zeros_like(self.tokens.ordinary), np.zeros_like(self.tokens.ordinary)
        self._started().fill_mask(mask)
        if self.tokens.vocabulary.drops_leading_space:
            self._loaded.matcher().fill_mask(spaced)
            mask = mask & self.tokens.unspaced | spaced
        return mask & self.tokens.ordinary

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
        self._position = grammar.closings.start if grammar.closings else LOST
        self._fresh = True

    @property
    def complete(self) -> bool:
        return self._grammar.matches_empty if self._fresh else self._matcher.complete

    def fill_mask(self, mask: Mask) -> None:
        masks = self._grammar.masks
        known = self._grammar.first_mask if self._fresh else masks.get(self._position)
        if known is not None:
            mask[:] = known
            return
        self._matcher.fill_mask(mask)
        mask &= self._tokens.ordinary
        if self._position.state is not LOST.state:
            if len(masks) >= _KEPT_MASKS:
                del masks[next(iter(masks))]
            masks[self._position] = mask.copy()

    def advance(self, token: int) -> int | None:
        vocabulary, ids = self._tokens.vocabulary, self._tokens.speller.ids
        dropping = self._fresh and vocabulary.drops_leading_space
        text = vocabulary.tokens[token]
        position = self._after(text.removeprefix(b" ") if dropping else text)
        if self._closer and (closing := self._closer.spend(position)) is not None:
            self.closed_early = True
            if not closing:
                return None
            text, token, position = closing, ids[closing], self._after(closing)
        if dropping and not text.startswith(b" "):
            self._matcher.accept(ids[b" "])
        if not self._matcher.accept(token):
            raise EndstopError(f"The grammar refused the token {text!r}.")
        self._position, self._fresh = position, False
        return token

    def _after(self, text: bytes) -> Position:
        closings = self._grammar.closings
        return closings.after(self._position, text) if closings else LOST
