"""Whole jobs from a folder or a file to a table."""

import datetime
import signal

import pandas
import pytest

from tests.endstop.batch.jobs import BatchRun
from tests.servers import tiny_server

READERS = {"csv": pandas.read_csv, "xlsx": pandas.read_excel, "parquet": pandas.read_parquet}


@pytest.fixture
def job(tmp_path):
    """Its output lies inside the folder that it reads."""
    job = BatchRun(tmp_path, 0, "--url", tiny_server().url)
    job.input, job.flags = tmp_path / "pile", ("--schema", job.schema)
    (job.input / "more").mkdir(parents=True)
    (job.input / "b.txt").write_text("w1")
    (job.input / "more" / "d.html").write_text("<p>w3</p>")
    job.output = job.input / "out.csv"
    return job


def codes(job):
    table = READERS[job.output.suffix[1:]](job.output)
    assert list(table["row"]) == list(range(len(table)))
    return dict(zip(table["path"], table["code"].fillna("failed"), strict=True))


@pytest.mark.parametrize("suffix", READERS)
def test_a_folder_becomes_a_table_in_which_a_broken_file_fails_alone(job, suffix):
    job.output = job.output.with_suffix(f".{suffix}")
    (job.input / "c.pdf").write_text("no")
    assert "c.pdf" in job.run(status=3)
    assert codes(job) == {"b.txt": "w1", "c.pdf": "failed", "more/d.html": "w3"}


def test_documents_may_be_added_and_failed_ones_mended_or_removed(job):
    for name in "c.md", "e.md":
        (job.input / name).write_text("nothing")
    job.run(status=3)
    (job.input / "a.txt").write_text("w0")
    (job.input / "c.md").write_text("w2")
    (job.input / "e.md").unlink()
    assert "Resuming, with 2 of 4" in job.run()
    assert codes(job) == {"a.txt": "w0", "b.txt": "w1", "c.md": "w2", "more/d.html": "w3"}


def test_no_answer_and_no_edit_is_ever_overwritten(job):
    job.run()
    job.output.write_text(edited := job.output.read_text().replace("w1", "w100"))
    assert "has been edited" in job.run(status=1)
    assert job.output.read_text() == edited
    job.output.unlink()
    (job.input / "b.txt").write_text("w2")
    assert "'b.txt' has changed" in job.run(status=1)
    (job.input / "b.txt").write_text("w1")
    assert "Resuming" not in job.run()
    assert codes(job) == {"b.txt": "w1", "more/d.html": "w3"}


def test_the_earlier_table_that_a_kill_leaves_is_replaced_unless_it_was_edited(job):
    job.run()
    earlier = job.output.read_bytes()
    (job.input / "a.txt").write_text("w0")
    job.run()
    job.output.write_bytes(earlier.replace(b"w1", b"w100"))
    assert "has been edited" in job.run(status=1)
    job.output.write_bytes(earlier)
    job.run()
    assert codes(job) == {"a.txt": "w0", "b.txt": "w1", "more/d.html": "w3"}


def test_a_file_that_the_job_didn_t_write_is_never_overwritten(tmp_path):
    job = BatchRun(tmp_path, 2, "--url", tiny_server().url)
    job.output, before = job.input, job.input.read_text()
    assert "Give another --output" in job.run(status=1)
    assert job.input.read_text() == before


def test_kept_columns_have_their_types_and_may_be_chosen_again(tmp_path):
    job = BatchRun(tmp_path, 0, "--url", tiny_server().url)
    job.input, job.output = tmp_path / "in.xlsx", tmp_path / "out.xlsx"
    day = datetime.datetime(2024, 2, 29)
    columns = {"key": ["007"], "text": ["w0"], "day": [day], "price": [-1.5]}
    pandas.DataFrame(columns).to_excel(job.input, index=False)
    job.run()
    job.run("--keep", "day", "price")
    [row] = pandas.read_excel(job.output, dtype=object).to_dict("records")
    assert list(row.values())[:5] == [0, "007", day, -1.5, "w0"]


@pytest.mark.slow
def test_a_killed_job_leaves_no_table_and_resumes_in_the_input_s_order(tmp_path):
    job = BatchRun(tmp_path, 80, "--url", tiny_server().url, "--concurrency", 4)
    table, job.output = tmp_path / "out.xlsx", tmp_path / "out.xlsx.jsonl"
    job.wait_for(10, process := job.start("--output", table))
    process.send_signal(signal.SIGKILL)
    process.wait(30)
    assert not table.exists()
    assert "Resuming" in job.run("--output", table)
    assert list(pandas.read_excel(table)["code"]) == [f"w{at}" for at in range(80)]
