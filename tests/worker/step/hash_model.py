"""A model whose logits are a hash of exactly what a real model would read from its state.

So a stale page, a wrong slot or a wrong replay changes the output. `reference_logprobs` computes
the same function from the tokens alone, with no pages or slots.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from hashlib import blake2b
from itertools import pairwise
from random import Random
from unittest.mock import patch

import numpy as np
import torch

from endstop.contract.vocabulary import Vocabulary
from endstop.worker.backend import TorchBackend
from endstop.worker.decode.sampler import Sampler
from endstop.worker.drafts import drafter as drafting
from endstop.worker.drafts.drafter import Drafter
from endstop.worker.drafts.proposer import Proposal, Proposer
from endstop.worker.options import WorkerOptions
from endstop.worker.schedule.cache import CacheManager
from endstop.worker.schedule.hybrid_cache import HybridCacheManager
from endstop.worker.schedule.layout import (
    LOGGED_TOKENS,
    NO_WINDOW,
    DeltaShape,
    KvShape,
    StateLayout,
)
from endstop.worker.schedule.pages import PAGE
from endstop.worker.schedule.recurrence import NO_STATE
from endstop.worker.schedule.scheduler import Scheduler
from endstop.worker.step import beams, overlap, sampling, throttle
from endstop.worker.step.core import EngineCore

LETTERS = Vocabulary(tuple(bytes([each]) for each in b"abcdefg."), frozenset({7}), frozenset({7}))
POISON = 99
"""A pass with this token always fails."""


def layout_of(*windows, recurrent=False):
    kv = {layer: KvShape(1, 1, window) for layer, window in enumerate(windows)}
    deltas = {len(kv): DeltaShape(1, 1, 1, 1, 4)} if recurrent else {}
    return StateLayout(kv, tuple((layer,) for layer in kv), deltas)


FULL = layout_of(NO_WINDOW)
WINDOWED = layout_of(20, NO_WINDOW, 33)
HYBRID = layout_of(NO_WINDOW, recurrent=True)


class HashModel:
    def __init__(self, layout, pages, slots):
        self.layout, self.state = layout, self
        self.fail_next = False
        """Fail the next pass of several spans, after it has written the state of some."""
        self.passes = []
        """The tokens of each span of each pass."""
        self.pending_tokens = 0
        self._pages = np.full((pages, PAGE), -1)
        self._slots = [None] * slots
        self._random = Random(0)

    def copy_page(self, source, target):
        self._pages[target] = self._pages[source]

    def forward(self, batch):
        self._check_for_races(batch)
        batch.fill_pending(torch.from_numpy(batch.tokens))
        self.pending_tokens += len(batch.pending.rows) if batch.pending else 0
        spans = list(enumerate(pairwise(batch.bounds.tolist())))
        self.passes.append([end - start for _, (start, end) in spans])
        self._random.shuffle(spans)
        fails = POISON in batch.tokens
        if self.fail_next and len(spans) > 1:
            fails, self.fail_next = True, False
        hidden = {}
        for span, (start, end) in spans[: self._random.randint(1, len(spans)) if fails else None]:
            hidden.update(enumerate(self._run_span(batch, span, slice(start, end)), start))
        if fails:
            raise RuntimeError("out of memory")
        return _logits([hidden[row] for row in batch.outputs.tolist()])

    def _check_for_races(self, batch):
        # Not `assert`: the core would take that for a failed pass, and retry it.
        if len(set(batch.slots.flat)) < batch.slots.size:
            raise SystemExit("two tokens write one place in a page")
        if self.layout.recurrent:
            users = Counter(slot for s, _, t, _ in batch.recurrences.tolist() for slot in {s, t})
            if any(users[target] > 1 for target in batch.recurrences[:, 2].tolist()):
                raise SystemExit("one span writes a slot that another uses")
            if batch.recurrences[:, 3].max() > LOGGED_TOKENS:
                raise SystemExit("a draft overflows the log")

    def _run_span(self, batch, span, rows):
        hidden, positions = batch.tokens[rows].tolist(), batch.positions[rows].tolist()
        if self.layout.recurrent:
            source, replay, target, draft = batch.recurrences[span].tolist()
            state, log = (0, []) if source == NO_STATE else self._slots[source]
            states = [state, *_recur(state, log[:replay] + hidden)]
            self._slots[target] = states[-1 - draft], hidden[len(hidden) - draft :]
            hidden = states[1 + replay :]
        for group, window in enumerate(self.layout.windows):
            self._pages.flat[batch.slots[group, rows]] = _keys(group, positions, hidden)
            keys = self._pages[list(batch.tables[span][group])].ravel().tolist()
            hidden = _attend(keys, positions, window)
        return hidden


def reference_logprobs(layout, tokens):
    """[tokens, vocabulary]: the logprobs of what follows each token."""
    hidden, positions = _recur(0, tokens) if layout.recurrent else tokens, range(len(tokens))
    for group, window in enumerate(layout.windows):
        hidden = _attend(_keys(group, positions, hidden), positions, window)
    return _logits(hidden).log_softmax(1)


def _recur(state, inputs):
    return [state := hash((state, each)) for each in inputs]


def _keys(group, positions, hidden):
    return [hash((group, *each)) for each in zip(positions, hidden, strict=True)]


def _attend(keys, positions, window):
    return [hash(tuple(keys[max(each + 1 - window, 0) : each + 1])) for each in positions]


def _logits(hidden):
    data = b"".join(blake2b(b"%d" % each, digest_size=4 * len(LETTERS)).digest() for each in hidden)
    shares = np.frombuffer(data, np.uint32).reshape(-1, len(LETTERS)) / 2**32
    return torch.from_numpy(3 * shares).float()


class Prophet(Proposer):
    """Knows the replies, by request and choice, and gets a share of its guesses wrong."""

    def __init__(self, replies, wrong):
        super().__init__(LETTERS)
        self._replies, self._wrong, self._random = replies, wrong, Random(0)

    def proposals(self, choice):
        for token in self._replies.get((choice.request.id, choice.index), [])[choice.generated :]:
            wrong = self._random.random() < self._wrong
            yield Proposal((token + wrong) % len(LETTERS), 1.0, (), None, {})
        yield Proposal(None, 0.0, (), None, {})


class Overruling:
    """A grammar and its guide. It allows anything, and replaces some tokens as a closing does."""

    shortest_tokens, complete, closed_early, hint = 0, False, False, None
    closed_at, loop_ends, exhausted, withheld = None, (), False, 0

    def guide(self, budget=None, stop_repetition=False):
        return self

    fork = guide

    def completeness(self):
        return lambda text: True

    def prepare(self, deadline):
        return True

    def mask(self):
        return np.array([127], np.int32)

    def advance(self, token):
        return 6 if token < 2 else token


class Clock:
    """Replaces the step loop's clock, so that a test's pauses are the same on every machine."""

    def __init__(self, pause=lambda: 0.0):
        self.now, self._pause = 0.0, pause

    def __call__(self):
        self.now += 5e-6 + self._pause()
        return self.now

    @contextmanager
    def in_use(self):
        with ExitStack() as patches:
            for module in (beams, drafting, overlap, throttle, sampling):
                patches.enter_context(patch.object(module, "perf_counter", self))
            yield self


def hash_core(
    layout,
    pages=300,
    slots=24,
    sequences=8,
    tokens=256,
    cache_prefixes=True,
    proposer=None,
    asynchronous=False,
    batch_invariant=True,
):
    model = HashModel(layout, pages, slots)
    manager = HybridCacheManager if layout.recurrent else CacheManager
    cache = manager(layout, pages, slots, model.copy_page, tokens, cache_prefixes)
    sampler = Sampler(len(LETTERS), [], torch.device("cpu"))
    # At these costs every token of a draft is free.
    drafter = proposer and Drafter(proposer, [1000.0] * (tokens + 1))
    backend = TorchBackend(WorkerOptions())
    backend.asynchronous, backend.batch_invariant = asynchronous, batch_invariant
    return EngineCore(model, Scheduler(cache, sequences), sampler, LETTERS, drafter, backend)
