"""From labelled rows to a task, and to a report of how well it did."""

import asyncio
import gc
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from endstop.assembly import open_model, start_grammars
from endstop.checkpoint.base_model import base_checkpoint
from endstop.config.fit_settings import FitSettings
from endstop.contract.constraint import (
    DEFAULT_WHITESPACE,
    Constraint,
    GrammarText,
    JsonSchema,
    Literals,
    Regex,
    StructuralTag,
)
from endstop.contract.errors import EndstopError, StartupError
from endstop.evaluation.scores import Scores
from endstop.fitting.calibration.review import Bound, calibrate
from endstop.fitting.calibration.thresholds import CONFIDENCE
from endstop.fitting.examples import instruction
from endstop.fitting.labels.rows import FEWEST_ROWS, Row
from endstop.fitting.labels.targets import CheckedLabels, Targets
from endstop.fitting.search import Candidates, Search
from endstop.gateway.tasks.chats import with_nulls_omitted
from endstop.gateway.tasks.task import BaseCheckpoint, Method, Task


@dataclass(frozen=True)
class FitReport:
    """This is stored with the task, so it holds no cell and no label."""

    rows: int
    held_out: int
    is_cross_validated: bool
    """True if each row was held out in turn."""
    teacher: str | None
    """The model that labelled some of the rows."""
    teacher_rows: int
    is_scored_by_teacher: bool
    """True if the held-out labels are the teacher's, so that scores only measure agreement."""
    scores: dict[Method, Scores]
    without_guesses: Scores | None
    """The scores of the method that was kept, if it drops its guesses."""
    failed: dict[Method, int]
    no_adapter: str | None
    learnt_held_out: bool
    """True if the adapter was trained on the held-out rows too, after they were scored."""
    max_error: float | None
    confidence: float
    values: Bound | None
    nulls: Bound | None


Naming = Callable[[str, dict[int, str]], None]
"""Tells the user of some rows: what became of them, and the cause by each row's number."""


def fit_task(
    rows: Sequence[Row],
    constraint: Constraint,
    prompt: str,
    teacher: str | None,
    settings: FitSettings,
    folder: Path,
    name_rows: Naming,
) -> tuple[Task, FitReport]:
    """Any adapter is left in `folder`."""
    serving = settings.job.serving
    assets = open_model(serving)
    if not assets.can_chat:
        raise StartupError(f"{settings.model} has no chat template, which a task needs.")
    with ExitStack() as stack:
        runner = stack.enter_context(asyncio.Runner())
        grammars = start_grammars(serving, assets)
        stack.callback(lambda: runner.run(grammars.aclose()))
        gc.enable()
        written, omissible = with_nulls_omitted(replace(constraint, whitespace=None))
        checker = Targets(grammars, constraint, written, omissible)
        checked = runner.run(checker.check(rows))
        rows = _usable(rows, checked, name_rows)
        assets.checkpoint.fetch_weights(serving.worker.load_format)
        base = base_checkpoint(assets.checkpoint, serving.worker.load_format)
        candidates = _candidates(base, constraint, omissible, prompt, settings)
        search = Search(serving, assets, grammars, runner, checker, candidates, folder)
        search.run(rows, checked.targets)
    name_rows("Not trained on", search.plan.left_out)
    best = search.best
    if len(best.errors) == len(search.held_out):
        raise EndstopError(f"Every held-out row failed. The first: {best.errors[0]}")
    can_bound = not search.is_cross_validated
    (values, value_bound), (nulls, null_bound) = (
        calibrate([v for v in best.values if v.is_null == is_null], settings.max_error, can_bound)
        for is_null in (False, True)
    )
    # A threshold's guarantee is only for the very model that wrote the held-out values.
    has_threshold = any(bound and bound.passed for bound in (value_bound, null_bound))
    learnt_held_out = (
        best.task.method == "adapter" and not has_threshold and search.learn_held_out()
    )
    report = FitReport(
        rows=len(rows),
        held_out=len(search.held_out),
        is_cross_validated=search.is_cross_validated,
        teacher=teacher,
        teacher_rows=sum(row.by_teacher for row in rows),
        is_scored_by_teacher=any(row.by_teacher for row in search.held_out),
        scores={each.task.method: each.scores for each in search.trials},
        without_guesses=best.scores if best.task.drops_guesses else None,
        failed={each.task.method: len(each.errors) for each in search.trials},
        no_adapter=search.no_adapter,
        learnt_held_out=learnt_held_out,
        max_error=settings.max_error,
        confidence=CONFIDENCE,
        values=value_bound,
        nulls=null_bound,
    )
    learnt = {"values": values, "nulls": nulls, "report": asdict(report)}
    return best.task.model_copy(update=learnt), report


def _usable(rows: Sequence[Row], checked: CheckedLabels, name_rows: Naming) -> list[Row]:
    name_rows("Left out, since the label can't be a reply", checked.invalid)
    name_rows("The label isn't in the text", checked.unquotable)
    if len(checked.targets) < FEWEST_ROWS or 2 * len(checked.targets) < len(rows):
        raise StartupError(
            f"Only {len(checked.targets)} of {len(rows)} labelled rows can be learnt from. A fit "
            f"needs at least half of them, and at least {FEWEST_ROWS}."
        )
    return [row for row in rows if row.number not in checked.invalid]


def _candidates(
    base: BaseCheckpoint,
    constraint: Constraint,
    omissible: Sequence[str],
    prompt: str,
    settings: FitSettings,
) -> Candidates:
    given = _as_request(constraint)

    def task(method: Method, own_system: str | None, **options: Any) -> Task:
        return Task(
            model=base,
            method=method,
            prompt=prompt,
            system=settings.system or own_system,
            structured_outputs=given | options,
            max_tokens=settings.max_tokens,
        )

    spacing = constraint.whitespace
    own = {"whitespace_pattern": spacing} if spacing else {"disable_any_whitespace": True}
    return Candidates(
        task("unfitted", None, **({} if spacing == DEFAULT_WHITESPACE else own)),
        task("examples", instruction(given.get("json"), omissible), disable_any_whitespace=True),
        # An adapter learns what instructions and notes would say, and they would be most of its
        # tokens. With no system message at all, many templates add a long one.
        task("adapter", "Extract.", disable_any_whitespace=True, show_schema=False),
    )


def _as_request(constraint: Constraint) -> dict[str, Any]:
    """The options are spelt out, so that a server's own defaults don't change a task's replies."""
    options = {
        "disable_additional_properties": constraint.disable_additional_properties,
        "strict_property_order": constraint.strict_property_order,
    }
    match constraint.shape:
        case JsonSchema(text):
            return {"json": json.loads(text), **options}
        case Literals(labels):
            return {"choice": list(labels)}
        case Regex(pattern):
            return {"regex": pattern}
        case GrammarText(source):
            return {"grammar": source}
        case StructuralTag(text):
            return {"structural_tag": json.loads(text), **options}
