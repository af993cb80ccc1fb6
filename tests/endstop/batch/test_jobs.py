"""`endstop batch` from end to end: its lines, its faults, and resuming."""

import asyncio
import json
import resource
import signal
from decimal import Decimal
from pathlib import Path
from unittest.mock import ANY

import pytest
from openai.types.chat import ChatCompletion
from pydantic import BaseModel, computed_field, field_validator

from endstop import Quote
from endstop.batch.answers import Answer
from endstop.batch.asking import ask
from endstop.batch.class_replies import ReplyClass
from endstop.batch.prompts import RowPrompt, RowTemplate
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
    assert "4 answered, 4 of them to review, and 2 failed" in job.run(status=3)
    errors = {line["id"]: line["error"]["code"] for line in job.lines() if "error" in line}
    assert errors == {"k1": "nothing_to_quote", "k4": "empty_row"}
    before = job.lines()
    assert "Resuming, with 4 of 6" in job.run("--retry-failed", status=3)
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


def test_a_document_that_was_closed_between_its_values_is_marked():
    choice = {
        "message": {"content": '{"a": 1 }'},
        "finish_reason": "length",
        "closed_early": True,
    }

    async def send(route, body):
        return Answer(200, {"choices": [choice]})

    prompt = RowPrompt(RowTemplate("{text}"), None, None, {}, False, {})
    assert asyncio.run(ask(prompt, {"text": "a, b"}, send)).closed_fields == [""]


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
    def _in_capitals(cls, code):
        assert code != "w1", "it is odd"
        return {"w0": "W0", "w2": "W2", "w4": "W4", "w5": "W5"}[code]

    @computed_field
    def share(self) -> float:
        return 1 / (5 - int(self.code[1:]))


def test_what_a_class_returns_is_kept_and_what_it_raises_fails_one_row(job):
    job.input.write_text(job.input.read_text().replace("see ", ""))
    job.flags = ("--schema", f"{__name__}:Coded")
    job.run(status=3)
    outputs = [line["output"] for line in job.lines()[::2]]
    assert outputs == [{"code": f"W{at}", "share": 1 / (5 - at)} for at in (0, 2, 4)]
    causes = ["it is odd", "KeyError: 'w3'", "ZeroDivisionError"]
    for line, cause in zip(job.lines()[1::2], causes, strict=True):
        assert cause in line["error"]["message"]


def test_a_class_s_decimal_keeps_every_digit():
    digits = "12345678901234567.890123456789"
    reply = ReplyClass(tuple[Decimal, float]).document(f"[{digits}, 0.5]")
    assert reply == [digits, 0.5]


def test_a_row_that_was_closed_is_redone_by_a_retry(job):
    job.run()
    first, *others = job.lines()
    closed = first | {"output": {"code": "w"}, "closed_fields": ["/code"]}
    job.output.write_text("".join(json.dumps(line) + "\n" for line in [closed, *others]))
    assert "Resuming, with 5 of 6" in job.run("--retry-failed")
    job.check_whole()


def test_a_resume_leaves_one_line_for_each_row_and_prefers_an_answer(job):
    assert "and 0 failed" in job.run()
    failed = json.dumps({"row": 2, "id": "k2", "error": {"message": "Lost."}})
    job.output.write_text(f"{failed}\n{job.output.read_text() * 2}")
    assert "has 6 rows: 6 answered" in job.run()
    job.check_whole()


@pytest.mark.parametrize("change", [sorted, lambda lines: lines[:40], lambda lines: lines * 2])
def test_an_input_that_changes_stops_the_job_with_no_wrong_line(tmp_path, change):
    job = BatchRun(tmp_path, 60, "--url", tiny_server().url, "--concurrency", 1)
    header, *lines = (before := job.input.read_text()).splitlines(keepends=True)
    job.wait_for(2, process := job.start())
    job.input.write_text(header + "".join(change(lines)))
    assert process.wait(30) == 1
    assert "changed while the job was reading it" in job.said()
    job.rows = job.written()
    job.check_whole()
    if change is sorted:
        job.input.write_text(before)
        job.run("--concurrency", 16)
        job.rows = 60
        job.check_whole()


def test_an_output_that_is_deleted_during_the_run_is_no_success(tmp_path):
    job = BatchRun(tmp_path, 60, "--url", tiny_server().url, "--concurrency", 1)
    job.wait_for(1, process := job.start())
    job.output.unlink()
    assert process.wait(30) == 1
    assert "lost lines while the job ran. 0 of 60 rows are done" in job.said()


def test_a_chat_s_own_fields_can_be_sent_to_a_server(job):
    job.run("--request", '{"reasoning_effort": "none"}')
    job.check_whole()


def test_openai_s_batch_format_has_an_error_only_for_a_row_that_was_never_sent(job, tmp_path):
    bodies = [{"messages": user("Hi"), "max_tokens": 2}, {"messages": []}, "Hi"]
    request = {"method": "POST", "url": "/v1/chat/completions"}
    rows = [request | {"custom_id": f"c{at}", "body": body} for at, body in enumerate(bodies)]
    job.input, job.flags = tmp_path / "requests.jsonl", ()
    job.input.write_text("\n".join(map(json.dumps, [*rows, rows[1]])))
    assert "Requests 2 and 4 both have the custom_id 'c1'" in job.run(status=1)
    job.input.write_text("\n".join(map(json.dumps, rows)))
    assert "1 answered, 0 of them to review, and 2 failed" in job.run(status=3)
    good, bad, unsent = job.lines()
    assert (good["custom_id"], good["response"]["status_code"], good["error"]) == ("c0", 200, None)
    assert ChatCompletion.model_validate(good["response"]["body"]).usage.completion_tokens == 2
    assert (bad["response"]["status_code"], bad["error"]) == (400, None)
    assert bad["response"]["body"]["error"]["param"] == "messages"
    assert (unsent["response"], unsent["error"]["code"]) == (None, "invalid_body")
    assert "Resuming, with 1 of 3" in job.run("--retry-failed", status=3)


def test_a_column_of_image_paths_is_not_sent_as_text(job):
    job.input.write_text("key,text\nk0,scans/w0.png\nk1,scans/w1.JPG\n")
    assert "name files, such as 'scans/w0.png'" in job.run(status=1)
    job.run("--paths-as-text")
    job.rows = 2
    job.check_whole()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--source", "{body}"), "no column 'body'. It has 'key', 'text'"),
        (("--request", '{"temprature": 1}'), "temprature"),
        (("--prompt", "No column"), "names no column"),
        (("--keep", "price"), "no column 'price'"),
        (("--output", "out.tsv"), "can't write .tsv"),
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
