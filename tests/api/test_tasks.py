"""Tasks on a server. test_on_ray.py runs these too, with a server of its own."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from endstop.checkpoint.task_folder import read_task
from tests.models import tiny_model
from tests.servers import serve
from tests.tasks import save_tasks


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return save_tasks(tiny_model(), tmp_path_factory.mktemp("tasks"))


@pytest.fixture(scope="module")
def base_url(tasks):
    pairs = (f"{name}={folder}" for name, folder in tasks.items())
    with serve("--task", *pairs, "--cpu-threads", 1, "--no-drafts") as server:
        yield server.url


def test_the_tasks_are_listed_under_their_base_model(http, tasks):
    base, *others = http.get("/v1/models").json()["data"]
    assert {card["id"]: card["parent"] for card in others} == dict.fromkeys(tasks, base["id"])
    assert [card["task_fingerprint"] for card in others] == [
        read_task(tasks[card["id"]]).fingerprint for card in others
    ]


def test_in_a_mixed_batch_a_task_gives_what_it_gives_alone(caller, model, tasks):
    def ask(name, **fields):
        labels = {"choice": ["Paris", "Oslo"], "field_report": True}
        reply = caller.chat("To Oslo", model=name, structured_outputs=labels, **fields)
        [field] = reply.json()["choices"][0]["fields"]
        return math.log(field["options"]["Paris"] / field["options"]["Oslo"])

    names = [model, *tasks]
    alone = [ask(name) for name in names]
    with ThreadPoolExecutor(len(names)) as pool:
        mixed = list(pool.map(lambda name: ask(name, cache_salt="mixed"), names))
    assert mixed == pytest.approx(alone, abs=1e-3)
    # The tasks' prompt is the bare text, so only the adapter or the example makes a difference.
    assert all(abs(first - second) > 0.01 for first, second in combinations(alone, 2))


def test_a_reply_is_the_whole_document_streamed_or_not(caller, tasks):
    for name in tasks:
        whole, streamed = (caller.choice("To Oslo", model=name, stream=on) for on in (False, True))
        assert (streamed, json.loads(whole["text"]).keys()) == (whole, {"city", "urgent"})


def test_no_request_can_name_a_path(caller, tasks):
    name, folder = next(iter(tasks.items()))
    for path in (str(folder), folder.name, f"../{folder.name}", f"./{name}", "../x"):
        reply = caller.chat("To Oslo", model=path)
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")
