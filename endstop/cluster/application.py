"""The three deployments, and how Serve sizes, watches and stops each."""

from typing import Any

from ray import serve

from endstop.cluster.aggregator_replica import AggregatorReplica
from endstop.cluster.gateway_replica import Gateway
from endstop.cluster.local_ray import FAST_PATH_ENV
from endstop.cluster.resources import WorkerResources, has_room_for
from endstop.cluster.routing.router import WorkerRouter
from endstop.cluster.worker_replica import Worker
from endstop.config.settings import ServeSettings

HEALTH_CHECK_SECONDS = 2
"""Serve replaces a replica after three failed health checks in a row."""
REQUEST_HEADROOM = 4096
"""Serve's limits exceed ours by this much, so that excess requests reach us and get our error."""


def application(settings: ServeSettings, resources: WorkerResources) -> serve.Application:
    settings, sequences = resources.applied_to(settings), resources.max_num_seqs(settings)

    def deployment(cls: Any, name: str, cores: int = 0, gpus: int = 0, **options: Any) -> Any:
        return serve.deployment(
            cls,
            name=name,
            ray_actor_options={
                "num_cpus": cores,
                "num_gpus": gpus,
                "runtime_env": {"env_vars": FAST_PATH_ENV},
            },
            health_check_period_s=HEALTH_CHECK_SECONDS,
            graceful_shutdown_timeout_s=settings.shutdown_timeout + 1,
            graceful_shutdown_wait_loop_s=0.5,
            logging_config={"log_level": "WARNING", "enable_access_log": False},
            **options,
        )

    aggregator = deployment(
        AggregatorReplica, "Ledger", max_ongoing_requests=REQUEST_HEADROOM
    ).bind(settings)
    workers = deployment(
        Worker,
        "Worker",
        resources.cores,
        gpus=int(resources.device == "cuda"),
        # Serve counts each prompt of a request. The engine counts them as one.
        max_ongoing_requests=(sequences + settings.worker.max_queue) * settings.gateway.max_choices
        + REQUEST_HEADROOM,
        # Serve copies the module named here into every gateway. Naming this one, which only
        # imports the class, leaves the gateway with one WorkerRouter and not two.
        request_router_config={"request_router_class": f"{__name__}:{WorkerRouter.__name__}"},
        # Without room for a new worker beside the old ones, a rolling update would never start.
        max_surge_percent=25 if has_room_for(resources) else 0,
        **_scaling(settings, sequences),
    ).bind(settings, aggregator)
    gateways: serve.Application = deployment(
        serve.ingress()(Gateway),
        "Gateway",
        num_replicas=settings.gateways,
        max_surge_percent=100,
        max_ongoing_requests=settings.gateway.max_concurrent_requests + REQUEST_HEADROOM,
        # A proxy queues only while it has no gateway, or the gateways can't refuse fast enough.
        max_queued_requests=REQUEST_HEADROOM,
        backpressure_config={"status_code": 429, "retry_after_s": 1},
    ).bind(settings, workers, aggregator)
    return gateways


def _scaling(settings: ServeSettings, sequences: int) -> dict[str, Any]:
    if settings.replica_limit == settings.replicas:
        return {"num_replicas": settings.replicas}
    return {
        "autoscaling_config": {
            "min_replicas": settings.replicas,
            "max_replicas": settings.replica_limit,
            "target_ongoing_requests": settings.target_ongoing_requests or max(sequences // 2, 1),
        }
    }
