"""`endstop serve --ray`: deploy the application, print its logs, and take it down on a signal."""

import asyncio
import gc
import logging
import os
import re
import signal
import socket
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from endstop.assembly import ModelAssets, open_model
from endstop.checkpoint.adapters import find_adapters
from endstop.checkpoint.hub import first_line
from endstop.checkpoint.tasks import with_absolute_folders
from endstop.cluster import require_ray
from endstop.cluster.local_ray import (
    FAST_PATH_ENV,
    PLAIN_LOGS_ENV,
    init,
    keep_log_json,
    local_ray,
    local_ray_is_alive,
    set_env_defaults,
)
from endstop.cluster.resources import (
    WorkerResources,
    resources_on_cluster,
    resources_on_this_machine,
)
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.server.listening import (
    KEEP_ALIVE_SECONDS,
    SEND_ERROR_SECONDS,
    announce,
    check_certificate,
    listen,
    warn_if_open,
)

log = logging.getLogger("endstop")

APP_NAME = "endstop"
CONNECT_SECONDS = 5
SLOW_START_SECONDS = 60


def serve_on_ray(settings: ServeSettings) -> None:
    require_ray()
    if settings.ray_address:
        if not settings.port:
            raise StartupError("--port can't be 0 with --ray-address: every node uses the port.")
        check_certificate(settings)
        check_reachable(settings.ray_address)
        model = open_model(settings)
        stop = _SignalCounter()
        runtime_env = {"env_vars": FAST_PATH_ENV | PLAIN_LOGS_ENV}
        with joined_ray(settings.ray_address, runtime_env=runtime_env), _owning_application():
            _run(with_absolute_folders(settings), resources_on_cluster(settings), model, stop)
        return

    with listen(settings) as listener:
        model = open_model(settings)
        resources = resources_on_this_machine(settings)
        settings = fetch_for_replicas(settings, model)
        host, port = listener.getsockname()[:2]
    settings = settings.model_copy(update={"host": host, "port": port})
    log.info("Starting Ray")
    stop = _SignalCounter()
    with local_ray(resources.cores * settings.replica_limit):
        _run(settings, resources, model, stop)


def fetch_for_replicas(settings: ServeSettings, model: ModelAssets) -> ServeSettings:
    """Downloads the weights and adapters, so that replicas on this machine can run offline."""
    folders = dict(find_adapters(settings))
    model.checkpoint.fetch_weights(settings.worker.load_format)
    model.base.check(model.tasks)
    os.environ["HF_HUB_OFFLINE"] = "1"
    modules = tuple(
        each.model_copy(update={"path": str(folders[each.name].absolute())})
        for each in settings.lora_modules
    )
    found = {"revision": model.checkpoint.commit, "lora_modules": modules}
    return with_absolute_folders(settings).model_copy(update=found)


class _SignalCounter:
    """Counts signals. Raising an exception during Ray's start would leave processes behind."""

    def __init__(self) -> None:
        self.signals = 0
        self.listen()

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._count)

    def _count(self, *_: object) -> None:
        self.signals += 1


def check_reachable(address: str) -> None:
    """Fail fast on a bad address, which Ray would retry for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if not parts.port or parts.path:
            raise ValueError("it must be HOST:PORT or `auto`")
        socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise StartupError(f"--ray-address: can't reach Ray at {address}: {error}") from None


@contextmanager
def joined_ray(address: str, **options: Any) -> Iterator[None]:
    set_env_defaults(PLAIN_LOGS_ENV)
    import ray

    try:
        init(address, **options)
    except Exception as error:
        raise StartupError(f"--ray-address: can't join {address}: {first_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _owning_application() -> Iterator[None]:
    """Refuses a cluster that has our application already, and deletes the application on exit."""
    from ray import serve

    if serve.status().applications.get(APP_NAME):
        raise StartupError(f"The cluster already has a Serve application named {APP_NAME}.")
    try:
        yield
    finally:
        if serve.status().applications.get(APP_NAME):
            serve.delete(APP_NAME)


def _run(
    settings: ServeSettings, resources: WorkerResources, model: ModelAssets, stop: _SignalCounter
) -> None:
    from ray import serve
    from ray.serve.context import _get_global_client

    from endstop.cluster.application import application

    app = application(settings, resources)
    stop.listen()  # Ray has installed its own SIGTERM handler over ours.
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="ray")
    if settings.log_format == "json":
        keep_log_json()
    gc.freeze()
    gc.enable()
    http = {"host": settings.gateway.host, "port": settings.port}
    if certificate := settings.ssl_certfile:
        http["ssl_certfile"] = os.path.abspath(certificate)
        http["ssl_keyfile"] = os.path.abspath(settings.ssl_keyfile or certificate)
    try:
        serve.start(
            "EveryNode",
            http | {"keep_alive_timeout_s": KEEP_ALIVE_SECONDS},
            logging_config={"log_level": "WARNING", "enable_access_log": False},
        )
        [gateways] = serve.run_many(
            [serve.RunTarget(app, APP_NAME)], wait_for_applications_running=False
        )
    except Exception as error:
        raise StartupError(f"Ray Serve didn't start: {cause_in(str(error))}") from None
    if not _wait_until_running(stop):
        return
    client: Any = _get_global_client()
    client.wait_for_proxies_serving()
    # If Serve was already running, its proxies keep their earlier address.
    proxy = client.http_config
    address, port = str(socket.getaddrinfo(proxy.host, proxy.port)[0][4][0]), proxy.port
    if settings.ray_address:
        warn_if_open(address, settings)
    announce(address, port, settings, model.can_chat)

    while not stop.signals:
        if not (settings.ray_address or local_ray_is_alive()):
            raise StartupError("Ray has stopped. Its logs are in /tmp/ray/session_latest/logs.")
        time.sleep(0.25)
    _drain(gateways, settings.shutdown_timeout, stop)


def _wait_until_running(stop: _SignalCounter) -> bool:
    """A replica that fails would fail again, so the first failure ends the start."""
    from ray import serve

    slow = time.monotonic() + SLOW_START_SECONDS
    while not stop.signals:
        status = serve.status().applications[APP_NAME]
        if status.status == "RUNNING":
            return True
        messages = [each.message for each in status.deployments.values()]
        if failures := [message for message in messages if "failed to start" in message]:
            raise StartupError(cause_in(failures[0]))
        if status.status == "DEPLOY_FAILED":
            raise StartupError(cause_in(status.message))
        if time.monotonic() > slow:
            slow += SLOW_START_SECONDS
            log.info("Still starting. %s", " ".join(messages))
        time.sleep(0.5)
    return False


def cause_in(report: str) -> str:
    """Returns the last line of a traceback, without the class name if the error is one of ours."""
    return re.sub(r"^endstop\.contract\.errors\.\w+: ", "", report.strip().rpartition("\n")[2])


def _drain(gateways: Any, grace: int, stop: _SignalCounter) -> None:
    """Waits for the gateways to finish their requests, or for a second signal."""
    from ray.serve.exceptions import RayServeException

    async def drain() -> None:
        draining = asyncio.create_task(
            gateways.broadcast("drain", grace).results_async(
                timeout_s=grace + SEND_ERROR_SECONDS + 1, return_exceptions=True
            )
        )
        while stop.signals == 1 and not draining.done():
            await asyncio.sleep(0.05)
        if draining.done():
            with suppress(TimeoutError, RayServeException):  # No gateway answered.
                draining.result()
        # The last replies are still in the proxy, and the last log lines in Ray's files.
        await asyncio.sleep(0.5)

    log.info("Stopping. Running requests get up to %d s.", grace)
    asyncio.run(drain())
