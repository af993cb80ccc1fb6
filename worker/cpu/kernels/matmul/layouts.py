"""How each kind of quantised weight lies in a panel, and how the inner loop reads it back.

A panel is a list of groups of inputs. A group is a header with its scales, and then its spans. A
span is some rows of COLUMNS words, in which each output has one word. The loop takes a span in
steps, each of which multiplies one word of staged inputs by a vector for each half of the outputs.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir

from endstop.worker.cpu.kernels.tile import COLUMNS
from endstop.worker.cpu.kernels.vectors import (
    HAS_VNNI,
    LANES,
    VECTOR,
    WORDS,
    emit_byte_products,
    emit_load,
    emit_load_fp8,
    emit_look_up,
    emit_multiply_add,
    emit_pair_products,
)
from endstop.worker.weights.blocks import BLOCK_TYPES, BlockType
from endstop.worker.weights.matrix import GROUP_STEP, MXFP4_VALUES
from endstop.worker.weights.rounding import SHORT_SCALE_BIAS

MXFP4_ZERO = 12
"""Twice an MXFP4 value is a whole number from -12 to 12. The kernel reads it with 12 added."""
INT12_ZERO = 2048
INT12_GROUP = 256
COARSE_GROUP = 32
"""Without VNNI a group is summed in 16 bits, as two halves that stay within 16 * 15 * 127."""
SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)

Halves = list[Any]
"""A vector for each half of a panel's outputs."""
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_HALVES = (0, LANES)


class Product(NamedTuple):
    """One kind of multiplication."""

    inputs: int
    """How many staged inputs a word holds."""
    accumulate: Callable[[Any, Any, Any, Any], Any]
    """(builder, weights, inputs, sums) gives the new sums."""
    operand: ir.VectorType
    sums: ir.VectorType


FLOATS = Product(1, emit_multiply_add, VECTOR, VECTOR)
PAIRS = Product(2, emit_pair_products, SHORTS, WORDS)
QUADS = Product(4, emit_byte_products, SHORTS, WORDS if HAS_VNNI else SHORTS)


class Header(NamedTuple):
    """A group adds `scale * sum(value * input)`, and `offset * sum(inputs)` for each offset.

    If there are several offsets, each is for an equal part of the group's inputs.
    """

    words: int
    offsets: int
    read: Callable[[Any, Any], Iterator[Halves]]
    """(builder, header) yields the scales, and then each offset."""


class Layout(NamedTuple):
    product: Product
    header: Header
    bits: int
    """The bits that a weight takes in a span."""
    span: int
    """The inputs in a span. A row of a matrix is padded to whole spans."""
    unpack: Callable[[Any, Any, Any, Any], Iterator[Halves]]
    """(builder, span, header, the span's number in its group) yields each step's weights."""
    largest: int = 0
    """No unpacked integer is further from zero than this."""
    group: int = 0
    """The inputs in a group, or 0 if each matrix has its own number."""

    @property
    def span_words(self) -> int:
        return self.span * self.bits * COLUMNS // 32


def constant(kind: ir.VectorType, value: float) -> Any:
    return kind([value] * kind.count)


def _row(builder: Any, start: Any, row: int, kind: ir.VectorType) -> Halves:
    places = (builder.gep(start, [_I64(row * COLUMNS + lane)]) for lane in _HALVES)
    return [builder.bitcast(emit_load(builder, place, _I32), kind) for place in places]


def _narrow_row(builder: Any, start: Any, row: Any, element: Any) -> Halves:
    """Load one of several rows in which an output has less than a word."""
    first = builder.gep(
        builder.bitcast(start, element.as_pointer()), [builder.mul(row, _I64(COLUMNS))]
    )
    return [emit_load(builder, builder.gep(first, [_I64(lane)]), element) for lane in _HALVES]


def _float16s(builder: Any, start: Any, row: int) -> Halves:
    return [builder.fpext(h, VECTOR) for h in _narrow_row(builder, start, _I64(row), ir.HalfType())]


