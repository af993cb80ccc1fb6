"""A mask under quotes: the shared tokens that read none, and those that this source adds."""

from collections.abc import Collection, Generator, Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np

from endstop.grammar_cache.backends.interface import Mask
from endstop.grammar_cache.decode.masking import Cursor, Masks, TokenTables
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, Position, Tracker
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import NOTHING, Expr, SourceRun
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.language.traversal import rewriter
from endstop.grammar_cache.quotes.prefixes import token_prefixes
from endstop.grammar_cache.quotes.runs import Runs, gather
from endstop.grammar_cache.quotes.tracking import SourceTracker, without_begun_runs

_KEPT = 192
_FEW_STARTS = 256
_MOST_TRIED = 4096
"""If more tokens than this might enter a quote, none may. Shorter ones can spell the same."""


class SourcelessMasks:
    """The masks of a quoting language in which no quote can be read. Sources share them."""

    def __init__(self, loose: Masks, language: Language) -> None:
        self.language = language
        self.tracker = Tracker(language)
        self._tokens = loose.tokens
        self._masks = Masks(loose.tokens, self.tracker, None, loose.markers)
        self._entering: dict[tuple[Position, Position | None], list[int]] = {}
        self._uncounted = lru_cache(_KEPT)(_uncounted)

    @property
    def size_bytes(self) -> int:
        entering = 40 * sum(map(len, list(self._entering.values())))
        return self._masks.size_bytes + self.tracker.size_bytes + entering

    def fill(
        self, position: Position, loose: Position | None, loose_mask: Mask
    ) -> Generator[None, None, Mask]:
        """`loose` is the reply's position in the compiled grammar, which knows no source."""
        state = without_begun_runs(position.state)
        if state is NOTHING:
            return np.zeros_like(loose_mask)
        # In a string, each length would cost a walk of the whole vocabulary. The loose mask counts.
        if loose and np.count_nonzero(loose_mask) > len(loose_mask) // 2:
            state = self._uncounted(state, loose.state)
        cursor = Cursor(self._tokens, Position(state, position.partial), None)
        while (mask := self._masks.until(cursor, 0)) is None:
            yield
        return mask & loose_mask

    def entering(
        self, position: Position, loose: Position | None, loose_mask: Mask, own: Mask
    ) -> list[int]:
        """The tokens that start outside a quote and may lead into one, sorted by their text."""
        if (found := self._entering.get((position, loose))) is None:
            tokens, found = self._tokens, []
            if (others := loose_mask & ~own).any():
                starting = np.isin(tokens.first_bytes, tokens.first_bytes[tokens.ids(own)])
                ids = tokens.ids(others & tokens.mask(starting))
                found = ids.tolist() if len(ids) <= _MOST_TRIED else []
            if len(self._entering) >= _KEPT:
                del self._entering[next(iter(self._entering))]
            found.sort(key=tokens.vocabulary.tokens.__getitem__)
            self._entering[position, loose] = found
        return found


