"""Tasks that earlier releases wrote. Never change these files: add a folder for a new version.

`endstop fit` wrote version 1 from examples/orders.csv, and the adapter was then cut to one matrix.
It wrote version 2 from eight rows of SNIPS (Coucke et al., 2018, CC0).
"""

import json
from pathlib import Path

import pytest

from endstop.checkpoint.base_model import LoadedBase
from endstop.checkpoint.hub import Checkpoint
from endstop.checkpoint.task_folder import read_task
from endstop.contract.errors import StartupError
from endstop.gateway.tasks.calibration import scaled
from endstop.gateway.tasks.task import FORMAT_VERSION
from endstop.worker.weights.adapters import read_adapter
from tests.conftest import SMOL
from tests.worker.engines import hub_model

STORED = Path(__file__).with_name("stored_tasks")


def test_the_current_format_has_a_fixture():
    assert (STORED / str(FORMAT_VERSION)).is_dir()


@pytest.mark.parametrize("method", ["adapter", "examples"])
def test_version_1_opens_whole_and_knows_a_copy_of_its_model(method):
    task = read_task(folder := STORED / "1" / method)
    stored = json.loads((folder / "task.json").read_text())
    assert task.model_dump(mode="json") == stored | {"drops_guesses": False}
    assert (task.method, task.holds_training_rows) == (method, method == "examples")
    copy = LoadedBase(Checkpoint("a copy", hub_model(SMOL)), "auto")
    copy.check({method: task})
    other = LoadedBase(Checkpoint("another", hub_model("distilbert/distilgpt2")), "auto")
    with pytest.raises(StartupError, match=f"was fitted to {SMOL}"):
        other.check({method: task})


def test_version_1_keeps_its_adapter_and_the_meaning_of_its_calibration():
    [(layer, term)] = read_adapter("a", STORED / "1/adapter").terms.items()
    assert layer.endswith("layers.29.self_attn.v_proj")
    assert (term.down.shape, term.up.shape) == ((16, 576), (192, 16))
    scale = read_task(STORED / "1/adapter").values.scale
    assert scaled(scale, "/city", 0.9) == pytest.approx(0.709, abs=0.001)


def test_version_2_opens_whole():
    task = read_task(folder := STORED / "2/examples")
    assert task.model_dump(mode="json") == json.loads((folder / "task.json").read_text())
    assert task.drops_guesses


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"format_version": FORMAT_VERSION + 1}, "newer Endstop"),
        ({"format_version": None}, "no format_version"),
        ({"method": "pickle"}, "wrong at method"),
        ({"structured_outputs": {}}, "no constraint"),
        ({"prompt": "{a} {b}"}, "one text for each"),
    ],
)
def test_a_task_that_cannot_be_read_is_refused_with_the_cause(tmp_path, change, error):
    stored = json.loads((STORED / "1/examples/task.json").read_text())
    (tmp_path / "task.json").write_text(json.dumps(stored | change))
    with pytest.raises(StartupError, match=error):
        read_task(tmp_path)
