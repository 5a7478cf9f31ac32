"""Elementwise functions of register tiles. Operands broadcast, and any but one of them can be numbers."""

import math
from collections.abc import Callable
from typing import Any

from numba.cuda import libdevice

from tensorcore import ptx
from tensorcore.ptx import tracing
from tensorcore.ptx.tracing import Value, call, traced
from tensorcore.tile.register_tile import RegisterTile, map_elements, to_element
from tensorcore.tile.validation import BOOL, FLOAT32, describe, require

_LOG2_E = math.log2(math.e)


@traced
def apply(function: Any, *operands: Any) -> RegisterTile:
    """Call a device function, or one such as `math.tanh`, on each element. The result is bool, int32 or float32.

    For an element's coordinates, pass `row_indices(tile)` and `column_indices(tile)` as operands. An array is passed
    whole, so that `function` can gather from it.
    """
    is_function = isinstance(function, Value) and not function.is_number
    require(is_function, "apply", f"`function` must be a device function, not {describe(function)}")
    is_whole = [isinstance(operand, Value) and not operand.is_number for operand in operands]

    def compute_element(*elements: Value) -> Value:
        remaining = iter(elements)
        arguments = [operand if flag else next(remaining) for operand, flag in zip(operands, is_whole, strict=True)]
        return to_element("apply", call(function, *arguments))

    mapped = [operand for operand, flag in zip(operands, is_whole, strict=True) if not flag]
    return map_elements("apply", compute_element, *mapped)


@traced
def where(condition: Any, if_true: Any, if_false: Any) -> RegisterTile:
    """Select each element from one of two operands."""

    def select(is_true: Value, a: Value, b: Value) -> Value:
        require(is_true.dtype == BOOL, "where", f"`condition` must be boolean, not {describe(condition)}")
        return tracing.select(is_true, a, b)

    return map_elements("where", select, condition, if_true, if_false)


def get_larger(a: Value, b: Value) -> Value:
    return call(ptx.fmax, a, b) if tracing.get_common_dtype(a, b) == FLOAT32 else tracing.maximum(a, b)


def get_smaller(a: Value, b: Value) -> Value:
    return call(ptx.fmin, a, b) if tracing.get_common_dtype(a, b) == FLOAT32 else tracing.minimum(a, b)


@traced
def maximum(a: Any, b: Any) -> RegisterTile:
    """The larger of each pair. Like `numpy.fmax`, it ignores a NaN."""
    return map_elements("maximum", get_larger, a, b)


@traced
def minimum(a: Any, b: Any) -> RegisterTile:
    """The smaller of each pair. Like `numpy.fmin`, it ignores a NaN."""
    return map_elements("minimum", get_smaller, a, b)


@traced
def exp2(tile: Any) -> RegisterTile:
    """`2 ** tile`, to 2 units in the last place, with subnormal results flushed to zero."""
    return map_elements("exp2", lambda value: call(ptx.exp2, value), tile)


@traced
def exp(tile: Any) -> RegisterTile:
    """`exp2(tile * log2(e))`."""
    return map_elements("exp", lambda value: call(ptx.exp2, value * _LOG2_E), tile)


@traced
def reciprocal(tile: Any) -> RegisterTile:
    """`1 / tile`, to 1 unit in the last place. It is one instruction, where `/` is about ten."""
    return map_elements("reciprocal", lambda value: call(ptx.reciprocal, value), tile)


@traced
def sigmoid(tile: Any) -> RegisterTile:
    """`reciprocal(1 + exp(-tile))`."""
    return map_elements("sigmoid", lambda value: call(ptx.reciprocal, call(ptx.exp2, value * -_LOG2_E) + 1), tile)


@traced
def log(tile: Any) -> RegisterTile:
    """The natural logarithm."""
    return _map_float_function("log", libdevice.logf, tile)


@traced
def sqrt(tile: Any) -> RegisterTile:
    """The square root."""
    return _map_float_function("sqrt", libdevice.sqrtf, tile)


@traced
def rsqrt(tile: Any) -> RegisterTile:
    """`1 / sqrt(tile)`."""
    return _map_float_function("rsqrt", libdevice.rsqrtf, tile)


@traced
def tanh(tile: Any) -> RegisterTile:
    """The hyperbolic tangent."""
    return _map_float_function("tanh", libdevice.tanhf, tile)


def _map_float_function(name: str, function: Callable[[float], float], tile: Any) -> RegisterTile:
    return map_elements(name, lambda value: call(function, tracing.convert(value, FLOAT32)), tile)
