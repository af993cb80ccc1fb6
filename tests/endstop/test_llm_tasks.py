import asyncio
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest
from pydantic import BaseModel

import endstop
from endstop.gateway.tasks.task import BaseCheckpoint, Calibration
from endstop.llm import loaded_tasks
from tests.models import tiny_model
from tests.tasks import save_task
from tests.tokenizers import sentencepiece_like
from tests.worker.peft_adapters import Reference, load_base

SETTINGS = {
    "cpu_threads": 1,
    "kv_cache_memory_bytes": 2**24,
    "max_model_len": 512,
    "drafts": False,
    "dtype": "float32",
}
TEXT = "A text that is long enough to fill more than one page of the prefix cache."
LETTERS = {"choice": ["a", "b"]}


class Trip(BaseModel):
    city: Literal["Paris", "Oslo"]
    urgent: bool | None


@pytest.fixture(scope="module")
def llm():
    with endstop.LLM(tiny_model(), **SETTINGS) as llm:
        yield llm


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    return save_task(tiny_model(), tmp_path_factory.mktemp("trips"), {})


def letter_task(folder, **adapter):
    return save_task(tiny_model(), folder, adapter, structured_outputs=LETTERS)


def log_odds_in(result):
    options = result.fields[0]["options"]
    return math.log(options["a"] / options["b"])


def log_odds(llm, folder):
    return log_odds_in(llm.extract(TEXT, task=folder, report=True))


def pefts_log_odds(folder):
    tokenizer, messages = sentencepiece_like(), [{"role": "user", "content": f"Read: {TEXT}"}]
    template = (tiny_model() / "chat_template.jinja").read_text()
    prompt = tokenizer.apply_chat_template(
        messages, chat_template=template, add_generation_prompt=True, return_dict=False
    )
    reference = Reference(load_base(tiny_model()), {"task": folder})
    replies = (tokenizer.encode(f"{letter}</s>", add_special_tokens=False) for letter in "ab")
    a, b = (reference.logprobs("task", prompt, reply).sum().item() for reply in replies)
    return a - b


def adapters_in(llm):
    return [name for name in llm._runtime._tasks._engine.core.adapters if name]


def test_tasks_that_load_beside_running_calls_agree_with_peft_and_disturb_none(llm, tmp_path):
    folders = [letter_task(tmp_path / f"rank-{rank}", r=rank) for rank in (1, 4, 20)]

    def long_reply():
        return llm.complete(TEXT, max_tokens=200, ignore_eos=True, temperature=0)["choices"]

    with ThreadPoolExecutor(8) as pool:
        running = pool.submit(long_reply)
        found = list(pool.map(lambda folder: log_odds(llm, folder), folders * 2))
    expected = [pefts_log_odds(folder) for folder in folders]
    assert len({round(each, 2) for each in expected}) == 3
    assert found == pytest.approx(expected * 2, abs=1e-3)
    assert running.result() == long_reply()
    assert sum(name.startswith("rank-") for name in adapters_in(llm)) == 3


def test_a_task_that_is_fitted_again_replaces_the_old_one_but_not_inside_a_call(llm, tmp_path):
    folder = letter_task(tmp_path / "again", r=4)
    old, new = pefts_log_odds(folder), pefts_log_odds(letter_task(tmp_path / "next", r=4))
    assert abs(old - new) > 0.01

    def texts():
        yield TEXT
        shutil.copytree(tmp_path / "next", folder, dirs_exist_ok=True)
        assert log_odds(llm, folder) == pytest.approx(new, abs=1e-3)
        yield TEXT

    found = [log_odds_in(each) for each in llm.extract(texts(), task=folder, report=True)]
    assert found == pytest.approx([old, old], abs=1e-3)
    (folder / "task.json").touch()
    assert log_odds(llm, folder) == pytest.approx(new, abs=1e-3)
    assert sum(name.startswith("again-") for name in adapters_in(llm)) == 1


def test_only_so_many_idle_tasks_stay_loaded(llm, trips, tmp_path, monkeypatch):
    monkeypatch.setattr(loaded_tasks, "MAX_IDLE_TASKS", 1)
    found = [llm.extract(TEXT, task=shutil.copytree(trips, tmp_path / name)) for name in "abc"]
    assert found == [llm.extract(TEXT, task=tmp_path / "a")] * 3
    assert [name[0] for name in adapters_in(llm)] == ["c", "a"]


def test_a_result_is_the_whole_document_which_a_class_may_parse(llm, trips):
    [document] = llm.extract([TEXT], task=str(trips))
    assert document.keys() == {"city", "urgent"}
    assert llm.extract(TEXT, Trip, task=trips) == Trip(**document)


def test_review_lists_the_values_below_the_tasks_thresholds(llm, tmp_path):
    every = Calibration(review_below=2)
    save_task(tiny_model(), tmp_path, values=every, nulls=every)
    assert llm.extract(TEXT, task=tmp_path, report=True).review == ["/city", "/urgent"]


def test_a_task_of_two_columns_takes_dicts_and_names_each_quotes_column(llm, tmp_path):
    class Name(BaseModel):
        name: endstop.Quote

    outputs = {"json": Name.model_json_schema(), "disable_any_whitespace": True}
    save_task(tiny_model(), tmp_path, prompt="{subject}: {body}", structured_outputs=outputs)
    row = {"subject": "Ada", "body": "Bo", "other": object()}
    found, *failed = llm.extract(
        [row, "text", {"subject": "a"}], task=tmp_path, report=True, return_exceptions=True
    )
    [field] = found.fields
    assert row[field["column"]][slice(*field["span"])] == found.value["name"]
    assert "Give a dict with subject, body" in failed[0].message
    assert "has no body" in failed[1].message


@pytest.mark.parametrize(
    "arguments",
    [
        {"schema": {"type": "object"}},
        {"prompt": "Read"},
        {"system": "Be brief"},
        {"model": "other"},
        {"guided_regex": "a"},
        {"task": 3},
        {"task": "no/such/folder"},
    ],
)
def test_what_a_task_decides_itself_is_refused(llm, trips, arguments):
    with pytest.raises(endstop.EndstopError) as raised:
        llm.extract(TEXT, **{"task": trips} | arguments)
    assert (raised.value.status, [raised.value.param]) == (400, list(arguments))


def test_another_models_task_or_a_broken_one_is_refused_and_harms_nothing(llm, trips, tmp_path):
    before, other = llm.extract(TEXT, task=trips), BaseCheckpoint(name="a/b", weights_digest="0")
    with pytest.raises(endstop.EndstopError, match=f"a/b, but the model is {tiny_model()}"):
        llm.extract(TEXT, task=save_task(tiny_model(), tmp_path, model=other))
    shutil.copytree(trips, tmp_path, dirs_exist_ok=True)
    (tmp_path / "adapter_model.safetensors").write_text("cut short")
    with pytest.raises(endstop.EndstopError, match="can't read the adapter"):
        llm.extract(TEXT, task=tmp_path)
    assert llm.extract(TEXT, task=trips) == before


def test_an_async_llm_takes_its_model_from_a_named_task_and_loads_another(llm, trips):
    async def main():
        async with endstop.AsyncLLM(task={"trips": trips}, **SETTINGS) as other:
            calls = other.chat(TEXT, model="trips"), other.extract(TEXT, task=trips)
            reply, document = await asyncio.gather(*calls)
        with pytest.raises(endstop.EndstopError, match="closed"):
            await other.extract(TEXT, task=trips)
        return json.loads(reply["choices"][0]["message"]["content"]), document

    assert asyncio.run(main()) == (llm.extract(TEXT, task=trips),) * 2
