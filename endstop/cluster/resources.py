"""What each worker reserves: a GPU where there is one, or else its share of the cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.worker.options import DEFAULT_MAX_NUM_SEQS
from endstop.worker.resources import usable_cores


@dataclass(frozen=True)
class WorkerResources:
    device: Literal["cpu", "cuda"]
    cores: int

    def applied_to(self, settings: ServeSettings) -> ServeSettings:
        threads = self.cores if self.device == "cpu" else settings.worker.cpu_threads
        return settings.model_copy(update={"device": self.device, "cpu_threads": threads})

    def max_num_seqs(self, settings: ServeSettings) -> int:
        return settings.worker.max_num_seqs or DEFAULT_MAX_NUM_SEQS[self.device]


def choose_resources(
    settings: ServeSettings, node_cores: Sequence[int], gpus: int
) -> WorkerResources:
    if settings.worker.device == "cuda" or (settings.worker.device == "auto" and gpus):
        return WorkerResources("cuda", 1)
    fitting = (
        share
        for share in range(max(node_cores, default=0), 0, -1)
        if sum(cores // share for cores in node_cores) >= settings.replica_limit
    )
    return WorkerResources("cpu", settings.worker.cpu_threads or next(fitting, 1))


def resources_on_cluster(settings: ServeSettings) -> WorkerResources:
    """A cluster may grow, so it is no error if these resources are not there yet."""
    import ray

    if not ray.is_initialized():  # `serve run` builds the application before it connects.
        return choose_resources(settings, [usable_cores()], local_gpus())
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    cores = [int(node.get("CPU", 0)) for node in nodes]
    return choose_resources(settings, cores, int(sum(node.get("GPU", 0) for node in nodes)))


def has_room_for(worker: WorkerResources) -> bool:
    import ray

    free = ray.available_resources() if ray.is_initialized() else {}
    return bool(free.get("CPU", 0) >= worker.cores and (worker.device == "cpu" or free.get("GPU")))


def resources_on_this_machine(settings: ServeSettings) -> WorkerResources:
    gpus = local_gpus()
    resources = choose_resources(settings, [usable_cores()], gpus)
    if resources.device == "cuda" and settings.replicas > gpus:
        raise StartupError(
            f"Each worker needs a GPU: --replicas is {settings.replicas}, and there are {gpus}."
        )
    return resources


def local_gpus() -> int:
    import torch

    return torch.cuda.device_count()
