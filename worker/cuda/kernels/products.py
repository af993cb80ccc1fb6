"""The Triton kernels that multiply by a `Stack`: quantised layers, and experts of any kind.

A row of quantised weights is cut into steps of 16 words of 32 bits. Field `f` of word `w` is the
step's input `16 * f + w`. So the 16 inputs that a tensor core takes at once are the same field of
each word, they share a scale whatever the group's size, and no value moves between threads.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from endstop.worker.cuda.kernels.routing import NO_EXPERT

WORDS = tl.constexpr(16)
_K_BLOCK = tl.constexpr(256)  # the inputs in a block of Q4_K, Q5_K or Q6_K


@triton.jit
def decode(
    words: tl.tensor, both: tl.tensor, FIELD: tl.constexpr, KIND: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Dequantise a field of each word to float32. `both` is an entry of `Stack.scales`.

    A new kind of value is a branch here. Every tensor must come from a load or a constant, or
    Triton will decode in the load's layout and move the result through shared memory.
    """
    if KIND == "fp8":
        # With the sign, exponent and mantissa in float32's places, only the bias is left to fix.
        bits = (words << (24 - 8 * FIELD) >> 4) & -0x78100000  # 0x87F00000
        values = bits.to(tl.float32, bitcast=True) * 2.0**120
    elif KIND == "mxfp4":
        bits = (words << (28 - 4 * FIELD) >> 6) & -0x7E400000  # 0x81C00000
        values = bits.to(tl.float32, bitcast=True) * 2.0**126
    else:
        # A conversion from an integer is slower than memory. So the field stays where it is, as
        # the mantissa of a power of two in which its lowest bit is worth 1.
        low, half = FIELD * BITS % 16, FIELD * BITS // 16 * 16
        # The last term is 0 unless the scale is NaN, which the compiler can't know. So `power`
        # stays in a register, and the mask and the `or` are one instruction.
        power = ((127 + 23 - low) << 23) + (both == -1).to(tl.int32)
        bits = (words >> half) & ((15 if BITS == 4 else 255) << low) | power
        zeros = power.to(tl.float32, bitcast=True) + (both & 255).to(tl.float32)
        values = bits.to(tl.float32, bitcast=True) - zeros
    return values * (both & -256).to(tl.float32, bitcast=True)


