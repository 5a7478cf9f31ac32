"""The operands of convolution as an explicit GEMM: `im2col(x) @ filter_transform(weight)`."""

import math
from typing import Any

import numpy as np

from tensorcore.dtypes import FLOAT_DTYPES
from tensorcore.kernels.im2col import (
    THREAD_COUNT,
    Im2colDivisors,
    Im2colMatrix,
    get_rows_in_flight,
    make_im2col_kernel,
)
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.ops import images
from tensorcore.ops.elementwise.copy import plan_copy
from tensorcore.ops.validation import IntOrPair, check_dtype, parse_int_pair
from tensorcore.ops.window import Window
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, Tensor, ceil_div, round_up

#: `conv2d` materializes at most this many bytes of the im2col matrix at a time, or one row if that is larger.
WORKSPACE = 256 << 20

_SUPPORTED_DTYPES = (*FLOAT_DTYPES, *(np.dtype(f"{code}{itemsize}") for code in "iu" for itemsize in (1, 2, 4, 8)))
#: The limit on a thread's row loop, by vector length: a longer vector has more setup cost to amortize.
_MAX_ITERATION_COUNTS = {1: 16, 2: 4, 4: 4, 8: 12, 16: 32}
_TARGET_BLOCKS_PER_SM = 8
_STAGING_VECTOR_LENGTH = 8
_MAX_STAGING_COLUMN_COUNT = 64 * _STAGING_VECTOR_LENGTH
_MAX_STAGING_BYTES = 40 << 10
_CHANNELS_FIRST_BLOCK_X = 4  # lanes along a matrix row; the other lanes of a warp load adjacent pixels
_MIN_UNCHECKED_OUTPUT_WIDTH = 48


def im2col(
    x: Any, kernel_size: IntOrPair, stride: IntOrPair = 1, padding: IntOrPair = 0, dilation: IntOrPair = 1
) -> Any:
    """(N, C, H, W) to (N·P·Q, C·R·S): a row for each output pixel, with columns in channel, row, column order."""
    window = Window(
        size=parse_int_pair(kernel_size, "kernel_size"),
        stride=parse_int_pair(stride, "stride"),
        padding=parse_int_pair(padding, "padding"),
        dilation=parse_int_pair(dilation, "dilation"),
    )
    return _im2col((x,), window)


def filter_transform(weight: Any) -> Any:
    """(K, C, R, S) to (C·R·S, K): a column for each filter, with rows in the order of `im2col`'s columns."""
    return _filter_transform((weight,))


def plan_im2col_rows(plan: Plan, x: Tensor, matrix: Tensor, window: Window, pixel_start: int = 0) -> None:
    """Fill a new, contiguous `matrix` from the (N, H, W, C) images `x`, starting at output pixel `pixel_start`."""
    row_count, padded_column_count = matrix.shape
    _, height, width, channel_count = x.shape
    output_height, output_width = window.get_output_size(height, width)
    column_count = channel_count * math.prod(window.size)
    row_bytes = padded_column_count * x.dtype.itemsize

    # A staged tile has a multiple of ALIGNMENT rows, so that every tile starts at an aligned address.
    max_staging_row_count = _MAX_STAGING_BYTES // row_bytes // ALIGNMENT * ALIGNMENT
    is_aligned = row_bytes % ALIGNMENT == 0
    use_smem_staging = not is_aligned and max_staging_row_count > 0 and padded_column_count <= _MAX_STAGING_COLUMN_COUNT
    if use_smem_staging:
        vector_length = _STAGING_VECTOR_LENGTH
        vector_count = ceil_div(padded_column_count, vector_length)
        block_x = 1
        block_z = vector_count
    else:
        vector_length = ALIGNMENT // x.dtype.itemsize if is_aligned else 1
        vector_count = ceil_div(padded_column_count, vector_length)
        block_x = min(vector_count, 32 if images.is_channels_last(x) or vector_length == 1 else _CHANNELS_FIRST_BLOCK_X)
        block_z = min(ceil_div(vector_count, block_x), 32 // block_x)
    block_y = THREAD_COUNT // (block_x * block_z)
    column_tile_count = ceil_div(vector_count, block_x * block_z)
    target_block_count = _TARGET_BLOCKS_PER_SM * plan.target.multiprocessor_count
    iteration_count = ceil_div(row_count * column_tile_count, block_y * target_block_count)
    iteration_count = min(iteration_count, _MAX_ITERATION_COUNTS[vector_length])
    rows_per_block = block_y * iteration_count * get_rows_in_flight(vector_length)
    if use_smem_staging:
        rows_per_block = min(round_up(rows_per_block, ALIGNMENT), max_staging_row_count)

    # A warp that diverges between the checked and the unchecked loads executes both, so divergence must be rare.
    is_divergence_rare = not window.is_padded or output_width >= _MIN_UNCHECKED_OUTPUT_WIDTH
    use_unchecked_loads = is_divergence_rare and column_count == padded_column_count and not use_smem_staging
    divisors = Im2colDivisors(
        window_width=make_fast_divmod(window.size[1]),
        window_height=make_fast_divmod(window.size[0]),
        output_width=make_fast_divmod(output_width),
        output_height=make_fast_divmod(output_height),
    )
    matrix_params = Im2colMatrix(
        address=matrix.address,
        pixel_start=pixel_start,
        pixel_stop=pixel_start + row_count,
        column_count=column_count,
        padded_column_count=padded_column_count,
        rows_per_block=rows_per_block,
        column_tile_count=make_fast_divmod(column_tile_count),
        unchecked_height=max(height - window.span[0] + 1, 0) if use_unchecked_loads else 0,
        unchecked_width=max(width - window.span[1] + 1, 0),
    )
    plan.launch(
        make_im2col_kernel(np.dtype(f"u{x.dtype.itemsize}"), vector_length, use_smem_staging),
        column_tile_count * ceil_div(row_count, rows_per_block),
        (block_x, block_y, block_z),
        x.address,
        images.get_image_strides(x),
        *images.get_window_axes(x, window),
        divisors,
        matrix_params,
        shared=rows_per_block * row_bytes if use_smem_staging else 0,
    )


def _plan_im2col(plan: Plan, x: Tensor, window: Window) -> Tensor:
    check_dtype("im2col", x, _SUPPORTED_DTYPES)
    x_nhwc = images.view_as_nhwc(x)
    batch_size, height, width, channel_count = x_nhwc.shape
    row_count = batch_size * math.prod(images.check_output_size(window, height, width))
    matrix = plan.empty((row_count, channel_count * math.prod(window.size)), x.dtype)
    if matrix.size:
        plan_im2col_rows(plan, x_nhwc, matrix, window)
    return matrix


def _plan_filter_transform(plan: Plan, weight: Tensor) -> Tensor:
    check_dtype("filter_transform", weight, _SUPPORTED_DTYPES)
    if weight.ndim != 4:
        raise ValueError(f"weight must have shape (K, C, R, S), not {weight.shape}")
    out = plan.empty((*weight.shape[1:], weight.shape[0]), weight.dtype)
    plan_copy(plan, weight.transpose(1, 2, 3, 0), out)
    return out.reshape(math.prod(weight.shape[1:]), weight.shape[0])


_im2col = Operation(_plan_im2col)
_filter_transform = Operation(_plan_filter_transform)
