"""Separable resampling of images from tables of taps: padding, gathering, interpolation and adaptive pooling."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.scalar_functions import maximum
from tensorcore.kernels.types import DeviceAddress
from tensorcore.kernels.vector_codec import make_vector_codec
from tensorcore.kernels.windows import ImageStrides

THREAD_COUNT = 256


class TapTable(NamedTuple):
    """Output `i` of an axis reads the taps from `starts[i]` to `starts[i + 1]`, each an int32 index and a weight."""

    starts: DeviceAddress
    indices: DeviceAddress
    weights: DeviceAddress
    output_length: FastDivmod


class ResampleParams(NamedTuple):
    x: DeviceAddress
    out: DeviceAddress
    x_strides: ImageStrides  # The channel stride is from one vector to the next.
    out_strides: ImageStrides
    thread_count: int
    # Channel vectors are innermost or outermost in an image. The other count is 1.
    inner_vector_count: FastDivmod
    outer_vector_count: FastDivmod
    rows: TapTable
    columns: TapTable
    fill_value: float  # of an output with no taps


@ptx.device
def _get_tap_range(table: TapTable, output_index: int) -> tuple[int, int]:
    starts = ptx.global_pointer(table.starts, int32)
    return starts[output_index], starts[output_index + 1]


@functools.cache
def make_resample_kernel(*, dtype: np.dtype, is_maximum: bool, vector_length: int, use_pdl: bool) -> Kernel:
    """A thread computes a vector of channels of one output pixel: the weighted sum of its taps, or their maximum."""
    word_count, load_vector, decode, store_vector = make_vector_codec(dtype, vector_length)
    identity = -math.inf if is_maximum else -0.0

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def resample(params: ResampleParams) -> None:
        index = int32(cuda.blockIdx.x * THREAD_COUNT + cuda.threadIdx.x)
        if use_pdl:
            ptx.wait_for_previous_kernel()
            ptx.start_next_kernel()
        if index >= params.thread_count:
            return
        index, inner_vector = fast_divmod(index, params.inner_vector_count)
        index, out_column = fast_divmod(index, params.columns.output_length)
        index, out_row = fast_divmod(index, params.rows.output_length)
        image, outer_vector = fast_divmod(index, params.outer_vector_count)
        vector = int32(inner_vector + outer_vector)
        row_start, row_stop = _get_tap_range(params.rows, out_row)
        column_start, column_stop = _get_tap_range(params.columns, out_column)
        has_taps = (row_start < row_stop) & (column_start < column_stop)
        accumulator = cuda.local.array(vector_length, float32)
        words = cuda.local.array(word_count, int32)
        for i in ptx.unroll(vector_length):
            accumulator[i] = float32(identity) if has_taps else params.fill_value
        x = params.x + image * params.x_strides.image + vector * params.x_strides.channel
        for row_tap in ptx.loop(row_start, row_stop, 1):
            row_address = x + ptx.global_pointer(params.rows.indices, int32)[row_tap] * params.x_strides.row
            row_weight = ptx.global_pointer(params.rows.weights, float32)[row_tap]
            for column_tap in ptx.loop(column_start, column_stop, 1):
                column = ptx.global_pointer(params.columns.indices, int32)[column_tap]
                weight = ptx.multiply(row_weight, ptx.global_pointer(params.columns.weights, float32)[column_tap])
                load_vector(words, row_address + column * params.x_strides.column)
                for i in ptx.unroll(vector_length):
                    if is_maximum:
                        accumulator[i] = maximum(accumulator[i], decode(words, i))
                    else:
                        accumulator[i] = ptx.fma(decode(words, i), weight, accumulator[i])
        strides = params.out_strides
        offset = image * strides.image + out_row * strides.row + out_column * strides.column + vector * strides.channel
        store_vector(params.out + offset, accumulator)

    return resample
