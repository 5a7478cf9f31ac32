"""The fp32 functions of an elementwise expression, with PyTorch's treatment of NaN. A truth value is 0 or 1."""

import math
from typing import NamedTuple

import numpy as np
from numba import float32
from numba.cuda import libdevice

from tensorcore import ptx
from tensorcore.kernels.epilogue.activations import ACTIVATIONS, LOG2_E, get_activation, relu6

_sigmoid = get_activation("sigmoid", np.dtype(np.float32))
_GELU_TANH_SCALE = 2 * math.sqrt(2 / math.pi)


@ptx.device
def maximum(a: float, b: float) -> float:
    return a if (a > b) | (a != a) else b


@ptx.device
def _minimum(a: float, b: float) -> float:
    return a if (a < b) | (a != a) else b


@ptx.device
def _gelu_tanh(x: float) -> float:
    """`(1 + tanh(y)) / 2` is `sigmoid(2 * y)`."""
    return x * _sigmoid(float32(_GELU_TANH_SCALE) * (x + float32(0.044715) * x * x * x))


@ptx.device
def _mish(x: float) -> float:
    """`tanh(log(1 + e))` is `n / (n + 2)` for `n = e * (e + 2)`, and 1 in fp32 from `e = exp(20)` on."""
    exponential = ptx.exp2(ptx.fmin(x, 20) * float32(LOG2_E))
    numerator = exponential * (exponential + float32(2))
    return x * (numerator * ptx.reciprocal(numerator + float32(2)))


class ScalarFunction(NamedTuple):
    arity: int
    function: ptx.Op


def _define(function: ptx.Op) -> ScalarFunction:
    return ScalarFunction(arity=function.__code__.co_argcount, function=ptx.device(function))


COMMUTATIVE_FUNCTIONS = ("add", "multiply", "maximum", "minimum")
FUNCTIONS = {name: ScalarFunction(arity=1, function=variants[0]) for name, variants in ACTIVATIONS.items()} | {
    "add": _define(lambda a, b: ptx.add(a, b)),
    "subtract": _define(lambda a, b: ptx.add(a, -b)),
    "multiply": _define(lambda a, b: ptx.multiply(a, b)),
    "divide": _define(lambda a, b: libdevice.fdiv_rn(a, b)),
    "power": _define(lambda a, b: libdevice.powf(a, b)),
    "maximum": ScalarFunction(arity=2, function=maximum),
    "minimum": ScalarFunction(arity=2, function=_minimum),
    "equal": _define(lambda a, b: float32(1) if a == b else float32(0)),
    "not_equal": _define(lambda a, b: float32(0) if a == b else float32(1)),
    "less": _define(lambda a, b: float32(1) if a < b else float32(0)),
    "less_equal": _define(lambda a, b: float32(1) if a <= b else float32(0)),
    "where": _define(lambda condition, a, b: b if condition == float32(0) else a),
    "negative": _define(lambda x: -x),
    "abs": _define(lambda x: libdevice.fabsf(x)),
    "sign": _define(lambda x: float32(1) if x > float32(0) else float32(-1) if x < float32(0) else float32(0)),
    "floor": _define(lambda x: libdevice.floorf(x)),
    "ceil": _define(lambda x: libdevice.ceilf(x)),
    "round": _define(lambda x: libdevice.rintf(x)),
    "sqrt": _define(lambda x: libdevice.fsqrt_rn(x)),
    "rsqrt": _define(lambda x: libdevice.rsqrtf(x)),
    "exp": _define(lambda x: libdevice.expf(x)),
    "expm1": _define(lambda x: libdevice.expm1f(x)),
    "log": _define(lambda x: libdevice.logf(x)),
    "log1p": _define(lambda x: libdevice.log1pf(x)),
    "sin": _define(lambda x: libdevice.sinf(x)),
    "cos": _define(lambda x: libdevice.cosf(x)),
    "erf": _define(lambda x: libdevice.erff(x)),
    "leaky_relu": _define(lambda x, slope: x if x > float32(0) else x * slope),
    "hardsigmoid": _define(lambda x: relu6(x + float32(3)) * float32(1 / 6)),
    "gelu_tanh": ScalarFunction(arity=1, function=_gelu_tanh),
    "mish": ScalarFunction(arity=1, function=_mish),
    "round_to_float16": _define(lambda x: ptx.from_f16(ptx.to_f16(x))),
    "round_to_bfloat16": _define(lambda x: ptx.from_bf16(ptx.to_bf16(x))),
}
