"""Runs a forward pass as one upload and one replay of a CUDA graph."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import torch

from endstop.worker.cuda.inputs import BUCKETS, NO_SLOT, Inputs, padded_size
from endstop.worker.cuda.state import TritonPass, TritonState
from endstop.worker.model.batch import Batch
from endstop.worker.model.transfer import upload
from endstop.worker.schedule.scheduler import most_outputs

log = logging.getLogger(__name__)

Forward = Callable[[], torch.Tensor]


class Layers(Protocol):
    can_capture: bool
    """False if a forward pass synchronises with the device."""

    def run(self, state: TritonPass) -> torch.Tensor:
        """Return each token's final hidden state."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor: ...


class GraphModel:
    def __init__(self, layers: Layers, state: TritonState) -> None:
        self.state = state
        self.graphs: dict[int, Forward] = {}
        self._layers, self._most = layers, padded_size(state.limits.tokens)
        # A graph reads fixed addresses, so every batch is copied here.
        length = max(state.packing(size).length for size in (BUCKETS[-1], self._most))
        self._packed = torch.zeros(length, dtype=torch.int32, device=state.pages.device)
        self._inputs = {size: state.packing(size).parts(self._packed) for size in BUCKETS}

    def prepare(self, record: Callable[[Forward], Forward] | None) -> None:
        """Compile the kernels for every size, and record a graph of each if that can be done."""
        if record and not self._layers.can_capture:
            log.warning("Serving without CUDA graphs, since the experts can't use grouped matmuls")
            record = None
        rows = most_outputs(self.state.limits.spans, self.state.limits.tokens)
        # The largest goes first, since the graphs share a memory pool.
        for size in sorted({min(size, self._most) for size in BUCKETS} | {self._most})[::-1]:
            inputs = self._only_padding(size)
            self._layers.logits(self._run(inputs)[:rows].contiguous())
            try:
                if record and size in BUCKETS:
                    self.graphs[size] = record(partial(self._run, inputs))
            except Exception as error:
                log.warning("Serving without CUDA graphs, since capturing one failed: %r", error)
                self.graphs, record = {}, None

    def run_largest_graph(self) -> None:
        """Do that graph's work without capturing it. The others fit in the memory that it takes."""
        self._run(self._only_padding(min(self._most, BUCKETS[-1])))

    def forward(self, batch: Batch) -> torch.Tensor:
        size = padded_size(len(batch.tokens))
        packed, inputs = self.state.pack(batch), self._inputs_of(size)
        self._packed[: len(packed)] = upload(packed, self._packed.device)
        batch.fill_pending(inputs.tokens)
        hidden = self.graphs[size]() if size in self.graphs else self._run(inputs)
        return self._layers.logits(hidden.index_select(0, inputs.outputs[: len(batch.outputs)]))

    def _only_padding(self, size: int) -> Inputs:
        self._packed.zero_()
        inputs = self._inputs_of(size)
        inputs.slots.fill_(NO_SLOT)
        return inputs

    def _inputs_of(self, size: int) -> Inputs:
        return self._inputs.get(size) or self.state.packing(size).parts(self._packed)

    def _run(self, inputs: Inputs) -> torch.Tensor:
        return self._layers.run(TritonPass(self.state, inputs))


class GraphCapturer:
    """Captures graphs into one memory pool, so any replay may overwrite another's result."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        # cuBLAS has a workspace for each stream, which is freed with any graph that was captured
        # there. On torch's shared stream, another model's end would free ours (pytorch#193402).
        self._stream = torch.cuda.Stream()

    def __call__(self, run: Forward) -> Forward:
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, self._memory, self._stream, "thread_local")
        # The outer block restores the stream, which a failed capture doesn't.
        with _no_collection(), torch.cuda.stream(torch.cuda.current_stream()), capture:
            result = run()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Collecting another model's graph in the middle of a capture spoils it (pytorch#161037)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
