"""`batch_norm` for inference, with PyTorch's arguments."""

import math
from typing import Any

import numpy as np

from tensorcore.dtypes import FLOAT_DTYPES, get_accumulator_dtype
from tensorcore.kernels.batch_norm import (
    MAX_BLOCK_X,
    ROWS_PER_THREAD,
    THREAD_COUNT,
    BatchNormParams,
    make_batch_norm_kernel,
)
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.vectors import TaggedVector, make_tagged_vector
from tensorcore.ops.elementwise.copy import ensure_contiguous
from tensorcore.ops.tracing import traceable
from tensorcore.ops.validation import check_dtype, prepare_channel_vector
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, Tensor, ceil_div


@traceable
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """`(input - mean) / sqrt(var + eps) * weight + bias` along axis 1. `momentum` has no effect in inference."""
    if training or running_mean is None or running_var is None:
        raise ValueError("batch_norm is for inference only: pass running_mean and running_var, and training=False")
    return _batch_norm((input, running_mean, running_var, weight, bias), float(eps))


def fold_batch_norm(
    mean: np.ndarray, variance: np.ndarray, weight: np.ndarray | float, bias: np.ndarray | float, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and the shift that are equivalent to a batch norm with these statistics."""
    scale = weight / np.sqrt(variance + eps)
    return scale, bias - mean * scale


def _plan_batch_norm(
    plan: Plan, x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    check_dtype("batch_norm", x, FLOAT_DTYPES)
    if x.ndim < 2:
        raise ValueError(f"batch_norm's input must have shape (N, C, ...), not {x.shape}")
    channel_count = x.shape[1]

    def prepare_vector(name: str, vector: Tensor | None) -> TaggedVector:
        return make_tagged_vector(prepare_channel_vector(plan, name, vector, channel_count, x.dtype))

    params = BatchNormParams(
        mean=prepare_vector("running_mean", mean),
        variance=prepare_vector("running_var", variance),
        weight=prepare_vector("weight", weight),
        bias=prepare_vector("bias", bias),
        eps=get_accumulator_dtype(x.dtype).type(eps),
    )
    is_channels_last = x.ndim == 2 or 0 < abs(x.strides[1]) <= abs(x.strides[-1])
    axis_order = (0, *range(2, x.ndim), 1) if is_channels_last else tuple(range(x.ndim))
    x_contiguous = ensure_contiguous(plan, x.transpose(*axis_order), x.dtype)
    out = plan.empty(x_contiguous.shape, x.dtype)
    if x.size:
        columns_per_channel = 1 if is_channels_last else math.prod(x.shape[2:])
        matrix = x_contiguous.reshape(-1, channel_count * columns_per_channel)
        _plan_matrix_launch(plan, matrix, out, columns_per_channel, params)
    return out.transpose(*map(axis_order.index, range(x.ndim)))


def _plan_matrix_launch(plan: Plan, x: Tensor, out: Tensor, columns_per_channel: int, params: BatchNormParams) -> None:
    """`x` is a contiguous matrix in which each run of `columns_per_channel` columns belongs to one channel."""
    row_count, column_count = x.shape
    vector_length = ALIGNMENT // x.dtype.itemsize
    if column_count % vector_length or not x.reshape(-1).is_aligned:
        vector_length = 1
    vector_count = column_count // vector_length
    block_x = min(vector_count, MAX_BLOCK_X)
    block_y = min(THREAD_COUNT // block_x, row_count)
    column_tile_count = ceil_div(vector_count, block_x)
    plan.launch(
        make_batch_norm_kernel(x.dtype, vector_length),
        column_tile_count * ceil_div(row_count, block_y * ROWS_PER_THREAD),
        (block_x, block_y),
        x.address,
        out.address,
        np.int64(row_count),
        column_count,
        make_fast_divmod(columns_per_channel),
        make_fast_divmod(column_tile_count),
        params,
    )


_batch_norm = Operation(_plan_batch_norm)
