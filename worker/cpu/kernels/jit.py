"""How the kernels are compiled and cached, and the pointers that they use."""

import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature as signature_of
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

F = TypeVar("F", bound=Callable[..., Any])
Floats = NDArray[np.float32]
Records = NDArray[np.void]
Record = Any
Pointer = Any  # exists only in compiled code; indexing one has no bounds check or wraparound

# Numba notices a change to a cached function's own file, but not to the code that it calls.
_SOURCE = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
).hexdigest()[:12]
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    # Sums may be reordered so that they vectorise, but a NaN must still reach the logits.
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
}


def kernel(parallel: bool = False) -> Callable[[F], F]:
    """Compile a function that Python calls. The machine code is kept on disk."""

    def compile_(function: F) -> F:
        function.__qualname__ += f"_{_SOURCE}"
        return cast(F, numba.njit(cache=True, parallel=parallel, **_OPTIONS)(function))

    return compile_


def routine(function: F) -> F:
    """Compile a function that only kernels call, without allocation or reference counting."""
    return cast(F, numba.njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function))


def compile_apart(function: Callable[..., None], *arguments: Any) -> Any:
    """Compile a function that kernels `call` by its `address`. The caller must keep the result.

    Numba optimises a routine again inside each of its callers, which is slow for a large one.
    """
    function.__qualname__ += f"_{_SOURCE}"
    options = _OPTIONS | {"no_cfunc_wrapper": False, "_nrt": False}
    return numba.cfunc(types.void(*arguments), cache=True, **options)(function)


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a Numba intrinsic, which emits LLVM IR."""
    return cast(Callable[..., Any], intrinsic(definition))


def simple_primitive(emit: Callable[..., Any], result: Any, *arguments: Any) -> Callable[..., Any]:
    """Define an intrinsic with one or two arguments of fixed types, from `emit(builder, *args)`."""
    typed = result(*arguments), lambda context, builder, signature, args: emit(builder, *args)
    return primitive((lambda _, a: typed) if len(arguments) == 1 else (lambda _, a, b: typed))


def record_type(integers: str, floats: str = "") -> "np.dtype[np.void]":
    """Make a struct type that kernels can read, from the names of its fields."""
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype(fields, align=True)


def record(kind: "np.dtype[np.void]", **fields: float) -> Records:
    """Make an array of one record. The fields that aren't given are 0."""
    records = np.zeros(1, kind)
    for name, value in fields.items():
        records[name] = value
    return records


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Allocate on a cache line. NumPy asks for huge pages, and touches none until they're used."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


@primitive
def at(_: Any, base: Any, offset: Any) -> Any:
    """Point `offset` elements past the start of an array, or past another pointer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = args[0]
        if isinstance(base, types.Array):
            start = context.make_array(base)(context, builder, start).data
        return builder.gep(start, [args[1]])

    return types.CPointer(base.dtype)(base, types.int64), emit


@primitive
def from_column(_: Any, rows: Any, column: Any) -> Any:
    """View an array from a column on. The shape is kept, so each row overruns into the next."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = context.make_array(rows)(context, builder, args[0])
        view.data = builder.gep(view.data, [args[1]])
        view.meminfo = view.meminfo.type(None)
        return view._getvalue()

    return signature_of(rows, rows, types.int64), emit


@primitive
def as_pointer(_: Any, address: Any, dtype: Any) -> Any:
    """View an address, or another pointer, as a pointer to a NumPy type."""
    kind = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.bitcast if isinstance(address, types.CPointer) else builder.inttoptr
        return convert(args[0], context.get_value_type(kind))

    return kind(address, dtype), emit


@primitive
def stack_words(_: Any, count: Any) -> Any:
    """Reserve a constant number of words, on a cache line, in the calling function's frame."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = cgutils.alloca_once(builder, ir.IntType(32), count.literal_value)
        words.align = 64
        return words

    return types.CPointer(types.uint32)(count), emit


@primitive
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call a function from `compile_apart`. The arguments must have exactly its declared types."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        kind = ir.FunctionType(cgutils.voidptr_t, [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)
        return context.get_dummy_value()

    return types.none(address, arguments), emit


@primitive
def variable(_: Any, value: Any) -> Any:
    """Hide a literal's value from Numba, which would compile a routine anew for each literal."""
    kind = types.boolean if isinstance(value, types.Boolean) else types.int64
    return kind(kind), lambda context, builder, signature, args: args[0]
