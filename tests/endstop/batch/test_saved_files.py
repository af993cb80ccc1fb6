"""Whole jobs on files as other programs save them. A row's code is known whatever the model."""

import json

import pandas
import pytest

from tests.api.caller import record, user
from tests.api.test_reported_cases import read_cases
from tests.conftest import SHARED
from tests.endstop.batch.jobs import BatchRun
from tests.servers import smol_server, tiny_server


@pytest.fixture
def job(tmp_path):
    return BatchRun(tmp_path, 0, "--url", tiny_server().url)


def save(job, name, text):
    job.input = job.input.with_name(name)
    job.input.write_bytes(text.encode())


def codes(job):
    return {line["id"]: line.get("output", {}).get("code") for line in job.lines()}


@pytest.mark.parametrize("url", ["/v1/chat/completions", "/chat/completions"])
def test_openai_s_format_may_have_a_bom_and_blank_lines(job, url):
    def row(label):
        body = {"messages": user("Hi"), "guided_choice": [label]}
        return json.dumps({"custom_id": label, "method": "POST", "url": url, "body": body})

    save(job, "in.jsonl", f"\ufeff{row('left')}\r\n\r\n{row('right')}\r\n\r\n")
    job.flags = ()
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


@pytest.mark.parametrize("missing", [None, float("nan")])
def test_a_missing_value_fails_its_row_only_where_the_prompt_needs_that_cell(job, missing):
    rows = [
        {"key": "k1", "text": "w1", "price": missing},
        {"key": "k2", "text": missing, "price": 2},
    ]
    save(job, "in.jsonl", "\n".join(map(json.dumps, rows)))
    job.run(status=3)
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


def test_a_row_s_number_is_its_position_in_pandas(job):
    frame = pandas.DataFrame({"key": ["k0", None, None, "k3"], "text": ["w0", None, None, "w3"]})
    frame.to_csv(job.input, index=False)
    job.run()
    texts = pandas.read_csv(job.input)["text"]
    assert {line["row"]: line["output"]["code"] for line in job.lines()} == texts.dropna().to_dict()


def test_a_span_is_in_the_cell_as_it_was_saved(job):
    save(job, "in.csv", 'key,text\r\nk0,"a\r\nb\r\nw0"\r\nk1,   w1\r\n')
    job.run()
    for line, text in zip(job.lines(), pandas.read_csv(job.input)["text"], strict=True):
        assert text[slice(*line["fields"][0]["span"])] == line["output"]["code"]


def test_ids_and_kept_cells_are_exact_and_a_row_may_lack_a_kept_cell(job):
    long = "0.12345678901234567890123"
    rows = f'{{"key": NaN, "text": "w0", "price": {long}}}\n{{"key": {long}, "text": "w1"}}'
    save(job, "in.jsonl", rows)
    job.run("--keep", "price")
    texts = sorted(job.output.read_text().splitlines())
    lines = [json.loads(text, parse_float=str, parse_constant=pytest.fail) for text in texts]
    assert [(line["id"], line["keep"]["price"]) for line in lines] == [(None, long), (long, None)]


REPORTED = [case for case in read_cases("third-requests.json") if case["expect"] == "rows"]


@pytest.mark.slow
@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["id"])
def test_a_reported_case(tmp_path, case):
    job, files = BatchRun(tmp_path, 0, "--url", smol_server().url), SHARED / "cases" / "files"
    job.input = files / case["body"]["file"]
    job.flags = [files / word if word.endswith(".json") else word for word in case["body"]["args"]]
    status = job.start().wait(60)
    if case.get("or_refused") and status == 1:
        assert "line 2" in job.said()
        return
    if case.get("twice"):
        job.run(status=status)
    lines = [json.loads(line) for line in job.output.read_bytes().splitlines()]
    found = [
        (line["custom_id"], line["response"]["status_code"])
        if "custom_id" in line
        else (line["id"], line.get("output") or line["error"]["code"])
        for line in lines
    ]
    assert sorted(found) == sorted(case["rows"].items())
