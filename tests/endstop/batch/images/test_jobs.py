"""Jobs, evaluations and `extract` over images, on a model that sees and on one that doesn't."""

import io
import json
import shutil
from pathlib import Path

import httpx
import pandas
import pytest
from PIL import Image
from pydantic import BaseModel

import endstop
from endstop.batch.images.sending import image_part
from endstop.commands.eval.command import evaluate
from endstop.config.batch_settings import BatchSettings
from endstop.config.fit_settings import FitSettings
from endstop.contract.errors import StartupError
from tests.api.caller import record
from tests.endstop.batch.images.pages import image_file, mixed_pdf
from tests.endstop.batch.inputs.reading import saved
from tests.endstop.batch.jobs import SCHEMA, BatchRun
from tests.models import tiny_smol
from tests.servers import serve, tiny_server
from tests.vision_models import noise, tiny_vision_model

PAID = record(paid={"type": "boolean"}) | {"additionalProperties": False}
SMALL = {"cpu_threads": 1, "kv_cache_memory_bytes": 2**24}
STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def url():
    limits = ("--limit-mm-per-prompt", '{"image": 2}', "--max-body-bytes", 800_000)
    with serve(tiny_vision_model("smolvlm"), "--cpu-threads", 1, *limits) as server:
        yield server.url


def job_on(tmp_path, name, *where, schema=PAID, flags=()):
    job = BatchRun(tmp_path, 0, *where)
    job.schema.write_text(json.dumps(schema))
    job.input, job.flags = tmp_path / name, ("--schema", job.schema, *flags)
    return job


def confidence_of_chat(url, *parts):
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else image_part("image/png", each)
        for each in parts
    ]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0}
    body["structured_outputs"] = {"json": PAID, "field_report": True}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=60).json()
    return pytest.approx(reply["choices"][0]["fields"][0]["confidence"], abs=1e-3)


def test_a_folder_of_scans_becomes_a_workbook_within_the_server_s_limits(tmp_path, url):
    files = {"a.PNG": noise(), "b.pdf": mixed_pdf(1, 2, ["Paid"], 3), "c.jpg": noise()[:-900]}
    files |= {"d.tiff": image_file(1, 2, format="TIFF"), "e.png": noise(900, 900), "f.txt": "Paid"}
    for name, data in files.items():
        saved(tmp_path / "scans" / name, data)
    job = job_on(tmp_path, "scans", "--url", url, flags=("--keep", "text"))
    job.output = tmp_path / "out.xlsx"
    assert "5 answered" in job.run(status=3)
    table = pandas.read_excel(job.output, na_filter=False).set_index("path")
    assert list(table.index) == list(files)
    assert list(table["text"]) == ["", "Paid", "", "", "", "Paid"]
    assert "in c.jpg can't be read: its file is truncated" in table["error"]["c.jpg"]
    job.output = tmp_path / "out.xlsx.jsonl"
    assert [line.get("parts") for line in job.lines()] == [None, 2, None, None, None, None]
    assert job.lines()[0]["fields"][0]["confidence"] == confidence_of_chat(url, noise())
    assert job.output.stat().st_size < 2500  # No image is in the journal.


def test_a_column_s_images_go_before_the_prompt_and_a_resumed_job_notices_a_change(tmp_path, url):
    saved(tmp_path / "t/in.csv", "key,photo\nk0,a.png\nk1,b.png\nk2,\n")
    saved(tmp_path / "t/a.png", noise())
    flags = ("--image", "photo", "--prompt", "Is it paid?", "--id", "photo")
    job = job_on(tmp_path, "t/in.csv", "--url", url, flags=flags)
    job.run(status=3)
    first, lost, empty = job.lines()
    assert first["id"] == "a.png"
    assert first["fields"][0]["confidence"] == confidence_of_chat(url, noise(), "Is it paid?")
    assert first["fields"][0]["confidence"] != confidence_of_chat(url, noise(seed=1), "Is it paid?")
    assert lost["error"]["message"].startswith("b.png: There is no such file")
    assert empty["error"]["code"] == "empty_row"
    saved(tmp_path / "t/b.png", noise(seed=1))
    assert "Resuming, with 2 of 3" in job.run(status=3)
    assert "output" in job.lines()[1]
    saved(tmp_path / "t/a.png", noise(seed=2))
    assert "'a.png' has changed" in job.run(status=1)


