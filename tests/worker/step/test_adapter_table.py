"""Adapters that are added and removed between the steps of running requests, against peft."""

import pytest

from endstop.contract.errors import NotFound
from endstop.worker.step.request_table import RequestState
from endstop.worker.weights.adapters import read_adapter
from tests.worker.engines import Result, greedy, run
from tests.worker.peft_adapters import Reference, load_base
from tests.worker.weights.test_adapters import PROMPT, errors, saved, serving  # noqa: F401


@pytest.mark.parametrize(
    ("name", "kernels", "at_start"),
    [
        ("llama", "off", ()),
        ("llama", "on", ()),
        ("llama", "on", ("one",)),
        ("gpt2", "on", ()),  # transformers' modules around the kernels
        ("glm4", "on", ()),  # reordered outputs
        ("mixtral", "on", ()),  # experts, which no adapter changes
    ],
)
def test_requests_agree_with_peft_while_adapters_come_and_go(saved, name, kernels, at_start):  # noqa: F811
    base, folders = saved(name)
    core = serving(base, {key: folders[key] for key in at_start}, cpu_kernels=kernels)
    results = {}

    def start(adapter, tokens=12):
        if adapter not in core.adapters:
            core.adapters.add(read_adapter(adapter, folders[adapter]))
        core.add(state := RequestState(greedy(PROMPT, tokens, adapter=adapter)))
        results[state] = Result()
        step()
        step()
        return state

    def step():
        for state, event in core.step():
            results[state].add(event)

    start("")
    start("one")
    doomed, number = start("patterns"), core.adapters["patterns"]
    start("rs")
    core.remove_adapter("patterns")
    start("wide")
    while not core.idle:
        step()

    assert core.adapters["wide"] == number
    assert isinstance(results.pop(doomed).error, NotFound)
    requests, reference = [each.request for each in results], Reference(load_base(base), folders)
    assert max(errors(reference, requests, results.values())) < 3e-4


def test_a_removed_name_serves_no_request_and_is_never_used_again(saved):  # noqa: F811
    base, folders = saved("llama")
    core = serving(base, {"one": folders["one"]})
    core.remove_adapter("one")
    assert isinstance(run(core, greedy(PROMPT, adapter="one"))[0].error, NotFound)
    with pytest.raises(ValueError, match="has been used before"):
        core.adapters.add(read_adapter("one", folders["rs"]))
