"""Beam search, ranked as in transformers. Each beam is a choice with its own guide and stops."""

import hashlib
import heapq
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from endstop.contract.constraint import Literals
from endstop.contract.errors import EndstopError
from endstop.contract.events import Delta, Event, Finished
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.sampler import Ranking

Children = dict[Choice, list[Choice]]

_CANDIDATES = 4
"""A beam offers this many times the width in candidates, as some finish or are duplicates."""
_CONSTRAINED_CANDIDATES = 16
"""A constraint needs more candidates, since most may be prefixes of the same few words."""
_RESERVE = 8
_REVIVALS = 32
"""Multiplied by the width, these limit how many beams are set aside and how many are revived."""


@dataclass(eq=False)
class _Beam:
    choice: Choice
    score: float = 0.0
    """The cumulative logprob of the beam's tokens."""
    events: tuple[Event, ...] = ()
    text: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    ranking: Ranking | None = None
    """The candidates for the next token, kept until every beam has been ranked."""
    tried: int = 0
    """How many of the ranking's candidates have been tried."""


class BeamSearch:
    def __init__(self, first: Choice, vocabulary: Vocabulary) -> None:
        assert first.request.beam_search is not None
        self._request = first.request
        self._length_penalty = first.request.beam_search.length_penalty
        self._vocabulary = vocabulary
        self._width = len(first.request.choices)
        shape = first.request.plan.constraint.shape if first.request.plan else None
        labels = len(set(shape.options)) if isinstance(shape, Literals) else self._width
        self._wanted = min(self._width, labels)
        """How many different answers the search looks for."""
        self._generated = 0
        self._live: dict[Choice, _Beam] = {}
        self._finished: dict[str, _Beam] = {}
        self._best_spellings: dict[bytes, float] = {}
        self._reserve: list[tuple[float, _Beam]] = []
        """Constrained beams with untried candidates, each with its best untried score."""
        self._revivals = _REVIVALS * self._width
        self._repeat: tuple[_Beam, _Beam] | None = None
        """This step's best successor that only retokenises a known text, as (parent, successor)."""
        self.candidates = self._width * (
            _CONSTRAINED_CANDIDATES if first.request.plan else _CANDIDATES
        )
        self._keep(_Beam(first, events=tuple(first.end_if_spent())))

    @property
    def choices(self) -> list[Choice]:
        """The live beams, best first. The search is over when there are none."""
        return list(self._live)

    def offer(self, choice: Choice, ranking: Ranking) -> None:
        self._live[choice].ranking = ranking

    def is_ranked(self, choice: Choice) -> bool:
        return self._live[choice].ranking is not None

    def advance(self, now: float) -> Generator[None, None, Children]:
        """Take a step, once every beam is ranked. Return the new beams that follow each old one.

        The generator yields where it can be paused. A beam in `choices` that is no one's child has
        been revived, and has to be computed again.
        """
        children: Children = {choice: [] for choice in self._live}
        parents, self._live = list(self._live.values()), {}
        self._repeat = None
        self._generated += len(parents)
        ranks = count()
        for successor in self._successors(parents, now):
            if successor is None:
                yield
                continue
            rank, (parent, beam) = next(ranks), successor
            if not beam.choice.finished:
                children[parent.choice].append(beam.choice)
            # Transformers drops a finished beam outside the top `width`. A constraint needs it.
            elif rank >= self._width and self._request.plan is None:
                continue
            self._keep(beam)
            if len(self._live) == self._width:
                break
        if not (self._live or self._finished) and (repeat := self._repeat):
            children[repeat[0].choice] += [] if repeat[1].choice.finished else [repeat[1].choice]
            self._keep(repeat[1])
        self._set_aside(parents)
        if not self._live:
            self._revive()
        if self._is_decided():
            self._live = {}
            return {choice: [] for choice in children}
        return children

    def results(self) -> list[Event]:
        """Return the events of the finished beams, as choices from best to worst."""
        if not self._finished:
            raise EndstopError("Beam search found no reply: no allowed token had a finite score.")
        events: list[Event] = [
            replace(event, choice=index)
            for index, beam in zip(self._request.choices, self._finished.values(), strict=False)
            for event in beam.events
            if isinstance(event, Delta | Finished)
        ]
        last = events[-1]
        assert isinstance(last, Finished)
        shown = sum(beam.choice.generated for beam in self._finished.values())
        return [
            *events[:-1],
            replace(last, last=True, searched_tokens=max(self._generated - shown, 0)),
        ]

    def _successors(self, parents: list[_Beam], now: float) -> Iterator[tuple[_Beam, _Beam] | None]:
        """Yield (parent, successor), best first, and None at each pause. Forks are made lazily."""
        order = count()
        queue: list[tuple[float, int, _Beam, int | _Beam]] = []

        def offer_next(parent: _Beam) -> None:
            best = parent.ranking.best if parent.ranking else []
            for token, score in best[parent.tried : parent.tried + 1]:
                heapq.heappush(queue, (-parent.score - score, next(order), parent, token))

        for parent in parents:
            offer_next(parent)
        taken: set[tuple[_Beam, int | None]] = set()
        while queue:
            yield None
            _, _, parent, step = heapq.heappop(queue)
            if isinstance(step, _Beam):
                beam = step
            else:
                parent.tried += 1
                offer_next(parent)
                choice = parent.choice.fork()
                token = choice.accept(step)
                if (parent, token) in taken:
                    continue
                taken.add((parent, token))
                beam = self._extended(parent, choice, token, now)
                if token != step:  # A closing overruled it, so queue it again at its real score.
                    heapq.heappush(queue, (-beam.score, next(order), parent, beam))
                    continue
            if self._request.plan is None or self._is_best_spelling(beam):
                yield parent, beam
            else:
                self._repeat = self._repeat or (parent, beam)

    def _set_aside(self, parents: list[_Beam]) -> None:
        for parent in parents if self._request.plan else ():
            # Choices must differ in their answers, which other reasoning is unlikely to change.
            if parent.choice.is_reasoning:
                continue
            untried = parent.ranking.best[parent.tried :] if parent.ranking else []
            if untried and len(self._reserve) < _RESERVE * self._width:
                # A fork holds no pages, and the ranking would hold the whole batch's logits.
                kept = replace(parent, choice=parent.choice.fork(), ranking=None)
                self._reserve.append((parent.score + untried[0][1], kept))

    def _revive(self) -> None:
        """If the beams ended in too few different answers, resume the best that were set aside."""
        if len(self._finished) < self._wanted:
            self._reserve.sort(key=lambda entry: entry[0])
            for _ in range(min(self._width, self._revivals, len(self._reserve))):
                self._keep(self._reserve.pop()[1])
                self._revivals -= 1

    def _extended(self, parent: _Beam, choice: Choice, token: int | None, now: float) -> _Beam:
        assert parent.ranking
        score, text, logprob, constrained = parent.score, parent.text.copy(), None, None
        if token is not None:
            score += parent.ranking.score(token)
            text.update(self._vocabulary.tokens[token])
            if self._request.logprobs is not None:
                logprob = parent.ranking.logprob(token, self._request.logprobs)
            if self._request.field_report:
                constrained = parent.ranking.constrained_logprob(token)
        choice.output.clock(now)
        events = choice.record(token, logprob, constrained)
        return _Beam(choice, score, (*parent.events, *events), text)

    def _is_best_spelling(self, beam: _Beam) -> bool:
        """Keep one tokenisation of each text. Otherwise variants of forced text fill the beams."""
        key = beam.text.digest() + bytes([beam.choice.finished])
        if key in self._best_spellings and self._best_spellings[key] >= beam.score:
            return False
        self._best_spellings[key] = beam.score
        return True

    def _keep(self, beam: _Beam) -> None:
        if not beam.choice.finished:
            self._live[beam.choice] = beam
            return
        text = "".join(e.text for e in beam.events if isinstance(e, Delta) and not e.reasoning)
        self._finished[text] = max(self._finished.get(text, beam), beam, key=self._normalised_score)
        ranked = sorted(self._finished.items(), key=lambda item: -self._normalised_score(item[1]))
        self._finished = dict(ranked[: self._width])

    def _is_decided(self) -> bool:
        """Whether the best live beam, if it ended now, would lose to enough finished beams."""
        if len(self._finished) < self._wanted:
            return False
        worst = min(map(self._normalised_score, self._finished.values()))
        return all(self._normalised_score(beam) <= worst for beam in self._live.values())

    def _normalised_score(self, beam: _Beam) -> float:
        return float(beam.score / max(beam.choice.generated, 1) ** self._length_penalty)
