"""`matmul`, `linear` and `conv2d` on signs. An operand is `Bits`, or a real array that each call packs."""

import math

import numpy as np

from tensorcore.binary.bits import Array, Bits, Packing, ensure_packed, unwrap_bits
from tensorcore.binary.fold import Threshold, round_up_to_float32
from tensorcore.ops.binary import algorithms
from tensorcore.ops.binary.packing import PackedTensor
from tensorcore.ops.binary.problem import POINTWISE_WINDOW, BinaryEpilogueSpec, check_channel_count, make_conv_problem
from tensorcore.ops.elementwise.copy import ensure_contiguous
from tensorcore.ops.validation import IntOrPair, parse_int_pair
from tensorcore.ops.window import Pair, Window
from tensorcore.runtime import arrays
from tensorcore.runtime.arrays import get_backend, is_array
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Constant, Plan
from tensorcore.runtime.tensor import Tensor


def matmul(a: Array | Bits, b: Array | Bits, *, algorithm: str = "auto") -> Array:
    """(M, K) @ (K, N) in int32. `a` is packed along axis 1 and `b` along axis 0."""
    a_array, a_packing = unwrap_bits(a)
    b_array, b_packing = unwrap_bits(b)
    return _matmul_operation((a_array, b_array), a_packing, b_packing, algorithm)


def linear(
    x: Array | Bits, weight: Array | Bits, *, threshold: Array | float | None = None, algorithm: str = "auto"
) -> Array | Bits:
    """`x @ weight.T` in int32, or with `threshold`, `Bits` that are +1 where `sum >= threshold`.

    `x` is (..., in) and `weight` (out, in), both packed along the last axis. `threshold` is a number or (out,).
    """
    x_array, x_packing = unwrap_bits(x)
    weight_array, weight_packing = unwrap_bits(weight)
    threshold_array, threshold_scalar = _parse_threshold(threshold)
    operands = x_array, weight_array, threshold_array
    result = _linear_operation(operands, x_packing, weight_packing, threshold_scalar, algorithm)
    return result if threshold is None else Bits(words=result, axis=len(result.shape) - 1, length=weight.shape[0])


def conv2d(
    x: Array | Bits,
    weight: Array | Bits,
    stride: IntOrPair = 1,
    padding: IntOrPair = 0,
    *,
    threshold: Array | float | None = None,
    pool: IntOrPair | None = None,
    algorithm: str = "auto",
) -> Array | Bits:
    """PyTorch's convolution in int32, or with `threshold`, `Bits` that are +1 where `sum >= threshold`.

    `x` is (N, C, H, W) and `weight` (K, C, R, S), both packed along axis 1. Padding is zeros, which add nothing to a
    sum. `pool=2` adds a 2×2 max-pool with stride 2.
    """
    x_array, x_packing = unwrap_bits(x)
    weight_array, weight_packing = unwrap_bits(weight)
    threshold_array, threshold_scalar = _parse_threshold(threshold)
    result = _conv2d_operation(
        (x_array, weight_array, threshold_array),
        x_packing,
        weight_packing,
        threshold_scalar,
        parse_int_pair(stride, "stride"),
        parse_int_pair(padding, "padding"),
        parse_pool_size(pool),
        algorithm,
    )
    return result if threshold is None else Bits(words=result, axis=1, length=weight.shape[0])


def parse_pool_size(pool: IntOrPair | None) -> int:
    size = (1, 1) if pool is None else parse_int_pair(pool, "pool")
    if size not in ((1, 1), (2, 2)) or isinstance(pool, bool):
        raise ValueError(f"pool must be None, or 2 for a 2×2 max-pool with stride 2, not {pool!r}")
    return size[0]


def _parse_threshold(threshold: Array | float | None) -> tuple[Array | None, float | None]:
    """Return (array, None), or (None, scalar). A scalar becomes a constant of the plan."""
    if isinstance(threshold, Threshold):
        raise TypeError("pass a Threshold to a layer, or multiply the weights by its `sign` and pass its `value`")
    if threshold is None or (is_array(threshold) and get_backend(threshold) is not arrays.numpy_backend):
        return threshold, None
    values = round_up_to_float32(np.asarray(threshold, np.float64))
    return (values, None) if values.ndim else (None, float(values))


