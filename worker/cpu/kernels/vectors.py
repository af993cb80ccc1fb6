"""A SIMD vector of float32 for Numba, which vectorises only some loops by itself."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.config import CPU_FEATURES
from numba.extending import lower_builtin, models, register_model, type_callable

from endstop.worker.cpu.kernels.jit import simple_primitive

_FEATURES = set((get_host_cpu_features() if CPU_FEATURES is None else CPU_FEATURES).split(","))
HAS_AVX2 = {"+avx2", "+fma", "+f16c"} <= _FEATURES
LANES = 16 if "+avx512bw" in _FEATURES else 8
HAS_VNNI = LANES == 16 and "+avx512vnni" in _FEATURES
HAS_BFLOAT16_DOT = LANES == 16 and "+avx512bf16" in _FEATURES

FP8_FACTOR = 256.0

Vector = Any  # exists only in compiled code
VECTOR = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)


class _Bfloat16(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16S = ir.VectorType(_Bfloat16(), 2 * LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR)


register_model(_VectorType)(_VectorModel)
_vector = _VectorType("vector")


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: _vector if a == b == _vector else None)
    lower_builtin(operation, _vector, _vector)(
        lambda context, builder, signature, args: getattr(builder, instruction)(*args)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _call(builder: Any, name: str, result: Any, *args: Any, fastmath: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
    return builder.call(function, args, fastmath=fastmath)


def _constant(value: float) -> Any:
    return VECTOR([value] * LANES)


def emit_load(builder: Any, pointer: Any, element: Any = VECTOR.element) -> Any:
    vector = ir.VectorType(element, LANES)
    return builder.load(builder.bitcast(pointer, vector.as_pointer()), align=2)


def emit_load_fp8(builder: Any, pointer: Any) -> Any:
    """Moving an FP8's fields into a float16 gives exactly its value divided by `FP8_FACTOR`."""
    shorts = ir.VectorType(ir.IntType(16), LANES)
    bits = builder.sext(emit_load(builder, pointer, ir.IntType(8)), shorts)
    bits = builder.and_(builder.shl(bits, shorts([7] * LANES)), shorts([~0x4000] * LANES))
    return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), VECTOR)


def _emit_float16_bits(builder: Any, value: Any) -> Any:
    return builder.bitcast(builder.fptrunc(value, ir.HalfType()), ir.IntType(16))


def _emit_fp8_bits(builder: Any, value: Any) -> Any:
    """Round to the nearest FP8, with ties to even, and saturate."""
    word, single = ir.IntType(32), value.type
    bits = builder.bitcast(value, word)
    size = builder.bitcast(builder.and_(bits, word(2**31 - 1)), single)
    size = builder.select(builder.fcmp_ordered("<", size, single(448)), size, single(448))
    # Floats near 2^14 are 2^-9 apart, as FP8's subnormals are, so the sum does the rounding.
    subnormal = builder.bitcast(builder.fadd(size, single(2**14)), word)
    normal = builder.bitcast(size, word)
    odd = builder.and_(builder.lshr(normal, word(20)), word(1))
    normal = builder.lshr(builder.add(builder.add(normal, odd), word(2**19 - 1)), word(20))
    normal = builder.sub(normal, word(120 << 3))  # The exponents' biases are 127 and 7.
    code = builder.select(builder.fcmp_ordered("<", size, single(2**-6)), subnormal, normal)
    sign = builder.and_(builder.lshr(bits, word(24)), word(128))
    return builder.trunc(builder.or_(code, sign), ir.IntType(8))


def emit_store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def emit_splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(VECTOR(ir.Undefined), value, WORDS.element(0))
    return builder.shuffle_vector(first, first, WORDS([0] * LANES))


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return _call(builder, "fmuladd", VECTOR, a, b, c)


