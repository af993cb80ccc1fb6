import pytest
import yaml

from endstop.config.reading import read_settings
from endstop.config.settings import ServeSettings
from tests.deploy.tools import only, rendered

PATHS = {"sql": "org/sql", "ner": "/adapters/a b, c=$(HOME)"}
VALUES = (
    *("lora.modules[0].name=sql", "lora.modules[0].path=org/sql", "lora.modules[1].name=ner"),
    *(r"lora.modules[1].path=/adapters/a b\, c=$(HOME)", "lora.existingClaim=mine"),
    "settings.structured_outputs_config.backend=outlines",
)


def check_settings(given):
    settings = read_settings(ServeSettings, given).settings
    assert {module.name: module.path for module in settings.lora_modules} == PATHS
    assert settings.backend == "outlines"


def has_adapters(pod):
    claims = {each["name"]: each.get("persistentVolumeClaim") for each in pod["volumes"]}
    mounts = {each["name"]: each["mountPath"] for each in pod["containers"][0]["volumeMounts"]}
    found = (claims.get("adapters"), mounts.get("adapters"))
    assert found in [(None, None), ({"claimName": "mine", "readOnly": True}, "/adapters")]
    return all(found)


def test_on_ray_the_builder_gets_the_adapters_and_only_workers_get_their_files():
    spec = only("RayService", rendered("gpu", *VALUES))["spec"]
    check_settings(yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"])
    cluster = spec["rayClusterConfig"]
    groups = (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])
    assert [has_adapters(group["template"]["spec"]) for group in groups] == [
        False,
        True,
        True,
        False,
    ]


def test_a_deployment_gets_them_as_variables(monkeypatch):
    pod = only("Deployment", rendered("cpu", "mode=server", *VALUES))["spec"]["template"]["spec"]
    for each in pod["containers"][0]["env"]:
        monkeypatch.setenv(each["name"], each.get("value", "").replace("$$", "$"))
    check_settings({})
    assert has_adapters(pod)


@pytest.mark.parametrize(
    ("example", "values", "cause"), [("sidecar", VALUES, "vllm.args"), ("cpu", VALUES[:1], "path")]
)
def test_a_mistake_is_named(example, values, cause):
    with pytest.raises(AssertionError, match=cause):
        rendered(example, *values)
