"""Run-time scalars in a traced function. Unlike Numba's, their arithmetic stays 32 bits wide."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import nvvmutils, types

from tensorcore.jit.numba_compat import (
    ArgumentTypes,
    TargetContext,
    TypingContext,
    TypingError,
    get_numba_type,
    get_numpy_dtype,
)

#: In the order of promotion.
_LLVM_TYPES = {
    types.boolean: ir.IntType(1),
    types.int32: ir.IntType(32),
    types.int64: ir.IntType(64),
    types.float32: ir.FloatType(),
}


@dataclass(frozen=True, kw_only=True)
class Trace:
    """One run of a traced function. While it is only being typed, it has no `context` and no `builder`."""

    typing_context: TypingContext
    caller_types: ArgumentTypes  # of the arguments of the kernel or device function that makes the call
    context: TargetContext = None
    builder: ir.IRBuilder = None
    location: str = ""


_current_trace: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def use_trace(trace: Trace) -> Iterator[None]:
    token = _current_trace.set(trace)
    try:
        yield
    finally:
        _current_trace.reset(token)


def get_trace() -> Trace:
    return _current_trace.get()


def get_source_location() -> str:
    """Return the file and line of the call that is being emitted."""
    return get_trace().location


def _make_operator(integer_opcode: str, float_opcode: str = "", is_reflected: bool = False) -> Callable[..., "Value"]:
    def apply(left: "Scalar", right: "Scalar") -> "Value":
        a, b = _promote(right, left) if is_reflected else _promote(left, right)
        opcode = float_opcode if a.numba_type == types.float32 else integer_opcode
        if not opcode:
            raise TypingError(f"`{integer_opcode or float_opcode}` does not apply to {a.numba_type}")
        return emit_value(a.numba_type, lambda builder: getattr(builder, opcode)(a.llvm_value, b.llvm_value))

    return apply


def _make_comparison(symbol: str) -> Callable[..., Any]:
    def compare(left: "Scalar", right: "Scalar") -> "Value":
        a, b = _promote(left, right)
        opcode = "icmp_unsigned" if a.numba_type == types.boolean else "icmp_signed"
        if a.numba_type == types.float32:
            opcode = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        return emit_value(types.boolean, lambda builder: getattr(builder, opcode)(symbol, a.llvm_value, b.llvm_value))

    return compare


class Value:
    """A run-time value of any Numba type. `//` and `%` take non-negative integers, and floats are float32."""

    __slots__ = ("llvm_value", "numba_type")

    def __init__(self, numba_type: types.Type, llvm_value: ir.Value) -> None:
        self.numba_type = numba_type
        self.llvm_value = llvm_value

    @property
    def dtype(self) -> np.dtype:
        return get_numpy_dtype(self.numba_type)

    @property
    def is_number(self) -> bool:
        return isinstance(self.numba_type, types.Integer | types.Float | types.Boolean | type(types.bfloat16))

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth value while tracing: use `when` or `select`")

    def __repr__(self) -> str:
        return f"a run-time {self.numba_type}"

    def __invert__(self) -> "Value":
        return self ^ (True if self.numba_type == types.boolean else -1)

    __add__ = __radd__ = _make_operator("add", "fadd")
    __mul__ = __rmul__ = _make_operator("mul", "fmul")
    __and__ = __rand__ = _make_operator("and_")
    __or__ = __ror__ = _make_operator("or_")
    __xor__ = __rxor__ = _make_operator("xor")
    __sub__ = _make_operator("sub", "fsub")
    __rsub__ = _make_operator("sub", "fsub", is_reflected=True)
    __truediv__ = _make_operator("", "fdiv")
    __floordiv__ = _make_operator("udiv")
    __mod__ = _make_operator("urem")
    __lshift__ = _make_operator("shl")
    __rshift__ = _make_operator("ashr")
    __lt__ = _make_comparison("<")
    __le__ = _make_comparison("<=")
    __gt__ = _make_comparison(">")
    __ge__ = _make_comparison(">=")
    __eq__: Callable[..., Any] = _make_comparison("==")
    __ne__: Callable[..., Any] = _make_comparison("!=")


type Integer = Value | int
type Scalar = Value | int | float


def emit_value(numba_type: types.Type, build: Callable[[ir.IRBuilder], ir.Value]) -> Value:
    """Return the result of `build(builder)`, which is not called while typing."""
    builder = get_trace().builder
    return Value(numba_type, builder and build(builder))


def cast_value(value: Scalar, numba_type: types.Type) -> Value:
    if not isinstance(value, Value):
        number = get_numpy_dtype(numba_type).type(value).item() if numba_type == types.float32 else int(value)
        if numba_type in _LLVM_TYPES:
            return Value(numba_type, _LLVM_TYPES[numba_type](number))
        return emit_value(numba_type, lambda builder: get_trace().context.get_constant(numba_type, number))
    if value.numba_type == numba_type:
        return value
    return emit_value(
        numba_type, lambda builder: get_trace().context.cast(builder, value.llvm_value, value.numba_type, numba_type)
    )


def convert(value: Scalar, dtype: Any) -> Value:
    """Convert a number to a NumPy dtype, as C does."""
    return cast_value(value, get_numba_type(np.dtype(dtype)))


def to_int32(value: Any, name: str = "an index") -> Value:
    if not isinstance(value, int) and not isinstance(getattr(value, "numba_type", None), types.Integer):
        raise TypingError(f"{name} must be an integer, not {value!r}")
    return cast_value(value, types.int32)


def _get_arithmetic_type(value: Scalar) -> types.Type:
    if not isinstance(value, Value):
        return {bool: types.boolean, int: types.int32, float: types.float32}[type(value)]
    if value.numba_type in _LLVM_TYPES:
        return value.numba_type
    return types.int32 if isinstance(value.numba_type, types.Integer) else types.float32


def get_common_dtype(*values: Scalar) -> np.dtype:
    """Return bool, int32, int64 or float32: the first that can stand for each of `values`."""
    return get_numpy_dtype(_get_common_type(*values))


def _get_common_type(*values: Scalar) -> types.Type:
    return max(map(_get_arithmetic_type, values), key=list(_LLVM_TYPES).index)


def _promote(left: Scalar, right: Scalar) -> tuple[Value, Value]:
    if isinstance(left, Value) and isinstance(right, Value) and left.numba_type is right.numba_type:
        return left, right
    common_type = _get_common_type(left, right)
    return cast_value(left, common_type), cast_value(right, common_type)


def select(condition: Value, if_true: Scalar, if_false: Scalar) -> Value:
    a, b = _promote(if_true, if_false)
    return emit_value(a.numba_type, lambda builder: builder.select(condition.llvm_value, a.llvm_value, b.llvm_value))


def minimum(left: Value, right: Integer) -> Value:
    return select(left < right, left, right)


def maximum(left: Value, right: Integer) -> Value:
    return select(left > right, left, right)


def bitcast(value: Value, dtype: Any) -> Value:
    """Read the bits of an int32 as a float32, or the reverse."""
    numba_type = get_numba_type(np.dtype(dtype))
    return emit_value(numba_type, lambda builder: builder.bitcast(value.llvm_value, _LLVM_TYPES[numba_type]))


def read_special_register(name: str) -> Value:
    """Read a register such as "tid.x"."""
    return emit_value(types.int32, lambda builder: nvvmutils.call_sreg(builder, name))
