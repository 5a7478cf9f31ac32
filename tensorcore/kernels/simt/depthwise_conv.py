"""Depthwise convolution of channels-last images on CUDA cores, accumulated in fp32.

A thread computes a vector of channels for a few adjacent pixels of one output row. It loads and converts each input
pixel of a filter row once, and uses it for every output whose window covers it.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32, uint32

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.epilogue.expression import EpilogueParams, EpilogueSpec
from tensorcore.kernels.epilogue.vectors import make_vector_epilogue
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.types import DeviceAddress, Int64, Registers
from tensorcore.kernels.vector_codec import make_vector_codec
from tensorcore.kernels.windows import WindowAxis

THREAD_COUNT = 128
# This allows 168 registers. Left to itself, ptxas saves registers by delaying each load until just before its use.
_MIN_BLOCKS_PER_SM = 3


class DepthwiseTile(NamedTuple):
    """What the kernel is compiled for. A dilated filter needs a `pixel_count` of 1."""

    pixel_count: int
    vector_length: int
    filter_width: int
    stride: int  # along a row
    unrolled_row_count: int  # The filter's height is a multiple of it.


class DepthwiseParams(NamedTuple):
    x: DeviceAddress
    image_stride_bytes: Int64
    row_stride_bytes: Int64
    pixel_stride_bytes: Int64
    tap_step_bytes: Int64  # between the pixels that adjacent taps of a filter row read
    weight: DeviceAddress  # (R, S, C) in fp32
    tap_stride_bytes: int
    thread_count: int
    vector_count: FastDivmod
    output_height: FastDivmod
    strip_count: FastDivmod  # of an output row
    output_width: int
    window_h: WindowAxis
    window_w: WindowAxis


@functools.cache
def make_depthwise_kernel(
    dtype: np.dtype, spec: EpilogueSpec, tile: DepthwiseTile, supports_packed_cvt: bool, use_pdl: bool
) -> Kernel:
    pixel_count, vector_length, filter_width, stride, unrolled_row_count = tile
    column_count = (pixel_count - 1) * stride + filter_width
    value_count = pixel_count * vector_length
    vector_bytes = vector_length * dtype.itemsize
    word_count, load_vector, decode, _ = make_vector_codec(dtype, vector_length)
    _, load_weights, decode_weight, _ = make_vector_codec(np.dtype(np.float32), vector_length)
    store_rows = make_vector_epilogue(spec, pixel_count, 1, vector_length, supports_packed_cvt)

    @ptx.device
    def load_row(words: Registers, params: DepthwiseParams, address: int, row: int, left: int) -> None:
        """`address` is that of column `left` in row 0. Pixels outside the image are zeros."""
        width = uint32(params.window_w.length if uint32(row) < uint32(params.window_h.length) else 0)
        address += row * params.row_stride_bytes
        for j in ptx.unroll(column_count):
            for i in ptx.unroll(word_count):
                words[j, i] = 0
            if uint32(left + j * params.window_w.dilation) < width:
                load_vector(words[j], address)
            address += params.tap_step_bytes

    @ptx.device
    def accumulate_row(accumulator: Registers, words: Registers, params: DepthwiseParams, weight_address: int) -> None:
        weights = cuda.local.array((filter_width, vector_length), int32)
        for tap in ptx.unroll(filter_width):
            load_weights(weights[tap], weight_address + int32(tap * params.tap_stride_bytes))
        for j in ptx.unroll(column_count):
            for i in ptx.unroll(vector_length):
                value = decode(words[j], i)
                for pixel in ptx.unroll(pixel_count):
                    tap = j - pixel * stride
                    if (tap >= 0) & (tap < filter_width):
                        index = pixel * vector_length + i
                        accumulator[index] = ptx.fma(value, decode_weight(weights[tap], i), accumulator[index])

    @cuda.jit(launch_bounds=(THREAD_COUNT, _MIN_BLOCKS_PER_SM))
    def depthwise_conv(params: DepthwiseParams, epilogue: EpilogueParams) -> None:
        index = int32(cuda.blockIdx.x * THREAD_COUNT + cuda.threadIdx.x)
        is_valid = index < params.thread_count
        # Output rows vary faster than strips, so that the threads of a block share input rows in L1.
        index, vector = fast_divmod(index, params.vector_count)
        index, out_row = fast_divmod(index, params.output_height)
        image, strip = fast_divmod(index, params.strip_count)
        out_column = int32(strip * pixel_count)
        top = int32(out_row * params.window_h.stride - params.window_h.padding)
        left = int32(out_column * stride - params.window_w.padding)
        x = params.x + image * params.image_stride_bytes + left * params.pixel_stride_bytes + vector * vector_bytes
        weight = params.weight + vector * (vector_length * 4)
        accumulator = cuda.local.array(value_count, float32)
        words = cuda.local.array((unrolled_row_count, column_count, word_count), int32)
        for i in ptx.unroll(value_count):
            accumulator[i] = 0
        if use_pdl:
            ptx.wait_for_previous_kernel()
            ptx.start_next_kernel()
        if not is_valid:
            return
        for first_row in ptx.loop(0, params.window_h.size, unrolled_row_count):
            for r in ptx.unroll(unrolled_row_count):
                load_row(words[r], params, x, int32(top + (first_row + r) * params.window_h.dilation), left)
            for r in ptx.unroll(unrolled_row_count):
                accumulate_row(accumulator, words[r], params, weight)
                weight += int32(filter_width * params.tap_stride_bytes)
        row_start = int32((image * params.output_height.value + out_row) * params.output_width)
        row_stop = int32(row_start + params.output_width)
        store_rows(accumulator, epilogue, int32(row_start + out_column), row_stop, int32(vector * vector_length))

    return depthwise_conv
