"""What a config says of its quantised layers, checked before any weights are fetched."""

import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from endstop.contract.errors import Unservable
from endstop.worker.weights.matrix import GROUP_STEP

Fields = Mapping[str, Any]

WHOLE = -1
"""A tile's side of this length spans all of the matrix's outputs, or all of its inputs."""

_GROUP_BITS = 40  # a float32 scale and a uint8 zero point


class ScaleTile(NamedTuple):
    """The weights that share a scale."""

    outputs: int
    inputs: int


PER_TENSOR, PER_CHANNEL = ScaleTile(WHOLE, WHOLE), ScaleTile(1, WHOLE)


class Scheme(NamedTuple):
    bits: int
    tile: ScaleTile
    patterns: tuple[str, ...] = ()
    """Regexes for the scheme's layers. A scheme with none is the default."""

    @property
    def bits_in_memory(self) -> float:
        return self.bits + (0 if self.tile.inputs == WHOLE else _GROUP_BITS / self.tile.inputs)


def unreadable(what: str) -> Unservable:
    return Unservable(f"this checkpoint {what}, which the worker can't run")


def checked_bits(method: str, bits: object, allowed: Sequence[int]) -> int:
    if bits not in allowed:
        raise unreadable(f"is {bits!r}-bit {method}")
    return allowed[allowed.index(bits)]


def checked_tile(method: str, outputs: int, inputs: int) -> ScaleTile:
    if type(outputs) is not int or type(inputs) is not int or outputs < 1:
        raise ValueError(f"{outputs!r} by {inputs!r} weights can't share a scale")
    if inputs != WHOLE and (inputs < 1 or inputs % GROUP_STEP):
        raise unreadable(f"is {method} in groups of {inputs} (not a multiple of {GROUP_STEP})")
    return ScaleTile(outputs, inputs)


def likely_scheme(schemes: Sequence[Scheme], layer: str) -> Scheme:
    """Guess a layer's scheme, only to estimate memory. Reading goes by the tensors' shapes.

    The patterns were written for the module names of whichever transformers made the checkpoint.
    """
    for scheme in schemes:
        for pattern in scheme.patterns:
            with suppress(re.error):
                if re.match(pattern, f"model.{layer}") or re.match(pattern, layer):
                    return scheme
    return next((scheme for scheme in schemes if not scheme.patterns), schemes[0])


class QweightFormat:
    """AWQ and GPTQ both store a layer as `qweight`, `qzeros` and `scales`."""

    def __init__(self, method: str, fields: Fields, allowed_bits: Sequence[int]) -> None:
        """Read the default scheme, followed by GPTQModel's `dynamic` overrides."""
        for key in ("rotation", "adapter"):
            if fields.get(key) or (fields.get("meta") or {}).get(key):
                raise unreadable(f"is {method} with a built-in {key}")
        if (word := str(fields.get("pack_dtype", "int32")).removeprefix("torch.")) != "int32":
            raise unreadable(f"is {method} packed in {word}")
        usual = {
            "bits": fields.get("bits", fields.get("w_bit", 4)),
            "group_size": fields.get("group_size", fields.get("q_group_size", 128)),
        }

        def scheme(own: Fields, *patterns: str) -> Scheme:
            bits = checked_bits(method, own["bits"], allowed_bits)
            return Scheme(bits, checked_tile(method, 1, own["group_size"]), patterns)

        self._schemes = [scheme(usual)] + [
            scheme(usual | changes, pattern.removeprefix("+:"))
            for pattern, changes in (fields.get("dynamic") or {}).items()
            if not pattern.startswith("-:")  # `-:` marks layers that aren't quantised.
        ]

    def bits(self, names: Container[str], layer: str) -> float | None:
        if f"{layer}.qweight" not in names:
            return None
        return likely_scheme(self._schemes, layer).bits_in_memory

    def needs(self, names: Container[str], layer: str) -> list[str]:
        return [f"{layer}.qzeros", f"{layer}.scales"]


def check_layout(method: str, fields: Fields, keys: Sequence[str], *readable: str) -> str:
    """Return the declared layout, or else the first readable one. Tools use different keys."""
    named = [str(fields[key]).lower() for key in keys if fields.get(key)]
    for layout in named:
        if layout not in readable:
            raise unreadable(f"is {method} in the {layout} layout")
    return (named or readable)[0]
