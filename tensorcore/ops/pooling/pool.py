"""`max_pool2d` and `avg_pool2d`, with PyTorch's arguments."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tensorcore.dtypes import FLOAT_DTYPES, INTEGER_DTYPES
from tensorcore.kernels.indexing import make_fast_divmod
from tensorcore.kernels.pool import THREAD_COUNT, AverageParams, PoolMode, ThreadLayout, make_pool_kernel
from tensorcore.ops import images
from tensorcore.ops.tracing import traceable
from tensorcore.ops.validation import IntOrPair, check_dtype, parse_int_pair
from tensorcore.ops.window import Pair, Window
from tensorcore.runtime.operation import Operation
from tensorcore.runtime.plan import Plan
from tensorcore.runtime.tensor import ALIGNMENT, Tensor, ceil_div

_MAX_GRID_THREAD_COUNT = 2**31 - THREAD_COUNT
_STRIDED_VECTOR_LENGTH = 4  # channels that share one thread's index arithmetic when they cannot share a vector load


@traceable
def max_pool2d(
    input: Any,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    dilation: IntOrPair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the maximum of each window, or NaN if the window contains one.

    With `return_indices`, also return the index of each maximum, as `row * width + column`.
    """
    window = parse_window(kernel_size, stride, padding, dilation)
    return _max_pool2d((input,), window, bool(ceil_mode), bool(return_indices))