def _plan_threshold(plan: Plan, array: Tensor | None, scalar: float | None, filter_count: int) -> Tensor | None:
    if array is None:
        return None if scalar is None else plan.constant(Constant(np.full(filter_count, scalar, np.float32)))
    if array.shape not in ((), (1,), (filter_count,)):
        raise ValueError(f"threshold has shape {array.shape}, and there are {filter_count} outputs")
    return ensure_contiguous(plan, array.broadcast_to((filter_count,)), np.dtype(np.float32))


def _plan_layer(
    plan: Plan, x: PackedTensor, filters: PackedTensor, window: Window, epilogue: BinaryEpilogueSpec, algorithm: str
) -> Tensor:
    check_channel_count(x.length, filters.length)
    problem = make_conv_problem(plan, x.words, filters.words, channel_count=x.length, window=window, epilogue=epilogue)
    algorithms.plan_layer(plan, problem, algorithm)
    return problem.out


def _view_rows_as_images(packed: PackedTensor) -> PackedTensor:
    """Reshape (..., words) to (rows, 1, 1, words), so that a GEMM is a pointwise convolution."""
    *leading_shape, word_count = packed.words.shape
    return PackedTensor(words=packed.words.reshape(math.prod(leading_shape), 1, 1, word_count), length=packed.length)


def _plan_gemm(plan: Plan, a: PackedTensor, b: PackedTensor, threshold: Tensor | None, algorithm: str) -> Tensor:
    """Return `a @ b.T`, as (rows, 1, 1, columns or words)."""
    epilogue = BinaryEpilogueSpec(threshold=threshold)
    return _plan_layer(plan, _view_rows_as_images(a), _view_rows_as_images(b), POINTWISE_WINDOW, epilogue, algorithm)


def _plan_matmul(
    plan: Plan, a: Tensor, b: Tensor, a_packing: Packing | None, b_packing: Packing | None, algorithm: str
) -> Tensor:
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"a binary matmul takes two matrices, not arrays of {a.ndim} and {b.ndim} dimensions")
    packed_a = ensure_packed(plan, "a", a, a_packing, 1)
    packed_b = ensure_packed(plan, "b", b, b_packing, 0)
    return _plan_gemm(plan, packed_a, packed_b, None, algorithm)[:, 0, 0]


def _plan_linear(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    threshold_array: Tensor | None,
    x_packing: Packing | None,
    weight_packing: Packing | None,
    threshold_scalar: float | None,
    algorithm: str,
) -> Tensor:
    if x.ndim < 1 or weight.ndim != 2:
        raise ValueError(f"linear takes (..., in) and (out, in), not arrays of {x.ndim} and {weight.ndim} dimensions")
    packed_x = ensure_packed(plan, "x", x, x_packing, -1)
    packed_weight = ensure_packed(plan, "weight", weight, weight_packing, 1)
    threshold = _plan_threshold(plan, threshold_array, threshold_scalar, weight.shape[0])
    out = _plan_gemm(plan, packed_x, packed_weight, threshold, algorithm)
    return out.reshape(*x.shape[:-1], out.shape[3])


def _plan_conv2d(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    threshold_array: Tensor | None,
    x_packing: Packing | None,
    weight_packing: Packing | None,
    threshold_scalar: float | None,
    stride: Pair,
    padding: Pair,
    pool_size: int,
    algorithm: str,
) -> Tensor:
    if x.ndim != 4 or weight.ndim != 4:
        raise ValueError(f"conv2d takes (N, C, H, W) and (K, C, R, S), not {x.ndim} and {weight.ndim} dimensions")
    images = ensure_packed(plan, "x", x, x_packing, 1)
    filters = ensure_packed(plan, "weight", weight, weight_packing, 1)
    filter_count, filter_height, filter_width, _ = filters.words.shape
    threshold = _plan_threshold(plan, threshold_array, threshold_scalar, filter_count)
    window = Window(size=(filter_height, filter_width), stride=stride, padding=padding)
    epilogue = BinaryEpilogueSpec(pool_size=pool_size, threshold=threshold)
    out = _plan_layer(plan, images, filters, window, epilogue, algorithm)
    return out if threshold else out.transpose(0, 3, 1, 2)


_matmul_operation = Operation(_plan_matmul)
_linear_operation = Operation(_plan_linear)
_conv2d_operation = Operation(_plan_conv2d)
