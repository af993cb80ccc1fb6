"""A guide that wraps another, and keeps repeated keys and items out of its reply."""

import math
from collections.abc import Generator, Sequence
from copy import copy
from typing import NamedTuple, Self

from endstop.contract.errors import EndstopError, Unsatisfied
from endstop.grammar_cache.backends.interface import Mask
from endstop.grammar_cache.decode.distinct.masking import DistinctMasks
from endstop.grammar_cache.decode.distinct.scanning import LIST, Mode
from endstop.grammar_cache.decode.distinct.watching import Comma, Watched
from endstop.grammar_cache.decode.draft_hints import PositionHint
from endstop.grammar_cache.decode.loops import LoopBreaker
from endstop.grammar_cache.decode.stepping import Guide, NarrowingGuide
from endstop.grammar_cache.decode.tracking import UNTRACKED, Position


class _Checkpoint(NamedTuple):
    """The reply's state before the token that holds an excused comma."""

    inner: Guide
    loops: LoopBreaker | None
    written: int


class DistinctGuide(NarrowingGuide):
    """This guide closes the reply and breaks loops itself, so `inner` must do neither."""

    def __init__(self, inner: Guide, masks: DistinctMasks) -> None:
        super().__init__(inner._grammar, masks.tracker)
        self._inner, self._masks = inner, masks
        self.complete = inner.complete
        self._checkpoint: _Checkpoint | None = None
        self._held: tuple[int, ...] = ()

    @property
    def hint(self) -> PositionHint | None:
        return self._inner.hint

    @property
    def exhausted(self) -> bool:
        return self._inner.exhausted

    @property
    def loop_ends(self) -> tuple[int, ...]:
        if isinstance(self._position, Watched):
            return super().loop_ends + self._position.history.trimmed_ends
        return super().loop_ends

    @property
    def withheld(self) -> int:
        return len(self._held)

    def prepare(self, deadline: float) -> bool:
        if self._mask is not None:
            return True
        return self._inner.prepare(deadline) and self._narrow_until(deadline)

    def _narrowed(self) -> Generator[None, None, Mask]:
        wider = self._inner.mask()
        if not isinstance(self._position, Watched):
            return wider
        mask = yield from self._masks.narrowed(self._position, wider, self._fresh)
        if not (self.complete or mask is wider or mask.any()):
            message = "The schema requires more distinct items or keys, but no unused value fits."
            raise Unsatisfied(message, code="schema_unsatisfied")
        return mask

    def mask(self) -> Mask:
        self.prepare(math.inf)
        assert self._mask is not None
        return self._mask

    def fork(self) -> Self:
        forked = super().fork()
        forked._inner = self._inner.fork()
        return forked

    def write(self, position: Position, text: bytes, token: int | None = None) -> None:
        before, self.rewritten = self._position, None
        if isinstance(position, Watched) and isinstance(before, Watched):
            tokens: tuple[int, ...] = () if token is None else (token,)
            if position.history.retractions > before.history.retractions:
                (text, tokens), token = self._retract(position, text), None
            position = self._hold(position, tokens)
            self._inner.write(position.inner, text, token)
            if position.history.narrowings:
                self._inner.leave_backend()
        elif position is UNTRACKED:
            self._checkpoint, self._held = None, ()
            self._inner.write(position, text, token)
        else:
            raise EndstopError(f"The grammar refused the token {text!r}.")
        self._position, self.complete = position, self._inner.complete
        self._mask = self._work = None
        self._note(text)

    def _retract(self, place: Watched, text: bytes) -> tuple[bytes, tuple[int, ...]]:
        """Roll back to the checkpoint, and return the text and tokens to write from there."""
        assert self._checkpoint
        inner, loops, self._written = self._checkpoint
        self._inner, self.loops = inner.fork(), copy(loops)
        tables, cut = self._grammar.tokens, place.history.cut
        whole, room, kept = list[int](), cut - self._written, b""
        for token in self._held:
            if len(piece := tables.vocabulary.tokens[token]) > room - len(kept):
                break
            whole.append(token)
            kept += piece
        rest = piece[: room - len(kept)] + text[len(text) - (place.length - cut) :]
        self.rewritten = (*whole, *(tables.speller.tokens(rest) or ()))
        self._held = ()
        if self.closed_at is not None:
            self.closed_at = min(self.closed_at, cut)
        return kept + rest, self.rewritten

    def _hold(self, place: Watched, tokens: Sequence[int]) -> Watched:
        """Excuse the new commas, and withhold tokens while an excused item may be a repeat."""
        scan, commas = place.scan, place.history.commas
        if self.retracts and commas and not (self._fresh or self.closed_early):
            commas = tuple(map(self._excused, commas))
            place = place.having(place.history._replace(commas=commas))
        open_commas = [comma for comma in commas if comma.excused]
        # A number with a new prefix may still round to an earlier number.
        depths = [r.depth for r in (scan.risks if scan.mode is Mode.WORD else scan.at_risk())]
        starts = [
            comma.before.length for comma in open_commas if place.is_doomed or comma.depth in depths
        ]
        if not starts:
            self._checkpoint, self._held = None, ()
        elif starts[0] >= self._written:
            self._checkpoint = _Checkpoint(self._inner.fork(), copy(self.loops), self._written)
            self._held = tuple(tokens)
        else:
            self._held += tuple(tokens)
        return place

    def _excused(self, comma: Comma) -> Comma:
        """An item can be retracted only if its list or object could have ended without it."""
        if comma.before.length < self._written:
            return comma
        tracker, before = self._tracker, comma.before
        closer = b"]" if before.scan.top and before.scan.top.kind == LIST else b"}"
        ended = tracker.after(before, closer)
        return comma._replace(excused=isinstance(ended, Watched) and tracker.is_viable(ended))
