"""`endstop batch` on Ray Data. The input is read, and the output written, on the driver's node."""

import asyncio
import gc
import logging
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from endstop.assembly import ModelAssets, open_model
from endstop.batch.images.sending import ImageSender
from endstop.batch.inputs.rows import InputRow
from endstop.batch.local_model import LocalModel
from endstop.batch.operations import Asker
from endstop.batch.running import Record, answer_row, interruptible
from endstop.batch.state.job_inputs import JobInput
from endstop.batch.state.journal import RowSet
from endstop.cluster.launch import cause_in, check_reachable, fetch_for_replicas, joined_ray
from endstop.cluster.local_ray import local_ray
from endstop.cluster.resources import (
    WorkerResources,
    local_gpus,
    resources_on_cluster,
    resources_on_this_machine,
)
from endstop.config.batch_settings import BatchSettings
from endstop.config.settings import ServeSettings
from endstop.contract.errors import EndstopError, StartupError
from endstop.images.processor import ImageProcessor, NoImages

log = logging.getLogger("endstop")

_BLOCKS_AT_ONCE = 8
"""A model has this many blocks in flight, so that it stays busy during one block's slowest row."""
_READ_AHEAD_BYTES = 2**25
_FILE_BYTES_IN_BLOCK = 2**25
"""A block carries its rows' images and scanned PDFs, and ends once it has this many bytes."""
_Block = dict[str, Any]


def run_on_ray(
    rows: JobInput,
    done: RowSet,
    asker: Callable[[ImageProcessor | NoImages], Asker],
    recording: AbstractContextManager[Record],
    job: BatchSettings,
) -> None:
    if not (find_spec("ray") and find_spec("pandas")):
        raise StartupError("Ray Data is not installed. Run: pip install 'endstop[ray]'")
    if job.ray_address:
        check_reachable(job.ray_address)
    assets = open_model(job.serving)
    ask = asker(assets.images)
    with ExitStack() as stack:
        settings, resources = _start(job, assets, stack)
        in_flight = job.concurrency or 2 * resources.max_num_seqs(settings)
        dataset = _answers(rows, done, ask, settings, resources, in_flight)
        gc.freeze()
        gc.enable()
        from ray.exceptions import RayError

        try:
            with recording as record, interruptible():
                for block in dataset.iter_rows():
                    for row, outcome in pickle.loads(block["rows"]):
                        record(row, outcome)
        except RayError as error:
            rows.source.check_unchanged()
            raise EndstopError(f"The job failed on Ray: {cause_in(str(error))}") from None


def _start(
    job: BatchSettings, assets: ModelAssets, stack: ExitStack
) -> tuple[ServeSettings, WorkerResources]:
    """Starts or joins Ray. The settings that are returned have the number of replicas."""
    settings = job.serving
    if job.ray_address:
        stack.enter_context(joined_ray(job.ray_address))
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = (
            0 if settings.worker.device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
        )
        replicas = job.replicas or gpus or sum("CPU" in node for node in nodes) or 1
        settings = settings.model_copy(update={"replicas": replicas})
        return settings, resources_on_cluster(settings)
    gpus = 0 if settings.worker.device == "cpu" else local_gpus()
    settings = settings.model_copy(update={"replicas": job.replicas or gpus or 1})
    resources = resources_on_this_machine(settings)
    settings = fetch_for_replicas(settings, assets)
    log.info("Starting Ray")
    with interruptible():
        stack.enter_context(local_ray(resources.cores * settings.replicas))
    return settings, resources


def _answers(
    rows: JobInput,
    done: RowSet,
    ask: Asker,
    settings: ServeSettings,
    resources: WorkerResources,
    in_flight: int,
) -> Any:
    """Returns a dataset in which each row is a pickled list of input rows and their answers."""
    import ray
    import ray.data

    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    # By default, Ray Data holds blocks back to merge them into blocks of 128 MiB.
    context.target_max_block_size = 1
    context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(
        object_store_memory=_READ_AHEAD_BYTES
    )
    blocks = min(_BLOCKS_AT_ONCE, in_flight)

    def read(_: _Block) -> Iterator[_Block]:
        yield from map(_block, _with_files(rows.except_for(done), in_flight // blocks))

    pool = ray.data.ActorPoolStrategy(
        size=settings.replicas,
        max_tasks_in_flight_per_actor=blocks + 1,
        max_concurrent_calls_per_actor=blocks,
        enable_true_multi_threading=True,
    )
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    model: Any = BatchReplica
    return (
        ray.data.from_items([0])
        .map_batches(read, num_cpus=0, label_selector=here)
        .map_batches(
            model,
            fn_constructor_args=(resources.applied_to(settings), ask, in_flight),
            compute=pool,
            num_cpus=resources.cores,
            num_gpus=int(resources.device == "cuda"),
        )
    )


class BatchReplica:
    """An actor with a model. If it dies, Ray Data restarts it and resends its blocks."""

    def __init__(self, settings: ServeSettings, ask: Asker, in_flight: int) -> None:
        self._ask = ask
        self._model = LocalModel(settings, open_model(settings), in_flight)
        self._send = ImageSender().around(self._model.answer)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        print(f"A model is ready in process {os.getpid()}", flush=True)

    def __call__(self, block: _Block) -> _Block:
        rows = [row for data in block["rows"] for row in pickle.loads(data)]
        answering = (answer_row(row, self._ask, self._send) for row in rows)
        answers = [asyncio.run_coroutine_threadsafe(each, self._loop) for each in answering]
        pairs = zip(map(_without_files, rows), answers, strict=True)
        return _block([(row, answer.result()) for row, answer in pairs])


def _with_files(rows: Iterable[InputRow], most_rows: int) -> Iterator[list[InputRow]]:
    """Groups the rows into blocks. Each row takes its files along, and a replica renders them."""
    some, size = list[InputRow](), 0
    for row in rows:
        loaded = {column: each.in_memory() for column, each in row.documents.items()}
        some.append(row._replace(documents={column: each for column, (each, _) in loaded.items()}))
        size += sum(length for _, length in loaded.values())
        if len(some) == most_rows or size >= _FILE_BYTES_IN_BLOCK:
            yield some
            some, size = [], 0
    if some:
        yield some


def _without_files(row: InputRow) -> InputRow:
    return row._replace(documents={k: replace(v, scans=()) for k, v in row.documents.items()})


def _block(items: list[Any]) -> _Block:
    return {"rows": [pickle.dumps(items)]}
