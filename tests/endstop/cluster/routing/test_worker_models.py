import shutil

from endstop.assembly import open_model
from endstop.cluster.routing.worker_models import WorkerModel
from endstop.config.settings import ServeSettings
from tests.models import tiny_model
from tests.tasks import save_task


def described(**given):
    settings = ServeSettings.read(**given)
    return WorkerModel.of(settings, open_model(settings))


def test_a_worker_sends_its_tasks_and_one_with_a_newer_adapter_has_another_identity(tmp_path):
    old, new = (save_task(tiny_model(), tmp_path / name, {}) for name in ("old", "new"))
    assert (old / "task.json").read_text() == (new / "task.json").read_text()
    first, second = (described(task={"a": folder}) for folder in (old, new))
    moved = described(task={"a": shutil.move(old, tmp_path / "moved")})
    assert moved.identity == first.identity != second.identity

    gateway = first.over(ServeSettings.read(task={"a": old}))
    assert (gateway.model, first.read_tasks()["a"].prompt) == (str(tiny_model()), "Read: {text}")
    assert first.assets_key == described(model=str(tiny_model())).assets_key
