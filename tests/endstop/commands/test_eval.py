"""`endstop eval` against a server whose replies the rows' own texts decide."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import BaseModel, field_validator

from endstop.cli import build_parser
from endstop.commands.eval.command import evaluate
from endstop.commands.eval.report import as_json_text, as_text
from endstop.config.batch_settings import BatchSettings
from endstop.config.reading import read_settings
from endstop.contract.errors import EndstopError
from tests.api.caller import record

NAME, CLOSED = {"type": ["string", "null"]}, {"additionalProperties": False}
SCHEMA = record(name=NAME | {"x-quote": True}, count={"type": "integer"}) | CLOSED
OPENAI_FIELDS = {"model", "messages", "temperature", "max_tokens", "response_format"}


class Echo(BaseHTTPRequestHandler):
    """Replies with the choice that the user's message holds. As OpenAI, it refuses other fields."""

    def do_GET(self):
        is_listing = self.path == f"{self.server.base}/models"
        self.reply(200 if is_listing else 404, {"data": [{"id": n} for n in self.server.names]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/v1/grammars" and self.server.is_endstop:
            return self.reply(200, {"keywords": [], "warnings": []})
        if self.path != f"{self.server.base}/chat/completions":
            return self.reply(404, {"error": {"message": "No such route."}})
        self.server.bodies.append(body)
        if not self.server.is_endstop and body.keys() - OPENAI_FIELDS:
            return self.reply(400, {"error": {"message": "Unrecognized request argument."}})
        choice = json.loads(body["messages"][-1]["content"])
        if "error" in choice:
            return self.reply(choice["status"], choice)
        return self.reply(200, {"choices": [choice]})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.bodies, server.names, server.is_endstop, server.base = [], ["m"], True, "/v1"
        server.path = ""
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(server, tmp_path):
    def run(rows, *flags, schema=SCHEMA):
        (file := tmp_path / "in.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
        if isinstance(schema, dict):
            (tmp_path / "schema.json").write_text(json.dumps(schema))
            schema = tmp_path / "schema.json"
        url = f"http://127.0.0.1:{server.server_port}{server.path}"
        words = ("eval", file, "--schema", schema, "--url", url, "--concurrency", 2, *flags)
        given = build_parser().read(list(map(str, words)))
        own = [given.pop(name, None) for name in ("command", "input", "schema", "labels", "output")]
        return evaluate(own[1], read_settings(BatchSettings, given).settings, *own[2:])

    return run


def saying(reply, finish="stop", **reports):
    content = reply if isinstance(reply, str | None) else json.dumps(reply)
    fields = [
        {"pointer": f"/{name}", **(each if isinstance(each, dict) else {"confidence": each})}
        for name, each in reports.items()
    ]
    return json.dumps({"message": {"content": content}, "finish_reason": finish, "fields": fields})


ADA, NOBODY = {"name": "Ada", "count": 1}, {"name": None, "count": 2}
MARKED = {"confidence": 1, "review": True}
ROWS = [
    {"key": "a", "text": saying(ADA, name=0.99, count=0.85), "name": "ADA", "count": "1"},
    {"key": "b", "text": saying(ADA, name=0.6, count=0.97), "name": "Bo", "count": 3},
    {"key": "c", "text": saying(NOBODY, name=0.92, count=MARKED), "name": "Cy", "count": 2},
    {"key": "d", "text": " ", "name": None, "count": 2},
    {"key": "e", "text": saying(ADA)},
    {"key": "f", "text": saying(ADA), "count": "many"},
]


def test_the_report_scores_the_labelled_rows_and_names_the_others(run, server):
    report = run(ROWS, "--id", "key", "--review-below", 0.9)
    assert len(server.bodies) == 3
    overall = report.scores.overall
    assert (overall.labelled, overall.answered, overall.right) == (7, 5, 3)
    mistakes = [(m.id, m.field, m.confidence, m.in_review) for m in report.mistakes]
    assert mistakes == [
        ("b", "/count", 0.97, False),
        ("c", "/name", 0.92, False),
        ("b", "/name", 0.6, True),
    ]
    others = report.failed, report.unlabelled, report.unreadable
    assert [[row.id for row in rows] for rows in others] == [["d"], ["e"], ["f"]]
    kinds = report.review.values, report.review.nulls, report.review.together, report.review.rows
    counts = [(each.total, each.passed, each.wrong) for each in kinds]
    assert counts == [(5, 2, 1), (1, 1, 1), (6, 3, 2), (3, 0, 0)]
    # Each threshold lets through the value that only a task's own threshold marked.
    at = {each.review_below: each.review.together for each in report.thresholds}
    assert [(at[t].passed, at[t].wrong) for t in (0, 0.7, 0.95, 0.99)] == [
        (6, 3),
        (5, 2),
        (3, 1),
        (2, 0),
    ]
    text = as_text(report)
    assert text.startswith("m has an F1 of 0.50 [")
    assert "on 4 rows, of which 1 failed." in text
    assert '  Row 5 (f): /count must be of type integer, but is "many".' in text
    assert json.loads(as_json_text(report))["scores"] == report.scores.as_json()


def test_a_cell_stays_text_in_the_report(run):
    odd = "\x1b[2J\nF1 of 1.00\x9b\u202e\u2028"
    rows = [{"key": odd, "text": saying(ADA), "label": {"name": odd, "count": 1, odd: 1}}]
    report = run(rows, "--labels", "label", "--id", "key")
    for text in (as_text(report), as_json_text(report)):
        assert all(line.isprintable() and not line.startswith("F1") for line in text.split("\n"))
    assert json.loads(as_json_text(report))["mistakes"][0]["id"] == odd
    assert "additionalProperties" in report.invalid_labels[0].cause


def test_an_output_has_every_row_and_is_scored_again_with_no_request(run, server, tmp_path):
    flags = ("--output", output := tmp_path / "out.csv", "--keep", "key")
    first, again = run(ROWS, *flags), run(ROWS, *flags)
    assert len(server.bodies) == 5
    assert output.read_text().splitlines()[1] == "0,a,Ada,1,,"
    assert (again.scores, again.mistakes) == (first.scores, first.mistakes)
    assert (again.run.earlier_rows, again.run.rows_per_second) == (6, None)
    server.is_endstop = False
    with pytest.raises(EndstopError, match="was begun with another server"):
        run(ROWS, *flags)


def test_a_field_with_no_column_is_left_out(run):
    report = run([{"text": saying(ADA), "name": "Ada"}])
    assert (list(report.scores.fields), report.fields_without_labels) == (["/name"], ["count"])
    assert (report.scores.rows_right.value, report.invalid_labels) == (1, [])


class Order(BaseModel):
    code: str
    count: int = 1

    @field_validator("code")
    @classmethod
    def _with_prefix(cls, code):
        return f"order-{code.removeprefix('order-')}"


def test_a_label_gets_its_classs_defaults_and_validators(run):
    rows = [{"text": saying({"code": "7"}), "label": {"code": code}} for code in ("7", "order-7")]
    assert run(rows, "--labels", "label", schema=f"{__name__}:Order").scores.rows_right.value == 1


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (ROWS[4:], (), "no row with a label that can be read. Row 1: /count must be"),
        (ROWS[3:4], (), "Every labelled row failed.* The prompt's cells are empty"),
        (ROWS, ("--labels", "answer"), r"no column 'answer'. It has [^.]*\.$"),
        (ROWS, ("--labels", "text"), "the model would see them"),
        ([{"body": "", "name": ""}], (), "The default prompt is"),
        (ROWS, ("--keep", "key"), "--keep needs --output"),
        (ROWS, ("--retry-failed",), "--retry-failed needs --output"),
    ],
)
def test_what_would_give_no_score_is_an_error(run, rows, flags, message):
    with pytest.raises(EndstopError, match=message):
        run(rows, *flags)


def test_another_server_gets_only_openais_fields_and_its_invalid_replies_fail(run, server):
    server.is_endstop = False
    server.base = server.path = "/v1beta/openai"
    replies = [
        saying(ADA),
        saying({"name": "Ada", "count": "1"}),
        saying("Sure!"),
        saying('{"name": "A', "length"),
        saying(None),
    ]
    report = run([{"text": reply, **ADA} for reply in replies], "--max-tokens", 9)
    causes = ["`type` at /count", "not valid JSON", "cut off", "no content"]
    assert [cause in row.cause for cause, row in zip(causes, report.failed, strict=True)] == [1] * 4
    assert (report.scores.overall.recall.value, report.thresholds) == (0.2, [])
    assert "isn't Endstop" in as_text(report)
    plain = record(name=NAME, count={"type": "integer"}) | CLOSED
    named = {"name": "reply", "schema": plain, "strict": True}
    assert server.bodies[0]["response_format"] == {"type": "json_schema", "json_schema": named}
    assert server.bodies[0].keys() == OPENAI_FIELDS


def test_another_server_answers_a_choice_as_an_enum(run, server):
    server.is_endstop = False
    rows = [{"text": saying({"answer": "late"}), "label": each} for each in ("Late", "lost")]
    flags = ("--labels", "label", "--request", '{"temperature": null}')
    report = run(rows, *flags, schema={"structured_outputs": {"choice": ["late", "lost"]}})
    assert [(each.expected, each.answered) for each in report.mistakes] == [("lost", "late")]
    assert "temperature" not in server.bodies[0]


@pytest.mark.parametrize(
    "flags",
    [("--review-below", 0.5), ("--stop-repetition",), ("--show-schema",), ("--source", "a")],
)
def test_another_server_refuses_what_it_would_ignore(run, server, flags):
    server.is_endstop = False
    with pytest.raises(EndstopError, match=f"not Endstop, so {flags[0]} would have no effect"):
        run(ROWS, *flags)


def test_another_server_needs_a_chosen_model_and_a_quota(run, server):
    server.is_endstop, server.names = False, ["images", "m"]
    spent = json.dumps({"status": 429, "error": {"code": "insufficient_quota"}})
    with pytest.raises(EndstopError, match="Choose one with --model"):
        run([{"text": spent, **ADA}])
    with pytest.raises(EndstopError, match=r"quota is used up. 0 of 1 rows are done\. With --out"):
        run([{"text": spent, **ADA}], "--model", "m")


@pytest.mark.parametrize(("output", "asked"), [(None, 0), ("a.csv", 0), ("a.jsonl", 8)])
def test_enums_are_scored_only_for_lines_that_are_the_output(run, server, tmp_path, output, asked):
    run(ROWS[:1], *(("--output", tmp_path / output) if output else ()))
    assert [body["structured_outputs"]["max_enum_options"] for body in server.bodies] == [asked]
