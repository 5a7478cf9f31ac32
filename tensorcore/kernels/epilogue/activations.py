"""The activation functions. All propagate NaN, as PyTorch's do, and are short: each is unrolled for every register."""

import math

import numpy as np
from numba import float32

from tensorcore import ptx
from tensorcore.kernels.types import Scalar

LOG2_E = math.log2(math.e)
#: A minimax fit of `log2(Φ(-t))` up to `_GELU_MAX_MAGNITUDE`, weighted by the result's error. Highest power first.
_GELU_COEFFICIENTS = (3.2734988e-5, -7.5269021e-4, 7.9659898e-3, -0.053114243, -0.4590909, -1.1510808, -1.0)
_GELU_MAX_MAGNITUDE = 6.0


@ptx.device
def relu(value: Scalar) -> Scalar:
    return type(value)(0) if value < 0 else value


@ptx.device
def relu6(value: Scalar) -> Scalar:
    return type(value)(6) if value > type(value)(6) else relu(value)


@ptx.device
def hardswish(value: float) -> float:
    return value * (relu6(value + type(value)(3)) * type(value)(1 / 6))


@ptx.device
def gelu(value: float) -> float:
    """The exact form. `erfc` avoids the cancellation in `1 + erf` for negative values."""
    return type(value)(0.5) * value * math.erfc(value * type(value)(-0.7071067811865476))


@ptx.device
def _gelu_16bit(value: float) -> float:
    """`relu(x) - |x| Φ(-|x|)` to 0.01 units in the last place of fp16, in far fewer instructions than `erfc`."""
    magnitude = ptx.fmin(abs(value), _GELU_MAX_MAGNITUDE)
    exponent = float32(_GELU_COEFFICIENTS[0])
    for i in ptx.unroll(len(_GELU_COEFFICIENTS) - 1):
        exponent = ptx.fma(exponent, magnitude, _GELU_COEFFICIENTS[i + 1])
    return ptx.fma(-magnitude, ptx.exp2(exponent), relu(value))


@ptx.device
def _tanh_float32(value: float) -> float:
    """The relative error is 1e-6."""
    square = ptx.multiply(value, value)
    series = ptx.fma(ptx.fma(square, -0.0521530, 0.1332958), square, -0.33333322)
    near_zero = ptx.fma(ptx.multiply(series, square), value, value)
    far_from_zero = ptx.fma(ptx.reciprocal(ptx.add(ptx.exp2(ptx.multiply(value, 2 * LOG2_E)), 1)), -2, 1)
    return near_zero if square < float32(0.0625) else far_from_zero


@ptx.device
def _sigmoid_float32(value: float) -> float:
    return ptx.reciprocal(ptx.add(ptx.exp2(ptx.multiply(value, -LOG2_E)), 1))


@ptx.device
def _silu_float32(value: float) -> float:
    return ptx.multiply(value, _sigmoid_float32(value))


@ptx.device
def _tanh_float64(value: float) -> float:
    return math.tanh(value)


@ptx.device
def _sigmoid_float64(value: float) -> float:
    return 1.0 / (1.0 + math.exp(-value))


@ptx.device
def _silu_float64(value: float) -> float:
    return value * _sigmoid_float64(value)


#: Each activation's device function for fp32, fp64 and int32.
ACTIVATIONS = {
    "relu": (relu, relu, relu),
    "relu6": (relu6, relu6, relu6),
    "tanh": (_tanh_float32, _tanh_float64, None),
    "sigmoid": (_sigmoid_float32, _sigmoid_float64, None),
    "silu": (_silu_float32, _silu_float64, None),
    "gelu": (gelu, gelu, None),
    "hardswish": (hardswish, hardswish, None),
}


def get_activation(name: str, dtype: np.dtype, is_result_16bit: bool = False) -> ptx.Op:
    """Return the device function for values of `dtype`. A result that is rounded to 16 bits allows a shorter GELU."""
    if name == "gelu" and dtype == np.float32 and is_result_16bit:
        return _gelu_16bit
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}: choose from None, {', '.join(ACTIVATIONS)}")
    function = ACTIVATIONS[name][("float32", "float64", "int32").index(dtype.name)]
    if function is None:
        raise TypeError(f"{name} needs floating-point operands, and these are summed in {dtype}")
    return function
