"""A device that computes nothing, and takes as long as a large GPU with an 8B model might.

The host does all that it does for a GPU, up to the launches: it packs batches, sends page tables
and histories, and gathers masks. Each launch then costs it an estimate of a real one's CPU time.
Tokens come from scripts.
"""

import ctypes
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from endstop.worker.backend import TorchBackend
from endstop.worker.cuda.graphs import GraphModel
from endstop.worker.cuda.inputs import BUCKETS, Limits
from endstop.worker.cuda.sampler import TritonSampler
from endstop.worker.cuda.state import TritonState
from endstop.worker.decode.penalties import Penalties
from endstop.worker.decode.rows import SamplingRow
from endstop.worker.decode.sampler import Sampler
from endstop.worker.model.batch import Batch, Model
from endstop.worker.model.configs.architectures import context_length
from endstop.worker.model.images import ImageInputs
from endstop.worker.model.transfer import Download
from endstop.worker.options import DEFAULT_MAX_NUM_BATCHED_TOKENS, WorkerOptions
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.weights.reader import WeightReader
from loadtest.simulated.scripts import Scripts

LAUNCH_SECONDS = 40e-6
"""An estimate for a kernel launched through Triton. Torch's own launches and copies cost less."""
_LAUNCHES_FOR_A_LAYER = 11
_LAUNCHES_AROUND_LAYERS = 13
"""The launches that upload the page tables and batch, fill in pending tokens and make logits."""
_LAUNCHES_TO_SAMPLE = 5
_LAUNCHES_FOR_A_PENALTY = 21

_libc = ctypes.CDLL(None)


class Speed(NamedTuple):
    """The seconds that a pass takes for 64 tokens and for 256. Other sizes are on the same line."""

    at_64: float
    at_256: float

    def pass_seconds(self, tokens: int) -> float:
        return self.at_64 + (tokens - 64) * (self.at_256 - self.at_64) / 192


SPEEDS = {"slower": Speed(0.010, 0.020), "quicker": Speed(0.005, 0.010)}


def spend_on_launches(count: int) -> None:
    """A launch runs Python code, and then gives up the GIL for its call to the driver."""
    began = time.thread_time()
    for done in range(1, count + 1):
        while time.thread_time() - began < done * LAUNCH_SECONDS:
            pass
        _libc.getpid()  # Every call through ctypes gives up the GIL.


class Clock:
    """The device runs its work in order, and can't finish any before its last launch."""

    def __init__(self) -> None:
        self.free_at = 0.0
        self.busy_seconds = 0.0

    def launch(self, launches: int, seconds: float = 0.0) -> float:
        """Queue work, which may begin with its first launch. Return when it will end."""
        spend_on_launches(1)
        begins = max(self.free_at, time.perf_counter())
        spend_on_launches(launches - 1)
        self.free_at = max(begins + seconds, time.perf_counter())
        self.busy_seconds += seconds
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
    speed: Speed
    layer_count: int

    def forward(self, batch: Batch) -> torch.Tensor:
        logits, tokens = super().forward(batch), len(batch.tokens)
        spend_on_launches(_LAUNCHES_AROUND_LAYERS)
        # A pass that has a graph is launched by one replay.
        launches = 1 if tokens <= BUCKETS[-1] else _LAUNCHES_FOR_A_LAYER * self.layer_count
        self.clock.launch(launches, self.speed.pass_seconds(tokens))
        return logits


class _TimedDownload(Download):
    ready_at: float

    def wait(self) -> list[list[Any]]:
        if (left := self.ready_at - time.perf_counter()) > 0:
            time.sleep(left)
        return super().wait()


class _HostPenalties(Penalties):
    def _expand(self, *arguments: Any) -> Any:
        """This is the device's work, so only its launches are charged."""
        spend_on_launches(_LAUNCHES_FOR_A_PENALTY)


class _ScriptedSampler(TritonSampler):
    clock: Clock
    scripts: Scripts

    def sample(self, logits: torch.Tensor, rows: Sequence[SamplingRow]) -> torch.Tensor:
        self.send(rows)
        return torch.from_numpy(np.array([self.scripts.next_token(row) for row in rows]))

    def download(self, *tensors: torch.Tensor) -> Download:
        download = _TimedDownload(*tensors)
        download.ready_at = self.clock.launch(_LAUNCHES_TO_SAMPLE)
        return download


class SimulatedBackend(TorchBackend):
    description = "a SIMULATED device"
    asynchronous = True

    def __init__(self, options: WorkerOptions, scripts: Scripts, speed: Speed) -> None:
        super().__init__(options)
        self.threads = 1
        self.max_tokens = options.max_num_batched_tokens or DEFAULT_MAX_NUM_BATCHED_TOKENS["cuda"]
        self.clock, self._scripts, self._speed = Clock(), scripts, speed

    def dtype(self, stored: torch.dtype) -> torch.dtype:
        return torch.bfloat16

    def free_memory(self) -> int:
        return 2**37

    def default_pool_bytes(self, free: int, one_context: int) -> int:
        return free

    def read_weights(self, weights: WeightReader, images: ImageInputs | None = None) -> None:
        self._config = weights.module.config

    def wait(self) -> None:
        time.sleep(max(self.clock.free_at - time.perf_counter(), 0))

    def model(self, layout: StateLayout, pages: int, slots: int) -> Model:
        context = context_length(self._config, self.options.max_model_len)
        limits = Limits(self.max_tokens, self.max_sequences, context)
        heads = self._config.num_attention_heads
        state = _State(layout, 1, 0, heads, torch.bfloat16, self.device, limits)
        model = SimulatedModel(_NoLayers(), state)
        model.clock, model.speed = self.clock, self._speed
        model.layer_count = self._config.num_hidden_layers
        return model

    def sampler(self, width: int, unused: Sequence[int]) -> Sampler:
        sampler = _ScriptedSampler(width, unused, self.device)
        sampler._penalties = _HostPenalties(width, self.device)
        sampler.clock, sampler.scripts = self.clock, self._scripts
        return sampler
