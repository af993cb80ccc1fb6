"""A long document through `endstop batch` and a real server, whose model has random weights."""

import json

import pytest

from tests.api.caller import record
from tests.endstop.batch.jobs import BatchRun
from tests.endstop.batch.parts.stand_in import array, quote
from tests.models import tiny_model
from tests.servers import serve


@pytest.mark.slow
def test_facts_in_different_parts_are_all_found_with_their_spans(tmp_path):
    facts = {"first": "INV7", "middle": "東京9", "last": "PAY3"}
    fields = {name: quote(value[:-1] + r"\d") for name, value in facts.items()}
    schema = record(kind={"enum": ["a", "b"]}, **fields, codes=array(quote(r"w\d"), minItems=1))
    filler = "Nothing of note.\r\n" * 20
    text = f"INV7 {filler}東京9 {filler} w5 {filler}PAY3"
    with serve(tiny_model(), "--cpu-threads", 1, "--max-model-len", 512) as server:
        job = BatchRun(tmp_path, 1, "--url", server.url)
        job.schema.write_text(json.dumps(schema))
        job.input = tmp_path / "in.jsonl"
        job.input.write_text(json.dumps({"key": "k", "text": text}))
        # Whitespace is off, since a model with random weights would fill its reply with it.
        job.run("--request", '{"structured_outputs": {"disable_any_whitespace": true}}')
    (line,) = job.lines()
    kind, *quotes = line["fields"]
    assert line["output"].pop("kind") in kind["options"]
    assert sum(kind["options"].values()) == pytest.approx(1)
    assert line.get("output") == facts | {"codes": ["w5"]}, line
    quoted = [text[slice(*each["span"])] for each in quotes]
    assert quoted == [*facts.values(), "w5"]