class SourceMasks:
    def __init__(
        self, tokens: TokenTables, sourceless: SourcelessMasks, tracker: SourceTracker
    ) -> None:
        self._tokens = tokens
        self._sourceless = sourceless
        self._tracker = tracker
        self._openings: dict[Runs, tuple[list[int], list[int]]] = {}

    def prepare(self, runs: Runs, follower: str) -> None:
        """Find a quote's first tokens. That takes as long as the source is, so no step does it."""
        if runs not in self._openings:
            spans = (gather(runs.source.byte_offsets, each) for each in runs.spans)
            pieces = token_prefixes(self._tokens.speller, runs.source.data, *spans)
            self._openings[runs] = self._tokens_of(pieces, follower)

    def at(self, position: Position, loose: Position | None, loose_mask: Mask) -> Mask:
        return next(mask for mask in self.fill(position, loose, loose_mask) if mask is not None)

    def fill(
        self, position: Position, loose: Position | None, loose_mask: Mask
    ) -> Iterator[Mask | None]:
        """It yields None where it can be paused, and then the mask."""
        mask = yield from self._sourceless.fill(position, loose, loose_mask)
        texts = self._tokens.vocabulary.tokens
        self._tracker.allow()
        quotes, allowed, doubtful = self._tracker.runs_at(position.state), list[int](), list[int]()
        for run, runs in quotes:
            inside, leaving = self._of_run(run, runs, position.partial)
            allowed += inside
            doubtful += (t for t in leaving if int(loose_mask[t // 32]) >> t % 32 & 1)
        allowed += yield from self._viable(position, sorted(doubtful, key=texts.__getitem__))
        if not any(run.length for run, _ in quotes):
            entering = self._sourceless.entering(position, loose, loose_mask, mask)
            allowed += yield from self._viable(position, entering)
        if allowed:
            ids = np.array(allowed, np.uint32)
            np.bitwise_or.at(mask.view(np.uint32), ids >> 5, np.uint32(1) << (ids & 31))
        yield mask

    def _of_run(self, run: SourceRun, runs: Runs, partial: bytes) -> tuple[list[int], list[int]]:
        if not (run.length or partial):
            return self._openings[runs]
        starts = run.starts if run.length else runs.reach
        return self._next_tokens(runs, starts, run.length, partial, run.rule.follower)

    def _next_tokens(
        self, runs: Runs, starts: Collection[int], length: int, partial: bytes, follower: str
    ) -> tuple[list[int], list[int]]:
        """The tokens that stay in one of the runs, and those that may end it and go on."""
        data, offsets, speller = runs.source.data, runs.source.byte_offsets, self._tokens.speller
        if not partial and len(starts) > _FEW_STARTS:
            first, last = np.array(starts) + length, np.array([runs.reach[s] for s in starts])
            found = token_prefixes(speller, data, gather(offsets, first), gather(offsets, last))
            return self._tokens_of(found, follower)
        ahead, pieces = set(), set()
        for start in starts:
            if data.startswith(partial, at := offsets[start + length]):
                at += len(partial)
                longest = speller.longest.get(data[at : at + 2], 1)
                ahead.add(data[at : min(at + longest, offsets[runs.reach[start]])])
        for text in ahead:
            while text and text not in pieces:
                pieces.add(text)
                text = text[:-1]
        return self._tokens_of(pieces, follower)

    def _tokens_of(self, pieces: set[bytes], follower: str) -> tuple[list[int], list[int]]:
        speller, leaving = self._tokens.speller, self._tokens.by_text_before(follower)
        return (
            [speller.ids[piece] for piece in pieces if piece in speller.ids],
            [token for piece in pieces if piece in leaving for token in leaving[piece]],
        )

    def _viable(self, start: Position, ordered: list[int]) -> Generator[None, None, list[int]]:
        """Tokens in the order of their text, so that all with one dead prefix are skipped."""
        tracker, dead, known = self._tracker, None, {b"": start}
        viable = []
        for token in ordered:
            text = self._tokens.vocabulary.tokens[token]
            if dead and text.startswith(dead):
                continue
            with suppress(*TOO_HARD):
                for size in range(1, len(text) + 1):
                    if (piece := text[:size]) not in known:
                        known[piece] = tracker.step(known[piece[:-1]], piece[-1:])
                    if known[piece] is LOST:
                        dead = piece
                        break
                else:
                    if tracker.is_viable(known[text]):
                        viable.append(token)
            yield from tracker.pause()
        return viable


def _uncounted(state: Expr, loose: Expr) -> Expr:
    """The state with no bounds on the counts in its first part, if `loose` has that part too."""

    def widen(expr: Expr) -> Expr | None:
        if isinstance(expr, ex.Repeat) and expr.most != 1:
            return ex.repeat(rewrite(expr.item))
        return expr if isinstance(expr, ex.Not) else None

    while isinstance(loose, ex.Cat | ex.Delimited):
        loose = loose.head if isinstance(loose, ex.Cat) else loose.item
    if isinstance(state, ex.Cat) and state.head is loose and loose.regular:
        rewrite = rewriter(widen)
        with suppress(RecursionError):
            return ex.cat(rewrite(loose), state.tail)
    return state
