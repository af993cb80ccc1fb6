"""The tokens that an adapter is trained on, against transformers' own chat templates."""

import asyncio
import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from endstop.batch.tasks import task_prompt
from endstop.contract.errors import BadRequest
from endstop.fitting.adapter.steps import plan_steps, schedule, token_row
from endstop.fitting.labels.rows import Row
from endstop.fitting.labels.targets import CheckedLabels, Target
from endstop.gateway.tasks.task import Task
from tests.conftest import SMOL
from tests.gateway.rig import EOS, Rig
from tests.worker.engines import hub_model

JSON, CHOICE = {"json": {}}, {"choice": ["no", "not now"]}
THINKING = "{% for m in messages %}{{ m.content }}\n{% endfor %}<think>\n"


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(hub_model(SMOL))


def served(tokenizer, constraint, template=None):
    base = {"name": "tiny", "weights_digest": "0"}
    task = Task(model=base, method="examples", prompt="Say: {text}", structured_outputs=constraint)
    template = template or tokenizer.chat_template
    rig = Rig(tokenizer=tokenizer, chat_template=template, tasks={"t": task})
    return rig, task_prompt(task, "t")


def tokens_of(tokenizer, constraint, reply, text="Hi", template=None):
    target = Target(Row(0, (text,), None), None, {}, reply)
    return asyncio.run(token_row(*served(tokenizer, constraint, template), target))


def test_held_out_rows_and_their_values_are_only_in_the_last_steps(tokenizer):
    def target(row):
        return Target(row, row.label, {"/a": (5, 8)}, json.dumps(row.label))

    async def check(rows):
        return CheckedLabels(list(map(target, rows)), {}, {})

    def words_in(steps):
        texts = (tokenizer.decode(row.prompt + row.reply) for step in steps for row in step)
        return Counter(word for text in texts for word in re.findall(r"\b[rv]\d\d", text))

    targets = [target(Row(at, (f"r{at}: v{at}",), {"a": f"v{at}"})) for at in range(10, 30)]
    checker = SimpleNamespace(check=check)
    plan = asyncio.run(plan_steps(*served(tokenizer, JSON), checker, targets[:16], targets[16:]))
    first, last = words_in(plan.steps), words_in(plan.last_steps)
    assert first.keys() == {f"{kind}{at}" for kind in "rv" for at in range(10, 26)}
    assert {first[f"r{at}"] for at in range(10, 26)} == {6}
    assert [last[f"r{at}"] for at in range(26, 30)] == [2] * 4
    assert sum(last[f"r{at}"] for at in range(10, 26)) == 8


@pytest.mark.parametrize(
    ("rows", "tokens", "epochs"),
    [(39, 50_000, 6), (56, 9_999, 6), (56, 10_000, 4), (1999, 90_000, 4), (2000, 9_000, 2)],
)
def test_less_data_gets_more_epochs(rows, tokens, epochs):
    assert schedule(rows, tokens)[0] == epochs


@pytest.mark.parametrize(
    ("constraint", "reply", "is_ended"),
    [(JSON, '{"a": "Zoë"}', False), (JSON, "12", True), (CHOICE, "no", True)],
)
def test_a_row_is_the_templates_prompt_and_the_replys_usual_tokens(
    tokenizer, constraint, reply, is_ended
):
    row = tokens_of(tokenizer, constraint, reply)
    chat = [{"role": "user", "content": "Say: Hi"}]
    assert [*row.prompt] == tokenizer.apply_chat_template(
        chat, add_generation_prompt=True
    ).input_ids
    assert [*row.reply] == tokenizer.encode(reply) + [EOS] * is_ended


def test_reasoning_that_the_template_opens_is_closed_first(tokenizer):
    row = tokens_of(tokenizer, JSON, "{}", template=THINKING)
    assert tokenizer.decode(row.reply).split() == ["</think>", "{}"]


@pytest.mark.parametrize(("text", "reply"), [("word " * 300, "{}"), ("Hi", f"[{'1, ' * 200}1]")])
def test_a_row_that_could_not_be_served_is_refused(tokenizer, text, reply):
    with pytest.raises(BadRequest, match="tokens"):
        tokens_of(tokenizer, JSON, reply, text)
