"""Opens the server's port, and logs its address once the server is ready."""

import errno
import ipaddress
import json
import logging
import socket
import ssl
import time

import psutil

from endstop.config.settings import ListenerSettings
from endstop.contract.errors import StartupError

log = logging.getLogger("endstop")

KEEP_ALIVE_SECONDS = 75
"""A connection outlasts the idle timeouts of clients and load balancers, so they close first."""
SEND_ERROR_SECONDS = 2
"""How long aborted requests get to send their error."""


def listen(settings: ListenerSettings) -> socket.socket:
    """Call this before the model loads, so that a port in use is reported at once."""
    check_certificate(settings)
    host, port = settings.gateway.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use. Choose another with --port.") from None
        raise StartupError(f"Can't listen on {host}, port {port}: {error}") from None
    # Connections inherit this option. Without it, Nagle's algorithm delays a stream's chunks.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    warn_if_open(listener.getsockname()[0], settings)
    return listener


def check_certificate(settings: ListenerSettings) -> None:
    if not settings.ssl_certfile:
        return
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
    except OSError as error:
        raise StartupError(
            "--ssl-certfile and --ssl-keyfile must be PEM files with a certificate and its "
            f"unencrypted key: {error.strerror}."
        ) from None


def warn_if_open(address: str, settings: ListenerSettings) -> None:
    if not settings.api_keys and not ipaddress.ip_address(address).is_loopback:
        log.warning("Anyone who can reach %s can use this server. Set --api-key.", address)


def announce(address: str, port: int, settings: ListenerSettings, can_chat: bool) -> None:
    """Say that the server is ready, with a request to try."""
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    scheme = "https" if settings.ssl_certfile else "http"
    host = f"[{address}]" if ":" in address else address
    root = f"{scheme}://{host}:{port}{settings.gateway.root_path}"
    url = f"{root}/v1"
    question = "Is the sea salty?"
    route, prompt = "completions", json.dumps({"prompt": question})
    if can_chat:
        route = "chat/completions"
        prompt = json.dumps({"messages": [{"role": "user", "content": question}]})
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_keys else ""
    example = (
        f"  curl {url}/{route}{key} -H 'Content-Type: application/json' -d '{{\n"
        f"    {prompt[1:-1]},\n"
        """    "structured_outputs": {"choice": ["yes", "no"]}}'"""
    )
    seconds = time.time() - psutil.Process().create_time()
    log.info("Ready at %s after %.1f s. Open %s/, or try:\n\n%s\n", url, seconds, root, example)