@triton.jit
def half_at(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return (words >> 16 * INDEX).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def byte_at(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    return (words << (24 - 8 * INDEX) >> 24).to(tl.float32)


@triton.jit
def decode_gguf(
    words: tl.tensor,
    highs: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    FIELD: tl.constexpr,
    KIND: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Do as `decode` does, for GGUF's block types. A word of `scales` serves four fields."""
    low, half = FIELD * BITS % 16, FIELD * BITS // 16 * 16
    extra = 0 if highs is None else highs.dtype.primitive_bitwidth // 8
    floats = scales if block_scales is None else block_scales
    power = ((127 + 23 - low) << 23) + (floats == -1).to(tl.int32)
    bits = (words >> half) & ((15 if BITS == 4 else 255) << low) | power
    if highs is not None:
        bits |= (highs.to(tl.int32) >> FIELD * extra & (1 << extra) - 1) << BITS + low
    zero = 0 if KIND == "Q4_K" or KIND == "Q5_K" else 1 << BITS + extra - 1
    values = bits.to(tl.float32, bitcast=True) - ((1 << 23 - low) + zero)
    if block_scales is None:
        values *= half_at(floats, FIELD % 4 // 2)
    elif KIND == "Q6_K":
        values *= half_at(floats, 0) * byte_at(scales, FIELD % 4)
    else:
        values *= half_at(floats, 0) * byte_at(scales, FIELD & 2)
        values -= half_at(floats, 1) * byte_at(scales, (FIELD & 2) + 1)
    return values


@triton.jit
def read_field(
    values: tl.tensor,
    highs: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    output: tl.tensor,
    step: tl.tensor,
    outputs: tl.tensor,
    FIELD: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Return the weights in one field of a step's words, as [WORDS, outputs].

    The compiler merges the fields' loads: those of the words, and those of the scales within each
    SPAN of inputs. If fields were joined by a reshape, it would pass them through shared memory.
    """
    output, group = output[None, :], (step * STEP + FIELD * WORDS // SPAN * SPAN) // GROUP
    place = (step * outputs + output) * WORDS + tl.arange(0, WORDS)[:, None]
    words = tl.load(values + place, output < outputs)
    both = tl.load(scales + group * outputs + output, output < outputs)
    BITS: tl.constexpr = 32 * WORDS.value // STEP
    if highs is not None:
        # With 16 bytes for a thread, Triton would pass the weights through shared memory.
        highs = tl.load(highs + tl.max_contiguous(place, [8, 1]), output < outputs)
    if block_scales is not None:
        block = step * STEP // _K_BLOCK
        block_scales = tl.load(block_scales + block * outputs + output, output < outputs)
    if KIND[0] == "Q":  # as in the name of each of GGUF's block types
        weights = decode_gguf(words, highs, both, block_scales, FIELD, KIND, BITS)
    else:
        weights = decode(words, both, FIELD, KIND, BITS)
    return weights


@triton.jit
def accumulate(
    sums: tl.tuple,
    sources: tl.tuple,
    bands: tl.tuple,
    rows: tl.tensor,
    column: tl.tensor,
    inputs: tl.tensor,
    weights: tl.tensor,
) -> tl.tuple:
    """Add to each band's sums the product of its inputs at `column` and their `weights`."""
    added: tl.tuple = ()
    for band in tl.static_range(len(bands)):
        inside = (bands[band] < rows) & (column < inputs)[None, :]
        part = tl.load(sources[band] + column[None, :], inside, 0.0)
        added += (tl.dot(part, weights, sums[band], input_precision="ieee"),)
    return added


@triton.jit(do_not_specialize=["rows", "fan_out", "steps", "groups", "add"])
def multiply(
    x: tl.tensor,
    values: tl.tensor,
    highs: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    biases: tl.tensor,
    members: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    fan_out: tl.tensor,
    add: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    steps: tl.tensor,
    groups: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    BAND: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Compute a block of rows by a block of outputs, over one split of the inputs (split-K).

    `out` is [splits, rows, outputs]. With `experts`, each block has its own matrix, and
    `fan_out` rows in a run read the same row of `x`. A block's rows are then its `members`, or
    without `members`, only the row with the block's number. Each BAND of rows is one `tl.dot`.
    """
    block, split = tl.program_id(0), tl.program_id(2)
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    if experts is not None:
        expert = tl.load(experts + block).to(tl.int64)
        unused = expert == NO_EXPERT if members is None else tl.load(members + block * ROWS) >= rows
        if unused:
            return
        values += expert * outputs * (inputs if KIND == "dense" else steps * WORDS)
        if scales is not None:
            scales += expert * outputs * groups
        if highs is not None:
            highs += expert * outputs * steps * WORDS
        if block_scales is not None:
            block_scales += expert * outputs * (inputs // _K_BLOCK)
        if biases is not None:
            biases += expert * outputs

    matrix = (values, highs, scales, block_scales)
    bands: tl.tuple = ()
    sources: tl.tuple = ()
    sums: tl.tuple = ()
    for top in tl.static_range(0, ROWS, BAND):
        row = block * ROWS + top + tl.arange(0, BAND)[:, None]
        if members is not None:
            row = tl.load(members + row)
        elif experts is not None:
            row = tl.where(row == block * ROWS, block, rows)
        bands += (row,)
        sources += (x + (row if experts is None else row // fan_out).to(tl.int64) * x_stride,)
        sums += (tl.zeros([BAND, OUTPUTS], tl.float32),)

    share = (steps + tl.num_programs(2) - 1) // tl.num_programs(2)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        if KIND == "dense":
            column = step * STEP + tl.arange(0, STEP)
            place = output[None, :].to(tl.int64) * inputs + column[:, None]
            inside = (output < outputs)[None, :] & (column < inputs)[:, None]
            weights = tl.load(values + place, inside, 0.0)
            sums = accumulate(sums, sources, bands, rows, column, inputs, weights)
        else:
            for field in tl.static_range(STEP // WORDS):
                weights = read_field(*matrix, output, step, outputs, field, KIND, GROUP, SPAN, STEP)
                column = step * STEP + field * WORDS + tl.arange(0, WORDS)
                weights = weights.to(x.dtype.element_ty)
                sums = accumulate(sums, sources, bands, rows, column, inputs, weights)

    for band in tl.static_range(len(bands)):
        total, row = sums[band], bands[band]
        if biases is not None:
            total += tl.load(biases + output, (output < outputs) & (split == 0), 0.0)[None, :]
        target = out + (split * rows + row).to(tl.int64) * out_stride + output[None, :]
        inside = (row < rows) & (output < outputs)[None, :]
        total += tl.load(target, inside & (add != 0), 0.0)
        tl.store(target, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["splits", "add"])
def sum_splits(
    parts: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    outputs: tl.tensor,
    splits: tl.tensor,
    add: tl.tensor,
    SPLITS_P2: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Atomic sums would save this launch, but their order would change a reply from run to run."""
    row, output = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    split, inside = tl.arange(0, SPLITS_P2)[:, None], output < outputs
    parts += (split * tl.num_programs(0) + row) * outputs + output[None, :]
    sums = tl.sum(tl.load(parts, inside[None, :] & (split < splits), 0.0), 0)
    out += row * out_stride + output
    sums += tl.load(out, inside & (add != 0), 0.0)
    tl.store(out, sums.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["first", "last"])
def dequantise(
    values: tl.tensor,
    highs: tl.tensor,
    scales: tl.tensor,
    block_scales: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    SPAN: tl.constexpr,
    STEP: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Dequantise the matrix's rows from `first` up to `last`, into [last - first, inputs]."""
    step, row = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    matrix = (values, highs, scales, block_scales)
    for field in tl.static_range(STEP // WORDS):
        weights = read_field(*matrix, first + row, step, outputs, field, KIND, GROUP, SPAN, STEP)
        column = step * STEP + field * WORDS + tl.arange(0, WORDS)[:, None]
        inside = (first + row < last)[None, :] & (column < inputs)
        tl.store(out + row[None, :] * inputs + column, weights.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["fan_out"])
def reorder(
    x: tl.tensor,
    orders: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    fan_out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Permute one row of inputs into its matrix's act-order."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < inputs
    if chosen is not None:
        expert = tl.load(chosen + row)
        orders += tl.where(expert == NO_EXPERT, 0, expert) * inputs
    source = x + row // fan_out * x_stride + tl.load(orders + column, inside, 0)
    tl.store(out + row * inputs + column, tl.load(source, inside), inside)
