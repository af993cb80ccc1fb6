"""The agreement test would notice a lost window, soft cap, sink or state: each is broken once."""

from dataclasses import replace

import pytest

from endstop.contract.errors import Unservable
from endstop.worker.cpu import backend
from endstop.worker.model import inspection, modules, program
from endstop.worker.model.batch import Batch
from endstop.worker.schedule.layout import NO_WINDOW
from endstop.worker.schedule.recurrence import NO_STATE
from tests.worker.engines import BYTES, core_for
from tests.worker.model.agreement import check_agreement, random_prompts


def check_disagrees(folder):
    with pytest.raises(AssertionError):
        check_agreement(folder, BYTES, random_prompts(1, 32, 53), 12, {"cpu_kernels": "on"})


@pytest.mark.parametrize(
    ("name", "kind", "change"),
    [
        ("gemma2", program.Attend, {"softcap": 0.0}),
        ("gemma4-moe", program.Head, {"softcap": 0.0}),
        ("gpt_oss", program.Attend, {"sinks": None}),
        ("gpt_oss", program.Experts, {"glu": program.Glu(1.702, shift=1)}),
        ("ministral3", program.Attend, {"query_growth": (0.0, 1)}),
    ],
)
def test_an_operation_that_loses_a_field_disagrees(name, kind, change, tiny_model, monkeypatch):
    def translate(*args, whole=backend.translate):
        return (replace(op, **change) if isinstance(op, kind) else op for op in whole(*args))

    monkeypatch.setattr(backend, "translate", translate)
    check_disagrees(tiny_model(name))


@pytest.mark.parametrize("window", [19, 21, NO_WINDOW])
def test_a_wrong_window_disagrees(window, tiny_model, monkeypatch):
    def kv_shape(*args, right=inspection._kv_shape):
        shape = right(*args)
        return shape if shape.window == NO_WINDOW else shape._replace(window=window)

    monkeypatch.setattr(inspection, "_kv_shape", kv_shape)
    check_disagrees(tiny_model("olmo3"))


@pytest.mark.parametrize(
    "change", [{"source": NO_STATE, "replay": 0}, {"replay": 0}, {"draft": 0}], ids=str
)
def test_a_lost_or_unrolled_state_disagrees(change, tiny_model, monkeypatch):
    def of(spans, pending=None, right=Batch.of):
        return right(
            [s._replace(recurrence=s.recurrence._replace(**change)) for s in spans], pending
        )

    monkeypatch.setattr(Batch, "of", of)
    check_disagrees(tiny_model("qwen3_5"))


def test_an_attention_argument_that_is_not_implemented_fails_the_load(tiny_model, monkeypatch):
    def attention(*args, **given):
        return modules._paged_attention(*args, alibi_slopes=1.0, **given)

    monkeypatch.setitem(modules.AttentionInterface._global_mapping, modules.ATTENTION, attention)
    with pytest.raises(Unservable, match="alibi_slopes"):
        core_for(tiny_model("gpt2"))
