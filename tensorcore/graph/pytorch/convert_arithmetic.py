"""Converts ATen's elementwise operations and reductions."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from tensorcore.graph.builder import Value
from tensorcore.graph.ir import Node
from tensorcore.graph.operators import require
from tensorcore.graph.pytorch.registry import Call, register
from tensorcore.graph.sizes import multiply_sizes, require_fixed

type Axes = Sequence[int] | None

#: ATen's operations whose arguments are those of an elementwise function.
_FUNCTIONS = {
    "mul.Tensor mul.Scalar": "multiply",
    "div.Tensor div.Scalar": "divide",
    "pow.Tensor_Tensor pow.Scalar": "power",
    "maximum max.other clamp_min clamp_min.Tensor": "maximum",
    "minimum min.other clamp_max clamp_max.Tensor": "minimum",
    "neg": "negative",
    "leaky_relu _prelu_kernel": "leaky_relu",
} | {
    name: name
    for name in [
        "relu",
        "relu6",
        "tanh",
        "sigmoid",
        "silu",
        "hardswish",
        "hardsigmoid",
        "mish",
        "abs",
        "sign",
        "floor",
        "ceil",
        "round",
        "sqrt",
        "rsqrt",
        "exp",
        "expm1",
        "log",
        "log1p",
        "sin",
        "cos",
        "erf",
    ]
}
#: Each comparison's function, and whether its operands are swapped.
_COMPARISONS = {
    "eq": ("equal", False),
    "ne": ("not_equal", False),
    "lt": ("less", False),
    "le": ("less_equal", False),
    "gt": ("less", True),
    "ge": ("less_equal", True),
}
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _convert_function(function: str, call: Call, *operands: Value) -> Node:
    return call.builder.apply(function, *operands)


def _convert_comparison(function: str, is_swapped: bool, call: Call, a: Value, b: Value) -> Node:
    return call.builder.apply(function, *((b, a) if is_swapped else (a, b)))


def _scale(call: Call, x: Value, factor: float) -> Value:
    return x if factor == 1 else call.builder.apply("multiply", x, factor)


@register("add.Tensor add.Scalar")
def convert_add(call: Call, a: Value, b: Value, alpha: float) -> Node:
    return call.builder.apply("add", a, _scale(call, b, alpha))


@register("sub.Tensor sub.Scalar")
def convert_subtract(call: Call, a: Value, b: Value, alpha: float) -> Node:
    return call.builder.apply("subtract", a, _scale(call, b, alpha))


@register("rsub.Tensor rsub.Scalar")
def convert_reverse_subtract(call: Call, a: Value, b: Value, alpha: float) -> Node:
    return convert_subtract(call, b, a, alpha)


@register("addcmul")
def convert_addcmul(call: Call, addend: Node, a: Node, b: Node, factor: float) -> Node:
    return convert_add(call, addend, call.builder.apply("multiply", a, b), factor)


@register("reciprocal")
def convert_reciprocal(call: Call, x: Node) -> Node:
    return call.builder.apply("divide", 1, x)


@register("pow.Tensor_Scalar square")
def convert_power(call: Call, x: Node, exponent: float = 2) -> Node:
    if exponent in (1, 2, 3):
        return functools.reduce(functools.partial(call.builder.apply, "multiply"), [x] * int(exponent))
    if exponent in (0.5, -0.5):
        return call.builder.apply("sqrt" if exponent > 0 else "rsqrt", x)
    return call.builder.apply("power", x, exponent)


@register("gelu")
def convert_gelu(call: Call, x: Node, approximation: str) -> Node:
    return call.builder.apply("gelu" if approximation == "none" else "gelu_tanh", x)


@register("clamp clamp.Tensor clip hardtanh")
def convert_clamp(call: Call, x: Node, low: Any, high: Any) -> Node:
    if low == 0 and high in (None, 6):
        return call.builder.apply("relu6" if high else "relu", x)
    x = x if low is None else call.builder.apply("maximum", x, low)
    return x if high is None else call.builder.apply("minimum", x, high)


@register("prelu")
def convert_prelu(call: Call, x: Node, slopes: Node) -> Node:
    shape = (-1, *[1] * (len(x.shape) - 2)) if len(x.shape) > 1 else ()
    return call.builder.apply("leaky_relu", x, call.builder.reshape(slopes, shape))


@register("elu")
def convert_elu(call: Call, x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    apply = call.builder.apply
    negative_branch = _scale(call, apply("expm1", _scale(call, x, input_scale)), alpha * scale)
    return apply("where", apply("less", 0, x), _scale(call, x, scale), negative_branch)


@register("selu")
def convert_selu(call: Call, x: Node) -> Node:
    return convert_elu(call, x, _SELU_ALPHA, _SELU_SCALE, 1)


@register("softplus")
def convert_softplus(call: Call, x: Node, beta: float, threshold: float) -> Node:
    apply = call.builder.apply
    scaled = _scale(call, x, beta)
    return apply(
        "where", apply("less", threshold, scaled), x, _scale(call, apply("log1p", apply("exp", scaled)), 1 / beta)
    )


@register("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def convert_where(call: Call, condition: Node, a: Value, b: Value) -> Node:
    return call.builder.apply("where", condition, a, b)


@register("masked_fill.Scalar masked_fill.Tensor")
def convert_masked_fill(call: Call, x: Node, mask: Node, value: Value) -> Node:
    return call.builder.apply("where", mask, value, x)


@register("logical_not bitwise_not", allows_integers=True)
def convert_not(call: Call, x: Node) -> Node:
    require(call.dtype == torch.bool, f"its result is {call.dtype}")
    return call.builder.apply("equal", x, 0)


@register("logical_and bitwise_and.Tensor __and__.Tensor", allows_integers=True)
def convert_and(call: Call, a: Node, b: Node) -> Node:
    require(call.dtype == torch.bool, f"its result is {call.dtype}")
    return call.builder.apply("where", a, call.builder.apply("not_equal", b, 0), 0)


@register("logical_or bitwise_or.Tensor __or__.Tensor", allows_integers=True)
def convert_or(call: Call, a: Node, b: Node) -> Node:
    require(call.dtype == torch.bool, f"its result is {call.dtype}")
    return call.builder.apply("where", a, 1, call.builder.apply("not_equal", b, 0))


@register("to.dtype to.device to.dtype_layout to.other _to_copy type_as", allows_integers=True)
def convert_cast(call: Call, x: Node, *_options: Any) -> Node:
    """A cast to a narrower floating-point type rounds. The model's precision determines how a value is stored."""
    if call.dtype == call.operand_dtype or call.dtype == torch.float32:
        return x
    if call.dtype == torch.bool:
        return call.builder.apply("not_equal", x, 0)
    if call.dtype.is_signed and not call.dtype.is_floating_point:
        return x  # The importer has checked that it is a small integer.
    require(call.dtype.is_floating_point, f"it converts to {call.dtype}")
    return call.builder.apply(f"round_to_{str(call.dtype).removeprefix('torch.')}", x)


