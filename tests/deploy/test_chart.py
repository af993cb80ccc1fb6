import json
import os
import subprocess
import sys
from copy import deepcopy

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.schema import ServeApplicationSchema

from endstop.cluster.local_ray import FAST_PATH_ENV
from endstop.config.settings import ServeSettings, SidecarSettings
from endstop.worker.options import DEFAULT_MAX_NUM_SEQS
from tests.deploy.kuberay import quantity
from tests.deploy.tools import CHART, ROOT, need, only, output, rendered
from tests.processes import free_port, wait_until
from tests.servers import tiny_server

pytestmark = pytest.mark.slow

EVERYTHING = (
    *("secrets.apiKey.name=k", "secrets.hubToken.name=h", "secrets.redisUrl.name=r"),
    *("modelCache.existingClaim=m", "ingress.enabled=true", "ingress.host=a.example.com"),
    "networkPolicy.clients[0].podSelector.matchLabels.role=client",
    *("secrets.namedApiKeys.name=named", "env[0].name=A", "env[0].value=b", "pod.annotations.c=d"),
    "settings.root_path=/llm",
)
VARIANTS = {
    "cpu": ("cpu",),
    "gpu": ("gpu", "settings.store_responses=true"),
    "sidecar": ("sidecar",),
    "in place": ("gpu", "ray.upgradeStrategy=None", "redis.url=redis://elsewhere"),
    "tolerant": (
        *("gpu", "ray.faultTolerance.redisAddress=r:6379", "pod.runtimeClassName=nvidia"),
        *("ray.faultTolerance.redisPassword.name=p", *EVERYTHING),
    ),
    "server": ("gpu", "mode=server", *EVERYTHING),
    "guarded sidecar": ("sidecar", *EVERYTHING),
}
CRD = ROOT.parent / "shared" / "kubernetes" / "ray.io_rayservices.yaml"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    need("etcd", "kube-apiserver", "kubectl", "openssl")
    if not CRD.exists():
        pytest.skip("KubeRay's definition is absent from ../shared")
    folder, (store, peers, port) = tmp_path_factory.mktemp("kube"), (free_port() for _ in range(3))
    (folder / "tokens").write_text("test,test,1,system:masters\n")
    output("openssl", "genrsa", "-out", folder / "key")
    etcd = f"""etcd --listen-client-urls http://127.0.0.1:{store} --listen-peer-urls
        http://127.0.0.1:{peers} --advertise-client-urls http://127.0.0.1:{store}"""
    server = f"""kube-apiserver --etcd-servers http://127.0.0.1:{store} --secure-port {port}
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none
        --cert-dir . --token-auth-file tokens --service-account-issuer test
        --service-account-key-file key --service-account-signing-key-file key
        --service-cluster-ip-range 10.0.0.0/24 --disable-admission-plugins ServiceAccount"""
    client = f"""kubectl --server https://127.0.0.1:{port} --token test --kubeconfig /dev/null
        --certificate-authority apiserver.crt --cache-dir cache"""

    def kubectl(*words, text=None):
        command = [*client.split(), *map(str, words)]
        return subprocess.run(command, input=text, cwd=folder, capture_output=True, text=True)

    with (folder / "log").open("w") as log:
        running = [
            subprocess.Popen(each.split(), cwd=folder, stderr=log) for each in (etcd, server)
        ]
    try:
        wait_until(lambda: kubectl("get", "namespace", "default").returncode == 0)
        assert kubectl("create", "-f", CRD).returncode == 0
        wait_until(lambda: kubectl("get", "rayservices").returncode == 0)
        yield kubectl
    finally:
        for process in running:
            process.kill()
            process.wait()


@pytest.mark.parametrize("example", ["cpu", "gpu", "sidecar"])
def test_each_example_passes_helm_lint(example):
    output("helm", "lint", "--strict", CHART, "-f", CHART / "examples" / f"{example}.yaml")


