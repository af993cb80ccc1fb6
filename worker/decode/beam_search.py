"""Beam search over choices, each with its own guide and stops. It ranks as transformers does."""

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
"""Each beam offers this times the width, as some candidates finish or repeat another's text."""
_CONSTRAINED_CANDIDATES = 16
"""Under a constraint, most of them may be the starts of the same few words."""
_RESERVE = 8
_REVIVALS = 32
"""These times the width bound how many beams are set aside, and how often one is taken up again."""


@dataclass(eq=False)
class _Beam:
    choice: Choice
    score: float = 0.0
    """The sum of its tokens' log probabilities."""
    events: tuple[Event, ...] = ()
    text: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    ranking: Ranking | None = None
    """The candidates for its next token, kept until every beam has been ranked."""
    tried: int = 0
    """How many of those candidates have had their turn."""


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
        """How many different answers it looks for."""
        self._generated = 0
        self._live: dict[Choice, _Beam] = {}
        self._finished: dict[str, _Beam] = {}
        self._best_spellings: dict[bytes, float] = {}
        self._reserve: list[tuple[float, _Beam]] = []
        """Under a constraint, beams that left candidates untried, with the best one's score."""
        self._revivals = _REVIVALS * self._width
        self._repeat: tuple[_Beam, _Beam] | None = None
        """The best successor of this step that was only another spelling, after its parent."""
        self.candidates = self._width * (
            _CONSTRAINED_CANDIDATES if first.request.plan else _CANDIDATES
        )
        self._keep(_Beam(first, events=tuple(first.end_if_spent())))

    @property
    def choices(self) -> list[Choice]:
        """The live beams, best first. With none, the search is over."""
        return list(self._live)

    def offer(self, choice: Choice, ranking: Ranking) -> None:
        self._live[choice].ranking = ranking

    def is_ranked(self, choice: Choice) -> bool:
        return self._live[choice].ranking is not None

    def advance(self, now: float) -> Generator[None, None, Children]:
        """Take a step, once every beam is ranked. Say which new beams follow from each old one.

        It yields where it can be paused. Any other beam in `choices` has been revived, and has to
        be computed again.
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
            # Transformers drops an ending outside the top `width`. A constraint may have too few.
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
        """The finished beams as choices, best first."""
        if not self._finished:
            raise EndstopError("No beam could go on: the model gave no allowed token a score.")
        events: list[Event] = [
            replace(event, choice=index)
            for index, beam in zip(self._request.choices, self._finished.values(), strict=False)
            for event in beam.events
            if isinstance(event, Delta | Finished)
        ]
        last = events[-1]
        assert isinstance(last, Finished)
        shown = sum(beam.choice.drawn for beam in self._finished.values())
        return [
            *events[:-1],
            replace(last, last=True, searched_tokens=max(self._generated - shown, 0)),
        ]

    def _successors(self, parents: list[_Beam], now: float) -> Iterator[tuple[_Beam, _Beam] | None]:
        """Best first, with a None for each try. A candidate is forked only when it is reached."""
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
            # Choices differ in their answers, so going back for another thought would find none.
            if parent.choice.is_reasoning:
                continue
            untried = parent.ranking.best[parent.tried :] if parent.ranking else []
            if untried and len(self._reserve) < _RESERVE * self._width:
                # A fork holds no pages, and the ranking would hold the whole batch's logits.
                kept = replace(parent, choice=parent.choice.fork(), ranking=None)
                self._reserve.append((parent.score + untried[0][1], kept))

    def _revive(self) -> None:
        """Spellings of a few texts can fill every beam. Then others are sought where they left."""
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
        """Whether the best live beam, if it ended now, would lose to a full set of others."""
        if len(self._finished) < self._wanted:
            return False
        worst = min(map(self._normalised_score, self._finished.values()))
        return all(self._normalised_score(beam) <= worst for beam in self._live.values())

    def _normalised_score(self, beam: _Beam) -> float:
        return float(beam.score / max(beam.choice.drawn, 1) ** self._length_penalty)
