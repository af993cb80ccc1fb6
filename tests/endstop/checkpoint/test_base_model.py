import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from endstop.assembly import open_model
from endstop.checkpoint.base_model import base_checkpoint
from endstop.checkpoint.hub import Checkpoint
from endstop.checkpoint.weights_digest import weights_digest
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.gateway.tasks.task import BaseCheckpoint
from tests.conftest import SMOL
from tests.models import tiny_model
from tests.tasks import save_task
from tests.worker.engines import hub_model

WEIGHTS = "model.safetensors"


def digest(folder):
    return base_checkpoint(Checkpoint("any", folder)).weights_digest


def tuned(folder, name="model.layers.1.self_attn.v_proj.weight"):
    """A copy of the tiny model in which one value differs."""
    shutil.copytree(tiny_model(), folder)
    tensors = load_file(tiny_model() / WEIGHTS)
    tensors[name].view(-1)[100] += 1
    save_file(tensors, folder / WEIGHTS)
    return folder


def test_a_copy_has_the_digest_in_any_shards_and_width_and_beside_other_files(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(), dtype=torch.float32)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    save_file({"stray": torch.ones(3)}, tmp_path / "adapter_model.safetensors")
    assert digest(tmp_path) == digest(tiny_model())


def test_one_changed_value_or_two_swapped_tensors_change_the_digest(tmp_path):
    tensors = load_file(tiny_model() / WEIGHTS)
    first, second = (f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 1))
    save_file(tensors | {first: tensors[second], second: tensors[first]}, tmp_path / WEIGHTS)
    changed = (tuned(tmp_path / "a"), tuned(tmp_path / "b", "lm_head.weight"))
    assert len({digest(each) for each in (tiny_model(), tmp_path, *changed)}) == 4


def test_a_tied_head_may_be_stored_or_left_out(tmp_path):
    table = torch.randn(300, 200)
    save_file({"model.embed_tokens.weight": table}, tmp_path / "a")
    both = {"embed_tokens.weight": table, "lm_head.weight": table.clone()}
    save_file(both, tmp_path / "b", metadata={"saved": "later"})
    assert weights_digest([tmp_path / "a"]) == weights_digest([tmp_path / "b"])


def test_a_published_models_digest_stays_what_stored_tasks_hold():
    stored = "836ae24876cd90637c1a4d4fd0e54d9466c40fa5d13cd14e0ed5f6dbf1b88ef6"
    assert digest(hub_model(SMOL)) == stored


@pytest.mark.parametrize("kept", [0, 5, 50, -1])
def test_a_file_that_was_cut_short_is_named(tmp_path, kept):
    (tmp_path / WEIGHTS).write_bytes((tiny_model() / WEIGHTS).read_bytes()[:kept])
    with pytest.raises(StartupError, match=f"can't read the weights in {WEIGHTS}"):
        digest(tmp_path)


def test_a_folder_is_recorded_by_its_absolute_path(monkeypatch):
    monkeypatch.chdir(tiny_model())
    assert base_checkpoint(Checkpoint(".", Path())).name == str(tiny_model().resolve())


def opened(**settings):
    return open_model(ServeSettings.read(**settings))


def test_the_model_is_the_tasks_own_unless_a_copy_is_given(tmp_path):
    tasks = {"a": save_task(tiny_model(), tmp_path / "a")}
    assert opened(task=tasks).checkpoint.folder == tiny_model()
    copy = shutil.copytree(tiny_model(), tmp_path / "copy")
    model = opened(task=tasks, model=str(copy), quantization="int8")
    assert (model.checkpoint.folder, list(model.tasks)) == (copy, ["a"])


def test_other_weights_of_the_same_shape_are_refused_with_both_names(tmp_path):
    other = tuned(tmp_path / "other")
    tasks = {"a": save_task(tiny_model(), tmp_path / "a")}
    with pytest.raises(StartupError, match=f"task a was fitted to {tiny_model()}, but .* {other}"):
        opened(task=tasks, model=str(other))
    assert list(opened(task=tasks, model=str(other), load_format="dummy").tasks) == ["a"]

    tasks["b"] = save_task(other, tmp_path / "b")
    with pytest.raises(StartupError, match=f"{tiny_model()}, and the task b to {other}"):
        opened(task=tasks)
    shutil.copy(tiny_model() / WEIGHTS, other)
    with pytest.raises(StartupError, match=f"{other}, whose weights have changed since"):
        opened(task={"b": tasks["b"]})
    shutil.rmtree(other)
    with pytest.raises(StartupError, match=f"{other}, which isn't here"):
        opened(task={"b": tasks["b"]})


def test_a_task_of_random_weights_is_refused_by_the_real_ones(tmp_path):
    random = base_checkpoint(Checkpoint("tiny", tiny_model()), "dummy")
    with pytest.raises(StartupError, match="with random weights, but the model is"):
        opened(task={"a": save_task(tiny_model(), tmp_path, model=random)})


def test_a_hub_model_is_opened_at_the_tasks_commit_and_keeps_its_name_to_itself(tmp_path):
    commit = hub_model(SMOL).name
    base = BaseCheckpoint(name=SMOL, revision=commit, weights_digest="of another layout")
    folder = save_task(tiny_model(), tmp_path, model=base)
    checkpoint = opened(task={"a": folder}).checkpoint
    assert (checkpoint.name, checkpoint.commit) == (SMOL, commit)
    with pytest.raises(StartupError, match="is a name of the base model"):
        opened(task={SMOL: folder})
