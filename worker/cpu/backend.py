"""The backend for the CPU kernels: it runs a translated program, or else transformers' modules."""

from collections.abc import Sequence

import numba
import torch

from endstop.contract.errors import StartupError
from endstop.worker.backend import TorchBackend
from endstop.worker.cpu.kernels.vectors import HAS_BFLOAT16_DOT
from endstop.worker.cpu.modules import CpuState, KernelLinears, page_bytes
from endstop.worker.cpu.packing import IN_BFLOAT16, IN_FLOAT32, IN_INTEGERS
from endstop.worker.cpu.program import PackedProgram, ProgramModel
from endstop.worker.cpu.sampler import KernelSampler
from endstop.worker.decode.sampler import Sampler
from endstop.worker.model.batch import Model
from endstop.worker.model.image_hooks import ImageHooks
from endstop.worker.model.images import ImageInputs
from endstop.worker.model.inspection import state_layout
from endstop.worker.model.modules import ModuleModel, read_modules
from endstop.worker.model.translation import can_translate, translate
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.vision.layers import TowerLayers
from endstop.worker.weights.matrix import Terms
from endstop.worker.weights.reader import WeightReader


class KernelBackend(TorchBackend):
    computes_in_float32 = True
    has_bfloat16_dot = HAS_BFLOAT16_DOT

    def dtype(self, stored: torch.dtype) -> torch.dtype:
        return stored if self.options.dtype in ("auto", "float32") else super().dtype(stored)

    def kv_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Beside 16-bit weights the cache is float16, which has three more bits than bfloat16."""
        exact = dtype == torch.float32 or self.options.dtype == "float32"
        return super().kv_dtype(torch.float32 if exact else torch.float16)

    def read_weights(self, weights: WeightReader, images: ImageInputs | None = None) -> None:
        if self.options.cpu_bfloat16_dot and weights.description != "bfloat16":
            raise StartupError(
                f"--cpu-bfloat16-dot needs bfloat16 weights, and these are {weights.description}. "
                "Leave the flag out."
            )
        threads = min(self.threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(threads)
        self.description = f"{threads} CPU threads with tuned kernels"
        arithmetic = IN_FLOAT32 if self.options.dtype == "float32" else IN_INTEGERS
        arithmetic = IN_BFLOAT16 if self.options.cpu_bfloat16_dot else arithmetic
        self._kernels = KernelLinears(threads, self.max_tokens, arithmetic)
        self._kv_dtype = self.kv_dtype(weights.dtype)
        weights.fill_small_tensors(self.device)
        self._program = None
        if can_translate(weights.module.config):
            layout, operations = state_layout(weights.module), translate(weights, images)
            self._program = PackedProgram(operations, layout, self._kernels, self._kv_dtype)
        else:
            self._module = read_modules(weights, self._kernels).float()
            self._hooks = ImageHooks(self._module, images) if images else None

    def tower_layers(self, dtype: torch.dtype) -> TowerLayers:
        if dtype == torch.float32 or self.options.dtype == "float32":
            return TowerLayers(self.device, torch.float32)
        from endstop.worker.cpu.tower.layers import KernelTowerLayers

        return KernelTowerLayers(min(self.threads, numba.config.NUMBA_NUM_THREADS))

    def page_bytes(self, layout: StateLayout, dtype: torch.dtype) -> int:
        return page_bytes(layout, self.kv_dtype(dtype))

    def model(self, layout: StateLayout, pages: int, slots: int) -> Model:
        state = CpuState(layout, pages, slots, self._kernels, self._kv_dtype)
        if self._program:
            return ProgramModel(self._program, state)
        return ModuleModel(self._module, self._kernels, state, self._hooks)

    def set_adapter(self, number: int, terms: Terms) -> None:
        try:
            self._kernels.set_adapter(number, terms)
        finally:
            if self._program:  # The executable has copies of the matrices' records.
                self._program.link()

    def sampler(self, width: int, unused: Sequence[int]) -> Sampler:
        return KernelSampler(width, unused)
