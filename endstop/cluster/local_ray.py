"""A single-machine Ray that listens on loopback, makes no outside calls and leaves no process."""

import logging
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any
from unittest.mock import patch

import psutil

FAST_PATH_ENV = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
}
"""These variables spare replicas and the proxy thread hops and the object store, on any cluster."""

PLAIN_LOGS_ENV = {
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    # Serve's controller warns of its own use of Ray.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}
"""These variables make Ray print our replicas' log lines unchanged, and keep Serve's in files."""

_LOOPBACK_ENV = {
    # Despite its name, this makes Ray take 127.0.0.1 on Linux too, and not probe for an address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}
# An idle Ray polls for things that matter only between machines, on the cores that run the model.
_LOW_IDLE_ENV = {
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "2",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
}
_OBJECT_STORE_BYTES = 2**28
_ESSENTIAL_PROCESSES = ("gcs_server", "raylet")


def set_env_defaults(variables: dict[str, str]) -> None:
    """Sets the variables that aren't set yet. Ray reads them when it is imported."""
    os.environ.update(variables | dict(os.environ))


@contextmanager
def local_ray(cores: int) -> Iterator[str]:
    """Starts Ray and yields its address. Ray must not have been imported yet."""
    os.environ.update(_LOOPBACK_ENV)
    # Without a token, Ray would write one to the user's home folder.
    set_env_defaults(
        FAST_PATH_ENV | PLAIN_LOGS_ENV | _LOW_IDLE_ENV | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    )
    import ray
    from ray._private import node, utils

    before = set(psutil.Process().children(recursive=True))
    try:
        with (
            # Even with no dashboard and no usage statistics, Ray starts this server, which asks
            # three clouds' metadata services where it is. There is no setting for that.
            patch.object(node.Node, "start_api_server"),
            # The monitor is the node autoscaler, which one machine doesn't need.
            patch.object(node.Node, "start_monitor"),
            # Without its dependencies, the node's agent opens no port and gathers no statistics.
            patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
        ):
            context = init(
                "local",
                num_cpus=cores,
                # If Ray finds a TPU, it asks the metadata service about it.
                resources={"TPU": 0},
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
            )
        yield context.address_info["gcs_address"]
    finally:
        started = set(psutil.Process().children(recursive=True)) - before
        ray.shutdown()
        for process in started:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(started, timeout=5)


def init(address: str, **options: Any) -> Any:
    """Calls `ray.init`, without its log messages or its SIGTERM handler."""
    import ray
    from ray._private import utils

    with patch.object(utils, "set_sigterm_handler"):
        return ray.init(address, logging_level=logging.ERROR, **options)


def keep_log_json() -> None:
    """Wrap in JSON the messages that Ray prints among our replicas' lines, as when one dies."""

    def forward(batch: dict[str, Any], *_: object) -> None:
        for line in batch.get("lines", ()):
            if line.startswith('{"time"'):
                sys.stderr.write(f"{line}\n")
            elif line.strip():
                logging.getLogger("endstop.ray").warning("%s", line)

    worker: Any = import_module("ray._private.worker")
    worker.print_worker_logs = forward


def confine_replica() -> None:
    """Keeps a replica's gRPC port on loopback if Ray is. Serve would open it on every interface.

    Serve opens the port once the replica's constructor has returned, so call this from there.
    """
    import ray

    replica: Any = import_module("ray.serve._private.replica")
    if ray.util.get_node_ip_address() == "127.0.0.1":
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


def local_ray_is_alive() -> bool:
    import ray

    node: Any = ray._private.worker._global_node
    return all(node.all_processes[name][0].process.poll() is None for name in _ESSENTIAL_PROCESSES)
