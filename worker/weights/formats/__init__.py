"""Quantised checkpoints: which format a config declares, and a reader for each."""

import json
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, Protocol

from endstop.contract.errors import StartupError
from endstop.worker.weights.blocks import Blocks
from endstop.worker.weights.formats.awq import Awq
from endstop.worker.weights.formats.compressed import CompressedTensors
from endstop.worker.weights.formats.declared import Fields, unreadable
from endstop.worker.weights.formats.fp8 import Fp8
from endstop.worker.weights.formats.gguf import Gguf
from endstop.worker.weights.formats.gptq import Gptq
from endstop.worker.weights.formats.mxfp4 import Mxfp4
from endstop.worker.weights.formats.unpacking import StoredLayer
from endstop.worker.weights.matrix import Quantised
from endstop.worker.weights.rounding import ROUNDINGS


class StoredFormat(Protocol):
    @property
    def name(self) -> str:
        """The name in the start-up log, such as `4-bit AWQ`."""

    def bits(self, names: Container[str], layer: str) -> float | None:
        """Estimate the layer's bits per weight, or return None if it isn't quantised.

        `names` are the checkpoint's tensors, and `layer` is a tensor's name up to the last dot.
        """

    def needs(self, names: Container[str], layer: str) -> list[str]:
        """Name the other tensors that a quantised layer must have."""

    def read(self, layer: StoredLayer) -> Quantised | Blocks:
        """Read a layer that has all the tensors that `needs` names."""


_FORMATS: dict[str, Callable[[Fields], StoredFormat]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": lambda _: Mxfp4(),
    "gguf": Gguf,
}
# vLLM's other values of --quantization name kernels. Each maps to the formats that it runs.
_ALIASES = {
    "awq_marlin": ("awq",),
    "auto_awq": ("awq",),
    "gptq_marlin": ("gptq",),
    "auto_gptq": ("gptq",),
    "moe_wna16": ("awq", "gptq"),
    "gpt_oss_mxfp4": ("mxfp4",),
}
# AutoGPTQ and AutoAWQ wrote these files before config.json had a place for them.
_OLD_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


def format_of(config: Any, asked: str | None) -> StoredFormat | None:
    """Refuse, from the config alone, what can't be read exactly. `asked` is --quantization."""
    if (fields := _declared(config)) is None:
        _check_agrees(asked, None)
        return None
    method = _method(fields)
    if method == "gguf" and not fields.get("file_type"):  # All the file's tensors are floats.
        _check_agrees(None if asked == method else asked, None)
        return None
    if method not in _FORMATS:
        raise unreadable(f"is quantised with {method}")
    if method == "awq" and config.model_type == "gpt_neox":
        raise unreadable("is AWQ with scaled activations")
    if method == "mxfp4" and config.model_type != "gpt_oss":
        raise unreadable("is MXFP4 and isn't gpt-oss")
    try:
        found = _FORMATS[method](fields)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartupError(f"the checkpoint's {method} settings are malformed: {error!r}") from None
    _check_agrees(asked, method)
    return found


def _declared(config: Any) -> Fields | None:
    for holder in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config"):
            if fields := getattr(holder, key, None):
                return _object(fields, f"config.json's {key}")
    for name, method in _OLD_FILES.items():
        if config.name_or_path and (path := Path(config.name_or_path, name)).exists():
            try:
                return {"quant_method": method, **_object(json.loads(path.read_bytes()), name)}
            except (OSError, ValueError) as error:
                raise StartupError(f"can't read {path}: {error}") from None
    return None


def _object(value: object, place: str) -> Fields:
    if not isinstance(value, dict):
        raise StartupError(f"{place} must be a JSON object")
    return value


def _method(fields: Fields) -> str:
    if fields.get("load_in_4bit") or fields.get("load_in_8bit"):
        return "bitsandbytes"
    method = str(fields.get("quant_method") or "").lower().replace("compressed_", "compressed-")
    return method or "a method that its config doesn't name"


def _check_agrees(asked: str | None, method: str | None) -> None:
    if asked is None:
        return
    if asked in ROUNDINGS:
        if method:
            raise StartupError(
                f"--quantization {asked} rounds 16-bit weights, and this checkpoint is already "
                f"quantised with {method}. Leave the flag out."
            )
    elif method is None:
        raise StartupError(
            f"--quantization {asked} needs a checkpoint that is stored that way, and this one "
            f"isn't quantised. To round it as it loads, use {' or '.join(ROUNDINGS)}."
        )
    elif method not in _ALIASES.get(asked, (asked,)):
        raise StartupError(
            f"--quantization {asked} doesn't agree with this checkpoint, which is quantised with "
            f"{method}. Leave the flag out."
        )
