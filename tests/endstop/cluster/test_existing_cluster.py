"""Deploying to a Ray that is already there: with --ray-address, and as KubeRay does."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.deploy.tools import only, rendered
from tests.endstop.cluster.clusters import (
    ENDLESS,
    LIGHT,
    SHORT,
    Client,
    eventually,
    flags,
    on_ray,
    replicas,
    require_ray,
    sabotaged,
)
from tests.models import tiny_model, tiny_smol
from tests.processes import free_port, wait_until
from tests.servers import Server, environment

pytestmark = [pytest.mark.slow, on_ray]

ASKED = SHORT | {"prompt": "Hello there", "temperature": 0}
RAY = "from ray.scripts.scripts import main; main()"
DEPLOY = """
import json, sys, ray
from ray import serve
from ray.serve.schema import ServeDeploySchema
ray.init(sys.argv[1], log_to_driver=False)
config = json.loads(sys.argv[2])
serve.start(config["proxy_location"], config["http_options"])
serve.context._get_global_client().deploy_apps(ServeDeploySchema(**config))
"""


@dataclass(frozen=True)
class Ray:
    process: subprocess.Popen
    address: str
    env: dict
    port: int
    """Serve's proxy keeps the port that it starts with."""

    def states(self):
        return self._ask("")

    def add_node(self, **resources):
        return self._ask(json.dumps(resources))

    @contextmanager
    def reserved_core(self):
        assert self._ask("reserve")
        try:
            yield
        finally:
            self._ask("release")

    def pids(self, deployment):
        return {each.pid for each in replicas(self.process.pid, deployment)}

    def order_workers(self, fault):
        """Tell the saboteur in each worker what to do. An empty order ends the last one."""
        for pid in self.pids("Worker"):
            Path(self.env["SABOTEUR"], str(pid)).write_text(fault)

    def _ask(self, line):
        print(line, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    require_ray()
    folder = tmp_path_factory.mktemp("ray")
    env = environment(sabotaged(folder)) | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "a token for this test",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_SERVE_HANDLE_AUTOSCALING_METRIC_PUSH_INTERVAL_S": "0.5",
    }
    command = [sys.executable, "-m", "tests.endstop.cluster.bare_ray"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as process:
        address = process.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield Ray(process, address, env, free_port())
    assert not (folder / "outward").exists()


@pytest.fixture
def run(ray, tmp_path):
    """Start a Python command that can reach the cluster."""
    with ExitStack() as stack:

        def start(*arguments):
            log = stack.enter_context((tmp_path / "log").open("w"))
            command = [sys.executable, *map(str, arguments)]
            process = subprocess.Popen(command, env=ray.env, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.terminate)
            return Server(process, tmp_path / "log")

        yield start


def is_serving(client):
    try:
        return client.get("/ready").is_success
    except httpx.TransportError:
        return False


def test_ray_address_deploys_and_takes_down_only_its_application(ray, run):
    settings = LIGHT | {"ray_address": ray.address, "port": ray.port}
    server = run("-m", "endstop", "serve", tiny_model(), *flags(settings))
    with Client(server.url) as client:
        assert client.outcome(SHORT).tokens == 5
    server.process.terminate()
    assert server.process.wait(120) == 0
    assert ray.states() == {}
    wait_until(lambda: not replicas(ray.process.pid, "Worker"))


def chart_config(ray, model, *values):
    """The chart's Serve config, with a proxy on one node and with quick autoscaling."""
    values += tuple(f"settings.{name}={value}" for name, value in LIGHT.items())
    objects = rendered("cpu", f"model={model}", "settings.served-model-name=tiny", *values)
    spec = only("RayService", objects)["spec"]
    config = yaml.safe_load(spec["serveConfigV2"]) | {"proxy_location": "HeadOnly"}
    config["http_options"] |= {"host": "127.0.0.1", "port": ray.port}
    hurry = {"upscale_delay_s": 0, "downscale_delay_s": 0, "look_back_period_s": 1}
    config["applications"][0]["deployments"][0]["autoscaling_config"] |= hurry
    [container] = spec["rayClusterConfig"]["workerGroupSpecs"][0]["template"]["spec"]["containers"]
    return json.dumps(config), container["lifecycle"]["preStop"]["exec"]["command"][-1]


@pytest.fixture
def deploy(ray, run):
    """What KubeRay does with a new config. It returns the script that stops a worker's pod."""

    def deploy(model, *values):
        config, pre_stop = chart_config(ray, model, "ray.gateways=1", *values)
        command = run("-c", DEPLOY, ray.address, config)
        assert command.process.wait(120) == 0, command.output()
        return pre_stop

    return deploy


@pytest.fixture(scope="module")
def gateway_node(ray):
    return ray.add_node(gateway=4)


def test_the_charts_config_scales_up_and_drains_as_it_scales_down(ray, deploy, gateway_node):
    deploy(tiny_model(), "settings.target_ongoing_requests=3")
    with Client(f"http://127.0.0.1:{ray.port}") as client, ThreadPoolExecutor(1) as pool:
        eventually(lambda: is_serving(client))
        with ExitStack() as crowd:
            for _ in range(8):
                crowd.enter_context(client.streaming(ENDLESS))
            eventually(lambda: ray.states()["Worker"] == {"RUNNING": 2})
            # At their usual pace, the last reply could end before Serve scales down.
            ray.order_workers("crawl")
            # The new worker is the less busy, and the first that Serve takes away.
            last = pool.submit(client.outcome, SHORT | {"max_tokens": 800, "stream": True})
            wait_until(lambda: sorted(client.each("num_requests_running").values()) == [1, 8])
        wait_until(lambda: ray.states()["Worker"] == {"RUNNING": 1, "STOPPING": 1})
        assert client.outcome(SHORT).tokens == 5
        assert not last.done()
        ray.order_workers("")
        assert (last.result().tokens, last.result().error) == (800, None)
        wait_until(lambda: len(replicas(ray.process.pid, "Worker")) == 1)


@contextmanager
def under_load(url):
    """Gives the outcomes of whole and streamed requests, which go on until the block ends."""
    outcomes, done = [], threading.Event()

    def keep_asking(stream):
        with Client(url) as client:
            while not done.wait(0.05):
                outcomes.append(client.outcome(ASKED | {"stream": stream}))

    with ThreadPoolExecutor(2) as pool:
        askers = [pool.submit(keep_asking, stream) for stream in (False, True)]
        try:
            yield outcomes
        finally:
            done.set()
    for asker in askers:
        asker.result()


def greedy_text(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = tokenizer(ASKED["prompt"], return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=ASKED["max_tokens"], do_sample=False)[0]
    return tokenizer.decode(ids, skip_special_tokens=True).removeprefix(ASKED["prompt"])


def test_scaling_another_model_and_a_stopping_pod_lose_no_request(ray, run, deploy, gateway_node):
    url, (old, new) = f"http://127.0.0.1:{ray.port}", (tiny_model(), tiny_smol())
    steady = "settings.target_ongoing_requests=100"
    deploy(old, steady)
    with Client(url) as client:
        eventually(lambda: is_serving(client))
    with under_load(url) as outcomes:
        workers, gateways = ray.pids("Worker"), ray.pids("Gateway")
        room = ("ray.workerGroups[0].name=cpu", "ray.workerGroups[0].minReplicas=1")
        room += ("ray.workerGroups[0].maxReplicas=3", "ray.maxWorkers=3", steady)
        # With the head full, the second replica can only go to the new node.
        with ray.reserved_core():
            node = ray.add_node(CPU=1)
            pre_stop = deploy(old, *room, "ray.minWorkers=2")
            eventually(lambda: ray.states()["Worker"] == {"RUNNING": 2})
        assert (workers < ray.pids("Worker"), gateways) == (True, ray.pids("Gateway"))

        [on_node] = [
            each.pid
            for each in replicas(ray.process.pid, "Worker")
            if f"--node_id={node}" in each.parent().cmdline()
        ]
        words = pre_stop.partition(";")[0].split()[1:]
        drain = run("-c", RAY, *words, "--address", ray.address, "--node-id", node)
        assert drain.process.wait(60) == 0, drain.output()
        wait_until(lambda: on_node not in ray.pids("Worker"))

        deploy(new, steady)
        eventually(lambda: not (workers & ray.pids("Worker") or gateways & ray.pids("Gateway")))
        eventually(lambda: ray.states()["Worker"] == {"RUNNING": 1})
        count = len(outcomes)
        wait_until(lambda: len(outcomes) > count + 4)
    assert {(each.status, each.error) for each in outcomes} == {(200, None)}
    texts = [greedy_text(old), greedy_text(new)]
    assert {each.text for each in outcomes} == set(texts)
    assert [outcomes[0].text, outcomes[-1].text] == texts
    print(f"{len(outcomes)} requests")
