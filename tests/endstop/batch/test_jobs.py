"""`endstop batch` from end to end: its lines, its faults, and resuming."""

import json
import resource
import shutil
import signal
from pathlib import Path
from unittest.mock import ANY

import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel, field_validator

from endstop import Quote
from tests.api.caller import user
from tests.endstop.batch.jobs import SCHEMA, BatchRun
from tests.models import tiny_smol
from tests.servers import serve, tiny_server


@pytest.fixture
def job(tmp_path):
    return BatchRun(tmp_path, 6, "--url", tiny_server().url)


def test_a_model_in_this_process_writes_each_row_with_its_fields(tmp_path):
    job = BatchRun(tmp_path, 40, "--model", tiny_smol(), "--cpu-threads", 1)
    assert "40 rows: 40 answered" in job.run("--source", "{text}")
    job.check_whole()
    # A model with random weights wanted none of its values.
    fields = [{"pointer": "/code", "confidence": ANY, "span": [4, 6], "overruled": True}]
    line = {"row": 0, "id": "k0", "output": {"code": "w0"}, "fields": fields, "review": ["/code"]}
    assert job.lines()[0] == line
    assert "Loading" not in job.run("--source", "{text}")


def test_quotes_come_from_the_cells_and_not_from_the_instruction(job):
    job.run("--prompt", "A code is like w99. Row {key} says: {text}")
    job.check_whole()
    [field] = job.lines()[0]["fields"]
    assert (field["column"], field["message"], field["span"]) == ("text", 1, [4, 6])


@pytest.mark.slow
def test_a_job_that_is_killed_again_and_again_writes_each_row_once(tmp_path):
    job = BatchRun(tmp_path, 150, "--url", tiny_server().url, "--concurrency", 4)
    for number, half in (signal.SIGKILL, b'{"row": 149, "id": "\xc3'), (signal.SIGTERM, b""):
        job.wait_for(job.written() + 20, process := job.start())
        process.send_signal(number)
        process.wait(30)
        with job.output.open("ab") as file:
            file.write(half)
    assert "Run the same command to resume" in job.said()
    assert "Resuming" in job.run()
    job.check_whole()


def test_a_bad_row_fails_alone_and_only_it_is_retried(job):
    job.input.write_text(job.input.read_text().replace("w1", "nothing").replace("see w4", ""))
    assert "4 answered, 4 of them to review, and 2 failed" in job.run()
    errors = {line["id"]: line["error"]["code"] for line in job.lines() if "error" in line}
    assert errors == {"k1": "nothing_to_quote", "k4": "empty_row"}
    before = job.lines()
    assert "Resuming, with 4 of 6" in job.run("--retry-failed")
    assert job.lines() == before


def test_another_input_schema_or_prompt_is_refused_and_so_is_a_stranger_s_file(job):
    job.run()
    before = job.output.read_bytes()
    assert "another prompt" in job.run("--system", "Be brief.", status=1)
    job.schema.write_text(json.dumps(SCHEMA, indent=4))
    job.run()
    job.schema.write_text(json.dumps(SCHEMA | {"required": []}))
    job.input.write_text(job.input.read_text() + "k6,w6\n")
    assert "another input and schema" in job.run(status=1)
    Path(f"{job.output}.job").unlink()
    assert "exists" in job.run(status=1)
    assert job.output.read_bytes() == before


def test_review_has_what_was_closed_or_doubted(job):
    job.schema.write_text(json.dumps({"type": "string"}))
    flags = ("--max-tokens", 5, "--request", '{"structured_outputs": {"on_length": "close"}}')
    job.run(*flags)
    for line in job.lines():
        [field] = line["fields"]
        assert line["review"] == [""] * ("closed_fields" in line or "overruled" in field)
    assert any("closed_fields" in line for line in job.lines())
    job.run(*flags, "--review-below", 1)
    assert [line["review"] for line in job.lines()] == [[""]] * 6


