"""LoRA adapters, as PEFT saves them."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from endstop.contract.errors import StartupError, Unservable
from endstop.worker.weights.files import plain_name
from endstop.worker.weights.matrix import LowRank, Terms

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

# With any of these set, an adapter is more than a low-rank term beside each matrix.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "target_parameters"),
    *("trainable_token_indices", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# Other initialisations, such as PiSSA, change the base model's weights too.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
# PEFT adapts an image or audio encoder's layers too, if their names match. Text needs neither.
_VISION = re.compile(
    r"(.*\.)?(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision)\."
)
_AUDIO = re.compile(r"(.*\.)?(audio_tower|embed_audio)\.")
_LORA_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True)
class Adapter:
    name: str
    terms: Terms
    base_model: str = ""
    """The base model that its config names. Only errors use it, since a copy may have any name."""
    changes_tower: bool = False
    """Whether it has trained terms for the vision tower, which aren't among `terms`."""

    @property
    def size(self) -> int:
        return sum(term.down.nbytes + term.up.nbytes for term in self.terms.values())

    def check_fits(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        """`shapes` has the outputs and inputs of each layer that can be adapted."""
        trained = f" (it was trained on {self.base_model})" if self.base_model else ""
        for layer, term in self.terms.items():
            if layer not in shapes:
                raise Unservable(
                    f"the adapter {self.name} changes {layer}, which is not a linear layer of "
                    f"this model's attention or MLP{trained}"
                )
            if (found := (len(term.up), term.down.shape[1])) != shapes[layer]:
                raise StartupError(
                    f"the adapter {self.name} is for another model: its {layer} has the shape "
                    f"{list(found)}, and this model's has {list(shapes[layer])}{trained}"
                )


def read_adapter_config(name: str, folder: Path) -> dict[str, Any]:
    """Read an adapter's config, and refuse anything but plain LoRA. No weights are needed."""
    try:
        config = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"can't read the adapter {name}'s {CONFIG_FILE}: {error}") from None
    refused = [field for field in _VARIANTS if config.get(field)]
    allowed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_INITS}
    refused += [
        f"{field} {config[field]}"
        for field, values in allowed.items()
        if config.get(field, values[0]) not in values
    ]
    if refused:
        raise Unservable(
            f"the adapter {name} has {', '.join(refused)}, and the worker runs only plain LoRA"
        )
    return config


def read_adapter(name: str, folder: Path) -> Adapter:
    config, halves = read_adapter_config(name, folder), dict[str, dict[str, torch.Tensor]]()
    if not (folder / WEIGHTS_FILE).exists():
        raise StartupError(
            f"the adapter {name} has no {WEIGHTS_FILE}. Weights must be safetensors."
        )
    try:
        tensors = load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"can't read the adapter {name}'s {WEIGHTS_FILE}: {error}") from None
    for key, tensor in tensors.items():
        if _VISION.match(key) or _AUDIO.match(key):
            continue
        if not (match := _LORA_KEY.fullmatch(key)) or tensor.ndim != 2:
            raise Unservable(
                f"the adapter {name} holds {key}, which isn't a linear layer's lora_A or lora_B"
            )
        if not tensor.isfinite().all():
            raise StartupError(f"the adapter {name} has a NaN or an infinity in {key}")
        halves.setdefault(match[1], {})[match[2]] = tensor
    if not halves:
        raise StartupError(f"the adapter {name} has no weights for the language model")
    terms = {}
    for layer, pair in halves.items():
        if len(pair) != 2 or not 0 < len(pair["A"]) == pair["B"].shape[1]:
            raise StartupError(f"the adapter {name} lacks a matching lora_A and lora_B for {layer}")
        try:
            up = pair["B"].float() * _scale(config, layer, len(pair["A"]))
        except (AttributeError, TypeError, ValueError, re.error) as error:
            raise StartupError(
                f"the adapter {name} has a bad lora_alpha or alpha_pattern: {error}"
            ) from None
        terms[plain_name(f"{layer}.")[:-1]] = LowRank(pair["A"].float(), up)
    # Training on text alone leaves the tower's `lora_B` at zero, and so changes nothing there.
    in_tower = (tensors[key] for key in tensors if _VISION.match(key) and ".lora_A." not in key)
    base_model = str(config.get("base_model_name_or_path") or "")
    return Adapter(name, terms, base_model, any(each.any() for each in in_tower))


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", layer))
    alpha = float(next(alphas, config.get("lora_alpha", 8)))
    if not math.isfinite(alpha):
        raise ValueError(f"{alpha} is not finite")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
