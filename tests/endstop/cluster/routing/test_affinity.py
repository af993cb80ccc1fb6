from collections import Counter
from random import Random

from endstop.cluster.routing.affinity import KEYS_PER_WORKER, Affinity, CacheKeys
from endstop.contract.constraint import Constraint, Plan, Regex
from endstop.contract.request import PromptImage, Request

IDLE = dict.fromkeys("abcdefgh", 0)


def tokens(seed, count):
    return tuple(Random(seed).choices(range(50_000), k=count))


def keys(prompt, salt="", grammar=None):
    plan = grammar and Plan(grammar, Constraint(Regex("a")), "xgrammar", "")
    return CacheKeys.of(Request("id", prompt, 1, plan=plan, cache_salt=salt))


def having(worker, *all_keys):
    affinity = Affinity()
    for each in all_keys:
        affinity.choose(each, {worker: 0})
    return affinity


def test_the_longest_prefix_wins():
    prompt = tokens(0, 2000)
    affinity = having("a", keys(prompt[:100]))
    affinity.choose(keys(prompt[:1000]), {"f": 0})
    assert affinity.choose(keys(prompt), IDLE) == "f"


def test_a_prefix_excuses_more_load_the_longer_it_is_but_never_a_crowd():
    def chosen(length, load):
        request = keys(tokens(0, length))
        return having("a", request).choose(request, {"a": load, "b": 0})

    assert [chosen(64, load) for load in (0, 1)] == ["a", "b"]
    assert [chosen(1200, load) for load in (3, 5)] == ["a", "b"]
    assert [chosen(100_000, load) for load in (3, 5)] == ["a", "b"]


def test_another_salt_shares_no_prefix():
    prompt = tokens(0, 600)
    affinity = having("a", keys(prompt, "mine"))
    chosen = {affinity.choose(keys(prompt, f"salt {n}"), IDLE) for n in range(100)}
    assert chosen == IDLE.keys()


def test_a_grammar_draws_its_requests_unless_that_worker_is_busier():
    request = keys((1, 2), grammar="key")
    affinity = having("c", request)
    assert {affinity.choose(request, IDLE) for _ in range(20)} == {"c"}
    assert affinity.choose(request, IDLE | {"c": 2}) != "c"


def test_gateways_agree_on_a_conversation_that_only_one_has_seen():
    system, gateways, homes = tokens(0, 200), [Affinity(), Affinity()], Counter()
    for gateway in gateways:
        for worker in IDLE:
            gateway.choose(keys(system), {worker: 0})
    for seed in range(1, 201):
        conversation = system + tokens(seed, 1500)
        home = gateways[0].choose(keys(conversation[:400]), IDLE)
        assert gateways[1].choose(keys(conversation), IDLE | {home: 1}) == home
        homes[home] += 1
    assert min(homes[worker] for worker in IDLE) > 10


def test_requests_with_one_system_prompt_still_spread_evenly():
    affinity, loads = Affinity(), dict(IDLE)
    for seed in range(1, 401):
        loads[affinity.choose(keys(tokens(0, 3000) + tokens(seed, 20)), loads)] += 1
    assert max(loads.values()) - min(loads.values()) <= 1


def test_old_prompts_and_departed_workers_are_forgotten():
    first, busy = keys(tokens(0, 1200)), {"a": 3, "b": 0}
    crowd = [keys(tokens(seed, 16)) for seed in range(1, KEYS_PER_WORKER + 1)]
    assert having("a", first).choose(first, busy) == "a"
    assert having("a", first, *crowd).choose(first, busy) == "b"
    affinity = having("a", first)
    affinity.keep_only(["b"])
    assert affinity.choose(first, busy) == "b"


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


def test_images_of_one_size_share_no_prefix_and_a_known_image_draws_any_prompt():
    def with_image(digest, before=20, salt=""):
        prompt = (*tokens(before, before), *[7] * 600, 1, 2)
        image = PromptImage(b"", digest, before, before + 600)
        return CacheKeys.of(Request("id", prompt, 1, images=(image,), cache_salt=salt))

    first = with_image(b"one")
    assert [length for length, _ in set(first.prefixes) & set(with_image(b"two").prefixes)] == [16]
    loads = {"a": 2, "b": 0}
    assert having("a", first).choose(with_image(b"one", before=40), loads) == "a"
    assert having("a", first).choose(with_image(b"two"), loads) == "b"
    assert having("a", first).choose(with_image(b"one", salt="other"), loads) == "b"
