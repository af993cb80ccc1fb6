"""`endstop batch` and `endstop eval` with --task."""

import json
import shutil

import pytest

from endstop.checkpoint.base_model import base_checkpoint
from endstop.checkpoint.hub import find_checkpoint
from endstop.checkpoint.task_folder import write_task
from endstop.commands.batch.command import batch
from endstop.commands.eval.command import evaluate
from endstop.config.batch_settings import BatchSettings
from endstop.contract.errors import EndstopError
from endstop.gateway.tasks.task import Calibration, Task
from tests.api.caller import record
from tests.endstop.batch.jobs import SCHEMA, BatchRun
from tests.forking import Forked
from tests.models import tiny_model
from tests.servers import START_SECONDS, environment, serve

QUICK = ("--cpu-threads", 1, "--cpu-kernels", "off", "--max-model-len", 400)
NOTHING = {"type": "null"}


def save_task(folder, **changes):
    folder.mkdir(exist_ok=True)
    task = Task(
        model=base_checkpoint(find_checkpoint(str(tiny_model()), None, False, None)),
        method="examples",
        prompt="A code is like w99. Row {key} says: {text}",
        structured_outputs={"json": record(**SCHEMA["properties"], note=NOTHING)},
        examples=[{"texts": ["k", "see w98"], "reply": '{"code": "w98"}'}],
        values=Calibration(review_below=2),
    )
    write_task(task.model_copy(update=changes), folder)
    return folder


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return save_task(tmp_path_factory.mktemp("tasks") / "codes")


@pytest.fixture(scope="module")
def url(task):
    with serve("--task", f"codes={task}", *QUICK) as server:
        yield server.url


@pytest.fixture
def job(tmp_path):
    return BatchRun(tmp_path, 2)


def run(job, task, **settings):
    settings = BatchSettings(task=str(task), **settings)
    return batch(str(job.input), None, job.output, settings)


def test_a_job_on_a_server_gets_whole_documents_even_from_a_long_row(job, task, url):
    long = "so it goes. " * 40 + "see w7 " + "and so on. " * 10
    job.input.write_text(f"key,text\nk0,see w0\nk1,{long}\n")
    assert run(job, task, url=url) == 0
    short, in_parts = job.lines()
    assert short["output"] == {"code": "w0", "note": None}
    assert in_parts["output"] == {"code": "w7", "note": None}
    assert in_parts["parts"] > 1
    for line, start in ((short, 4), (in_parts, long.index("w7"))):
        [code] = (each for each in line["fields"] if each["pointer"] == "/code")
        assert (code["column"], code["span"], code["review"]) == ("text", [start, start + 2], True)
        assert "/code" in line["review"]


def test_a_job_resumes_with_a_copy_of_its_task_and_with_no_other(job, task, url, tmp_path):
    run(job, task, url=url)
    copy, written = shutil.copytree(task, tmp_path / "copy"), job.output.read_bytes()
    with pytest.raises(EndstopError, match=r"no task named copy.* it has codes"):
        run(job, copy, url=url)
    assert run(job, copy, url=url, model="codes") == 0
    assert job.output.read_bytes() == written
    refitted = save_task(copy, values=Calibration())
    with pytest.raises(EndstopError, match="serves as codes isn't the one in"):
        run(job, refitted, url=url, model="codes")
    with pytest.raises(EndstopError, match="was begun with another task"):
        run(job, refitted)
    with pytest.raises(EndstopError, match="was begun with another task"):
        batch(str(job.input), str(job.schema), job.output, BatchSettings(url=url))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "{text}"}, "Leave out --prompt"),
        ({"system": "Be brief."}, "Leave out --system"),
        ({"source": "{text}"}, "Leave out --source"),
        ({"request": {"guided_regex": "a"}}, "has its own constraint"),
    ],
)
def test_a_flag_that_the_task_replaces_is_refused(job, task, settings, message):
    with pytest.raises(EndstopError, match=message):
        run(job, task, **settings)


def test_a_schema_or_an_input_without_the_tasks_columns_is_refused(job, task):
    with pytest.raises(EndstopError, match="Leave out --schema"):
        evaluate(str(job.input), BatchSettings(task=str(task)), str(job.schema), None, None)
    job.input.write_text("id,text\n1,see w1\n")
    with pytest.raises(EndstopError, match=r"no column 'key'.* it was fitted on"):
        run(job, task)


def test_eval_loads_a_tasks_own_model_and_reports_what_needs_review(job, task):
    job.input.write_text("key,text,code,note\nk0,see w0,W0,\nk1,see w1,w2,\n,,w3,\n")
    job.log.write_text("")
    words = list(map(str, ("eval", job.input, "--task", task, "--json", *QUICK)))
    assert Forked(words, environment(), str(job.log)).wait(START_SECONDS) == 3, job.said()
    report = json.loads(job.said()[job.said().index('{\n  "run"') :])
    assert report["scores"]["fields"]["/code"]["f1"]["value"] == 0.4
    assert [(each["row"], each["in_review"]) for each in report["mistakes"]] == [(1, True)]
    values, nulls = (report["review"][kind] for kind in ("values", "nulls"))
    assert (values["total"], values["passed"], nulls["total"], nulls["wrong"]) == (2, 0, 2, 0)
