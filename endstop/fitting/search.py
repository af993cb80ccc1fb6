"""Tries the methods that suit the number of rows: no fitting, examples and an adapter."""

import asyncio
import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from endstop.assembly import ModelAssets
from endstop.batch import exact_numbers
from endstop.batch.local_model import EngineModel
from endstop.checkpoint.pretrained import load_config
from endstop.config.settings import ServeSettings
from endstop.fitting.adapter.steps import Steps, TrainingPlan, plan_steps
from endstop.fitting.examples import choose_examples
from endstop.fitting.labels.rows import FEWEST_TO_HOLD_OUT, Row, hold_out
from endstop.fitting.labels.targets import Target, Targets
from endstop.fitting.trials import Trial, served, try_task
from endstop.gateway.tasks.task import Task
from endstop.grammar_cache.cache import GrammarCache
from endstop.worker.loading import choose_backend
from endstop.worker.weights.formats import format_of
from endstop.worker.weights.layouts import TRANSFORMERS

log = logging.getLogger("endstop")

_MOST_FOR_EXAMPLES = 50
"""With more rows than this, examples are tried only if no adapter can be trained."""
_EXAMPLE_TOKENS = 4096
_LEAST_REPLY_TOKENS, _REPLY_TO_LABEL = 512, 4


@dataclass(frozen=True)
class Candidates:
    """The task of each method, before it has learnt anything."""

    unfitted: Task
    examples: Task
    adapter: Task


@dataclass
class Search:
    settings: ServeSettings
    assets: ModelAssets
    grammars: GrammarCache
    runner: asyncio.Runner
    checker: Targets
    candidates: Candidates
    folder: Path
    """Where the adapter is written."""
    trials: list[Trial] = field(default_factory=list)
    """The first is the unfitted model's."""
    held_out: list[Row] = field(default_factory=list)
    is_cross_validated: bool = False
    plan: TrainingPlan = field(default_factory=TrainingPlan)
    no_adapter: str | None = None
    """Why no adapter could be trained."""

    @property
    def best(self) -> Trial:
        """A tie goes to the later method, whose prompts and replies are shorter."""
        scored = [(each.scores, each) for each in map(Trial.at_its_best, reversed(self.trials))]
        return max(scored, key=lambda p: (p[0].overall.f1.value, p[0].fields_right.value))[1]

    def run(self, rows: Sequence[Row], targets: Sequence[Target]) -> None:
        distinct = list({row.key: row for row in rows}.values())
        self.is_cross_validated = len(distinct) < FEWEST_TO_HOLD_OUT
        self.held_out = distinct if self.is_cross_validated else hold_out(rows)
        unseen = set() if self.is_cross_validated else {row.key for row in self.held_out}
        learnt = [each for each in targets if each.row.key not in unseen]
        later = [each for each in targets if each.row.key in unseen]
        # A small model that loops would otherwise fill the context, for each held-out row.
        longest = max(self._tokens_in(exact_numbers.dumps(row.label)) for row in rows)
        limit = max(_LEAST_REPLY_TOKENS, _REPLY_TO_LABEL * longest)
        self.settings = self.settings.model_copy(update={"default_max_tokens": limit})
        with self._engine() as model:
            self._try(model, self.candidates.unfitted)
            self.plan = self._plan(model, learnt, later)
            if not self.plan.steps:
                self._try_examples(model, learnt)
                return
        del model
        self.no_adapter = self._train(self.plan.steps)
        with self._engine() as model:
            if len(distinct) <= _MOST_FOR_EXAMPLES or self.no_adapter:
                self._try_examples(model, learnt)
            if not self.no_adapter:
                self._try(model, self.candidates.adapter, self.folder)

    def learn_held_out(self) -> bool:
        """Trains the adapter further. Returns False, with the adapter as it was, if that fails."""
        return bool(self.plan.last_steps) and self._train(self.plan.last_steps) is None

    def _plan(
        self, model: EngineModel, learnt: Sequence[Target], held_out: Sequence[Target]
    ) -> TrainingPlan:
        """The plan has no steps if there is to be no adapter."""
        if self.is_cross_validated:
            return TrainingPlan()
        if reason := self._why_not_trainable():
            self.no_adapter = reason
            return TrainingPlan()
        # With no examples, the chat is the adapter's.
        bare = self.candidates.adapter.model_copy(update={"method": "examples"})
        prompt = self.runner.run(served(model, bare))
        return self.runner.run(plan_steps(model, prompt, self.checker, learnt, held_out))

    def _tokens_in(self, text: str) -> int:
        return len(self.assets.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @contextmanager
    def _engine(self) -> Iterator[EngineModel]:
        """An engine takes most of a GPU's memory, so none is alive during training."""
        _free_memory()
        model = EngineModel(self.settings, self.assets, self.grammars, logs_abilities=False)
        try:
            yield model
        finally:
            self.runner.run(model.aclose())

    def _try(self, model: EngineModel, task: Task, folder: Path | None = None) -> None:
        prompts = [self.runner.run(served(model, task, folder))] * len(self.held_out)
        self._record(self.runner.run(try_task(model, task, prompts, self.held_out)))

    def _try_examples(self, model: EngineModel, targets: Sequence[Target]) -> None:
        room = min(model.pipeline.options.max_model_len // 2, _EXAMPLE_TOKENS)

        def with_examples(without: Row | None) -> Task:
            others = [each for each in targets if not without or each.row.key != without.key]
            chosen = choose_examples(others, room, self._tokens_in)
            return self.candidates.examples.model_copy(update={"examples": chosen})

        if not (task := with_examples(None)).examples:
            return
        if not self.is_cross_validated:
            self._try(model, task)
            return
        prompts = [self.runner.run(served(model, with_examples(row))) for row in self.held_out]
        self._record(self.runner.run(try_task(model, task, prompts, self.held_out)))

    def _record(self, trial: Trial) -> None:
        self.trials.append(trial)
        log.info("F1 %.2f, %s", trial.scores.overall.f1.value, trial.task.method)

    def _why_not_trainable(self) -> str | None:
        checkpoint, options = self.assets.checkpoint, self.settings.worker
        if options.load_format == "dummy":
            return "the weights are random"
        if not (checkpoint.has("config.json") and TRANSFORMERS.is_in(checkpoint.folder)):
            return "training needs the weights in Hugging Face's format"
        if format_of(load_config(checkpoint, "hf"), options.quantization):
            return "the checkpoint is quantised. Fit its original, and serve with --quantization"
        return None

    def _train(self, steps: Steps) -> str | None:
        """Returns the cause if the training failed."""
        from endstop.fitting.adapter.training import CannotTrain, train

        _free_memory()
        config = load_config(self.assets.checkpoint, "hf")
        backend = choose_backend(self.settings.worker)
        try:
            train(self.assets.checkpoint.folder, config, steps, backend, self.folder)
        except CannotTrain as error:
            return error.message
        return None


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
