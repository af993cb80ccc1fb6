import pytest
import yaml

from endstop.config.reading import read_settings
from endstop.config.settings import ServeSettings
from tests.deploy.tools import compose, only, rendered

FOLDERS = [{"name": "a", "path": "/tasks/a"}, {"name": "b", "path": "/tasks/a b, c=$(HOME)"}]
TASKS = {"folders": FOLDERS, "existingClaim": "mine"}


def folders_in(given):
    return [each.model_dump() for each in read_settings(ServeSettings, given).settings.task]


def claim_at_tasks(pod):
    claims = {each["name"]: each.get("persistentVolumeClaim") for each in pod["volumes"]}
    mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
    assert claims.keys() == set(mounts.values())
    return claims.get(mounts.get("/tasks"))


def test_on_ray_the_builder_gets_the_tasks_and_only_workers_get_their_files():
    spec = only("RayService", rendered("gpu", tasks=TASKS))["spec"]
    assert folders_in(yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"]) == FOLDERS
    cluster, claim = spec["rayClusterConfig"], {"claimName": "mine", "readOnly": True}
    pods = (g["template"]["spec"] for g in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    assert [claim_at_tasks(pod) for pod in pods] == [None, claim, claim, None]


@pytest.mark.parametrize("adapters", ["", "mine", "other"])
def test_a_deployment_gets_them_as_a_variable_and_has_each_claim_once(monkeypatch, adapters):
    objects = rendered("cpu", "mode=server", tasks=TASKS, lora={"existingClaim": adapters})
    pod = only("Deployment", objects)["spec"]["template"]["spec"]
    for each in pod["containers"][0]["env"]:
        monkeypatch.setenv(each["name"], each.get("value", "").replace("$$", "$"))
    assert (folders_in({}), claim_at_tasks(pod)["claimName"]) == (FOLDERS, "mine")
    assert str(pod["volumes"]).count("mine") == 1


@pytest.mark.parametrize(
    ("example", "tasks", "cause"),
    [("sidecar", TASKS, "own worker"), ("cpu", {"folders": [{"name": "a"}]}, "path")],
)
def test_a_mistake_is_named(example, tasks, cause):
    with pytest.raises(AssertionError, match=cause):
        rendered(example, tasks=tasks)


def test_compose_mounts_a_folder_of_tasks(monkeypatch, tmp_path):
    monkeypatch.setenv("TASKS_FOLDER", str(tmp_path))
    monkeypatch.setenv("ENDSTOP_TASK", "a=/tasks/a")
    service = compose()["endstop"]
    [mount] = [each for each in service["volumes"] if each["target"] == "/tasks"]
    assert (mount["source"], mount["read_only"]) == (str(tmp_path), True)
    assert service["environment"]["ENDSTOP_TASK"] == "a=/tasks/a"
