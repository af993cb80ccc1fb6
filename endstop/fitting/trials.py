"""Tries candidate tasks on held-out rows, through the gateway and engine that will serve them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tqdm import tqdm

from endstop.batch import exact_numbers
from endstop.batch.answers import Answer
from endstop.batch.asking import Extracted, ask
from endstop.batch.local_model import EngineModel
from endstop.batch.tasks import TaskPrompt, task_prompt
from endstop.checkpoint.task_folder import write_task
from endstop.evaluation.comparing import Comparison, compare, unanswered
from endstop.evaluation.scores import Scores, score
from endstop.fitting.calibration.thresholds import Judged
from endstop.fitting.labels.rows import Row
from endstop.gateway.tasks.guesses import guessed_pointers
from endstop.gateway.tasks.nulls import omissible_keys
from endstop.gateway.tasks.task import Task
from endstop.grammar_cache.schema.dialect import pointer_step


@dataclass
class Trial:
    """How one candidate did."""

    task: Task
    comparisons: list[list[Comparison]] = field(default_factory=list)
    values: list[Judged] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """The message of each row that failed."""
    guesses: set[tuple[int, str]] = field(default_factory=set)
    """The row's number and the pointer of each overruled quote that could be null."""
    without_guesses: list[list[Comparison]] = field(default_factory=list)
    """What `comparisons` would be if the task dropped its guesses."""

    @property
    def scores(self) -> Scores:
        return score(self.comparisons)

    def at_its_best(self) -> "Trial":
        """Dropping guesses delays a stream, so a task does it only if that raises its F1.

        An adapter never does. Its overruled quotes are often right, because the mask has only
        mended a slip in copying, and a few held-out rows can hide that.
        """
        if self.task.method == "adapter":
            return self
        if score(self.without_guesses).overall.f1.value <= self.scores.overall.f1.value:
            return self
        task = self.task.model_copy(update={"drops_guesses": True})
        values = [each for each in self.values if (each.row, each.pointer) not in self.guesses]
        return replace(self, task=task, comparisons=self.without_guesses, values=values)


async def served(model: EngineModel, task: Task, folder: Path | None = None) -> TaskPrompt:
    """Serves a task as it will be stored. `folder` has its adapter, if it has one."""
    with TemporaryDirectory() as empty:
        write_task(task, folder := folder or Path(empty))
        return task_prompt(task, await model.add_task(folder)).without_enum_options()


async def try_task(
    model: EngineModel, task: Task, prompts: Sequence[TaskPrompt], rows: Sequence[Row]
) -> Trial:
    """Each row is asked with the prompt beside it."""
    trial, nullable = Trial(task), omissible_keys(task.structured_outputs.get("json"))
    bar = tqdm(
        desc=f"Trying {task.method}", total=len(rows), unit="row", mininterval=1, smoothing=0
    )

    async def answered(prompt: TaskPrompt, row: Row) -> Extracted | Answer:
        outcome = await ask(prompt, dict(zip(task.columns, row.texts, strict=True)), model.answer)
        bar.update()
        return outcome

    with bar:
        outcomes = await asyncio.gather(*map(answered, prompts, rows))
    for row, prompt, outcome in zip(rows, prompts, outcomes, strict=True):
        if isinstance(outcome, Extracted):
            is_json = prompt.schema is not None
            document: Any = exact_numbers.loads(outcome.text) if is_json else outcome.text
            trial.comparisons.append(found := compare(row.label, document, prompt.schema))
            trial.values += _judged(row, found, outcome)
            if guesses := guessed_pointers(outcome.fields, outcome.closed_fields, nullable):
                trial.guesses.update((row.number, pointer) for pointer in guesses)
                nulls = {key: None for key in document if f"/{pointer_step(key)}" in guesses}
                found = compare(row.label, document | nulls, prompt.schema)
        else:
            trial.comparisons.append(found := unanswered(row.label, prompt.schema))
            trial.errors.append(str(outcome.body["error"]["message"]))
        trial.without_guesses.append(found)
    return trial


def _judged(row: Row, comparisons: Sequence[Comparison], reply: Extracted) -> list[Judged]:
    reports = {each["pointer"]: each for each in reply.fields}
    return [
        Judged(
            row.number,
            report["pointer"],
            report["confidence"] or 0,
            each.right,
            is_null=each.answered is None,
            is_flagged="review" in report or "conflict" in report,
        )
        for each in comparisons
        if (report := reports.get(each.pointer))
    ]
