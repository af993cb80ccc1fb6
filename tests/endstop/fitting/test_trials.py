"""How a fit asks a task, and whether it keeps the task's guesses."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from endstop.batch.answers import Answer
from endstop.batch.tasks import task_prompt
from endstop.fitting.labels.rows import Row
from endstop.fitting.trials import served, try_task
from endstop.gateway.tasks.task import Task
from tests.api.caller import record

QUOTE = {"type": ["string", "null"], "x-quote": True}
TASK = Task(
    model={"name": "tiny", "weights_digest": "0"},
    method="examples",
    prompt="{text}",
    structured_outputs={"json": record(who=QUOTE, town=QUOTE)},
)


async def answer(path, body):
    fields = [
        {"pointer": "/who", "confidence": 0.9, "span": [0, 3], "message": 0},
        {"pointer": "/town", "confidence": 0.8, "span": [4, 8], "message": 0, "overruled": True},
    ]
    message = {"content": json.dumps({"who": "Ada", "town": "Oslo"})}
    return Answer(
        200, {"choices": [{"message": message, "finish_reason": "stop", "fields": fields}]}
    )


@pytest.mark.parametrize(
    ("method", "towns", "drops", "f1", "judged"),
    [
        ("examples", [None, None], True, 1, {"/who"}),
        ("examples", ["Oslo", None], False, 6 / 7, {"/who", "/town"}),
        ("adapter", [None, None], False, 2 / 3, {"/who", "/town"}),
    ],
)
def test_guesses_are_dropped_only_if_that_helps_a_prompt(method, towns, drops, f1, judged):
    rows = [Row(at, ("Ada Oslo",), {"who": "Ada", "town": town}) for at, town in enumerate(towns)]
    task = TASK.model_copy(update={"method": method})
    prompts = [task_prompt(task, "t")] * len(rows)
    best = asyncio.run(try_task(SimpleNamespace(answer=answer), task, prompts, rows)).at_its_best()
    assert (best.task.drops_guesses, best.scores.overall.f1.value) == (drops, pytest.approx(f1))
    assert {each.pointer for each in best.values} == judged


def test_a_trial_asks_for_confidences_and_no_options():
    model = SimpleNamespace(add_task=lambda folder: asyncio.sleep(0, "t"))
    options = asyncio.run(served(model, TASK)).fields["structured_outputs"]
    assert options == {"field_report": True, "max_enum_options": 0}
