"""What every replica does as it starts."""

import sys
from contextlib import redirect_stderr

from ray import serve

from endstop.cluster.local_ray import confine_replica
from endstop.config.settings import ServeSettings
from endstop.gateway.metrics.tracing import start_tracing
from endstop.server.logs import start_logging
from endstop.server.memory import start_trimming


def start_replica(settings: ServeSettings) -> str:
    """Returns the replica's name, which is never reused."""
    confine_replica()
    with redirect_stderr(sys.__stderr__):  # Serve may have redirected stderr to its own log.
        start_logging(settings.log_format)
    start_tracing(settings.otlp_traces_endpoint)
    start_trimming()
    return str(serve.get_replica_context().replica_id.unique_id)
