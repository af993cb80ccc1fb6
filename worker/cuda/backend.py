"""The backend for NVIDIA GPUs: the Triton kernels, in CUDA graphs."""

import gc
from collections.abc import Sequence

import torch

from endstop.contract.request import Sampling
from endstop.worker.backend import TorchBackend
from endstop.worker.cuda import card
from endstop.worker.cuda.graphs import GraphCapturer, GraphModel, Layers
from endstop.worker.cuda.inputs import Limits, padded_size
from endstop.worker.cuda.matmul.linears import TritonLinears
from endstop.worker.cuda.modules import ModuleLayers
from endstop.worker.cuda.program import TritonProgram
from endstop.worker.cuda.sampler import TritonSampler
from endstop.worker.cuda.state import TritonState
from endstop.worker.decode.rows import SamplingRow
from endstop.worker.decode.sampler import Sampler
from endstop.worker.model.batch import Batch, Model
from endstop.worker.model.configs.architectures import context_length
from endstop.worker.model.images import ImageInputs
from endstop.worker.model.inspection import state_layout
from endstop.worker.model.translation import can_translate, translate
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.schedule.pages import pages_for
from endstop.worker.schedule.scheduler import most_outputs
from endstop.worker.weights.matrix import Terms
from endstop.worker.weights.reader import WeightReader

_HIGHEST_SHARE = 0.95  # CUDA needs the rest, for itself and for the graphs' launches.


class TritonBackend(TorchBackend):
    device = torch.device("cuda")
    asynchronous = True
    batch_invariant = False

    def dtype(self, stored: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if self.options.dtype == "auto" else super().dtype(stored)

    def wait(self) -> None:
        torch.cuda.synchronize()

    def check_device(self, error: Exception) -> None:
        card.check_device(error)

    def free_memory(self) -> int:
        # An earlier model of this process holds its memory until it is collected.
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.device)[0]

    def read_weights(self, weights: WeightReader, images: ImageInputs | None = None) -> None:
        weights.fill_small_tensors(self.device)
        config, self._layout = weights.module.config, state_layout(weights.module)
        context = context_length(config, self.options.max_model_len)
        self._limits = Limits(self.max_tokens, self.max_sequences, context)
        self._heads, self._vocabulary = config.num_attention_heads, config.vocab_size
        self._images, self._hidden_size = images, config.hidden_size
        self._linears = linears = TritonLinears(self.device, weights.dtype)
        self._layers: Layers
        rows = padded_size(self.max_tokens)
        if can_translate(config):
            self._layers = TritonProgram(translate(weights, images), self._layout, linears, rows)
        else:
            self._layers = ModuleLayers(weights, linears, rows, images)

    def default_pool_bytes(self, free: int, one_context: int) -> int:
        """Return our share of the GPU, less the weights, the graphs and the largest step."""
        torch.cuda.empty_cache()
        tokens = min(self.max_tokens, self._limits.context)
        try:
            model = self.uncaptured_model(self._layout, pages_for(tokens), 1)
            graphs = self._graph_pool_bytes(model)
            self._try_largest_step(model, tokens)
        except torch.OutOfMemoryError:
            return 0
        # Torch has also reserved the profiling run's pages and slot, which the pool replaces.
        pages = pages_for(tokens) * self.page_bytes(self._layout, self._linears.dtype)
        return min(self._unreserved()) + pages + self._layout.slot_bytes - graphs

    def ways_to_make_room(self) -> list[str]:
        free, share = self._unreserved()
        if free < share:
            return ["stop the other processes that use this GPU"]
        can_rise = self.options.gpu_memory_utilization < _HIGHEST_SHARE
        return ["raise --gpu-memory-utilization"] if can_rise else []

    def _unreserved(self) -> tuple[int, int]:
        """Return the GPU's free bytes, and the bytes left under --gpu-memory-utilization."""
        free, total = torch.cuda.mem_get_info(self.device)
        return free, int(total * self.options.gpu_memory_utilization) - torch.cuda.memory_reserved()

    def _graph_pool_bytes(self, model: GraphModel) -> int:
        """The graphs' working memory is a pool of their own, which nothing else can use."""
        if self.options.enforce_eager or not self._layers.can_capture:
            return 0
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        model.run_largest_graph()
        return torch.cuda.max_memory_allocated() - before

    def _try_largest_step(self, model: GraphModel, tokens: int) -> None:
        rows = most_outputs(self.max_sequences, self.max_tokens)
        batch = Batch.dummy(tokens, len(self._layout.groups), rows)
        sampler, logits = self.sampler(self._vocabulary, ()), model.forward(batch)
        picked = logits.clone()
        samples = sampler.sample(picked, [SamplingRow(Sampling())] * len(logits))
        sampler.logprob_tables(picked, samples, 1)
        del picked
        model.forward(batch)  # The next pass is launched while these logits are still held.

    def sampler(self, width: int, unused: Sequence[int]) -> Sampler:
        sampler = TritonSampler(width, unused, self.device)
        # The kernel is compiled now, and not while a request waits.
        logits = torch.zeros(1, self._vocabulary, device=self.device)
        sampler.sample(logits, [SamplingRow(Sampling())])
        return sampler

    def model(self, layout: StateLayout, pages: int, slots: int) -> Model:
        torch.cuda.empty_cache()  # The pool can't use the profiling run's cached blocks.
        self._model = model = self.uncaptured_model(layout, pages, slots)
        self._capture()
        self.description = f"CUDA with Triton kernels and {len(model.graphs)} graphs"
        return model

    def set_adapter(self, number: int, terms: Terms) -> None:
        """A graph holds the addresses and ranks of the adapters, so each is captured again."""
        self.wait()  # A pass that was launched ahead may still be replaying a graph.
        self._model.graphs.clear()
        try:
            super().set_adapter(number, terms)
        finally:
            self._capture()

    def _capture(self) -> None:
        self._model.prepare(None if self.options.enforce_eager else GraphCapturer())

    def uncaptured_model(self, layout: StateLayout, pages: int, slots: int) -> GraphModel:
        """A model with no graphs, whose kernels are compiled as they are needed."""
        dtype = self._linears.dtype
        like = (self._heads, dtype, self.device, self._limits, self.kv_dtype(dtype))
        state = TritonState(layout, pages, slots, *like, self._images, self._hidden_size)
        return GraphModel(self._layers, state)
