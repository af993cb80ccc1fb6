from concurrent.futures import ThreadPoolExecutor

import pytest

from endstop.cluster.routing.affinity import Affinity, CacheKeys
from endstop.contract.request import Request
from tests.endstop.cluster.clusters import Client, serve_on_ray
from tests.endstop.lora_models import SCORING, expected_scores, save_model_and_adapters, scores


def test_a_prompt_goes_to_the_worker_that_has_it_under_the_same_adapter():
    homes = {"": "a", "sql": "b", "ner": "c"}
    keys = {name: CacheKeys.of(Request("id", (1,) * 500, 1, adapter=name)) for name in homes}
    affinity = Affinity()
    for name, worker in homes.items():
        affinity.choose(keys[name], {worker: 0})
    for _ in range(10):
        assert {
            name: affinity.choose(keys[name], dict.fromkeys("abc", 0)) for name in homes
        } == homes


@pytest.mark.slow
def test_adapters_are_served_on_ray(tmp_path):
    base, adapters = save_model_and_adapters(tmp_path)
    expected = expected_scores(base, adapters)
    modules = [f"{name}={folder}" for name, folder in adapters.items()]
    flags = ["--served-model-name=base", "--cpu-kernels=off", "--cpu-threads=1", "--seed=1"]
    with (
        serve_on_ray(base, *flags, "--enable-lora", "--lora-modules", *modules) as server,
        Client(server.url) as client,
        ThreadPoolExecutor(3) as pool,
    ):
        listing = client.get("/v1/models")
        replies = list(pool.map(lambda name: client.complete(SCORING | {"model": name}), expected))
    parents = {card["id"]: card.get("parent") for card in listing.json()["data"]}
    assert parents == {"base": None, "sql": "base", "ner": "base"}
    assert str(tmp_path) not in listing.text
    for reply, values in zip(replies, expected.values(), strict=True):
        assert scores(reply.json()) == pytest.approx(values, abs=3e-4)
