"""Experts that are stored fused: each tensor has a first dimension for all of a layer's experts.

The tensor NAME holds what would be each expert's `NAME.weight`. In a quantised checkpoint,
`NAME_packed` holds each expert's `NAME.weight_packed`, `NAME_scale` its `weight_scale`, and so on.
"""

from collections.abc import Iterator

import torch

from endstop.contract.errors import StartupError
from endstop.worker.weights.files import Tensors

_SUFFIXES = ("", "_packed", "_scale", "_scale_inv", "_zero_point", "_g_idx")


class ExpertStack:
    def __init__(self, tensors: Tensors, name: str, count: int, shape: tuple[int, int]) -> None:
        """`shape` is one expert's outputs and inputs. No tensor is read yet."""
        self.name, self.count, self.shape = name, count, shape
        self._tensors = tensors
        self.suffixes = [each for each in _SUFFIXES if name + each in tensors]
        """The list is empty if the checkpoint stores its experts apart."""
        self.expert_names = {f"{name}.weight{each}" for each in (*self.suffixes, "_shape")}
        """The names that `experts` gives each expert's tensors."""

    def stored_name(self, expert_name: str) -> str:
        return expert_name.replace(f"{self.name}.weight", self.name)

    def read(self) -> dict[str, torch.Tensor]:
        stacks = {each: self._tensors[self.name + each] for each in self.suffixes}
        for suffix, stack in stacks.items():
            if stack.shape[:1] != (self.count,):
                raise StartupError(
                    f"{self.name}{suffix} has the shape {list(stack.shape)}, but config.json has "
                    f"{self.count} experts"
                )
        return stacks

    def has_inputs_first(self, stacks: Tensors) -> bool:
        """Whether the shape shows transposed matrices. Packed ones always have outputs first."""
        return "" in stacks and stacks[""].shape[1:] == self.shape[::-1] != self.shape

    def experts(self, stacks: Tensors, inputs_first: bool) -> Iterator[Tensors]:
        """Yield each expert's tensors, as if it were a linear layer with the stack's name."""
        for index in range(self.count):
            layer = {f"{self.name}.weight_shape": torch.tensor(self.shape)}
            for suffix, stack in stacks.items():
                tensor = stack[index].t() if inputs_first else stack[index]
                layer[f"{self.name}.weight{suffix}"] = tensor.contiguous()
            yield layer