@register("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def convert_dropout(call: Call, x: Node, probability: float, is_training: bool) -> Node:
    require(not (is_training and probability), "it drops elements, as in training mode")
    return x


def _reduce(reduction: str, call: Call, x: Node, axes: Axes = None, *_options: Any) -> Node:
    """The result's shape shows whether the axes are kept. A floating-point `dtype` does not change the function."""
    return call.builder.reshape(
        call.builder.reduce(reduction, x, axes or range(len(x.shape)), keepdim=True), call.shape
    )


def _register_reduction(reduction: str, with_axes: str, with_indices: str = "") -> None:
    register(with_axes)(functools.partial(_reduce, reduction))
    register(reduction)(lambda call, x, *_options: _reduce(reduction, call, x))
    register(with_indices)(lambda call, x, axis, _keepdim: (_reduce(reduction, call, x, [axis]),))


@register("linalg_vector_norm norm.ScalarOpt_dim")
def convert_norm(call: Call, x: Node, order: float | None, axes: Axes, *_options: Any) -> Node:
    require(order in (None, 1, 2, math.inf), f"its order is {order}, not 1, 2 or infinity")
    if order in (None, 2):
        return _reduce("norm", call, x, axes)
    return _reduce("sum" if order == 1 else "max", call, call.builder.apply("abs", x), axes)


@register("std.correction std.dim")
def convert_std(call: Call, x: Node, axes: Axes, correction: float | None, _keepdim: bool) -> Node:
    """The norm sums the squares in fp32, so they cannot overflow. `unbiased=True` is a correction of 1."""
    builder = call.builder
    axes = axes or range(len(x.shape))
    count = require_fixed(multiply_sizes(tuple(x.shape[axis] for axis in axes))) - (
        1 if correction is None else correction
    )
    require(count > 0, "it has no degrees of freedom")
    centered = builder.apply("subtract", x, builder.reduce("mean", x, axes, keepdim=True))
    return builder.apply("multiply", _reduce("norm", call, centered, axes), count**-0.5)


@register("var.correction var.dim")
def convert_variance(call: Call, *arguments: Any) -> Node:
    return convert_power(call, convert_std(call, *arguments))


@register("rms_norm")
def convert_rms_norm(call: Call, x: Node, shape: Sequence[int], weight: Node | None, eps: float | None) -> Node:
    require(eps is not None or call.dtype == torch.float32, "its default eps depends on PyTorch's version: pass `eps`")
    apply = call.builder.apply
    norm = call.builder.reduce("norm", x, range(-len(shape), 0), keepdim=True)
    mean_square = apply("divide", convert_power(call, norm), math.prod(shape))
    x = apply(
        "multiply", x, apply("rsqrt", apply("add", mean_square, torch.finfo(call.dtype).eps if eps is None else eps))
    )
    return apply("multiply", x, weight) if weight else x


for _names, _function in _FUNCTIONS.items():
    register(_names)(functools.partial(_convert_function, _function))
for _name, _comparison in _COMPARISONS.items():
    register(f"{_name}.Tensor {_name}.Scalar", allows_integers=True)(
        functools.partial(_convert_comparison, *_comparison)
    )
_register_reduction("sum", "sum.dim_IntList")
_register_reduction("mean", "mean.dim")
_register_reduction("max", "amax", "max.dim")
_register_reduction("min", "amin", "min.dim")
