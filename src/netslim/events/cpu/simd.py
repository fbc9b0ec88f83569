"""A vector of 16 floats for Numba, and the elementary functions that the kernels need on it.

LLVM's own vectoriser gives up on loops as short as 16 states and cannot keep a tile of a matrix product in
registers. An explicit vector does both, and LLVM lowers it to AVX2, AVX-512 or NEON as the machine allows.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

LANES = 16

# Kernels allocate nothing, so they do without reference counts, which would cost an atomic for each slice.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
helper = register_jitable(**_OPTIONS)
inlined = register_jitable(forceinline=True, **_OPTIONS)

Array = Any
"""A NumPy array whose last axis is contiguous."""
Scalar = Any
Vector = Any

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(ir.IntType(32), LANES)
_ARGUMENTS = {
    "b": types.boolean,
    "n": types.int64,
    "f": types.float32,
    "I": types.int64[::1],
    "R": types.int32[::1],
    "1": types.float32[::1],
    "2": types.float32[:, :],
    "3": types.float32[:, :, :],
}


def kernel(signature: str) -> Any:
    """Compile an entry point that releases the GIL. Each letter of `signature` is one of `_ARGUMENTS`."""
    arguments = [_ARGUMENTS[letter] for letter in signature.replace(" ", "")]
    return njit(types.void(*arguments), nogil=True, cache=True, **_OPTIONS)


class _VectorType(types.Type):
    pass


_vector = _VectorType("netslim_vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _widen(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == _vector:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_FLOATS(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTS(None))


def _define(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: _vector if _vector in (left, right) else None)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [_widen(context, builder, *pair) for pair in zip(values, signature.args, strict=True)]
        return getattr(builder, instruction)(*operands, flags=["contract"])  # lets a * b + c fuse

    for kinds in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
        lower_builtin(operation, *kinds)(lower)


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """A pointer to `array[row, column]`, without Numba's handling of negative indices."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    offset = builder.mul(values[1], builder.extract_value(array.strides, 0))
    line = builder.gep(builder.bitcast(array.data, ir.IntType(8).as_pointer()), [offset])
    first = builder.gep(builder.bitcast(line, ir.FloatType().as_pointer()), [values[2]])
    return builder.bitcast(first, _FLOATS.as_pointer())


def _llvm(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, values, **options)


@intrinsic
def load(_: Any, array: Any, row: Any, column: Any) -> Any:
    """`array[row, column : column + LANES]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, signature, values), align=4, typ=_FLOATS)

    return _vector(array, types.intp, types.intp), emit


@intrinsic
def store(_: Any, array: Any, row: Any, column: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[3], _address(context, builder, signature, values), align=4)

    return types.void(array, types.intp, types.intp, _vector), emit


@intrinsic
def prefetch(_: Any, array: Any, row: Any, column: Any) -> Any:
    """Start to bring a cache line in. Any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t)
        arguments = [pointer, *map(ir.IntType(32), (0, 2, 1))]  # for reading, into the second level, data
        _llvm(builder, "prefetch.p0", ir.VoidType(), *arguments)

    return types.void(array, types.intp, types.intp), emit


@intrinsic
def rarely(_: Any, condition: Any) -> Any:
    """The condition, with a hint that keeps its branch from taking registers from the loop around it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _llvm(builder, "expect.i1", values[0].type, values[0], cgutils.false_bit)

    return types.boolean(types.boolean), emit


@intrinsic
def splat(_: Any, number: Any) -> Any:
    return _vector(number), lambda context, builder, _, values: _widen(context, builder, values[0], number)


@intrinsic
def total(_: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        zero = ir.FloatType()(0)
        return _llvm(
            builder, f"vector.reduce.fadd.v{LANES}f32", zero.type, zero, values[0], fastmath=["reassoc"]
        )

    return types.float32(_vector), emit


@intrinsic
def _nearest(_: Any, value: Any) -> Any:
    return _vector(_vector), lambda context, builder, _, values: _llvm(
        builder, f"rint.v{LANES}f32", _FLOATS, *values
    )


@intrinsic
def _clamp_exponent(_: Any, value: Any) -> Any:
    """Into the range where exp is a normal float. NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        for comparison, limit in (("<", -80.0), (">", 80.0)):
            bound = _FLOATS([limit] * LANES)
            result = builder.select(builder.fcmp_ordered(comparison, result, bound), bound, result)
        return result

    return _vector(_vector), emit


@intrinsic
def _power_of_two(_: Any, whole: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        exponent = builder.add(builder.fptosi(values[0], _INTS), _INTS([127] * LANES))
        return builder.bitcast(builder.shl(exponent, _INTS([23] * LANES)), _FLOATS)

    return _vector(_vector), emit


@inlined
def add(array: Array, row: int, column: int, value: Vector) -> None:
    store(array, row, column, load(array, row, column) + value)


@inlined
def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """2^n and exp(r) - 1, where x = n ln(2) + r with |r| <= ln(2) / 2."""
    x = _clamp_exponent(x)
    n = _nearest(x * (1 / math.log(2)))
    r = x - n * math.log(2)
    s = r * r  # Estrin's scheme: a shorter chain than Horner's
    return _power_of_two(n), r + s * ((1 / 2 + r * (1 / 6)) + s * (1 / 24 + r * (1 / 120) + s * (1 / 720)))


@inlined
def expm1(x: Vector) -> Vector:
    """exp(x) - 1, with no cancellation near zero."""
    scale, series = _exp_parts(x)
    return scale * series + (scale - 1)


@inlined
def sigmoid(x: Vector) -> Vector:
    scale, series = _exp_parts(x * -1)
    return 1 / (scale * series + (scale + 1))


@inlined
def complex_expm1(real: Vector, imaginary: Vector) -> tuple[Vector, Vector]:
    """exp(z) - 1. The half angle h keeps cos - 1 = -2 sin²(h) exact for small angles."""
    turns = imaginary * (0.5 / math.pi)
    h = (turns - _nearest(turns)) * math.pi
    s = h * h
    sine = h * (1 - s * (1 / 6 - s * (1 / 120 - s * (1 / 5040 - s * (1 / 362880 - s * (1 / 39916800))))))
    tail = 1 / 720 - s * (1 / 40320 - s * (1 / 3628800 - s * (1 / 479001600)))
    cosine = 1 - s * (1 / 2 - s * (1 / 24 - s * tail))
    shrink = expm1(real)
    twice = (shrink + 1) * 2 * sine
    return shrink - twice * sine, twice * cosine
