"""Tasks on a server. test_on_ray.py runs these too, with a server of its own."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.wire import collected, events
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


def test_in_a_mixed_batch_and_streamed_a_task_gives_what_it_gives_alone(caller, model, tasks):
    def ask(name, **fields):
        reply = caller.chat(
            "To Oslo", model=name, max_tokens=4 if name == model else None, **fields
        )
        [whole], parts = collected(reply), events(reply) if fields else [reply.json()]
        reports = [each for part in parts for each in part["choices"][0].get("fields", ())]
        return whole["text"], [each["confidence"] for each in reports]

    names = [model, *tasks]
    alone = [ask(name) for name in names]
    with ThreadPoolExecutor(len(names)) as pool:
        mixed = list(pool.map(lambda name: ask(name, stream=True, cache_salt="mixed"), names))
    assert mixed == [(value, pytest.approx(chances, abs=1e-3)) for value, chances in alone]
    assert all(json.loads(text).keys() == {"city", "urgent"} for text, _ in alone[1:])
    assert len({round(chances[0], 4) for _, chances in alone[1:]}) == len(tasks)


def test_no_request_can_name_a_path(caller, tasks):
    name, folder = next(iter(tasks.items()))
    for path in (str(folder), folder.name, f"../{folder.name}", f"./{name}", "../x"):
        reply = caller.chat("To Oslo", model=path)
        assert (reply.status_code, reply.json()["error"]["code"]) == (404, "model_not_found")
