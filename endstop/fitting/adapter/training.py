"""Trains a LoRA adapter with PEFT, on the tokens of the replies alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from tqdm import tqdm
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils.logging import disable_progress_bar

from endstop.contract.errors import EndstopError
from endstop.fitting.adapter.packing import Pack, TokenRow, packs_of
from endstop.worker.backend import TorchBackend
from endstop.worker.model.configs.architectures import text_model_config
from endstop.worker.model.inspection import state_layout
from endstop.worker.weights.adapters import CONFIG_FILE, WEIGHTS_FILE
from endstop.worker.weights.files import plain_name
from endstop.worker.weights.reader import WeightReader, meta_model_of

RANK, ALPHA = 16, 32
LEARNING_RATE = 5e-4
_UP_RATIO = 4
"""As in LoRA+, the up projections start at zero and so learn this many times as fast."""
_TUNED_WIDTH = 576
"""The hidden size that `LEARNING_RATE` is for. A wider model gets a lower rate."""
_RESUMED_RATE = 0.4
_WARM_UP = 0.1
_PACK_TOKENS = {"cpu": 512, "cuda": 4096}
"""Attention over a pack costs the square of its length."""
_ACTIVATIONS = 32
"""A layer keeps about this many times the hidden size for each token, for the backward pass."""


class CannotTrain(EndstopError):
    """No adapter can be trained for this model here. The other methods may still work."""


def train(
    checkpoint: Path,
    config: Any,
    steps: Sequence[Sequence[TokenRow]],
    backend: TorchBackend,
    output: Path,
) -> None:
    """If `output` already has an adapter, the training goes on from it, at a lower rate."""
    # The outline is the model as the worker builds it, with no weights.
    outline = meta_model_of(text_model_config(config), "eager")
    device, layout = backend.device, state_layout(outline)
    # A pack's mask has no sliding window, and can't keep a recurrent layer's rows apart.
    windows = (shape.window for shape in layout.kv.values())
    most_tokens = 0 if layout.recurrent else min(_PACK_TOKENS[device.type], *windows)
    packed = [list(packs_of(rows, most_tokens)) for rows in steps]
    lengths = [len(pack.tokens) for packs in packed for pack in packs]
    torch.manual_seed(0)
    torch.set_num_threads(backend.threads)
    try:
        model = _load(checkpoint, _class_of(config), outline, backend, max(lengths))
        rate = LEARNING_RATE * min(_TUNED_WIDTH / outline.config.hidden_size, 1) ** 0.5
        if (output / WEIGHTS_FILE).exists():
            set_peft_model_state_dict(model, load_file(output / WEIGHTS_FILE))
            rate *= _RESUMED_RATE
        bar = tqdm(desc="Training", total=sum(lengths), unit="token", mininterval=1, smoothing=0)
        with bar:
            _optimise(model, packed, rate, bar)
    except (MemoryError, torch.OutOfMemoryError):
        raise CannotTrain("training ran out of memory") from None
    model.save_pretrained(output, save_embedding_layers=False)
    for path in output.iterdir():
        if path.name not in (CONFIG_FILE, WEIGHTS_FILE):
            path.unlink()


def _class_of(config: Any) -> Any:
    """Some models that read images have no class for their text alone."""
    is_known = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if is_known else AutoModelForImageTextToText


def _load(checkpoint: Path, kind: Any, outline: Any, backend: TorchBackend, longest: int) -> Any:
    is_half = backend.device.type == "cuda" and torch.cuda.is_bf16_supported()
    dtype, config = torch.bfloat16 if is_half else torch.float32, outline.config
    room = backend.free_memory() - outline.num_parameters() * dtype.itemsize
    if room < 0:
        raise CannotTrain(f"the model's weights don't fit in memory as {dtype}")
    disable_progress_bar()
    # Only eager attention has every family's sinks and soft caps.
    is_plain = outline._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
    model = kind.from_pretrained(
        checkpoint,
        dtype=dtype,
        device_map=backend.device,
        use_safetensors=True,
        attn_implementation="sdpa" if is_plain else "eager",
    )
    kept = _ACTIVATIONS * config.hidden_size * config.num_hidden_layers * longest * dtype.itemsize
    if kept > room / 2:
        model.gradient_checkpointing_enable()
    # The adapter changes the layers that the worker can adapt, and no others.
    adaptable = WeightReader(outline, {}, dtype).adaptable_shapes
    layers = [name for name, _ in model.named_modules() if plain_name(f"{name}.")[:-1] in adaptable]
    adapted = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=layers))
    # PEFT would record the folder in the hub's cache, which is no one else's business.
    adapted.peft_config["default"].base_model_name_or_path = ""
    return adapted.train()


def _optimise(model: Any, steps: Sequence[Sequence[Pack]], rate: float, bar: "tqdm[Any]") -> None:
    down, up = (
        [weight for name, weight in model.named_parameters() if half in name]
        for half in (".lora_A.", ".lora_B.")
    )
    groups = [{"params": down, "lr": rate}, {"params": up, "lr": rate * _UP_RATIO}]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
    rising = max(round(_WARM_UP * len(steps)), 1)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser,
        lambda at: min((at + 1) / rising, (len(steps) - at) / max(len(steps) - rising, 1)),
    )
    for packs in steps:
        targets = sum(len(pack.targets) for pack in packs)
        for pack in packs:
            (summed_loss(model, pack) / targets).backward()
            bar.update(len(pack.tokens))
        if not torch.nn.utils.clip_grad_norm_(down + up, 1.0, foreach=True).isfinite():
            raise CannotTrain("training diverged")
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()


def summed_loss(model: Any, pack: Pack) -> torch.Tensor:
    def tensor(values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, device=model.device)

    logits = model(
        input_ids=tensor([pack.tokens]),
        position_ids=tensor([pack.positions]),
        attention_mask=pack.mask(model.dtype, model.device),
        logits_to_keep=tensor(pack.outputs),
        use_cache=False,
    ).logits[0]
    return torch.nn.functional.cross_entropy(logits.float(), tensor(pack.targets), reduction="sum")