def emit_bfloat16_dot(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Each lane of `a` and `b` is two bfloat16. Add both products to a float32 sum."""
    if not HAS_BFLOAT16_DOT:  # This path never runs on such a CPU, but it must still compile.
        return sums
    pairs = (builder.bitcast(each, _BFLOAT16S) for each in (a, b))
    return _x86(builder, "avx512bf16.dpbf16ps.512", VECTOR, sums, *pairs)


def _emit_store_integers(bits: int) -> Callable[..., None]:
    def emit(builder: Any, pointer: Any, vector: Any) -> None:
        narrow = ir.VectorType(ir.IntType(bits), LANES)
        integers = builder.trunc(builder.fptosi(vector, WORDS), narrow)
        builder.store(integers, builder.bitcast(pointer, narrow.as_pointer()), align=1)

    return emit


def _x86(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.{name}")
    return builder.call(function, args)


def _emit_pairs(builder: Any, name: str, a: Any, b: Any, result: Any, signed: bool) -> Any:
    """Multiply integers, and add each pair of products into a lane of twice the width."""
    if HAS_AVX2:
        return _x86(builder, name, result, a, b)
    wide = ir.VectorType(result.element, a.type.count)
    products = builder.mul(
        (builder.sext if signed else builder.zext)(a, wide), builder.sext(b, wide)
    )
    picks = (
        ir.VectorType(WORDS.element, result.count)(list(range(i, wide.count, 2))) for i in (0, 1)
    )
    return builder.add(*(builder.shuffle_vector(products, products, each) for each in picks))


def _emit_running_sum(builder: Any, sums: Any, more: Any) -> Any:
    """LLVM would regroup a chain of integer sums into a tree, which spills registers."""
    total = builder.add(sums, more)
    if not HAS_AVX2:
        return total
    return builder.asm(ir.FunctionType(total.type, [total.type]), "", "=v,0", [total], False)


def emit_pair_products(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Multiply two vectors of 16-bit integers, and add each pair of products to a 32-bit sum."""
    if HAS_VNNI:
        words = (builder.bitcast(each, WORDS) for each in (a, b))
        return _x86(builder, "avx512.vpdpwssd.512", WORDS, sums, *words)
    name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
    return _emit_running_sum(builder, sums, _emit_pairs(builder, name, a, b, WORDS, signed=True))


def emit_byte_products(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Multiply unsigned bytes by signed ones, and add each pair of products to a 16-bit sum.

    With VNNI, each four products are added to a 32-bit sum.
    """
    if HAS_VNNI:
        words = (builder.bitcast(each, WORDS) for each in (a, b))
        return _x86(builder, "avx512.vpdpbusd.512", WORDS, sums, *words)
    a, b = (builder.bitcast(each, ir.VectorType(ir.IntType(8), 4 * LANES)) for each in (a, b))
    name = "avx512.pmaddubs.w.512" if LANES == 16 else "avx2.pmadd.ub.sw"
    return _emit_running_sum(
        builder, sums, _emit_pairs(builder, name, a, b, sums.type, signed=False)
    )


def emit_look_up(builder: Any, table: list[int], vector: Any) -> Any:
    """Replace each byte, which is below 16, by that entry of the table."""
    kind = ir.VectorType(ir.IntType(8), 4 * LANES)
    codes, entries = builder.bitcast(vector, kind), kind(table * (LANES // 4))
    if HAS_AVX2:
        name = "avx512.pshuf.b.512" if LANES == 16 else "avx2.pshuf.b"
        return builder.bitcast(_x86(builder, name, kind, entries, codes), vector.type)
    for lane in map(WORDS.element, range(kind.count)):
        entry = builder.extract_element(entries, builder.extract_element(codes, lane))
        codes = builder.insert_element(codes, entry, lane)
    return builder.bitcast(codes, vector.type)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_exp(builder: Any, x: Any) -> Any:
    # The result is good to about seven digits. Results below 2^-60 are flushed to 0, which doesn't
    # affect softmax or SiLU, and avoids slow subnormal numbers in their products.
    power = builder.fmul(x, _constant(math.log2(math.e)))
    vanishes = builder.fcmp_ordered("<", power, _constant(-60))
    power = builder.select(builder.fcmp_ordered(">", power, _constant(60)), _constant(60), power)
    whole = _call(builder, "rint", VECTOR, power)
    fraction = builder.fsub(power, whole)
    series, *terms = (_constant(math.log(2) ** k / math.factorial(k)) for k in range(6, -1, -1))
    for term in terms:
        series = emit_multiply_add(builder, series, fraction, term)
    # Adding 2^23 leaves the biased exponent in the low bits.
    biased = builder.bitcast(builder.fadd(whole, _constant(2**23 + 127)), WORDS)
    scale = builder.bitcast(builder.shl(biased, WORDS([23] * LANES)), VECTOR)
    return builder.select(vanishes, _constant(0), builder.fmul(series, scale))


def _emit_sum(builder: Any, vector: Any) -> Any:
    zero = VECTOR.element(0)
    return _call(builder, "vector.reduce.fadd", VECTOR.element, zero, vector, fastmath=("reassoc",))


def _emit_largest(builder: Any, vector: Any) -> Any:
    """No lane may be NaN, since handling one is slow. `maximum(x, finite)` removes NaNs."""
    return _call(builder, "vector.reduce.fmax", VECTOR.element, vector, fastmath=("nnan", "nsz"))


_floats = types.CPointer(types.float32)
load = simple_primitive(emit_load, _vector, _floats)
store = simple_primitive(emit_store, types.none, _floats, _vector)
store_bytes = simple_primitive(_emit_store_integers(8), types.none, _floats, _vector)
store_shorts = simple_primitive(_emit_store_integers(16), types.none, _floats, _vector)
rounded = simple_primitive(lambda builder, x: _call(builder, "rint", VECTOR, x), _vector, _vector)
float16_bits = simple_primitive(_emit_float16_bits, types.uint16, types.float32)
fp8_bits = simple_primitive(_emit_fp8_bits, types.uint8, types.float32)
splat = simple_primitive(emit_splat, _vector, types.float32)
maximum = simple_primitive(_emit_maximum, _vector, _vector, _vector)
exp = simple_primitive(_emit_exp, _vector, _vector)
lane_sum = simple_primitive(_emit_sum, types.float32, _vector)
lane_max = simple_primitive(_emit_largest, types.float32, _vector)