@pytest.mark.parametrize("name", VARIANTS)
def test_a_real_api_server_takes_it_under_strict_validation(kubectl, name):
    # The Prometheus operator's definitions aren't at hand.
    objects = [each for each in rendered(*VARIANTS[name]) if "coreos" not in each["apiVersion"]]

    def create(objects):
        words = ("create", "--dry-run=server", "--validate=strict", "-f", "-")
        return kubectl(*words, text=yaml.safe_dump_all(objects))

    assert (result := create(objects)).returncode == 0, result.stderr
    if name == "gpu":
        # A RayService's pod templates get their full checks only when pods are made of them.
        kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        pods = [
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"p{index}"}, "spec": spec}
            for index, spec in enumerate(deepcopy(ray_pods(objects)))
        ]
        # KubeRay adds this container to the head, with the context in `autoscalerOptions`.
        pods[0]["spec"]["containers"].append(autoscaler := {"name": "autoscaler", "image": "any"})
        assert "violates PodSecurity" in create(pods).stderr
        options = only("RayService", objects)["spec"]["rayClusterConfig"]["autoscalerOptions"]
        autoscaler["securityContext"] = options["securityContext"]
        assert (result := create(pods + objects)).returncode == 0, result.stderr
        assert "PodSecurity" not in result.stderr
        only("RayService", objects)["spec"]["misspelt"] = 1
        assert "unknown field" in create(objects).stderr