def _bit_field(builder: Any, span: Any, start: int, bits: int) -> Halves:
    """Read bits from the stream that each 16-bit lane forms through a span's rows."""
    row, shift = divmod(start, 16)
    fields = [builder.lshr(h, constant(SHORTS, shift)) for h in _row(builder, span, row, SHORTS)]
    if shift + bits > 16:
        rest = _row(builder, span, row + 1, SHORTS)
        rest = [builder.shl(half, constant(SHORTS, 16 - shift)) for half in rest]
        fields = list(map(builder.or_, fields, rest))
    return [builder.and_(half, constant(SHORTS, 2**bits - 1)) for half in fields]


def _integers(bits: int, header: Header, group: int = 0) -> Layout:
    """A word's low lane has the stream of the even inputs, and its high lane that of the odd."""
    span = 2 * GROUP_STEP if bits % 2 or group == 2 * GROUP_STEP else GROUP_STEP

    def unpack(builder: Any, start: Any, *_: Any) -> Iterator[Halves]:
        return (_bit_field(builder, start, step * bits, bits) for step in range(span // 2))

    return Layout(PAIRS, header, bits, span, unpack, 2**bits - 1, group)


def _unpack_nibble_quads(builder: Any, span: Any, *_: Any) -> Iterator[Halves]:
    """Each byte of a word has a stream of its own."""
    for step in range(COARSE_GROUP // 4):
        shift = constant(SHORTS, step % 2 * 4)
        shifted = (builder.lshr(half, shift) for half in _row(builder, span, step // 2, SHORTS))
        yield [builder.and_(half, constant(SHORTS, 0x0F0F)) for half in shifted]


def _unpack_mxfp4(builder: Any, span: Any, *_: Any) -> Iterator[Halves]:
    """One look-up translates two steps' codes, which are a byte apart."""
    table = [round(2 * value) + MXFP4_ZERO for value in MXFP4_VALUES]
    for step in range(GROUP_STEP // 2):
        halves = []
        for half in _row(builder, span, step // 4, SHORTS):
            codes = builder.lshr(half, constant(SHORTS, step % 2 * 4))
            levels = emit_look_up(builder, table, builder.and_(codes, constant(SHORTS, 0x0F0F)))
            levels = builder.lshr(levels, constant(SHORTS, step // 2 % 2 * 8))
            halves.append(builder.and_(levels, constant(SHORTS, 0x00FF)))
        yield halves


def _unpack_fp8(builder: Any, span: Any, *_: Any) -> Iterator[Halves]:
    """Each input has a row of bytes."""
    for step in range(GROUP_STEP):
        places = (builder.gep(span, [_I64((step * COLUMNS + lane) // 4)]) for lane in _HALVES)
        yield [emit_load_fp8(builder, place) for place in places]


def _with_offsets(builder: Any, scales: Halves, zeros: Halves) -> Iterator[Halves]:
    yield scales
    yield [builder.fneg(builder.fmul(*each)) for each in zip(scales, zeros, strict=True)]


def _read_float_with_zero(builder: Any, header: Any) -> Iterator[Halves]:
    """A float32 whose low byte is the zero point, which costs a 16-bit scale nothing."""
    words = _row(builder, header, 0, WORDS)
    scales = [builder.bitcast(builder.and_(h, constant(WORDS, ~255)), VECTOR) for h in words]
    zeros = [builder.sitofp(builder.and_(h, constant(WORDS, 255)), VECTOR) for h in words]
    return _with_offsets(builder, scales, zeros)


def _read_short_with_zero(builder: Any, header: Any) -> Iterator[Halves]:
    """A word has an output from each half, each as 12 bits of scale above 4 of zero point."""
    both, scales, zeros = emit_load(builder, header, _I32), [], []
    for words in (both, builder.lshr(both, constant(WORDS, 16))):
        scale = builder.shl(builder.and_(words, constant(WORDS, 0xFFF0)), constant(WORDS, 13))
        scale = builder.add(scale, constant(WORDS, SHORT_SCALE_BIAS << 23))
        scales.append(builder.bitcast(scale, VECTOR))
        zeros.append(builder.sitofp(builder.and_(words, constant(WORDS, 15)), VECTOR))
    return _with_offsets(builder, scales, zeros)


def _floats(offsets: int) -> Header:
    def read(builder: Any, header: Any) -> Iterator[Halves]:
        return (_row(builder, header, row, VECTOR) for row in range(1 + offsets))

    return Header((1 + offsets) * COLUMNS, offsets, read)


def _read_int12_scales(builder: Any, header: Any) -> Iterator[Halves]:
    zeros = [constant(VECTOR, INT12_ZERO)] * 2
    return _with_offsets(builder, _row(builder, header, 0, VECTOR), zeros)


def _plain_blocks(kind: BlockType) -> Layout:
    def read(builder: Any, header: Any) -> Iterator[Halves]:
        zeros = [constant(VECTOR, kind.zero)] * 2
        return _with_offsets(builder, _float16s(builder, header, 0), zeros)

    return _integers(kind.bits, Header(COLUMNS // 2, 1, read), kind.block)


def _super_blocks(kind: BlockType) -> Layout:
    """A K-quant's block is one group here, whose values are multiplied by their own sub-scales.

    The header has two rows of float16, the scales and the mins' scales. Then it has a row of bytes
    for each span's sub-scales, and one for each span's mins. Q6_K has a zero point and no mins,
    so its one offset is 0.
    """
    spans = kind.block // kind.group
    pairs = ir.VectorType(_I32, 2 * LANES)([lane // 2 for lane in range(2 * LANES)])

    def bytes_of(builder: Any, header: Any, row: Any) -> Halves:
        return _narrow_row(builder, builder.gep(header, [_I64(COLUMNS)]), row, _I8)

    def read(builder: Any, header: Any) -> Iterator[Halves]:
        yield _float16s(builder, header, 0)
        if kind.zero:
            yield [constant(VECTOR, 0)] * 2
            return
        factors = [builder.fneg(half) for half in _float16s(builder, header, 1)]
        for span in range(spans):
            mins = [
                builder.sitofp(h, VECTOR) for h in bytes_of(builder, header, _I64(spans + span))
            ]
            yield list(map(builder.fmul, mins, factors))

    def unpack(builder: Any, span: Any, header: Any, number: Any) -> Iterator[Halves]:
        sub_scales = [
            builder.sext(builder.shuffle_vector(half, half, pairs), SHORTS)
            for half in bytes_of(builder, header, number)
        ]
        for step in range(kind.group // 2):
            values = _bit_field(builder, span, step * kind.bits, kind.bits)
            levels = (builder.sub(half, constant(SHORTS, kind.zero)) for half in values)
            yield list(map(builder.mul, levels, sub_scales))

    header = Header(5 * COLUMNS, 1 if kind.zero else spans, read)
    largest = kind.zero * 128 or (2**kind.bits - 1) * 63
    return Layout(PAIRS, header, kind.bits, kind.group, unpack, largest, kind.block)


_WITH_ZERO = Header(COLUMNS, 1, _read_float_with_zero)
LAYOUTS = {
    "int4": _integers(4, _WITH_ZERO),
    "int8": _integers(8, _WITH_ZERO),
    "mxfp4": Layout(PAIRS, _WITH_ZERO, 4, GROUP_STEP, _unpack_mxfp4, 2 * MXFP4_ZERO),
    "fp8": Layout(FLOATS, _floats(0), 8, GROUP_STEP, _unpack_fp8),
    "int12": _integers(12, Header(COLUMNS, 1, _read_int12_scales), INT12_GROUP),
    "coarse int4": Layout(
        QUADS,
        Header(COLUMNS // 2, 1, _read_short_with_zero),
        *(4, COARSE_GROUP, _unpack_nibble_quads, 15, COARSE_GROUP),
    ),
    **{
        name: _plain_blocks(kind) if kind.block == kind.group else _super_blocks(kind)
        for name, kind in BLOCK_TYPES.items()
    },
}
"""A matrix's `storage` is its layout's place in this table."""


def unpacked(layout: Layout) -> Layout:
    """The layout of the same weights once they are unpacked, with each step's vectors in a row."""
    return _whole_words(layout.product, layout.header.offsets)


@cache
def _whole_words(product: Product, offsets: int) -> Layout:
    span = COARSE_GROUP if product is QUADS else GROUP_STEP

    def unpack(builder: Any, start: Any, *_: Any) -> Iterator[Halves]:
        return (_row(builder, start, row, product.operand) for row in range(span // product.inputs))

    group = span if product is QUADS else 0
    return Layout(product, _floats(offsets), 32 // product.inputs, span, unpack, group=group)
