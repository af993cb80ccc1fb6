"""`endstop fit` from labelled rows to a served task."""

import json
import signal
from itertools import product
from random import Random

import pytest
from openai import OpenAI

from endstop.checkpoint.task_folder import read_task
from endstop.cli import run
from endstop.contract.errors import StartupError
from tests.api.caller import record, user
from tests.conftest import SMOL
from tests.endstop.checkpoint.test_stored_tasks import STORED
from tests.forking import Forked
from tests.models import tiny_model
from tests.processes import wait_until
from tests.servers import START_SECONDS, environment, serve, tiny_server

QUOTE = {"type": ["string", "null"], "x-quote": True}
SCHEMA = record(who=QUOTE, town=QUOTE, phone=QUOTE)
CODE = record(code=QUOTE | {"type": "string", "pattern": r"^w\d+$"})


def people(count):
    names = ["Ada", "Bo Li", "Carla", "Dev", "Eve Ng", "Femi"]
    pairs = Random(0).sample(list(product(names, ["Oslo", "Lima", "Cape Town", None])), count)
    return [
        {
            "text": f"{who} is in {town}" if town else f"{who} called",
            "answer": {"who": who, "town": town},
        }
        for who, town in pairs
    ]


class Fit:
    def __init__(self, folder, rows, schema=SCHEMA, model=None):
        self.output, self.log = folder / "task", folder / "log"
        (folder / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "schema.json").write_text(json.dumps(schema))
        self.words = [
            *("fit", folder / "in.jsonl", "--schema", folder / "schema.json", "--labels", "answer"),
            *("--output", self.output, "--model", model or tiny_model(), "--cpu-threads", 1),
            *("--max-tokens", 60),
        ]

    def start(self, *flags):
        self.log.write_text("")
        return Forked([*map(str, (*self.words, *flags))], environment(), str(self.log))

    def run(self, *flags):
        assert self.start(*flags).wait(2 * START_SECONDS) == 0, self.log.read_text()
        return self.log.read_text()


@pytest.mark.slow
def test_an_adapter_from_a_few_rows_is_served_with_spans_and_nulls(tmp_path):
    bad = {"text": "Ada called", "answer": {"who": {"name": "Ada"}}}
    fit = Fit(tmp_path, [*people(16), bad, {"text": "Who?"}], model=SMOL)
    said = fit.run("--max-error", 0.05)
    assert "Row 16: /who must be" in said and "Row 17: No label." in said
    assert "too few rows to bound the error rate of values at 5%" in said
    assert "the adapter learnt the held-out rows too" in said
    task = read_task(fit.output)
    f1 = {method: each["overall"]["f1"]["value"] for method, each in task.report["scores"].items()}
    assert (task.method, task.holds_training_rows, task.model.name) == ("adapter", False, SMOL)
    assert f1["adapter"] == max(f1.values()) > f1["unfitted"] + 0.2
    assert "Ada" not in (fit.output / "task.json").read_text()
    assert len({each.stat().st_mode for each in fit.output.iterdir()}) == 1

    with serve("--task", f"people={fit.output}", "--cpu-threads", 1) as server:
        client = OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        request = {"model": "people", "messages": user("Gus is in Porto")}
        [choice] = client.chat.completions.create(**request).choices
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content
    assert json.loads(choice.message.content) == {"who": "Gus", "town": "Porto", "phone": None}
    assert [each.get("span") for each in choice.fields] == [[0, 3], [10, 15], None]
    assert all(each["review"] for each in choice.fields)


@pytest.mark.slow
def test_ctrl_c_during_training_leaves_the_earlier_task_and_nothing_else(tmp_path):
    fit = Fit(tmp_path, people(24))
    fit.output.mkdir()
    (fit.output / "task.json").write_bytes(
        earlier := (STORED / "1/examples/task.json").read_bytes()
    )
    process = fit.start()
    wait_until(lambda: "Training" in fit.log.read_text() or process.poll(), START_SECONDS)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130, fit.log.read_text()
    assert {each.name for each in tmp_path.iterdir()} == {"in.jsonl", "schema.json", "log", "task"}
    assert [each.read_bytes() for each in fit.output.iterdir()] == [earlier]


@pytest.mark.slow
def test_a_teacher_labels_each_row_once_and_the_report_says_so(tmp_path):
    rows = [{"text": f"see w{at}"} for at in range(5)] + [{"text": "w9", "answer": {"code": "w9"}}]
    fit, url = Fit(tmp_path, rows, CODE), tiny_server().url
    assert "5 of the labels are a model's" in fit.run("--teacher", url)
    answers = (tmp_path / "task.teacher.jsonl").read_text()
    said = fit.run("--teacher", url, "--max-error", 0.1)
    assert (
        tmp_path / "task.teacher.jsonl"
    ).read_text() == answers and "row/s, 0 failed" not in said
    assert "agreement with that model" in said and "Every value needs review" in said
    task = read_task(fit.output)
    assert json.loads((fit.output / "task.json").read_text())["holds_training_rows"] is True
    assert {each.reply for each in task.examples} == {f'{{"code": "w{n}"}}' for n in (*range(5), 9)}


@pytest.mark.parametrize(
    ("files", "flags", "error"),
    [
        (["task/notes.txt"], [], "holds 'notes.txt'"),
        (["task/adapter_config.json"], [], "holds 'adapter_config.json'"),
        (["task/task.json"], [], "not JSON"),
        (["task"], [], "is a file"),
        ([], ["--max-error", "5"], "--max-error"),
        ([], ["--teacher-model", "m"], "needs --teacher"),
        ([], ["--prompt", "{text} {answer}"], "would see them"),
        ([], ["--prompt", "{body}"], "no column 'body'"),
    ],
)
def test_a_mistake_is_named_before_any_model_is_loaded(tmp_path, files, flags, error):
    fit = Fit(tmp_path, people(4), model="nowhere/nothing")
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    with pytest.raises(StartupError, match=error):
        run([*map(str, fit.words), *flags])
    assert all((tmp_path / name).read_text() == "mine" for name in files)
