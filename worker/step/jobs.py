"""The requests inside the engine: their live choices, their events, and their failures."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from endstop.contract.errors import EndstopError
from endstop.contract.events import Event, Logprob
from endstop.contract.guide import Grammar
from endstop.contract.request import Request
from endstop.contract.vocabulary import Vocabulary
from endstop.worker.decode.choice import Choice
from endstop.worker.schedule.scheduler import Scheduler

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """A request inside the engine. Its first choice reads the prompt, and the rest fork from it."""

    request: Request
    grammar: Grammar | None = None
    choices: list[Choice] = field(default_factory=list)
    prompt_scores: list[Logprob] = field(default_factory=list)
    failed: bool = False
    side_sequences: set[Choice] = field(default_factory=set)
    """They draw nothing, but compute what the choices' events are to report."""
    held: list[Event] = field(default_factory=list)
    """The events that wait for those."""


Outcome = tuple[Job, Event | EndstopError]


class RequestTable:
    def __init__(
        self,
        scheduler: Scheduler[Choice],
        vocabulary: Vocabulary,
        check_device: Callable[[Exception], None],
    ) -> None:
        """`check_device` raises if an error has left the device unusable."""
        self.check_device = check_device
        self.scheduler = scheduler
        self.vocabulary = vocabulary
        self.live: dict[Choice, Job] = {}
        self.on_retire: list[Callable[[Job, Choice], object]] = []
        """Called when a choice ends or is cancelled, to drop whatever else is kept for it."""
        self._outcomes: list[Outcome] = []

    @property
    def idle(self) -> bool:
        return not self.live and not self._outcomes

    def start(self, state: Job, index: int) -> Choice:
        choice = Choice(state.request, index, self.vocabulary, state.grammar)
        state.choices.append(choice)
        self.live[choice] = state
        return choice

    def emit(self, state: Job, events: Iterable[Event]) -> None:
        if state.side_sequences:
            state.held += events
        else:
            self._outcomes += [(state, event) for event in events]

    def start_side_sequence(self, state: Job, parent: Choice, fork: Choice) -> None:
        state.side_sequences.add(fork)
        self.live[fork] = state
        self.scheduler.fork(parent, fork)

    def end_side_sequence(self, state: Job, fork: Choice) -> None:
        self.retire(fork)
        state.side_sequences.remove(fork)
        held, state.held = state.held, []
        self.emit(state, held)

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def retire(self, choice: Choice) -> None:
        if state := self.live.pop(choice, None):
            self.scheduler.remove(choice)
            for forget in self.on_retire:
                forget(state, choice)

    def cancel(self, state: Job) -> None:
        for choice in (*state.choices, *state.side_sequences):
            self.retire(choice)

    @contextmanager
    def isolating(self, state: Job) -> Iterator[None]:
        """An exception in the block fails this job, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(state, error)

    def fail(self, state: Job, error: Exception) -> None:
        if not isinstance(error, EndstopError):
            self.check_device(error)
        if state.failed:
            return
        state.failed = True
        self.cancel(state)
        if not isinstance(error, EndstopError):
            log.error("Request %r failed", state.request.id, exc_info=error)
            error = EndstopError(f"Generation failed with {type(error).__name__}.")
        self._outcomes.append((state, error))
