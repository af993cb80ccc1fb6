"""A backend is one way of running a model, and owns its weights, KV cache, sampler and sizing.

`TorchBackend` is the plain path, which runs on any CPU. cpu/ and cuda/ each subclass it.
"""

from collections.abc import Sequence

import torch

from endstop.worker.decode.sampler import Sampler
from endstop.worker.model.batch import Model
from endstop.worker.model.image_hooks import ImageHooks
from endstop.worker.model.images import ImageInputs
from endstop.worker.model.linears import TorchLinears
from endstop.worker.model.modules import ModuleModel, read_modules
from endstop.worker.model.state import FP8, TorchState, layer_page_size
from endstop.worker.options import (
    DEFAULT_MAX_NUM_BATCHED_TOKENS,
    DEFAULT_MAX_NUM_SEQS,
    WorkerOptions,
)
from endstop.worker.resources import free_memory, usable_cores
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.vision.layers import TowerLayers
from endstop.worker.weights.matrix import Terms
from endstop.worker.weights.reader import WeightReader

# The prefix cache grows to fill the pool, so a CPU's is kept to what a laptop can spare.
_CPU_POOL_BYTES = 4 * 2**30


class TorchBackend:
    """Call `read_weights`, then the sizing methods, then `model`, all on the step thread."""

    device = torch.device("cpu")
    description = "the CPU with plain torch"
    asynchronous = False
    """Whether the device computes while the host goes on."""
    batch_invariant = True
    """Whether a token's logits are the same in any batch, up to float32 rounding."""
    computes_in_float32 = False
    """Whether activations are float32, whatever the weights' dtype."""
    has_bfloat16_dot = False

    def __init__(self, options: WorkerOptions) -> None:
        self.options = options
        self.threads = options.cpu_threads or usable_cores()
        self.max_sequences = options.max_num_seqs or DEFAULT_MAX_NUM_SEQS[self.device.type]
        self.max_tokens = options.max_num_batched_tokens or max(
            DEFAULT_MAX_NUM_BATCHED_TOKENS[self.device.type], self.max_sequences
        )

    def dtype(self, stored: torch.dtype) -> torch.dtype:
        """Choose the dtype to load the weights in, given the checkpoint's."""
        return getattr(torch, self.options.dtype, torch.float32)

    def kv_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Choose the dtype of the KV cache, given that of the activations."""
        return FP8 if self.options.kv_cache_dtype == "fp8" else dtype

    def free_memory(self) -> int:
        return free_memory()

    def read_weights(self, weights: WeightReader, images: ImageInputs | None = None) -> None:
        """Only a model that was read with `images` may be given a span that has some."""
        weights.fill_small_tensors(self.device)
        self._linears = TorchLinears(self.device, weights.dtype, self.max_tokens)
        self._module = read_modules(weights, self._linears)
        self._hooks = ImageHooks(self._module, images) if images else None

    def tower_layers(self, dtype: torch.dtype) -> TowerLayers:
        """Choose how to run a vision tower, given the dtype of the weights."""
        return TowerLayers(self.device, dtype)

    def page_bytes(self, layout: StateLayout, dtype: torch.dtype) -> int:
        return layout.page_size(layer_page_size) * self.kv_dtype(dtype).itemsize

    def default_pool_bytes(self, free: int, one_context: int) -> int:
        """`free` is the bytes left beside the weights. A longest sequence needs `one_context`."""
        return min(free // 2, max(_CPU_POOL_BYTES, one_context))

    def ways_to_make_room(self) -> list[str]:
        """Return advice for an error: how to give the KV cache more memory."""
        return ["free some of the machine's memory"]

    def wait(self) -> None:
        """Block until the device has finished its queued work."""

    def check_device(self, error: Exception) -> None:
        """Given a failed step's error, raise if the device can't be used again."""

    def model(self, layout: StateLayout, pages: int, slots: int) -> Model:
        state = TorchState(layout, pages, slots, self.kv_dtype(self._linears.dtype), self.device)
        return ModuleModel(self._module, self._linears, state, self._hooks)

    def set_adapter(self, number: int, terms: Terms) -> None:
        """Replace the model's adapter of this number, between steps. No terms leave it empty."""
        self._linears.set_adapter(number, terms)

    def sampler(self, width: int, unused: Sequence[int]) -> Sampler:
        return Sampler(width, unused, self.device)