def ray_pods(objects):
    cluster = only("RayService", objects)["spec"]["rayClusterConfig"]
    return [g["template"]["spec"] for g in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"])]


def test_only_workers_get_a_gpu_the_head_gets_no_model_and_secrets_stay_out_of_the_args():
    objects = rendered("gpu")
    head, *workers = pods = ray_pods(objects)
    assert [pod["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") for pod in pods] == [
        None,
        1,
        1,
        None,
    ]
    assert ["a-endstop-models" in json.dumps(pod) for pod in pods] == [False, True, True, True]
    assert workers[0]["nodeSelector"] != workers[1]["nodeSelector"]
    env = {each["name"]: each.get("value") for each in head["containers"][0]["env"]}
    secrets = {"ENDSTOP_API_KEY": None, "ENDSTOP_METRICS_API_KEY": None, "HF_TOKEN": None}
    assert env == FAST_PATH_ENV | secrets | {"ENDSTOP_REDIS": "redis://a-endstop-redis:6379"}
    config = yaml.safe_load(only("RayService", objects)["spec"]["serveConfigV2"])
    settings = ServeSettings.read(**config["applications"][0]["args"])
    scaling = config["applications"][0]["deployments"][0]["autoscaling_config"]
    assert scaling == {"min_replicas": 2, "max_replicas": 8, "target_ongoing_requests": 128}
    assert (settings.max_model_len, DEFAULT_MAX_NUM_SEQS) == (16384, {"cpu": 64, "cuda": 256})
    assert (settings.served_model_name, settings.api_key) == (("qwen3",), ())
    assert only("PrometheusRule", objects)["spec"] == yaml.safe_load(
        (CHART / "files/alerts.yml").read_bytes()
    )
    assert json.loads(only("ConfigMap", objects, "a-endstop-dashboards")["data"]["endstop.json"])[
        "panels"
    ]


@pytest.mark.parametrize("name", ["", "mine"])
@pytest.mark.parametrize("variant", [("gpu",), ("sidecar", "monitoring.podMonitor=true")])
def test_prometheus_and_the_pods_read_one_metrics_key(variant, name):
    objects = rendered(*variant, f"secrets.metricsKey.name={name}")
    [endpoint] = only("PodMonitor", objects)["spec"]["podMetricsEndpoints"]
    reference = endpoint["authorization"]["credentials"]
    made = {
        each["metadata"]["name"]: [*each["data"]] for each in objects if each["kind"] == "Secret"
    }
    assert made == ({} if name else {reference["name"]: [reference["key"]]})
    assert reference["name"] == (name or "a-endstop-metrics")
    on_ray = variant == ("gpu",)
    pods = (
        ray_pods(objects) if on_ray else [only("Deployment", objects)["spec"]["template"]["spec"]]
    )
    wanted = {"name": "ENDSTOP_METRICS_API_KEY", "valueFrom": {"secretKeyRef": reference}}
    assert all(wanted in pod["containers"][0]["env"] for pod in pods)


def test_rays_autoscaler_knows_what_each_group_adds_and_each_object_store_fits_dev_shm():
    objects = rendered("gpu")
    cluster = only("RayService", objects)["spec"]["rayClusterConfig"]
    # KubeRay lets no container restart in its pod only if the version is named.
    assert cluster["autoscalerOptions"]["version"] == "v2"
    made = {"metadata": {"name": "a", "namespace": "b"}, "spec": cluster}
    kinds = _derive_autoscaling_config_from_ray_cr(deepcopy(made))["available_node_types"]
    adds = {
        name: {key for key, count in kind["resources"].items() if count} - {"memory"}
        for name, kind in kinds.items()
    }
    workers = {"h100": {"CPU", "GPU"}, "l40s": {"CPU", "GPU"}}
    assert adds == workers | {"headgroup": set(), "endstop-gateways": {"gateway"}}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        [shm] = [each for each in group["template"]["spec"]["volumes"] if each["name"] == "shm"]
        size = int(group["rayStartParams"]["object-store-memory"])
        assert size < quantity(shm["emptyDir"]["sizeLimit"])


@pytest.mark.parametrize(
    ("variant", "kind"), [(("gpu", "mode=server"), ServeSettings), (("sidecar",), SidecarSettings)]
)
def test_a_deployments_variables_are_settings_of_its_command(variant, kind, monkeypatch):
    objects = rendered(
        *variant, "settings.max_body_bytes=12000000", "settings.disable-any-whitespace=true"
    )
    container = only("Deployment", objects)["spec"]["template"]["spec"]["containers"][0]
    for each in container["env"]:
        if "value" in each and not each["name"].startswith("HF_"):
            assert each["name"].removeprefix("ENDSTOP_").lower() in kind.model_fields
            monkeypatch.setenv(each["name"], each["value"])
    settings = kind.read()
    assert (settings.max_body_bytes, settings.whitespace, settings.host) == (
        12_000_000,
        None,
        "0.0.0.0",
    )


@pytest.mark.parametrize(
    "mistake",
    ["mode=rey", "replica=2", "settings.api_key=x", "ray.maxWorkers=99", "ingress.enabled=true"],
)
def test_a_mistake_in_the_values_is_named(mistake):
    with pytest.raises(
        AssertionError, match=mistake.partition("=")[0].replace("enabled", "host").split(".")[-1]
    ):
        rendered("cpu", mistake)


@pytest.mark.parametrize("name", ["RAY_AUTH_MODE", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"])
def test_a_variable_that_would_override_kuberays_token_is_refused(name):
    with pytest.raises(AssertionError, match=f"Take {name} out of env"):
        rendered("cpu", env=[{"name": name, "value": "disabled"}])


def test_scaling_changes_nothing_for_which_serve_or_kuberay_replaces_a_replica():
    def versions(*values):
        objects = rendered("gpu", *values)
        config = yaml.safe_load(only("RayService", objects)["spec"]["serveConfigV2"])
        application = ServeApplicationSchema(**config["applications"][0])
        return get_app_code_version(application), ray_pods(objects)

    scaled = ("ray.minWorkers=3", "ray.maxWorkers=3", "ray.gateways=5")
    assert versions(*scaled, "settings.target-ongoing-requests=7") == versions()
    assert versions("model=another") != versions()


def test_the_script_of_helm_test_passes_against_a_server():
    *_, script = only("Pod", rendered("cpu"), "a-endstop-test")["spec"]["containers"][0]["command"]
    assert "choices" in output(
        sys.executable, "-c", script, env=os.environ | {"URL": tiny_server().url}
    )
