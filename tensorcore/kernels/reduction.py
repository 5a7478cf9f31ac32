"""Sums or maxima over the middle axis of an (outer, rows, inner) tensor, in fp32 and in a fixed order."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32
from numba.cuda import libdevice

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.matrices import StridedMatrices, get_element_address
from tensorcore.kernels.scalar_functions import maximum
from tensorcore.kernels.vector_codec import make_vector_codec

THREAD_COUNT = 256
LOADS_IN_FLIGHT = 8


class ThreadField(NamedTuple):
    """`size` values, a power of two, in the bits of the thread index from `shift` on."""

    shift: int
    size: int


class ReductionParams(NamedTuple):
    """An item is one vector of the result. The grid's y splits the rows, and each split has a row of `out`."""

    x: StridedMatrices  # The column stride is from one vector to the next.
    out: StridedMatrices
    item_count: int
    vector_count: FastDivmod
    row_count: int
    rows_per_split: int
    item_lanes: ThreadField
    row_lanes: ThreadField
    input_scale: float
    output_scale: float
    square_input: bool
    sqrt_output: bool


@ptx.device
def _add(a: float, b: float) -> float:
    return ptx.add(a, b)


@ptx.device
def _get_lane(field: ThreadField) -> int:
    return int32((cuda.threadIdx.x >> field.shift) & (field.size - 1))


@functools.cache
def make_reduction_kernel(
    *, dtype: np.dtype, output_dtype: np.dtype, is_maximum: bool, vector_length: int, use_pdl: bool
) -> Kernel:
    word_count, load_vector, decode, _ = make_vector_codec(dtype, vector_length)
    store_vector = make_vector_codec(output_dtype, vector_length).store
    combine = maximum if is_maximum else _add
    identity = -math.inf if is_maximum else 0.0

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def reduction(params: ReductionParams) -> None:
        thread = cuda.threadIdx.x
        row_lane = _get_lane(params.row_lanes)
        lane_count = params.row_lanes.size
        item = int32(cuda.blockIdx.x * params.item_lanes.size + _get_lane(params.item_lanes))
        outer, vector = fast_divmod(min(item, int32(params.item_count - 1)), params.vector_count)
        address = get_element_address(params.x, outer, 0, vector)
        row_start = int32(cuda.blockIdx.y * params.rows_per_split)
        row_stop = min(int32(row_start + params.rows_per_split), params.row_count)
        accumulator = cuda.local.array(vector_length, float32)
        words = cuda.local.array((LOADS_IN_FLIGHT, word_count), int32)
        for i in ptx.unroll(vector_length):
            accumulator[i] = identity
        if use_pdl:
            ptx.wait_for_previous_kernel()
            ptx.start_next_kernel()
        for first_row in ptx.loop(row_start + row_lane, row_stop, lane_count * LOADS_IN_FLIGHT):
            for j in ptx.unroll(LOADS_IN_FLIGHT):
                row = min(int32(first_row + j * lane_count), int32(row_stop - 1))
                load_vector(words[j], address + row * params.x.row_stride)
            for j in ptx.unroll(LOADS_IN_FLIGHT):
                if int32(first_row + j * lane_count) < row_stop:
                    for i in ptx.unroll(vector_length):
                        value = decode(words[j], i)
                        factor = value if params.square_input else params.input_scale
                        accumulator[i] = combine(accumulator[i], ptx.multiply(value, factor))

        partials = cuda.shared.array((vector_length, THREAD_COUNT), float32)
        distance = int32(lane_count >> 1)
        while distance > 0:
            if (row_lane >= distance) & (row_lane < 2 * distance):
                for i in ptx.unroll(vector_length):
                    partials[i, thread] = accumulator[i]
            cuda.syncthreads()
            if row_lane < distance:
                for i in ptx.unroll(vector_length):
                    accumulator[i] = combine(accumulator[i], partials[i, thread + (distance << params.row_lanes.shift)])
            distance = int32(distance >> 1)
        if (row_lane == 0) & (item < params.item_count):
            for i in ptx.unroll(vector_length):
                accumulator[i] = ptx.multiply(accumulator[i], params.output_scale)
                if params.sqrt_output:
                    accumulator[i] = libdevice.fsqrt_rn(accumulator[i])
            store_vector(get_element_address(params.out, outer, cuda.blockIdx.y, vector), accumulator)

    return reduction