class Coded(BaseModel):
    code: Quote

    @field_validator("code")
    @classmethod
    def _is_even(cls, code):
        assert code[-1] not in "135", "it is odd"
        return code


def test_a_class_s_own_validators_run(job):
    job.task = ("--schema", f"{__name__}:Coded", "--prompt", "{text}", "--source", "{key}")
    job.run()
    assert [line["output"]["code"] for line in job.lines()[::2]] == ["k0", "k2", "k4"]
    assert all("it is odd" in line["error"]["message"] for line in job.lines()[1::2])


def test_openai_s_batch_format_gives_its_output(job, tmp_path):
    bodies = [{"messages": user("Hi"), "max_tokens": 2}, {"messages": []}]
    request = {"method": "POST", "url": "/v1/chat/completions"}
    rows = [request | {"custom_id": f"c{at}", "body": body} for at, body in enumerate(bodies)]
    job.input, job.task = tmp_path / "requests.jsonl", ()
    job.input.write_text("\n".join(map(json.dumps, rows)))
    job.run()
    good, bad = job.lines()
    assert (good["custom_id"], good["response"]["status_code"], good["error"]) == ("c0", 200, None)
    assert ChatCompletion.model_validate(good["response"]["body"]).usage.completion_tokens == 2
    assert (bad["response"]["status_code"], bad["error"]["param"]) == (400, "messages")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--source", "{body}"), "no column 'body'. It has 'key', 'text'"),
        (("--request", '{"temprature": 1}'), "temprature"),
        (("--prompt", "No column"), "names no column"),
    ],
)
def test_a_mistake_is_named_before_a_model_is_looked_for(tmp_path, flags, cause):
    job = BatchRun(tmp_path, 1, "--model", tmp_path / "no-model")
    assert cause in job.run(*flags, status=1)
    assert not job.output.exists()


def test_a_full_disk_is_a_clear_error_that_loses_nothing(tmp_path):
    job = BatchRun(tmp_path, 30, "--url", tiny_server().url)
    said = job.run(status=1, before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)))
    assert f"Can't write {job.output}" in said
    assert f"{job.written()} of 30 rows are done" in said
    job.run()
    job.check_whole()


@pytest.mark.slow
def test_a_dead_server_is_a_clear_error_that_blames_no_row(tmp_path):
    with serve(tiny_smol(), "--cpu-threads", 1) as server:
        job = BatchRun(tmp_path, 200, "--url", server.url, "--concurrency", 2)
        job.wait_for(5, process := job.start())
        server.process.kill()
        assert process.wait(60) == 1
    assert "has been down" in job.said()
    job.where = ("--url", tiny_server().url)
    job.run()
    job.check_whole()


@pytest.mark.slow
def test_a_job_that_names_no_model_goes_on_with_the_one_that_it_began_with(tmp_path):
    """So a job that took the default model outlasts a change of the default."""
    job = BatchRun(tmp_path, 4)
    shutil.copytree(Path(__file__).with_name("job_v1"), tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "out.jsonl.job"
    manifest.write_text(manifest.read_text().replace('"tiny"', json.dumps(str(tiny_smol()))))
    assert "Resuming, with 2 of 4" in job.run("--cpu-threads", 1)
    job.check_whole()


def test_a_job_of_format_version_1_resumes(tmp_path):
    job = BatchRun(tmp_path, 4)
    shutil.copytree(Path(__file__).with_name("job_v1"), tmp_path, dirs_exist_ok=True)
    whole = job.output.read_bytes().rpartition(b"\n")[0]
    with serve(tiny_smol(), "--served-model-name", "tiny", "--cpu-threads", 1) as server:
        assert "Resuming, with 2 of 4" in job.run("--url", server.url)
    assert job.output.read_bytes().startswith(whole)
    assert [line["fields"][0]["span"] for line in job.lines()] == [[10, 12]] * 4
    job.check_whole()
