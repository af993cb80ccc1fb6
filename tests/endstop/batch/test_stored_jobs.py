"""Half-done jobs, as each format version's own code wrote them, resume with each row once."""

import hashlib
import json
import shutil
from pathlib import Path

import pandas
import pytest

from endstop.batch.files import JobFiles
from tests.endstop.batch.jobs import BatchRun
from tests.models import tiny_smol
from tests.servers import tiny_server

CODES = {0: "w0", 2: "w2", 5: "w5", 6: None, 7: "w7"}


def stored(folder, name, output="out.jsonl", **changes):
    """The stored job, with its model renamed to the one that the tests serve."""
    job = BatchRun(folder, 4, "--url", tiny_server().url)
    shutil.copytree(Path(__file__).with_name("stored") / name, folder, dirs_exist_ok=True)
    job.output = folder / output
    manifest = Path(f"{job.output}.job")
    changes["model"] = [str(tiny_smol()), None, None]
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))
    return job


def codes_in_table(job):
    table = pandas.read_csv(job.output).replace({float("nan"): None})
    assert list(table["key"]) == [f"k{row}" for row in table["row"]]
    return list(zip(table["row"], table["code"], strict=True))


def test_version_1_keeps_its_lines_and_its_spans_in_the_whole_prompt(tmp_path):
    job = stored(tmp_path, "v1")
    whole = job.output.read_bytes().rpartition(b"\n")[0]
    assert "Resuming, with 2 of 4" in job.run()
    assert job.output.read_bytes().startswith(whole)
    assert [line["fields"][0]["span"] for line in job.lines()] == [[10, 12]] * 4
    job.check_whole()


def test_version_1_no_longer_quotes_its_instruction(tmp_path):
    prompt = "{{w98}} w99 {text} w97"
    job = stored(tmp_path, "v1", prompt=[prompt, None, None, False])
    job.run("--prompt", prompt)
    job.check_whole()
    assert job.lines()[1]["fields"][0]["span"] == [14, 16]


def test_version_1_is_renumbered_once_and_its_lines_become_the_table_that_it_was_named(tmp_path):
    job = stored(tmp_path, "v1_blank_rows", "out.csv")
    assert "Resuming, with 4 of 5" in job.run(status=3)
    assert codes_in_table(job) == list(CODES.items())
    assert "Resuming" not in job.run(status=3)
    assert codes_in_table(job) == list(CODES.items())


@pytest.mark.parametrize("version", [1, 2])
def test_a_kill_during_the_migration_loses_nothing(tmp_path, version):
    """The converted lines were written, and the manifest was or wasn't."""
    job = stored(tmp_path, "v1_blank_rows", "out.csv", format_version=version)
    lines = [line | {"row": int(line["id"][1:])} for line in job.lines()]
    converted = "".join(json.dumps(line) + "\n" for line in lines)
    JobFiles(job.output, True).migrated.write_text(converted)
    assert "Resuming, with 4 of 5" in job.run(status=3)
    assert codes_in_table(job) == list(CODES.items())


def test_version_1_starts_again_if_it_took_a_row_of_data_for_the_header(tmp_path):
    data = b",key,text\n0,k0,w0\n1,Key,Text\n2,k2,w2\n"
    job = stored(tmp_path, "v1", input=f"sha256:{hashlib.sha256(data).hexdigest()}")
    job.input.write_bytes(data)
    job.output.write_text(before := '{"row": 0, "id": "k2", "output": {"code": "w2"}}\n')
    assert "all its rows are done again" in job.run(status=3)
    assert [line["id"] for line in job.lines()] == ["k0", "Key", "k2"]
    assert JobFiles(job.output, False).backup.read_text() == before


@pytest.mark.slow
def test_a_job_that_names_no_model_goes_on_with_the_one_that_it_began_with(tmp_path):
    """So a job that took the default model outlasts a change of the default."""
    job = stored(tmp_path, "v1")
    job.where = ()
    assert "Resuming, with 2 of 4" in job.run("--cpu-threads", 1)
    job.check_whole()


def test_version_2_resumes(tmp_path):
    job = stored(tmp_path, "v2")
    before = job.output.read_bytes()
    assert "Resuming, with 4 of 5" in job.run("--keep", "text", status=3)
    assert job.output.read_bytes().startswith(before)
    assert {line["row"]: line.get("output", {}).get("code") for line in job.lines()} == CODES


def test_version_2_resumes_from_documents_to_a_table(tmp_path):
    job = stored(tmp_path, "v2_table", "out.csv")
    job.input, job.flags = tmp_path / "in", ("--schema", job.schema)
    assert "Resuming, with 2 of 3" in job.run()
    assert list(pandas.read_csv(job.output)["code"]) == ["w0", "w1", "w2"]


def test_a_later_version_is_refused(tmp_path):
    assert "Upgrade Endstop" in stored(tmp_path, "v2", format_version=3).run(status=1)
