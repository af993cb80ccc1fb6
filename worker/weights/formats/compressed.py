"""The compressed-tensors formats, which LLM Compressor writes. Scales for activations aren't used.

weight_packed      int32 [outputs, inputs * bits / 32], with weight_shape; or else
weight             int8 or float8_e4m3fn [outputs, inputs]
weight_scale       float, for the tensor or for each output, group or block
weight_zero_point  int8 like the scales, or int32 packed along the outputs. Absent if symmetric.
weight_g_idx       int32 [inputs], with `actorder: group`

Integers are signed, and packing adds half of their range. A layer is quantised if it has a scale,
so the `targets` and `ignore` lists needn't be matched.
"""

import re
from collections.abc import Container
from dataclasses import replace

import torch

from endstop.worker.weights.formats.declared import (
    PER_CHANNEL,
    PER_TENSOR,
    Fields,
    ScaleTile,
    Scheme,
    checked_bits,
    checked_tile,
    likely_scheme,
    unreadable,
)
from endstop.worker.weights.formats.unpacking import INTEGER_KINDS, StoredLayer, as_bytes, unpack
from endstop.worker.weights.matrix import Quantised

_METHOD = "compressed-tensors"
_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class CompressedTensors:
    def __init__(self, fields: Fields) -> None:
        sparsity = (fields.get("sparsity_config") or {}).get("format", "dense")
        if sparsity != "dense":
            raise unreadable(f"is {_METHOD} with {sparsity} sparsity")
        if fields.get("transform_config"):
            raise unreadable(f"is {_METHOD} with transforms (rotations)")
        groups = [
            each for each in (fields.get("config_groups") or {}).values() if each.get("weights")
        ]
        if not groups and not fields.get("kv_cache_scheme"):
            raise unreadable(f"is {_METHOD} with no quantised weights")
        for group in groups:
            layout = group.get("format") or fields["format"]
            if layout not in (*_LAYOUTS, "mixed-precision"):
                raise unreadable(f"is {_METHOD} in the {layout} format")
        self._schemes = [_scheme(group) for group in groups]
        if len({each.tile for each in self._schemes if each.tile.outputs > 1}) > 1:
            raise unreadable(f"is {_METHOD} with blocks of several sizes")
        weights = [group["weights"] for group in groups]
        self._always_has_zeros = not any(each.get("symmetric", True) for each in weights)
        # Layers aren't matched to groups, so inputs are rounded only if every FP8 group asks.
        inputs = [each.get("input_activations") for each in groups if _is_float(each["weights"])]
        self._fp8_inputs = all(
            each and _is_float(each) and each.get("num_bits", 8) == 8 for each in inputs
        )
        kinds = {"FP8" if _is_float(each) else f"{each.get('num_bits', 8)}-bit" for each in weights}
        self.name = f"{' and '.join(sorted(kinds)) or 'unquantised'} {_METHOD}"

    def bits(self, names: Container[str], layer: str) -> float | None:
        if not self._schemes:  # The checkpoint has scales only for the KV cache.
            return None
        if f"{layer}.weight_packed" in names:
            return likely_scheme(self._schemes, layer).bits_in_memory
        if f"{layer}.weight_scale" in names:
            return likely_scheme(self._schemes, layer)._replace(bits=8).bits_in_memory
        return None

    def needs(self, names: Container[str], layer: str) -> list[str]:
        parts = ["weight_scale", "weight_shape" if f"{layer}.weight_packed" in names else "weight"]
        return [
            f"{layer}.{part}" for part in parts + ["weight_zero_point"] * self._always_has_zeros
        ]

    def read(self, layer: StoredLayer) -> Quantised:
        return layer.in_group_order(self._unordered(layer), ".weight_g_idx")

    def _unordered(self, layer: StoredLayer) -> Quantised:
        scales = layer.scales(".weight_scale")
        if ".weight_packed" in layer:
            values, bits = self._packed(layer)
        else:
            values = layer.matrix(".weight", torch.int8, torch.float8_e4m3fn)
            if values.dtype != torch.int8:
                matrix = layer.assemble("fp8", values.view(torch.uint8), scales, 0, self._schemes)
                return replace(matrix, fp8_inputs=self._fp8_inputs)
            values, bits = values.view(torch.uint8) ^ 128, 8
        zeros = self._zeros(layer, bits, len(scales))
        return layer.assemble(INTEGER_KINDS[bits], values, scales, zeros, self._schemes)

    def _packed(self, layer: StoredLayer) -> tuple[torch.Tensor, int]:
        """Return the values without their padding, and the bits per value."""
        words, shape = layer.matrix(".weight_packed", torch.int32), layer[".weight_shape"]
        if shape.shape != (2,):
            raise layer.misfit(".weight_shape", shape)
        inputs = int(shape[1])
        for bits in (scheme.bits for scheme in self._schemes):
            if -(-inputs * bits // 32) == words.shape[1] and inputs * bits % 8 == 0:
                return as_bytes(words)[:, : inputs * bits // 8].contiguous(), bits
        raise layer.misfit(".weight_packed", words)

    def _zeros(self, layer: StoredLayer, bits: int, rows: int) -> torch.Tensor | int:
        middle = 1 << bits - 1
        if ".weight_zero_point" not in layer:
            return middle
        zeros = layer[".weight_zero_point"]
        if zeros.dtype == torch.int32 and zeros.ndim == 2:
            return unpack(zeros.T, bits)[:, :rows].T
        if zeros.dtype != torch.int8 or zeros.numel() % rows:
            raise layer.misfit(".weight_zero_point", zeros)
        return zeros.reshape(rows, -1).view(torch.uint8) + middle  # The uint8 sum wraps around.


def _is_float(weights: Fields) -> bool:
    return str(weights.get("type")).lower() == "float"


def _scheme(group: Fields) -> Scheme:
    weights = group["weights"]
    kind, bits = str(weights.get("type", "int")).lower(), weights.get("num_bits", 8)
    if kind != "int" and (kind, bits) != ("float", 8):
        raise unreadable(f"is {_METHOD} with {bits}-bit {kind} weights")
    if kind == "float" and not weights.get("symmetric", True):
        raise unreadable(f"is {_METHOD} with asymmetric FP8")
    if weights.get("dynamic"):
        raise unreadable(f"is {_METHOD} with dynamic scales for its weights")
    if "int8" in str(weights.get("scale_dtype")):
        raise unreadable(f"is {_METHOD} with exponents for scales (MX)")
    targets = group.get("targets") or ["Linear"]
    patterns = (t[3:] if t.startswith("re:") else f"{re.escape(t)}$" for t in targets)
    bits = checked_bits(_METHOD, bits, (4, 8))
    return Scheme(bits, _tile(weights), () if "Linear" in targets else tuple(patterns))


def _tile(weights: Fields) -> ScaleTile:
    size = weights.get("group_size")
    strategy = str(weights.get("strategy") or ("tensor" if size is None else "group")).lower()
    match strategy:
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "group":
            return checked_tile(_METHOD, 1, weights["group_size"])
        case "block":
            block = weights["block_structure"]
            sides = map(int, block.split("x")) if isinstance(block, str) else block
            return checked_tile(_METHOD, *sides)
    raise unreadable(f"is {_METHOD} with the {strategy} strategy")
