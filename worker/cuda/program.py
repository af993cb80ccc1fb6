"""Runs a model's program. A Llama layer is ten launches, or eleven in a pass of 32 tokens or more.

A buffer that tensor cores read has the model's dtype. The others, such as the residual stream and
what is added to it, are float32, since in some families they overflow float16.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch

from endstop.worker.cuda.kernels.elementwise import gate, mix, normalise
from endstop.worker.cuda.matmul import experts
from endstop.worker.cuda.matmul.linears import TritonLinears
from endstop.worker.cuda.state import TritonPass, channel_taps
from endstop.worker.model.program import (
    Attend,
    Buffer,
    DeltaNet,
    Embed,
    Experts,
    Gate,
    Head,
    Linear,
    Mix,
    Norm,
    Operation,
    PlaceImages,
    RMSNorm,
    finish_logits,
)
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.weights.embedding import look_up

_ALIGNMENT = 16  # of a buffer's rows, in elements, so that loads are vectors


class TritonProgram:
    """Packs each operation's weights as they are read, and keeps only the packed ones."""

    def __init__(
        self,
        operations: Iterable[Operation],
        layout: StateLayout,
        linears: TritonLinears,
        max_tokens: int,
    ) -> None:
        self.can_capture = True
        self._layout, self._linears = layout, linears
        self._steps: list[tuple[Callable[..., None], tuple[Buffer, ...]]] = []
        """Each function is given the pass, and then a tensor for each buffer."""
        self._narrow: set[str] = set()
        self._normed: tuple[Buffer, Norm | None] | None = None
        """The input and norm that the buffer `normed` holds, so that later matmuls can reuse it."""
        for operation in operations:
            self._add(operation)
            del operation  # so that its weights are freed before the next ones are read
        self._result = self._input(*self._head_input)

        widths: dict[str, int] = {}
        for buffer in {buffer for _, buffers in self._steps for buffer in buffers}:
            widths[buffer.name] = max(widths.get(buffer.name, 0), buffer.start + buffer.width)
        self._arrays = {
            name: torch.zeros(
                (max_tokens, width + -width % _ALIGNMENT),
                dtype=linears.dtype if name in self._narrow else torch.float32,
                device=linears.device,
            )
            for name, width in widths.items()
        }

    def run(self, state: TritonPass) -> torch.Tensor:
        self._linears.row_adapters, size = state.inputs.adapters, len(state.inputs.tokens)
        views: dict[Buffer, torch.Tensor] = {}
        for step, buffers in self._steps:
            for name, width, start in (each for each in buffers if each not in views):
                views[Buffer(name, width, start)] = self._arrays[name][:size, start : start + width]
            step(state, *(views[each] for each in buffers))
        return views[self._result]

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._finish(self._head(hidden, torch.float32))

    def _add(self, op: Operation) -> None:
        match op:
            case Head():
                self._head, self._head_input = self._linears.linear(op.projection), (op.x, op.norm)
                self._finish = partial(finish_logits, scale=op.scale, softcap=op.softcap)
            case Embed():
                self._step(partial(_embed, op), op.out)
            case PlaceImages(out, level, scale):
                self._step(partial(TritonPass.place_images, level=level, scale=scale), out)
            case Linear():
                self._linear(op)
            case RMSNorm(x, out, norm, add):
                self._kernel(partial(normalise, norm=norm, add=add), x, out)
            case Gate(x, by, glu):
                self._kernel(partial(gate, glu=glu), x, by, x)
            case Mix(x, out, scale, keep):
                self._kernel(partial(mix, scale=scale, keep=keep), x, out)
            case Attend():
                self._narrow |= {op.qkv.name, op.out.name}
                self._step(lambda state, qkv, out: state.run(op, qkv, out), op.qkv, op.out)
            case DeltaNet():
                self._delta_net(op)
            case Experts():
                self._experts(op)

    def _linear(self, op: Linear) -> None:
        x, linear = self._input(op.x, op.norm), self._linears.linear(op.projection)
        if op.glu is None:
            self._kernel(partial(linear.write, add=op.add), x, op.out)
            return
        assert not op.add
        width = op.out.width
        both = Buffer("gate_up", 2 * width)
        self._narrow |= {both.name, op.out.name}
        self._kernel(linear.write, x, both)
        self._kernel(
            partial(gate, glu=op.glu), both.part(width, width), both.part(0, width), op.out
        )

    def _delta_net(self, op: DeltaNet) -> None:
        self._narrow |= {op.qkv.name, op.out.name}
        taps = channel_taps(op.weights, self._layout.recurrent[op.layer])

        def run(state: TritonPass, qkv: torch.Tensor, ba: torch.Tensor, out: torch.Tensor) -> None:
            state.run_delta_net(op.layer, qkv, ba, out, op.weights, taps)

        self._step(run, op.qkv, op.ba, op.out)

    def _experts(self, op: Experts) -> None:
        layer = experts.read_experts(op.experts, op.logits.width, op.glu, self._linears)
        self.can_capture &= isinstance(layer, experts.GroupedExperts)
        routing = op.routing

        def run(
            state: TritonPass, x: torch.Tensor, logits: torch.Tensor, out: torch.Tensor
        ) -> None:
            chosen, weights = experts.choose(logits, state.inputs.slots[0], routing)
            experts.combine(layer(x, chosen), weights, out)

        self._step(run, self._input(op.x, op.norm), op.logits, op.out)

    def _input(self, x: Buffer, norm: Norm | None) -> Buffer:
        """Return a buffer in the model's dtype that holds `x`, normalised if there is a `norm`."""
        if norm is None and x.name != self._head_input[0].name:
            self._narrow.add(x.name)
            return x
        normed = Buffer("normed", x.width)
        if not (self._normed and self._normed[0] == x and self._normed[1] is norm):
            self._narrow.add(normed.name)
            self._kernel(partial(normalise, norm=norm) if norm else mix, x, normed)
            self._normed = (x, norm)
        return normed

    def _kernel(self, launch: Callable[..., None], *buffers: Buffer) -> None:
        self._step(lambda _, *tensors: launch(*tensors), *buffers)

    def _step(self, run: Callable[..., None], *buffers: Buffer) -> None:
        """Append a step. `run` may write only the last buffer."""
        self._steps.append((run, buffers))
        if self._normed and self._normed[0].name == buffers[-1].name:
            self._normed = None


def _embed(op: Embed, state: TritonPass, out: torch.Tensor) -> None:
    mix(look_up(op.table, state.inputs.tokens), out, op.scale)
