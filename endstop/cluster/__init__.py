"""The gateway and the workers as Ray Serve deployments. Importing this needs no Ray."""

import logging
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from endstop.config.reading import read_settings
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["build_app"]

log = logging.getLogger("endstop")


def build_app(args: Mapping[str, Any]) -> "Application":
    """The application builder for `serve run`, `serve deploy` and a RayService.

    `args` are the settings of `endstop serve`, and override ENDSTOP_* variables.
    No model is read here.
    """
    require_ray()
    unknown = "{name} is not a setting (see `endstop serve --help`)"
    reading = read_settings(ServeSettings, {**args, "ray": True}, unknown)
    reading.log_no_effect()
    settings = reading.settings
    if settings.ssl_certfile:
        raise StartupError(
            "Serve's proxy terminates TLS, so give ssl_certfile in its http_options."
        )
    has_key = any(name.replace("-", "_").endswith("api_key") and args[name] for name in args)
    if has_key or urlsplit(args.get("redis") or "").password:
        log.warning(
            "Ray shows an application's args in its logs and its dashboard. "
            "Give secrets as variables instead, such as ENDSTOP_API_KEY and ENDSTOP_REDIS."
        )

    from endstop.cluster.application import application
    from endstop.cluster.resources import resources_on_cluster

    return application(settings, resources_on_cluster(settings))


def require_ray() -> None:
    # opencensus is missing if Ray was installed without its `serve` extra.
    if not (find_spec("ray") and find_spec("opencensus")):
        raise StartupError("Ray Serve is not installed. Run: pip install 'endstop[ray]'")
