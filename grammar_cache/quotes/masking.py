"""Computes masks under quotes.

A mask is the union of the tokens that read no quote, which all sources share, and the tokens that
this source adds. Tokens that stay inside a quote are looked up in the index. Those that enter or
leave one are verified one at a time with the automaton, unless `openings.py` can tell at once.
"""

from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain

import numpy as np

from endstop.grammar_cache.backends.interface import Mask
from endstop.grammar_cache.decode.masking import remember, too_ambiguous
from endstop.grammar_cache.decode.stepping import GrammarCore
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, Position, run_to_end
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.expressions import SourceRun
from endstop.grammar_cache.quotes.openings import Openings, starts_with_json_quote
from endstop.grammar_cache.quotes.runs import BegunRun, Runs
from endstop.grammar_cache.quotes.sharing import CACHE_SIZE, Outside, SharedMasks
from endstop.grammar_cache.quotes.tracking import SourceTracker
from endstop.grammar_cache.source.folding import folded

_FEW_TOKENS = 64
_FEW_TO_VERIFY = 8


class SourceMasks:
    def __init__(self, base: GrammarCore, shared: SharedMasks, tracker: SourceTracker) -> None:
        self.base = base
        self.tracker = tracker
        self._tokens = base.tokens
        self._shared = shared
        self._entered: dict[tuple[Position, Position | None], list[int]] = {}
        # A quote's first tokens may be most of the vocabulary, too many to find during a step.
        runs = tracker.quoting.runs.items()
        kinds = {(each, rule.follower) for (_, rule), each in runs}
        self._openings = {kind: Openings(*kind, self._tokens) for kind in kinds}

    @cached_property
    def first_mask(self) -> Mask:
        def at(position: Position) -> Mask:
            return run_to_end(self.fill(position, None, self.base.first_mask))

        mask = at(start := self.tracker.start)
        if self._tokens.vocabulary.drops_leading_space:
            return mask & self._tokens.unspaced | at(Position(ex.cat(ex.text(" "), start.state)))
        return mask

    def unquoted(self, position: Position, base: Position) -> Mask | None:
        """The mask, if an earlier reply has shown that no token reaches a quote from here."""
        found = self._shared.known.get((position, base))
        return found.mask if found and found.is_whole else None

    def fill(
        self, position: Position, base: Position | None, base_mask: Mask
    ) -> Generator[None, None, Mask]:
        """Yields wherever it can be paused."""
        tracker = self.tracker
        tracker.start_task()
        try:
            outside = tracker.outside_quotes(position)
            quotes, unverified = tracker.quoting.runs_at(position.state), set[int]()
            if any(isinstance(run, BegunRun) for run in quotes):
                mask = yield from self._shared.fill(outside, base, base_mask)
                tracker.start_task()
            else:
                found = yield from self._shared.outside(outside, base, base_mask)
                tracker.start_task()
                mask = found.mask.copy()
                entering = yield from self._entering(outside, base, found)
                # In a list, an entering token may still lead only to values that are used up.
                if position == outside:
                    _set_bits(mask, entering)
                else:
                    unverified.update(entering)
            for run in quotes:
                unverified |= yield from self._fill_run(position, run, mask)
        except TOO_HARD:
            raise too_ambiguous() from None
        if len(unverified) > _FEW_TO_VERIFY and starts_with_json_quote(position):
            sure, unsure = self._shared.leaving(position.state).sift(tracker.quoting.runs)
            _set_bits(mask, _allowed_by(unverified.intersection(sure), base_mask))
            unverified.intersection_update(unsure)
        tried = _allowed_by(unverified, base_mask & ~mask) if unverified else []
        return _set_bits(mask, (yield from self._viable(position, tried)))

    def _entering(
        self, outside: Position, base: Position | None, shared: Outside
    ) -> Generator[None, None, list[int]]:
        """The tokens that lead into a quote of this source, ignoring what lists have used up."""
        if (found := self._entered.get((outside, base))) is None:
            found, tried = [], list(shared.others)
            for entries in shared.entries:
                sure, unsure = entries.sift(self.tracker.quoting.runs)
                found, tried = found + sure, tried + unsure
            found += yield from self._viable(outside, tried)
            remember(self._entered, (outside, base), found, CACHE_SIZE)
        return found

    def _fill_run(
        self, position: Position, run: SourceRun, mask: Mask
    ) -> Generator[None, None, set[int]]:
        """Set the tokens that surely stay in the run. Returns those that must be verified."""
        automaton, follower, unverified = self.tracker.quoting, run.rule.follower, set[int]()
        runs, dead_ends = automaton.runs_of(run), automaton.dead_ends(position.state, run)
        own = np.zeros_like(mask) if dead_ends else mask
        if isinstance(run, BegunRun) or position.partial:
            for chunk, (sure, unsure) in enumerate(runs.ahead(run, position.partial)):
                inside, leaving = self._tokens_of(sure, follower)
                _set_bits(own, inside)
                unverified.update(leaving)
                if unsure := unsure - sure:
                    unverified |= set(chain(*self._tokens_of(unsure, follower))).difference(inside)
                if chunk:
                    yield from self.tracker.pause()
        else:
            openings = self._openings[runs, follower]
            own |= openings.inside
            unverified.update(openings.leaving)
        if dead_ends:
            risky = self._toward_dead_ends(dead_ends, run, runs, position.partial, own)
            unverified.update(risky)
            mask |= own & ~_set_bits(np.zeros_like(own), risky)
        return unverified

    def _toward_dead_ends(
        self, values: Sequence[str], run: SourceRun, runs: Runs, partial: bytes, own: Mask
    ) -> list[int]:
        """The tokens of `own` that may keep the quote a prefix of one of the values."""
        spell, key = runs.encoded.spell, folded(run.text)
        # Text that mixes folded and verbatim spellings is no literal prefix of any value.
        is_along = run.text and any(folded(value).startswith(key[:-1]) for value in values)
        if is_along and len(few := self._tokens.ids(own)) <= _FEW_TOKENS:
            return list(few.tolist())
        written = (spell(run.text) + run.escape).encode() + partial
        encoded = (spell(value).encode() for value in values)
        rests = {each[len(written) :] for each in encoded if each.startswith(written)}
        return _allowed_by(self._tokens_of(rests, run.rule.follower)[0], own)

    def _tokens_of(self, texts: set[bytes], follower: str) -> tuple[list[int], list[int]]:
        """The tokens that are a prefix of a text, and those with `follower` after a prefix."""
        ids, leaving = self._tokens.speller.ids, self._tokens.by_text_before(follower)
        prefixes = set[bytes]()
        for text in texts:
            while text and text not in prefixes:
                prefixes.add(text)
                text = text[:-1]
        return (
            [ids[prefix] for prefix in prefixes if prefix in ids],
            [token for prefix in prefixes if prefix in leaving for token in leaving[prefix]],
        )

    def _viable(self, start: Position, tokens: list[int]) -> Generator[None, None, list[int]]:
        """The tokens that the grammar accepts. They are tried in order, to skip dead prefixes."""
        tracker, dead, known = self.tracker, None, {b"": start}
        viable = []
        for token in sorted(tokens, key=self._tokens.vocabulary.tokens.__getitem__):
            text = self._tokens.vocabulary.tokens[token]
            if dead and text.startswith(dead):
                continue
            with suppress(*TOO_HARD):
                for size in range(1, len(text) + 1):
                    if (prefix := text[:size]) not in known:
                        known[prefix] = tracker.step(known[prefix[:-1]], prefix[-1:])
                    if known[prefix] is LOST:
                        dead = prefix
                        break
                else:
                    if tracker.is_viable(known[text]):
                        viable.append(token)
            yield from tracker.pause()
        return viable


def _set_bits(mask: Mask, tokens: list[int]) -> Mask:
    """Modifies the mask in place, and returns it."""
    if len(tokens) <= _FEW_TOKENS:
        data = mask.data.cast("B")
        for token in tokens:
            data[token >> 3] |= 1 << (token & 7)
    else:
        ids = np.array(tokens, np.uint32)
        np.bitwise_or.at(mask.view(np.uint32), ids >> 5, np.uint32(1) << (ids & 31))
    return mask


def _allowed_by(tokens: Iterable[int], mask: Mask) -> list[int]:
    words = mask.data
    return [token for token in tokens if words[token >> 5] >> (token & 31) & 1]
