"""The chart's Ray pods as processes, with no variables but the image's and the operator's.

They differ from real pods in sharing this machine: each has a folder and ports of its own, and
all keep to loopback.
"""

import os
import secrets
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import psutil

from tests.deploy import image
from tests.deploy.kuberay import Ports, RayContainer, ray_container
from tests.endstop.cluster.clusters import eventually, family, replicas, sabotaged
from tests.processes import free_port

_PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"
_PROXY_PORT = "RAY_SERVE_WORKER_PROXY_HTTP_PORT"
_APPLICATIONS = "/api/serve/applications/"
_PROBES = httpx.Client(headers={"connection": "close"})


@dataclass(frozen=True)
class Pod:
    container: RayContainer
    process: subprocess.Popen
    env: dict
    folder: Path
    url: str
    """Of its Serve proxy."""

    def run(self, *command):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, env=self.env, cwd=self.env["HOME"], **options)

    def is_live(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        return answers(self.container.liveness)

    def is_ready(self):
        return self.run(*self.container.readiness).returncode == 0

    def node_id(self):
        children = psutil.Process(self.process.pid).children()
        words = (word for each in children for word in each.cmdline())
        return next(word for word in words if word.startswith("--node_id=")).partition("=")[2]

    def pids(self, deployment):
        return {each.pid for each in replicas(self.process.pid, deployment)}

    def kill(self):
        processes = family(self.process.pid) if self.process.poll() is None else []
        for each in processes:
            with suppress(psutil.Error):
                each.kill()
        self.process.wait()


class RayCluster(ExitStack):
    """The operator's part: it starts pods, and deploys through the head's dashboard."""

    def __init__(self, config, folder):
        super().__init__()
        self._config, self._folder = config, folder
        self._ports = Ports(*(free_port() for _ in range(5)))
        # Ray leaves its address here for later commands. Its sockets need a short path.
        self._ray_folder = self.enter_context(
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        )
        self.pods = []
        self._token = secrets.token_urlsafe(32)
        self.port = self._ports.serve
        self.dashboard = f"http://127.0.0.1:{self._ports.dashboard}"
        headers = {"x-ray-authorization": f"Bearer {self._token}"}
        self._client = self.enter_context(
            httpx.Client(base_url=self.dashboard, headers=headers, timeout=120)
        )

    def start_head(self):
        head = self._start(self._config["headGroupSpec"], self._ports)
        eventually(lambda: head.is_live() and answers(f"{self.dashboard}/api/gcs_healthz"))
        return head

    def start_pod(self, group_name):
        [group] = [g for g in self._config["workerGroupSpecs"] if g["groupName"] == group_name]
        ports = replace(self._ports, agent=free_port(), metrics=free_port(), serve=free_port())
        pod = self._start(group, ports)
        eventually(pod.is_live)
        return pod

    def deploy(self, config):
        reply = self._client.put(_APPLICATIONS, json=config)
        assert reply.is_success, reply.text

    def is_running(self):
        time.sleep(1)  # Tests ask in a loop, on the cores that the cluster needs.
        [application] = self._client.get(_APPLICATIONS).json()["applications"].values()
        assert application["status"] != "DEPLOY_FAILED", application["message"]
        return application["status"] == "RUNNING"

    def _start(self, group, ports):
        folder = self._folder / f"pod-{len(self.pods)}"
        folder.mkdir()
        container = ray_container(self._config, group, folder.name, ports, self._token)
        env = image.variables("cpu", _PATH) | container.env | sabotaged(folder)
        env = {name: value.replace("/models/", f"{folder}/") for name, value in env.items()}
        env |= {
            "POD_IP": "127.0.0.1",
            "RAY_TMPDIR": self._ray_folder,
            _PROXY_PORT: str(ports.serve),
        }
        image.fill_home(Path(env["HOME"]))
        options = {"env": env, "cwd": env["HOME"]}
        with (folder / "log").open("w") as log:
            if container.wait_for_gcs:
                subprocess.run(container.wait_for_gcs, check=True, **options)
            process = subprocess.Popen(container.command, stdout=log, stderr=log, **options)
        url = f"http://127.0.0.1:{ports.serve}"
        self.pods.append(pod := Pod(container, process, env, folder, url))
        self.callback(pod.kill)
        return pod


def answers(url):
    try:
        return _PROBES.get(url).is_success
    except httpx.TransportError:
        return False
