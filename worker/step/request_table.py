"""The requests inside the engine: their live choices, their events, and their failures."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from endstop.contract.errors import EndstopError
from endstop.contract.events import Event
from endstop.contract.guide import Grammar
from endstop.contract.request import Request
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.rows import SamplingRow
from endstop.worker.schedule.scheduler import Scheduler
from endstop.worker.vision.prompt import EncodedImages

if TYPE_CHECKING:
    from endstop.worker.step.decoding import Decoding

log = logging.getLogger(__name__)


Scorer = Callable[["RequestState", Choice, torch.Tensor], None]
"""A scorer is called after each pass, with a row of logits for each scored token in the pass."""


@dataclass(eq=False)
class RequestState:
    """A request in the engine. Its first choice computes the prompt, and the rest fork from it."""

    request: Request
    grammar: Grammar | None = None
    images: EncodedImages | None = None
    decodings: Sequence["Decoding"] = ()
    """The last decoding generates the tokens. The two flags below sum up all of them."""
    allows_drafts: bool = False
    needs_all_logits: bool = True
    choices: list[Choice] = field(default_factory=list)
    scorers: dict[Choice, Scorer] = field(default_factory=dict)
    """The sequences that are being scored: the prompt, or a fork for each option."""
    held: list[Event] = field(default_factory=list)
    """Events wait here while there are scorers, since they report the scores."""
    failed: bool = False
    finished: bool = False
    """The caller sets this once it has had every event, and so has nothing to cancel."""


@dataclass(slots=True)
class ChoiceToSample:
    """A choice that gets its next tokens from a forward pass."""

    state: RequestState
    choice: Choice
    first_row: int
    """The index of the choice's first row in the pass's logits."""
    draft: list[int]
    rows: list[SamplingRow]
    """One row for the next token, and one after each draft token that the constraint allows."""


Outcome = tuple[RequestState, Event | EndstopError]


@dataclass(eq=False)
class RequestTable:
    scheduler: Scheduler[Choice]
    vocabulary: Vocabulary
    check_device: Callable[[Exception], None]
    """This function raises if an error has left the device unusable."""
    live: dict[Choice, RequestState] = field(default_factory=dict)
    on_retire: list[Callable[[Choice], object]] = field(default_factory=list)
    """These callbacks drop whatever is kept for a choice that has ended or was cancelled."""
    _outcomes: list[Outcome] = field(default_factory=list)

    @property
    def idle(self) -> bool:
        return not self.live and not self._outcomes

    def start(self, state: RequestState, index: int) -> Choice:
        choice = Choice(state.request, index, self.vocabulary, state.grammar)
        state.choices.append(choice)
        self.live[choice] = state
        return choice

    def emit(self, state: RequestState, events: Iterable[Event]) -> None:
        if state.scorers:
            state.held += events
        else:
            self._outcomes += [(state, event) for event in events]

    def start_scoring(
        self, state: RequestState, sequence: Choice, start: int, scorer: Scorer
    ) -> None:
        """Send `scorer` the logits of the sequence's tokens, from position `start` on."""
        sequence.scores_prompt, sequence.scored_from = True, start
        state.scorers[sequence] = scorer
        self.live[sequence] = state

    def end_scoring(self, state: RequestState, sequence: Choice) -> None:
        sequence.scores_prompt = False
        del state.scorers[sequence]
        held, state.held = state.held, []
        self.emit(state, held)

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def retire(self, choice: Choice) -> None:
        if state := self.live.pop(choice, None):
            self.scheduler.remove(choice)
            for decoding in state.decodings:
                decoding.forget(state, choice)
            for forget in self.on_retire:
                forget(choice)

    def cancel(self, state: RequestState) -> None:
        for choice in (*state.choices, *state.scorers):
            self.retire(choice)

    @contextmanager
    def isolating(self, state: RequestState) -> Iterator[None]:
        """An exception in the block fails this request, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(state, error)

    def fail(self, state: RequestState, error: Exception) -> None:
        if not isinstance(error, EndstopError):
            self.check_device(error)
        if state.failed:
            return
        state.failed = True
        self.cancel(state)
        if not isinstance(error, EndstopError):
            log.error("Request %r failed", state.request.id, exc_info=error)
            error = EndstopError(f"Generation failed with {type(error).__name__}. See the log.")
        self._outcomes.append((state, error))
