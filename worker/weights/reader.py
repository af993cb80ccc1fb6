"""A model's weights, found by the names of transformers' modules and read one at a time.

The modules are built on the meta device, where they take no memory. Their small tensors are
filled in, and a backend asks for each linear layer in turn and packs it.
"""

import copy
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product, repeat
from typing import Any
from weakref import WeakValueDictionary

import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from endstop.contract.errors import StartupError
from endstop.worker.weights.adapters import Adapter
from endstop.worker.weights.blocks import Blocks
from endstop.worker.weights.embedding import PackedEmbedding
from endstop.worker.weights.files import ROPE_DIVISORS, Tensors, plain_name
from endstop.worker.weights.formats import StoredFormat
from endstop.worker.weights.formats.gguf import Gguf
from endstop.worker.weights.formats.unpacking import StoredLayer
from endstop.worker.weights.matrix import CannotJoin, Matrix, Projection, join
from endstop.worker.weights.rounding import ROUNDINGS, Rounding, round_int8
from endstop.worker.weights.stacks import ExpertStack

# These matrices are tiny, and decide which experts run or how fast a state decays.
_NEVER_ROUNDED = (".router.proj", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")
_EXPERT_PARTS = ("gate_proj", "up_proj", "down_proj")
_MOST_NAMED = 3


@dataclass(eq=False)
class WeightReader:
    module: Any
    """Transformers' model, on the meta device."""
    _tensors: Tensors
    dtype: torch.dtype
    _format: StoredFormat | None = None
    _rounding: Rounding | None = None
    adapters: Sequence[Adapter] = ()
    keeps_float32: bool = False
    """Whether a tensor that is stored in float32, such as a norm, stays so, whatever `dtype`."""

    def __post_init__(self) -> None:
        model, kind = self.module, self._format or self._rounding
        self.description = kind.name if kind else str(self.dtype).removeprefix("torch.")
        self._names = {each: plain_name(f"{name}.")[:-1] for name, each in model.named_modules()}
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        self._ends = [f"{self._names[end]}.weight" for end in ends]
        # Any other format's embedding is dequantised as it is read.
        packed = isinstance(self._format, Gguf) and self._is_quantised(self._names[ends[0]])
        self._packed_embedding = ends[0] if packed else None
        self._saved = {plain_name(name) for name in model.state_dict()}
        # A tied LM head finds the embedding's tensor here, so that it needn't read a copy.
        self._in_use: WeakValueDictionary[str, torch.Tensor] = WeakValueDictionary()
        shapes = {self._names[layer]: shape_of(layer) for _, layer in self.linear_layers()}
        del shapes[self._names[model.get_output_embeddings()]]
        self.adaptable_shapes = shapes
        for adapter in self.adapters:
            adapter.check_fits(shapes)

    def linear_layers(self) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in self.module.named_modules() if _is_linear(each)]

    def expert_layers(self) -> list[tuple[str, Any]]:
        return [(name, each) for name, each in self.module.named_modules() if _is_experts(each)]

    def check_names(self) -> None:
        """Raise if a tensor is missing. Only names are used, so call this before any read."""
        if missing := list(dict.fromkeys(self._missing())):
            others = len(missing) - _MOST_NAMED
            raise StartupError(
                f"the checkpoint lacks {', '.join(missing[:_MOST_NAMED])}"
                + (f" and {others:,} more of the model's tensors" if others > 0 else "")
            )

    def size(self) -> int:
        """Estimate the bytes that the loaded weights will take, without reading them."""
        bits, plain = 0.0, 8.0 * self.dtype.itemsize
        rounded = self._rounding.bits if self._rounding else plain
        for module, name in self._names.items():
            if self._rounding and module is self.module.get_output_embeddings():
                each = ROUNDINGS["int8"].bits
            elif _is_linear(module) or module is self._packed_embedding:
                each = self._stored_bits(name) or rounded
            elif _is_experts(module):
                each = self._expert_bits(module) or rounded
            else:
                each = plain
            bits += each * sum(weight.numel() for weight in module.parameters(recurse=False))
        return int(bits / 8) + sum(adapter.size for adapter in self.adapters)

    def fill_small_tensors(self, device: torch.device) -> None:
        """Give the modules everything but the matrices of their linear layers and experts."""
        for module in self._names:
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.empty_like(buffer, device=device))
        self.module.initialize_weights()  # This computes buffers such as RoPE's frequencies.
        if ROPE_DIVISORS in self._tensors:
            for frequencies in self.module.model.rotary_emb.buffers():
                divisors = self._tensors[ROPE_DIVISORS]
                frequencies.div_(_checked(ROPE_DIVISORS, divisors, frequencies.shape))
        if blank := self._packed_embedding:
            table = self._matrix(self._tensors, self._names[blank], shape_of(blank))
            assert isinstance(table, Blocks)
            self.module.set_input_embeddings(PackedEmbedding(table, blank, self.dtype))
        for module, prefix in self._names.items():
            if _is_linear(module) or _is_experts(module) or module is self._packed_embedding:
                continue
            for name, blank in module.named_parameters(recurse=False):
                tensor = self._tensor(prefix, name, blank.shape)
                setattr(module, name, torch.nn.Parameter(tensor, requires_grad=False))
                self._in_use[f"{prefix}.{name}"] = getattr(module, name)
            for name, blank in module.named_buffers(recurse=False):
                if (key := f"{prefix}.{name}") in self._saved:
                    blank.copy_(_checked(key, self._tensors[key], blank.shape))

    def projection(self, layer: Any) -> Projection:
        name, shape = self._names[layer], shape_of(layer)
        bias = None if layer.bias is None else self._tensor(name, "bias", shape[:1])
        if layer is not self.module.get_output_embeddings():
            matrix = self._matrix(self._tensors, name, shape, isinstance(layer, Conv1D))
            terms = tuple(each.terms.get(name) for each in self.adapters)
            return Projection(matrix, bias, terms, lambda later: later.get(name))
        if self._is_quantised(name):
            return Projection(self._matrix(self._tensors, name, shape), bias)
        weight = self._tensor(name, "weight", shape)
        # An error in the LM head goes straight into the logits, so the head keeps 8 bits.
        return Projection(round_int8(weight) if self._rounding else weight, bias)

    def experts(self, layer: Any) -> Iterator[tuple[Projection, Projection]]:
        """Yield each expert's fused gate and up projection, and its down projection."""
        name, (count, hidden, inner) = self._names[layer], layer.down_proj.shape
        if hasattr(layer, "down_proj_bias"):
            return self._biased_experts(name, self._stacks(layer))
        if stacks := self._stacks(layer):
            return ((Projection(first), Projection(down)) for first, down in self._unstack(stacks))
        return (self._expert(f"{name}.{index}", hidden, inner) for index in range(count))

    def _missing(self) -> Iterator[str]:
        for module, prefix in self._names.items():
            own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
            names = [f"{prefix}.{name}" for name, _ in own if f"{prefix}.{name}" in self._saved]
            if _is_experts(module):
                yield from self._missing_experts(module)
                names = [name for name in names if name.endswith("_bias")]
            for name in names:
                if name.endswith(".weight"):
                    yield from self._missing_weight(self._tensors, prefix)
                elif name not in self._tensors:
                    yield name

    def _missing_experts(self, layer: Any) -> Iterator[str]:
        if not (stacks := self._stacks(layer)):
            name = self._names[layer]
            for index, part in product(range(len(layer.down_proj)), _EXPERT_PARTS):
                yield from self._missing_weight(self._tensors, f"{name}.{index}.{part}")
        for stack in stacks:
            names = self._tensors if self._is_quantised(stack.name) else stack.expert_names
            yield from map(stack.stored_name, self._missing_weight(names, stack.name))

    def _missing_weight(self, names: Container[str], layer: str) -> list[str]:
        if self._format and self._format.bits(names, layer):
            return [name for name in self._format.needs(names, layer) if name not in names]
        if (weight := f"{layer}.weight") in names or (tied := self._tied_to(weight)) in names:
            return []
        # A tied head can use a quantised embedding, which is dequantised as it is read.
        return [] if tied == self._ends[0] != weight else [weight]

    def _expert(self, name: str, hidden: int, inner: int) -> tuple[Projection, Projection]:
        shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
        gate, up, down = (
            Projection(self._matrix(self._tensors, f"{name}.{part}", shape))
            for part, shape in zip(_EXPERT_PARTS, shapes, strict=True)
        )
        try:
            return join([gate, up]), down
        except CannotJoin:
            raise StartupError(
                f"{name} has its gate_proj and up_proj quantised differently, so they can't "
                "be fused"
            ) from None

    def _stacks(self, layer: Any) -> list[ExpertStack]:
        """Return the fused `gate_up_proj` and `down_proj`, or [] if experts are stored apart."""
        name, (count, hidden, inner) = self._names[layer], layer.down_proj.shape
        if biased := hasattr(layer, "down_proj_bias"):  # gpt-oss's module has the inputs first.
            hidden, inner = inner, hidden
        stacks = [
            ExpertStack(self._tensors, f"{name}.gate_up_proj", count, (2 * inner, hidden)),
            ExpertStack(self._tensors, f"{name}.down_proj", count, (hidden, inner)),
        ]
        return stacks if biased or any(stack.suffixes for stack in stacks) else []

    def _unstack(self, stacks: list[ExpertStack]) -> Iterator[Sequence[Matrix]]:
        """Yield each expert's two matrices."""
        stored = [stack.read() for stack in stacks]
        inputs_first = any(map(ExpertStack.has_inputs_first, stacks, stored))
        matrices = map(self._stacked_matrices, stacks, stored, repeat(inputs_first))
        return zip(*matrices, strict=True)

    def _stacked_matrices(
        self, stack: ExpertStack, stored: Tensors, inputs_first: bool
    ) -> Iterator[Matrix]:
        name, (rows, columns) = stack.name, stack.shape
        if self._is_quantised(name):  # MXFP4 reads all the experts as one tall matrix.
            tall = self._matrix(self._tensors, name, (stack.count * rows, columns))
            return (tall[top : top + rows] for top in range(0, tall.shape[0], rows))
        return (
            self._matrix(each, name, stack.shape) for each in stack.experts(stored, inputs_first)
        )

    def _biased_experts(
        self, name: str, stacks: list[ExpertStack]
    ) -> Iterator[tuple[Projection, Projection]]:
        """Yield gpt-oss's experts, whose gate and up outputs are stored interleaved."""
        count, (hidden, inner) = stacks[-1].count, stacks[-1].shape
        firsts = self._tensor(name, "gate_up_proj_bias", (count, 2 * inner))
        seconds = self._tensor(name, "down_proj_bias", (count, hidden))
        apart = torch.arange(2 * inner, device=firsts.device).view(inner, 2).T.flatten()
        matrices = self._unstack(stacks)
        for (gate_up, down), first, second in zip(matrices, firsts, seconds, strict=True):
            yield Projection(gate_up, first).select(apart), Projection(down, second)

    def _matrix(
        self, tensors: Tensors, name: str, shape: tuple[int, int], transposed: bool = False
    ) -> Matrix:
        if self._format and self._format.bits(tensors, name):
            matrix = self._format.read(StoredLayer(tensors, name))
            _check_shape(name, matrix.shape, shape)
            return matrix
        weight = _checked(name, tensors[f"{name}.weight"], shape[::-1] if transposed else shape)
        weight = self._cast(weight.T if transposed else weight)
        if self._rounding and not name.endswith(_NEVER_ROUNDED):
            return self._rounding.layers(weight)
        return weight

    def _stored_bits(self, name: str) -> float | None:
        return self._format.bits(self._tensors, name) if self._format else None

    def _expert_bits(self, layer: Any) -> float | None:
        if not (self._format and (stacks := self._stacks(layer))):
            parts = [self._stored_bits(f"{self._names[layer]}.0.{each}") for each in _EXPERT_PARTS]
            return sum(filter(None, parts)) / len(parts) if all(parts) else None
        down = stacks[-1]
        return self._stored_bits(down.name) or self._format.bits(down.expert_names, down.name)

    def _is_quantised(self, name: str) -> bool:
        return self._stored_bits(name) is not None

    def _tensor(self, prefix: str, part: str, shape: Sequence[int]) -> torch.Tensor:
        if self._format and part == "weight" and self._is_quantised(prefix):
            # This is a router or an embedding, which no kernel reads in this form.
            return self._format.read(StoredLayer(self._tensors, prefix)).dequantise().to(self.dtype)
        name = f"{prefix}.{part}"
        if name not in self._tensors:
            name = self._tied_to(name)
        if (tensor := self._in_use.get(name)) is not None:
            return tensor
        return self._cast(_checked(name, self._tensors[name], shape))

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        kept = self.keeps_float32 and tensor.dtype == torch.float32
        return tensor if kept else tensor.to(self.dtype)

    def _tied_to(self, name: str) -> str:
        """With tied embeddings, a checkpoint may hold either the embedding or the LM head."""
        tied = getattr(self.module.config, "tie_word_embeddings", False) and name in self._ends
        return self._ends[1 - self._ends.index(name)] if tied else name


def meta_model_of(config: Any, attention: str) -> Any:
    """Build the model on the meta device. Translated programs don't use `attention`."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation=attention,
            trust_remote_code=False,
        )


def shape_of(layer: Any) -> tuple[int, int]:
    """Return a linear layer's numbers of outputs and inputs."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, Conv1D) else (rows, columns)


def _is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def _is_experts(module: Any) -> bool:
    return isinstance(getattr(module, "gate_up_proj", None), torch.nn.Parameter)


def _checked(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Check the shape and dtype of a tensor that should not be quantised."""
    _check_shape(name, tensor.shape, shape)
    if not tensor.is_floating_point() or tensor.dtype.itemsize < 2:
        raise StartupError(
            f"{name} is stored as {tensor.dtype}, but config.json declares no such quantisation"
        )
    return tensor


def _check_shape(name: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if list(found) != list(wanted):
        raise StartupError(
            f"{name} has the shape {list(found)}, but config.json implies {list(wanted)}"
        )
