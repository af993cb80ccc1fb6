"""A device that computes nothing, and takes as long as a large GPU with an 8B model might.

The host does all that it does for a GPU, up to the launches: it packs batches, sends page tables
and histories, and gathers masks. The launches' own time, some tenths of a millisecond a step, is
left out. Tokens come from scripts.
"""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from endstop.worker.backend import TorchBackend
from endstop.worker.cuda.graphs import GraphModel
from endstop.worker.cuda.inputs import Limits
from endstop.worker.cuda.sampler import TritonSampler
from endstop.worker.cuda.state import TritonState
from endstop.worker.decode.penalties import Penalties
from endstop.worker.decode.rows import SamplingRow
from endstop.worker.decode.sampler import Sampler
from endstop.worker.model.architectures import context_length
from endstop.worker.model.batch import Batch, Model
from endstop.worker.model.transfer import Download
from endstop.worker.options import DEFAULT_MAX_NUM_BATCHED_TOKENS, WorkerOptions
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.weights.reader import WeightReader
from loadtest.simulated.scripts import Scripts


def pass_seconds(tokens: int) -> float:
    """10 ms for 64 tokens, and 20 ms for 256."""
    return 0.010 + (tokens - 64) * 0.010 / 192


class Clock:
    """The device runs its passes in order, each as soon as it has been launched."""

    def __init__(self) -> None:
        self.free_at = 0.0
        self.busy_seconds = 0.0

    def launch(self, seconds: float) -> None:
        self.free_at = max(self.free_at, time.perf_counter()) + seconds
        self.busy_seconds += seconds

    def sample(self) -> float:
        """Sampling takes no time of its own, but nothing after it can begin until it is queued."""
        self.launch(0)
        return self.free_at


class _NoLayers:
    can_capture = True

    def run(self, state: Any) -> torch.Tensor:
        return torch.zeros(len(state.inputs.tokens), 1)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden


class _State(TritonState):
    def copy_page(self, source: int, target: int) -> None:
        pass


class SimulatedModel(GraphModel):
    clock: Clock

    def forward(self, batch: Batch) -> torch.Tensor:
        logits = super().forward(batch)
        self.clock.launch(pass_seconds(len(batch.tokens)))
        return logits


class _TimedDownload(Download):
    ready_at: float

    def wait(self) -> list[list[Any]]:
        if (left := self.ready_at - time.perf_counter()) > 0:
            time.sleep(left)
        return super().wait()


class _HostPenalties(Penalties):
    def _expand(self, *arguments: Any) -> Any:
        """This is the device's work, so it is left out."""


class _ScriptedSampler(TritonSampler):
    clock: Clock
    scripts: Scripts

    def sample(self, logits: torch.Tensor, rows: Sequence[SamplingRow]) -> torch.Tensor:
        self.send(rows)
        return torch.from_numpy(np.array([self.scripts.next_token(row) for row in rows]))

    def download(self, *tensors: torch.Tensor) -> Download:
        download = _TimedDownload(*tensors)
        download.ready_at = self.clock.sample()
        return download


class SimulatedBackend(TorchBackend):
    description = "a SIMULATED device"
    asynchronous = True

    def __init__(self, options: WorkerOptions, scripts: Scripts) -> None:
        super().__init__(options)
        self.threads, self.max_tokens = 1, DEFAULT_MAX_NUM_BATCHED_TOKENS["cuda"]
        self.clock, self._scripts = Clock(), scripts

    def dtype(self, stored: torch.dtype) -> torch.dtype:
        return torch.bfloat16

    def free_memory(self) -> int:
        return 2**37

    def default_pool_bytes(self, free: int, one_context: int) -> int:
        return free

    def read_weights(self, weights: WeightReader) -> None:
        self._config = weights.module.config

    def wait(self) -> None:
        time.sleep(max(self.clock.free_at - time.perf_counter(), 0))

    def model(self, layout: StateLayout, pages: int, slots: int) -> Model:
        context = context_length(self._config, self.options.max_model_len)
        limits = Limits(self.max_tokens, self.max_sequences, context)
        heads = self._config.num_attention_heads
        state = _State(layout, 1, 0, heads, torch.bfloat16, self.device, limits)
        model = SimulatedModel(_NoLayers(), state)
        model.clock = self.clock
        return model

    def sampler(self, width: int, unused: Sequence[int]) -> Sampler:
        sampler = _ScriptedSampler(width, unused, self.device)
        sampler._penalties = _HostPenalties(width, self.device)
        sampler.clock, sampler.scripts = self.clock, self._scripts
        return sampler
