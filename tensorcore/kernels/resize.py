"""Resize, crop and normalize images of different sizes, with Pillow's antialiasing.

A thread computes a short column of output pixels, which share the horizontal filtering of each source row.
"""

import math
from typing import NamedTuple

from numba import cuda, float32, int32, uint8

from tensorcore import ptx
from tensorcore.kernels.types import DeviceAddress, DeviceArray, Registers

#: The columns of the image table. Strides are in bytes, and are negative or swapped to flip or rotate the image.
OFFSET, X_STRIDE, Y_STRIDE, WIDTH, HEIGHT, RESIZED_WIDTH, RESIZED_HEIGHT, CROP_LEFT, CROP_TOP = range(9)
ROWS_PER_THREAD = 8


class FilterSupport(NamedTuple):
    """The source pixels `range(start, stop)` that contribute to one output pixel, along one axis."""

    start: int
    stop: int
    center: float
    inverse_scale: float  # converts a distance in source pixels to the filter's argument


@ptx.device
def _evaluate_filter(distance: float, is_bicubic: bool) -> float:
    """Return the triangle filter of radius 1, or Keys's cubic of radius 2 with a = −0.5."""
    x = min(abs(distance), float32(2 if is_bicubic else 1))
    if not is_bicubic:
        return float32(1) - x
    if x < float32(1):
        return (float32(1.5) * x - float32(2.5)) * x * x + float32(1)
    return ((float32(2.5) - float32(0.5) * x) * x - float32(4)) * x + float32(2)


@ptx.device
def _get_filter_support(coordinate: int, source_size: int, resized_size: int, is_bicubic: bool) -> FilterSupport:
    """Downscaling widens the filter by the same factor, which removes aliasing."""
    scale = float32(source_size) / float32(resized_size)
    center = (float32(coordinate) + float32(0.5)) * scale
    filter_scale = max(scale, float32(1))
    radius = filter_scale + filter_scale if is_bicubic else filter_scale
    return FilterSupport(
        start=max(int32(center - radius + float32(0.5)), int32(0)),
        stop=min(int32(center + radius + float32(0.5)), source_size),
        center=center - float32(0.5),
        inverse_scale=float32(1) / filter_scale,
    )


@ptx.device
def _round_to_uint8(value: float) -> float:
    """Round and clamp, since Pillow stores the result of each pass as uint8."""
    return min(max(math.floor(value + float32(0.5)), float32(0)), float32(255))


@ptx.device
def _filter_row(
    rgb: Registers, row_address: DeviceAddress, stride_bytes: int, support: FilterSupport, is_bicubic: bool
) -> None:
    """Compute one pixel of the horizontal pass into `rgb`."""
    red = float32(0)
    green = float32(0)
    blue = float32(0)
    weight_sum = float32(0)
    for column in ptx.loop(support.start, support.stop, 1):
        weight = _evaluate_filter((float32(column) - support.center) * support.inverse_scale, is_bicubic)
        pixel = ptx.global_pointer(row_address + column * stride_bytes, uint8)
        red += weight * float32(pixel[0])
        green += weight * float32(pixel[1])
        blue += weight * float32(pixel[2])
        weight_sum += weight
    reciprocal = float32(1) / weight_sum
    rgb[0] = _round_to_uint8(red * reciprocal)
    rgb[1] = _round_to_uint8(green * reciprocal)
    rgb[2] = _round_to_uint8(blue * reciprocal)


@cuda.jit
def resize(
    pixels: DeviceArray,
    table: DeviceArray,
    out: DeviceArray,
    is_bicubic: bool,
    scale: tuple[float, ...],
    bias: tuple[float, ...],
) -> None:
    """`out[n, y, x] = resized * scale + bias`, where `table[n]` locates the RGB bytes of image `n` in `pixels`."""
    n = cuda.blockIdx.x
    x = cuda.blockIdx.z * cuda.blockDim.x + cuda.threadIdx.x
    y = (cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y) * ROWS_PER_THREAD
    if y >= out.shape[1] or x >= out.shape[2]:
        return
    image = table[n]
    origin = ptx.address(pixels) + image[OFFSET]
    x_stride = image[X_STRIDE]
    y_stride = image[Y_STRIDE]
    x_support = _get_filter_support(int32(image[CROP_LEFT] + x), image[WIDTH], image[RESIZED_WIDTH], is_bicubic)
    y_support = _get_filter_support(int32(image[CROP_TOP] + y), image[HEIGHT], image[RESIZED_HEIGHT], is_bicubic)
    centers = cuda.local.array(ROWS_PER_THREAD, float32)
    rgb = cuda.local.array(3, float32)
    accumulator = cuda.local.array((ROWS_PER_THREAD, 3), float32)
    weight_sums = cuda.local.array(ROWS_PER_THREAD, float32)
    for i in ptx.unroll(ROWS_PER_THREAD):
        support = _get_filter_support(int32(image[CROP_TOP] + y + i), image[HEIGHT], image[RESIZED_HEIGHT], is_bicubic)
        row_stop = support.stop
        centers[i] = support.center
        accumulator[i, 0] = 0
        accumulator[i, 1] = 0
        accumulator[i, 2] = 0
        weight_sums[i] = 0

    for row in ptx.loop(y_support.start, row_stop, 1):
        _filter_row(rgb, origin + row * y_stride, x_stride, x_support, is_bicubic)
        for i in ptx.unroll(ROWS_PER_THREAD):
            weight = _evaluate_filter((float32(row) - centers[i]) * y_support.inverse_scale, is_bicubic)
            weight_sums[i] += weight
            for channel in ptx.unroll(3):
                accumulator[i, channel] += weight * rgb[channel]
    for i in ptx.unroll(ROWS_PER_THREAD):
        if y + i < out.shape[1]:
            reciprocal = float32(1) / weight_sums[i]
            for channel in ptx.unroll(3):
                resized = _round_to_uint8(accumulator[i, channel] * reciprocal)
                out[n, y + i, x, channel] = ptx.narrow(resized * scale[channel] + bias[channel], out)
