"""Transformers' own modules around our attention and products, for a model with no program."""

from contextlib import nullcontext

import torch

from endstop.worker.cuda.matmul.linears import TritonLinears
from endstop.worker.cuda.state import TritonPass
from endstop.worker.model.image_hooks import ImageHooks
from endstop.worker.model.images import ImageInputs
from endstop.worker.model.modules import read_modules
from endstop.worker.model.program import finish_logits
from endstop.worker.weights.reader import WeightReader


class ModuleLayers:
    def __init__(
        self,
        weights: WeightReader,
        linears: TritonLinears,
        max_tokens: int,
        images: ImageInputs | None,
    ) -> None:
        self.can_capture = not weights.expert_layers()  # Experts here are a loop on the host.
        self._module, self._linears = read_modules(weights, linears), linears
        self._hooks = ImageHooks(self._module, images) if images else None
        width = weights.module.config.hidden_size
        self._hidden = torch.empty(max_tokens, width, dtype=linears.dtype, device=linears.device)
        """Every pass leaves its result here, or each graph would keep a result of its own."""

    def run(self, state: TritonPass) -> torch.Tensor:
        inputs, hooks = state.inputs, self._hooks
        self._linears.row_adapters = inputs.adapters
        with hooks.giving(state.place_images, inputs.rope_axes) if hooks else nullcontext():
            hidden: torch.Tensor = self._module.base_model(
                input_ids=inputs.tokens[None],
                position_ids=inputs.rope_positions[None],
                use_cache=False,
                endstop_pass=state,
            ).last_hidden_state
        return self._hidden[: hidden.shape[1]].copy_(hidden[0])

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        config = self._module.config
        return finish_logits(
            self._module.get_output_embeddings()(hidden, torch.float32),
            1 / getattr(config, "logits_scaling", 1),
            getattr(config, "final_logit_softcapping", None) or 0.0,
        )