@traceable
def avg_pool2d(
    input: Any,
    kernel_size: IntOrPair,
    stride: IntOrPair | None = None,
    padding: IntOrPair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Return the mean of each window. fp16 and bf16 accumulate in fp32."""
    if divisor_override == 0:
        raise ValueError("divisor_override must not be zero")
    average = AverageParams(divisor_override=int(divisor_override or 0), count_include_pad=bool(count_include_pad))
    return _avg_pool2d((input,), parse_window(kernel_size, stride, padding, 1), bool(ceil_mode), average)


def plan_max_pool(plan: Plan, x: Tensor, out: Tensor, window: Window) -> None:
    """`x` is (N, H, W, C) and `out` (N, P, Q, C), with any strides."""
    _plan_pool(plan, PoolMode.MAX, x, out, window)


def plan_avg_pool(plan: Plan, x: Tensor, out: Tensor, window: Window, average: AverageParams) -> None:
    """The tensors are as in `plan_max_pool`."""
    _plan_pool(plan, PoolMode.AVERAGE, x, out, window, average=average)


def check_pooled_size(window: Window, height: int, width: int, ceil_mode: bool) -> Pair:
    """Return the output height and width. Raise ValueError if `window` is invalid or does not fit the image."""
    if any(2 * padding > size > 0 for padding, size in zip(window.padding, window.size, strict=True)):
        raise ValueError(f"padding {window.padding} must be at most half of kernel_size {window.size}")
    if any(window.extra_padding):
        raise ValueError(f"a pool's padding is symmetric, so extra_padding cannot be {window.extra_padding}")
    if ceil_mode:
        height, width = _extend_for_ceil_mode(window, height, width)
    return images.check_output_size(window, height, width)


def parse_window(kernel_size: IntOrPair, stride: IntOrPair | None, padding: IntOrPair, dilation: IntOrPair) -> Window:
    size = parse_int_pair(kernel_size, "kernel_size")
    return Window(
        size=size,
        stride=size if stride is None else parse_int_pair(stride, "stride"),
        padding=parse_int_pair(padding, "padding"),
        dilation=parse_int_pair(dilation, "dilation"),
    )


def _plan_max_pool2d(
    plan: Plan, x: Tensor, window: Window, ceil_mode: bool, return_indices: bool
) -> Tensor | tuple[Tensor, Tensor]:
    check_dtype("max_pool2d", x, FLOAT_DTYPES + INTEGER_DTYPES)
    x_nhwc = images.view_as_nhwc(x)
    out = _allocate_output(plan, x_nhwc, window, ceil_mode, x.dtype)
    if not return_indices:
        plan_max_pool(plan, x_nhwc, out, window)
        return images.view_as_nchw(x, out)
    if math.prod(x_nhwc.shape[1:3]) >= 2**31:
        raise ValueError(f"return_indices needs images of fewer than 2^31 pixels, not {x_nhwc.shape[1:3]}")
    indices = _allocate_output(plan, x_nhwc, window, ceil_mode, np.int64)
    _plan_pool(plan, PoolMode.MAX_WITH_INDICES, x_nhwc, out, window, indices=indices)
    return images.view_as_nchw(x, out), images.view_as_nchw(x, indices)


def _plan_avg_pool2d(plan: Plan, x: Tensor, window: Window, ceil_mode: bool, average: AverageParams) -> Tensor:
    check_dtype("avg_pool2d", x, FLOAT_DTYPES)
    x_nhwc = images.view_as_nhwc(x)
    out = _allocate_output(plan, x_nhwc, window, ceil_mode, x.dtype)
    plan_avg_pool(plan, x_nhwc, out, window, average)
    return images.view_as_nchw(x, out)


def _allocate_output(plan: Plan, x: Tensor, window: Window, ceil_mode: bool, dtype: DTypeLike) -> Tensor:
    batch_size, height, width, channel_count = x.shape
    shape = (batch_size, *check_pooled_size(window, height, width, ceil_mode), channel_count)
    return images.allocate_images(plan, shape, dtype, images.is_channels_last(x))


def _extend_for_ceil_mode(window: Window, height: int, width: int) -> Pair:
    """Return an image size that also fits a last, partial window, if that window starts inside the actual image."""
    axes = zip((height, width), window.stride, window.padding, window.span, strict=True)
    extended_height, extended_width = (
        length + max(min(stride - 1, span - padding - 1), 0) if length else 0 for length, stride, padding, span in axes
    )
    return extended_height, extended_width


def _plan_pool(
    plan: Plan,
    mode: PoolMode,
    x: Tensor,
    out: Tensor,
    window: Window,
    indices: Tensor | None = None,
    average: AverageParams | None = None,
) -> None:
    if not out.size:
        return
    batch_size, output_height, output_width, channel_count = out.shape
    is_vectorized = x.is_aligned and out.is_aligned and channel_count * x.dtype.itemsize % ALIGNMENT == 0
    vector_length = ALIGNMENT // x.dtype.itemsize if is_vectorized else _STRIDED_VECTOR_LENGTH
    vector_count = ceil_div(channel_count, vector_length)
    is_channels_last = images.is_channels_last(out)
    threads_per_image = vector_count * output_height * output_width
    if threads_per_image > _MAX_GRID_THREAD_COUNT:
        image_shape = (channel_count, output_height, output_width)
        raise ValueError(f"one pooled image of shape {image_shape} exceeds the limit of 2^31 elements")
    kernel = make_pool_kernel(
        dtype=x.dtype,
        mode=mode,
        vector_length=vector_length,
        is_vectorized=is_vectorized,
        taps_in_flight=3 if window.size[1] > 2 else 2,
        supports_nan_max=plan.target.supports_nan_max,
        use_pdl=plan.target.supports_pdl,
    )
    images_per_launch = _MAX_GRID_THREAD_COUNT // threads_per_image
    for first_image in range(0, batch_size, images_per_launch):
        layout = ThreadLayout(
            thread_count=min(batch_size - first_image, images_per_launch) * threads_per_image,
            channel_count=channel_count,
            inner_vector_count=make_fast_divmod(vector_count if is_channels_last else 1),
            output_width=make_fast_divmod(output_width),
            output_height=make_fast_divmod(output_height),
            outer_vector_count=make_fast_divmod(1 if is_channels_last else vector_count),
        )
        plan.launch(
            kernel,
            ceil_div(layout.thread_count, THREAD_COUNT),
            THREAD_COUNT,
            x[first_image:].address,
            out[first_image:].address,
            (indices or out)[first_image:].address,
            layout,
            images.get_image_strides(x),
            images.get_image_strides(out),
            *images.get_window_axes(x, window),
            average or AverageParams(),
            use_pdl=plan.target.supports_pdl,
        )


_max_pool2d = Operation(_plan_max_pool2d)
_avg_pool2d = Operation(_plan_avg_pool2d)
