"""What KubeRay 1.7's operator makes of a RayService: each pod's commands, variables and probes.

The facts are from common/pod.go and utils/constant.go in its ray-operator/controllers/ray.
"""

from dataclasses import dataclass

CLUSTER = "a-endstop-x1y2z"
_SHELL = ("/bin/bash", "-c", "--")
_UNITS = {"Mi": 2**20, "Gi": 2**30}


@dataclass(frozen=True)
class Ports:
    """Pods that share a machine can't all have the usual ones."""

    gcs: int
    dashboard: int
    agent: int
    metrics: int
    serve: int


@dataclass(frozen=True)
class RayContainer:
    command: tuple
    env: dict
    wait_for_gcs: tuple | None
    """What the init container repeats until it passes. It has the same variables."""
    liveness: str
    readiness: tuple | None
    """The head's is the same as its liveness probe."""
    pre_stop: tuple


def quantity(text):
    return int(text[:-2]) * _UNITS[text[-2:]]


def ray_container(cluster, group, name, ports, token):
    """`token` is what the operator puts in the Secret that it makes for the cluster."""
    [container] = group["template"]["spec"]["containers"]
    head = "groupName" not in group
    start = _ray_start(cluster, group, ports)
    env = {each["name"]: each["value"] for each in container["env"]} | {
        "KUBERAY_GEN_RAY_START_CMD": start,
        "RAY_ADDRESS": f"127.0.0.1:{ports.gcs}",
        "RAY_PORT": str(ports.gcs),
        "RAY_CLOUD_INSTANCE_ID": name,
        "RAY_CLUSTER_NAME": CLUSTER,
        "RAY_CLUSTER_NAMESPACE": "default",
        "RAY_NODE_TYPE_NAME": group.get("groupName", "headgroup"),
        "RAY_DASHBOARD_ENABLE_K8S_DISK_USAGE": "1",
        "RAY_USAGE_STATS_KUBERAY_IN_USE": "1",
        "RAY_SERVE_KV_TIMEOUT_S": "5",
        "RAY_gcs_server_request_timeout_seconds": "5",
        "RAY_timeout_ms_task_wait_for_death_info": "0",
    }
    if cluster.get("authOptions", {}).get("mode") == "token":
        env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    if not head:
        env |= {"FQ_RAY_IP": "127.0.0.1", "RAY_IP": "127.0.0.1"}
    else:
        env["RAY_USAGE_STATS_EXTRA_TAGS"] = "kuberay_version=v1.7.0;kuberay_crd=RayService"
        if version := cluster["autoscalerOptions"].get("version"):
            env["RAY_enable_autoscaler_v2"] = str(version == "v2").lower()
    checks = [
        f"wget --tries 1 -T {seconds} -q -O- http://localhost:{place} | grep success"
        for seconds, place in (
            (2, f"{ports.agent}/api/local_raylet_healthz"),
            (10, f"{ports.serve}/-/healthz"),
        )
    ]
    hook = container.get("lifecycle", {}).get("preStop", {}).get("exec", {})
    return RayContainer(
        (*_SHELL, f"ulimit -n ${{RAY_START_ULIMIT_OPEN_FILES:-65536}}; {start}"),
        env,
        None if head else (*_SHELL, f"ray health-check --address {env['RAY_ADDRESS']}"),
        f"http://127.0.0.1:{ports.agent}/api/healthz",
        None if head else ("bash", "-c", " && ".join(checks)),
        tuple(hook.get("command", ())),
    )


def _ray_start(cluster, group, ports):
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    options = {"memory": quantity(limits["memory"]), "block": "true"}
    if gpus := limits.get("nvidia.com/gpu"):
        options["num-gpus"] = gpus
    options |= group["rayStartParams"]
    options |= {"dashboard-agent-listen-port": ports.agent, "metrics-export-port": ports.metrics}
    if "groupName" in group:
        options["address"] = f"127.0.0.1:{ports.gcs}"
    else:
        options |= {"head": "true", "no-monitor": str(cluster["enableInTreeAutoscaling"]).lower()}
        options |= {"port": ports.gcs, "dashboard-port": ports.dashboard}
        options["dashboard-host"] = "127.0.0.1"
    flags = [
        f"--{name}" if value == "true" else f"--{name}={value}"
        for name, value in sorted(options.items())
        if value != "false"
    ]
    return " ".join(["ray start", *flags])
