"""Finds a text's spelling, which is its tokenization with the fewest tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from endstop.contract.vocabulary import Vocabulary

_UNSPELLABLE = 1 << 30


@dataclass(frozen=True)
class Spelling:
    """A text, with the best spelling of each of its suffixes."""

    text: bytes = b""
    steps: tuple[tuple[int, int], ...] = ((0, 0),)
    """`steps[n]` is the token count of the last n bytes, and the length of their first token."""

    def __len__(self) -> int:
        """The number of tokens, which is huge if the vocabulary can't spell the text."""
        return self.steps[len(self.text)][0]

    @property
    def head(self) -> bytes:
        """The first token's text."""
        return self.text[: self.steps[len(self.text)][1]]

    @property
    def tail(self) -> "Spelling":
        return Spelling(self.text[len(self.head) :], self.steps)


class Speller:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # A later id wins, since byte-fallback tokens come before the ones that models prefer.
        self.ids = {
            t: i for i, t in enumerate(vocabulary.tokens) if t and i not in vocabulary.special
        }
        self.longest: dict[bytes, int] = {}
        """For each two-byte prefix, the length of the longest token that starts with it."""
        for text in self.ids:
            self.longest[text[:2]] = max(len(text), self.longest.get(text[:2], 0))

    def spell(self, text: bytes, like: Spelling | None = None) -> Spelling:
        """The spelling with the fewest tokens. Reuses any suffix that `like` shares."""
        like = Spelling() if like is None else like
        differing = int.from_bytes(text) ^ int.from_bytes(like.text)
        equal_bytes = ((differing & -differing).bit_length() - 1) // 8 if differing else len(text)
        shared = min(equal_bytes, len(text), len(like.text))
        steps = list(like.steps[: shared + 1])
        for size in range(shared + 1, len(text) + 1):
            start, best = len(text) - size, (_UNSPELLABLE, 1)
            for length in range(1, min(self.longest.get(text[start : start + 2], 1), size) + 1):
                if steps[size - length][0] < best[0] and text[start : start + length] in self.ids:
                    best = (steps[size - length][0] + 1, length)
            steps.append(best)
        return Spelling(text, tuple(steps))

    def greedily(self, text: bytes) -> Iterator[int]:
        """Yield the longest token at each point, and stop early where no token matches."""
        at = 0
        while at < len(text):
            lengths = range(self.longest.get(text[at : at + 2], 1), 0, -1)
            piece = next((each for n in lengths if (each := text[at : at + n]) in self.ids), None)
            if piece is None:
                return
            yield self.ids[piece]
            at += len(piece)

    def tokens(self, text: bytes) -> list[int] | None:
        spelling, found = self.spell(text), []
        if len(spelling) >= _UNSPELLABLE:
            return None
        while spelling.text:
            found.append(self.ids[spelling.head])
            spelling = spelling.tail
        return found
