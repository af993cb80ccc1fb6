"""Whole jobs on files as other programs save them. A row's code is known whatever the model."""

import json

import pytest

from tests.api.caller import record, user
from tests.endstop.batch.jobs import BatchRun
from tests.servers import tiny_server


@pytest.fixture
def job(tmp_path):
    return BatchRun(tmp_path, 0, "--url", tiny_server().url)


def save(job, name, text):
    job.input = job.input.with_name(name)
    job.input.write_bytes(text.encode())


def codes(job):
    return {line["id"]: line.get("output", {}).get("code") for line in job.lines()}


AZURE = pytest.param(
    "/chat/completions", marks=pytest.mark.xfail(strict=True, reason="a path needs its /v1")
)


@pytest.mark.parametrize("url", ["/v1/chat/completions", AZURE])
def test_openai_s_format_may_have_a_bom_and_blank_lines(job, url):
    def row(label):
        body = {"messages": user("Hi"), "guided_choice": [label]}
        return json.dumps({"custom_id": label, "method": "POST", "url": url, "body": body})

    save(job, "in.jsonl", f"\ufeff{row('left')}\r\n\r\n{row('right')}\r\n\r\n")
    job.task = ()
    job.run()
    replies = {line["custom_id"]: line["response"]["body"]["choices"][0] for line in job.lines()}
    texts = {name: choice["message"]["content"] for name, choice in replies.items()}
    assert texts == {"left": "left", "right": "right"}


def test_a_spreadsheet_s_export_keeps_its_quoted_cells_and_drops_its_empty_rows(job):
    save(
        job,
        "in.csv",
        '\ufeffsep=;\r\nkey;text;\r\nk1;"x; ""y""\nw1";\r\nk2;a 3" nail w2;\r\n;;\r\n',
    )
    job.run()
    assert codes(job) == {"k1": "w1", "k2": "w2"}


def test_a_stray_quote_that_would_swallow_rows_is_refused_by_its_line(job):
    save(job, "in.csv", 'key,text\nk1,w1\nk2,"see w2\nk3,w3\nk4,a 3" nail w4\n')
    assert "line 3" in job.run(status=1)
    assert not job.written()


NAN = pytest.param(
    float("nan"), marks=pytest.mark.xfail(strict=True, reason="a line must be strict JSON")
)


@pytest.mark.parametrize("missing", [None, NAN])
def test_a_missing_value_fails_its_row_only_where_the_prompt_needs_that_cell(job, missing):
    rows = [
        {"key": "k1", "text": "w1", "price": missing},
        {"key": "k2", "text": missing, "price": 2},
    ]
    save(job, "in.jsonl", "\n".join(map(json.dumps, rows)))
    job.run()
    assert codes(job) == {"k1": "w1", "k2": None}
    assert job.lines()[1]["error"]["code"] == "empty_row"


def test_an_output_with_a_unicode_line_separator_is_one_row_to_a_second_run(job):
    texts = {"k1": "w\u20281", "k2": "w\x852"}
    rows = (json.dumps({"key": key, "text": texts[key]}, ensure_ascii=False) for key in texts)
    save(job, "in.jsonl", "\n".join(rows))
    code = {"type": "string", "x-quote": True, "pattern": r"^w[^ ]\d$"}
    job.schema.write_text(json.dumps(record(code=code)))
    job.run()
    written = job.output.read_bytes()
    assert codes(job) == texts
    job.run()
    assert job.output.read_bytes() == written