def test_quotes_come_from_a_pdf_s_text_and_a_job_with_none_is_refused(tmp_path, url):
    saved(tmp_path / "scans/a.png", noise())
    job = job_on(tmp_path, "scans", "--url", url, schema=SCHEMA)
    assert "The input has images and no text. `x-quote`" in job.run(status=1)
    saved(tmp_path / "scans/b.pdf", mixed_pdf(1, 2, 3, 4, 5, ["see w7"]))
    job.run(status=3)
    photo, pdf = job.lines()
    assert photo["error"]["code"] == "nothing_to_quote"
    assert (pdf["output"], pdf["fields"][0]["span"], pdf["parts"]) == ({"code": "w7"}, [4, 6], 3)


def test_a_blind_model_is_refused_a_folder_of_scans_before_its_weights_load(tmp_path):
    saved(tmp_path / "scans/a.pdf", mixed_pdf(1))
    said = job_on(tmp_path, "scans", "--model", tiny_smol()).run(status=1)
    assert "a.pdf: The PDF is a scan, with no text. This model can't read images, since" in said
    assert "Loading" not in said


def test_a_stored_job_over_texts_and_a_logo_goes_on_with_its_blind_model(tmp_path):
    job = job_on(tmp_path, "in", "--url", tiny_server().url)
    shutil.copytree(STORED / "v2_images", tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "out.jsonl.job"
    manifest.write_text(manifest.read_text().replace('"tiny"', json.dumps(str(tiny_smol()))))
    saved(tmp_path / "in/report.pdf", mixed_pdf([None, "Cover"], ["see w2"]))
    before, said = job.output.read_bytes(), job.run(status=3)
    assert "Resuming, with 2 of 4" in said
    assert "1 of 4 files are images, and will fail" in said
    assert "report.pdf: Page 1 has a picture" in said
    assert job.output.read_bytes().startswith(before)
    assert [line.get("output", {}).get("code") for line in job.lines()] == ["w0", "w1", None, "w2"]
    assert job.lines()[3]["unseen_pages"] == [1]


def test_an_evaluation_scores_the_files_that_a_column_names(tmp_path, url):
    saved(tmp_path / "a.png", noise())
    saved(tmp_path / "b.pdf", mixed_pdf(1, 2))
    labels = saved(tmp_path / "in.csv", "scan,paid\na.png,true\nb.pdf,false\nc.png,true\n")
    always = PAID | {"properties": {"paid": {"enum": [True]}}}
    schema = saved(tmp_path / "schema.json", json.dumps(always))
    settings = BatchSettings.read(url=url, image=["scan"], review_below=1)
    report = evaluate(str(labels), settings, str(schema), None, None)
    assert [(each.row, each.text, each.answered) for each in report.mistakes] == [
        (1, "b.pdf", True)
    ]
    assert [each.row for each in report.failed] == [2]
    assert report.review.rows.total == 2


def test_a_task_takes_no_images():
    with pytest.raises(StartupError, match="fitted on text only, so --image"):
        FitSettings.read(image=["scan"])
    with pytest.raises(StartupError, match="Leave out --image or --task"):
        BatchSettings.read(image=["scan"], task="folder")


class Bill(BaseModel, extra="forbid"):
    paid: bool


def test_python_takes_a_path_a_pil_image_or_an_image_part(tmp_path, monkeypatch):
    monkeypatch.setattr("endstop.batch.images.sending.PAGE_PIXELS", 4800)
    path, pdf = saved(tmp_path / "a.png", noise()), saved(tmp_path / "b.pdf", mixed_pdf(*range(17)))
    given = [path, Image.open(io.BytesIO(noise())), Image.open(io.BytesIO(noise(seed=1)))]
    with endstop.LLM(tiny_vision_model("smolvlm"), **SMALL) as llm:
        results = llm.extract(given, Bill, report=True)
        chat = [{"role": "user", "content": [image_part("image/png", noise())]}]
        reply = llm.chat(
            chat, response_format=Bill, temperature=0, structured_outputs={"field_report": True}
        )
        assert isinstance(llm.extract(pdf, Bill), Bill)
        with pytest.raises(endstop.EndstopError, match=r"lost\.png: No such file"):
            llm.extract(tmp_path / "lost.png", Bill)
    expected = pytest.approx(reply["choices"][0]["fields"][0]["confidence"], abs=1e-3)
    assert [each.fields[0]["confidence"] == expected for each in results] == [True, True, False]
