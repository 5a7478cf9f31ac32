"""`layer_norm`, with PyTorch's arguments."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorcore.kernels.row_normalization import RowFunction
from tensorcore.kernels.vector_codec import VECTOR_DTYPES
from tensorcore.ops.elementwise.copy import ensure_contiguous, ensure_rows
from tensorcore.ops.normalization.rows import plan_row_function
from tensorcore.ops.tracing import traceable
from tensorcore.ops.validation import check_dtype
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import Tensor


@traceable
def layer_norm(
    x: Any, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """`(x - mean) / sqrt(var + eps) * weight + bias` over the last axes, whose sizes are `normalized_shape`.

    `x` is fp16, bf16 or fp32. The arithmetic is in fp32, and the result is C-contiguous.
    """
    try:
        sizes = normalized_shape if isinstance(normalized_shape, Sequence) else (normalized_shape,)
        shape = tuple(map(operator.index, sizes))
    except TypeError:
        raise ValueError(f"normalized_shape must be one or more integers, not {normalized_shape!r}") from None
    return _layer_norm((x, weight, bias), shape, float(eps))


def _plan_layer_norm(
    plan: Plan, x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: tuple[int, ...], eps: float
) -> Tensor:
    check_dtype("layer_norm", x, VECTOR_DTYPES)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"x has shape {x.shape}, which does not end with normalized_shape {shape}")
    affine = {name: tensor for name, tensor in (("weight", weight), ("bias", bias)) if tensor}
    for name, tensor in affine.items():
        check_dtype(f"layer_norm's {name}", tensor, VECTOR_DTYPES)
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tensor.shape}, and normalized_shape is {shape}")
    out = plan.empty(x.shape, x.dtype)
    if not x.size:
        return out
    dtypes = {tensor.dtype for tensor in affine.values()}
    affine_dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype(np.float32)
    weight, bias = (tensor and ensure_contiguous(plan, tensor, affine_dtype).reshape(-1) for tensor in (weight, bias))
    length = math.prod(shape)
    rows = ensure_rows(plan, x, length)
    plan_row_function(plan, RowFunction.LAYER_NORM, rows, out.reshape(-1, length), weight=weight, bias=bias, eps=eps)
    return out


_layer_norm = Operation(_plan_layer_norm)
