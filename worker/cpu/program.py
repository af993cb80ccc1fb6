"""Packs a program's weights, and writes its operations as records for the interpreter."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import Any, assert_never

import numpy as np
import torch

from endstop.worker.cpu.head import PackedHead
from endstop.worker.cpu.kernels.attention import attend_record
from endstop.worker.cpu.kernels.delta_net import scratch_floats
from endstop.worker.cpu.kernels.interpreter import BatchArrays, Executable, Operations, run
from endstop.worker.cpu.kernels.jit import Records, aligned_zeros, record
from endstop.worker.cpu.kernels.matmul.matrix import padded
from endstop.worker.cpu.kernels.tile import COLUMNS
from endstop.worker.cpu.modules import CpuState, KernelLinears, spans_of
from endstop.worker.cpu.packing import PackedProjection
from endstop.worker.model import program as ops
from endstop.worker.model.batch import Batch, Indices
from endstop.worker.model.images import place_images
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.weights.embedding import look_up
from endstop.worker.weights.matrix import Projection

_Fields = dict[str, Any]
"""A record's fields. A `Buffer` stands for its column, until every buffer's width is known.

`matrices` is an index among the packed projections, until each one's number of records is known.
"""


class PackedProgram:
    def __init__(
        self,
        operations: Iterable[ops.Operation],
        layout: StateLayout,
        kernels: KernelLinears,
        kv_dtype: torch.dtype,
    ) -> None:
        self.kernels = kernels
        self.embeds: list[ops.Embed] = []
        self._layout, self._kv_dtype = layout, kv_dtype
        self._steps: list[tuple[str, _Fields] | ops.PlaceImages] = []
        self._widths: defaultdict[str, int] = defaultdict(int)
        self._packed: list[PackedProjection] = []
        self._constants: list[torch.Tensor] = []
        self._constant_count = 0
        self._angles: dict[ops.Rope, ops.Buffer] = {}
        self._pairs = (0, 0, 0)  # the most experts for a token, and the widths of their rows
        for operation in operations:
            self._add(operation)
            for buffer in vars(operation).values():
                if isinstance(buffer, ops.Buffer):
                    self._use(buffer)
        self.link()

    def view(self, buffer: ops.Buffer, rows: int) -> torch.Tensor:
        start = self._column(buffer)
        return torch.from_numpy(self.executable.arena[:rows, start : start + buffer.width])

    def _column(self, buffer: ops.Buffer) -> int:
        return self._starts[buffer.name] + buffer.start

    def _add(self, op: ops.Operation) -> None:
        match op:
            case ops.Head():
                final = (op.norm.gains.numpy(), op.norm.epsilon)
                self.head = PackedHead(op.projection, final, self.kernels)
                self.head_input, self.vocabulary = op.x, op.projection.matrix.shape[0]
                self.logit_rule = (op.scale, op.softcap)
            case ops.Embed():
                self.embeds.append(op)
            case ops.PlaceImages():
                self._steps.append(op)
            case ops.Linear():
                fields: _Fields = {"matrices": self._pack(op.projection, op.glu)}
                fields |= {"x": op.x, "out": op.out, "add": op.add, **self._norm(op.norm)}
                self._step("reduce", **fields)
                self._step("linear", **fields)
            case ops.RMSNorm():
                norm = self._norm(op.norm)
                self._step("rms_norm", x=op.x, out=op.out, width=op.x.width, add=op.add, **norm)
            case ops.Gate():
                glu = {"gated": True, **op.glu._asdict()} if op.glu else {}
                one = op.by.width == 1
                self._step("gate", x=op.by, out=op.x, width=op.x.width, broadcast=one, **glu)
            case ops.Mix():
                self._step(
                    "mix", x=op.x, out=op.out, width=op.x.width, scale=op.scale, keep=op.keep
                )
            case ops.Attend():
                self._attend(op)
            case ops.DeltaNet():
                self._delta_net(op)
            case ops.Experts():
                self._experts(op)
            case _:
                assert_never(op)

    def _attend(self, op: ops.Attend) -> None:
        fields: _Fields = {"growth": op.query_growth[0], "growth_period": op.query_growth[1]}
        if op.rope:
            fields |= {"angles": self._angles_of(op.rope), "pairs": len(op.rope.frequencies)}
        if op.qk_norm:
            gains, epsilon = op.qk_norm
            fields |= {"has_norm": True, "gains": self._constant(gains), "epsilon": epsilon}
        if op.sinks is not None:
            fields |= {"has_sinks": True, "sinks": self._constant(op.sinks)}
        names = ("layer", "writes", "heads", "scale", "softcap", "bidirectional")
        fields |= {name: getattr(op, name) for name in names}
        for kind in ("rope", "attend"):
            self._step(kind, x=op.qkv, out=op.out, **fields)

    def _angles_of(self, rope: ops.Rope) -> ops.Buffer:
        if rope not in self._angles:
            pairs, frequencies = len(rope.frequencies), self._constant(rope.frequencies)
            self._use(out := ops.Buffer(f"angles {len(self._angles)}", 2 * pairs))
            fields: _Fields = {"frequencies": frequencies, "pairs": pairs, "scaling": rope.scaling}
            if rope.axes is not None:
                fields |= {"has_axes": True, "axes": self._constant(rope.axes)}
            self._step("angles", out=out, **fields)
            self._angles[rope] = out
        return self._angles[rope]

    def _delta_net(self, op: ops.DeltaNet) -> None:
        recurrent = self._layout.recurrent
        shape = recurrent[op.layer]
        self.kernels.need_scratch(scratch_floats(shape))
        self._step(
            "delta_net",
            x=op.qkv,
            ba=op.ba,
            out=op.out,
            **shape._asdict(),
            log_width=shape.log_width,
            slot=sum(each.slot_floats for layer, each in recurrent.items() if layer < op.layer),
            head_floats=shape.slot_floats // shape.value_heads,
            **{name: self._constant(tensor) for name, tensor in op.weights._asdict().items()},
        )

    def _experts(self, op: ops.Experts) -> None:
        routing, first = op.routing._asdict(), len(self._packed)
        for gate_up, down in op.experts:
            self._pack(gate_up, op.glu)
            self._pack(down)
            needs = (op.routing.top_k, op.x.width, down.matrix.shape[1])
            self._pairs = tuple(map(max, self._pairs, needs))  # type: ignore[assignment]
        scales, bias = op.routing.scales, op.routing.bias
        routing["scales"] = self._constant(scales)
        routing["bias"] = self._constant(torch.zeros_like(scales) if bias is None else bias)
        buffers = {"x": op.x, "logits": op.logits, "out": op.out, "width": op.x.width}
        fields = buffers | routing | self._norm(op.norm)
        self._step("experts", count=len(scales), matrices=first, **fields)

    def _step(self, kind: str, **fields: Any) -> None:
        self._steps.append((kind, fields))

    def _use(self, buffer: ops.Buffer) -> None:
        self._widths[buffer.name] = max(self._widths[buffer.name], buffer.start + buffer.width)

    def _pack(self, projection: Projection, glu: ops.Glu | None = None) -> int:
        self._packed.append(self.kernels.pack(projection, glu))
        return len(self._packed) - 1

    def _constant(self, tensor: torch.Tensor) -> int:
        self._constants.append(tensor.float().flatten())
        self._constant_count += tensor.numel()
        return self._constant_count - tensor.numel()

    def _norm(self, norm: ops.Norm | None) -> _Fields:
        if not norm:
            return {}
        gains, epsilon = norm
        return {"gains": self._constant(gains), "gain_count": len(gains), "epsilon": epsilon}

    def link(self) -> None:
        """Write `executable`, which must be done again whenever the adapters have changed."""
        self._starts, stride = dict[str, int](), 0
        for name, width in self._widths.items():
            # A buffer starts on a cache line, and has room for a `Linear`'s last panel to overrun.
            self._starts[name], stride = stride, stride + -(-width // 32) * 32 + 32
        stride += 16  # An odd number of cache lines spreads the rows over the cache's sets.

        records: defaultdict[str, list[Records]] = defaultdict(list)
        steps, firsts = [], [0, *accumulate(len(each.records) for each in self._packed)]
        self.placements: list[tuple[int, ops.PlaceImages]] = []
        """Torch does each of these after that many steps, so a pass of text is still one call."""
        for step in self._steps:
            if isinstance(step, ops.PlaceImages):
                self.placements.append((len(steps), step))
                continue
            kind, given = step
            fields = {
                k: self._column(v) if isinstance(v, ops.Buffer) else v for k, v in given.items()
            }
            if (index := fields.get("matrices")) is not None:
                if kind == "reduce" and not self._packed[index].rank:
                    continue
                fields["matrices"] = firsts[index]
                if kind != "experts":
                    fields["matrix_count"] = len(self._packed[index].records)
            steps.append((Operations._fields.index(kind), len(records[kind])))
            if kind in ("attend", "delta_net"):
                self.mixing_steps = len(steps)
            records[kind].append(
                attend_record(self._layout, self._kv_dtype.itemsize, **fields)
                if kind in ("rope", "attend")
                else record(getattr(Operations(), kind).dtype, **fields)
            )
        tokens, (top_k, outer, inner) = self.kernels.max_tokens, self._pairs
        self.executable = Executable(
            np.array(steps, np.int64),
            Operations(**{kind: _joined(each) for kind, each in records.items()}),
            _joined([packed.records for packed in self._packed]),
            torch.cat([*self._constants, torch.zeros(COLUMNS)]).numpy(),  # Loads are whole vectors.
            aligned_zeros((tokens + 1, stride), np.float32),
            (
                aligned_zeros((tokens * top_k, padded(outer)), np.float32),
                aligned_zeros((tokens * top_k, padded(inner)), np.float32),
            ),
        )


def _joined(records: list[Records]) -> Records:
    """Concatenate and keep the exact dtype, by which Numba looks up a compiled kernel."""
    return np.concatenate(records, dtype=records[0].dtype)


class ProgramModel:
    def __init__(self, program: PackedProgram, state: CpuState) -> None:
        self.state = state
        self._program = program

    def forward(self, batch: Batch) -> torch.Tensor:
        program = self._program
        arena, tokens = program.executable.arena, batch.fill_pending(torch.from_numpy(batch.tokens))
        for embed in program.embeds:
            out = program.view(embed.out, len(tokens))
            torch.mul(look_up(embed.table, tokens).float(), embed.scale, out=out)
        positions, last_seen, bounds, tables, orders = spans_of(batch)
        rope_positions = np.ascontiguousarray(batch.rope_axes.T)
        by_token = (positions, last_seen, rope_positions, batch.slots)
        arrays = BatchArrays(*by_token, bounds, tables, orders, batch.recurrences)
        steps, count, done = program.executable.steps, len(batch.outputs), 0
        if batch.images:
            assert program.placements, "this model was read without images"
            for stop, op in program.placements:
                self._run(steps[done:stop], batch, arrays)
                place_images(batch.images, program.view(op.out, len(tokens)), op.level, op.scale)
                done = stop
        if count == len(tokens):
            self._run(steps[done:], batch, arrays)
        else:
            # After the last step that mixes tokens, only those that need logits go on.
            self._run(steps[done : program.mixing_steps], batch, arrays)
            arena[:count] = arena[batch.outputs]
            rest = batch._replace(bounds=np.searchsorted(batch.outputs, batch.bounds))
            if count:
                outputs = arrays._replace(positions=positions[batch.outputs])
                self._run(steps[max(done, program.mixing_steps) :], rest, outputs)

        hidden = np.ascontiguousarray(program.view(program.head_input, count).numpy())
        logits = torch.from_numpy(program.head.logits(hidden, batch.masks))
        return ops.finish_logits(logits, *program.logit_rule)[:, : program.vocabulary]

    def _run(self, steps: Indices, batch: Batch, arrays: BatchArrays) -> None:
        kernels, state = self._program.kernels, self.state
        kernels.begin(batch)
        executable = self._program.executable._replace(steps=steps)
        run(executable, arrays, state.pages, state.slots, kernels.lora, kernels.work)
