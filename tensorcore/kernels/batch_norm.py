"""Batch normalization for inference, on a matrix whose rows are images or pixels and whose columns map to channels."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import cuda, int32

from tensorcore import ptx
from tensorcore.dtypes import get_accumulator_dtype
from tensorcore.jit.numba_compat import Kernel, get_numba_type
from tensorcore.kernels.elements import make_element_codec, make_tagged_loader, make_vector_loader, make_vector_storer
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.types import DeviceAddress, Int64, Scalar
from tensorcore.kernels.vectors import ABSENT, TaggedVector

THREAD_COUNT = 256
MAX_BLOCK_X = 64  # threads along a row
ROWS_PER_THREAD = 8  # A thread loads the coefficients of its columns once, and applies them to this many rows.
_LOADS_IN_FLIGHT = 4
_COEFFICIENT_COUNT = 3
_MEAN, _SCALE, _BIAS = range(_COEFFICIENT_COUNT)


class BatchNormParams(NamedTuple):
    """The per-channel statistics and affine parameters. `eps` has the accumulator type."""

    mean: TaggedVector
    variance: TaggedVector
    weight: TaggedVector
    bias: TaggedVector
    eps: Scalar


@functools.cache
def make_batch_norm_kernel(dtype: np.dtype, vector_length: int) -> Kernel:
    """Rows are contiguous and aligned to `vector_length` elements, which one thread processes."""
    itemsize = dtype.itemsize
    storage_type, decode, _ = make_element_codec(dtype)
    accumulator_dtype = get_accumulator_dtype(dtype)
    accumulator_type = get_numba_type(accumulator_dtype)
    load_vector = make_vector_loader(dtype, vector_length)
    store_vector = make_vector_storer(dtype, vector_length)
    load_parameter = make_tagged_loader(dtype)
    load_coefficients = make_vector_loader(accumulator_dtype, vector_length, "shared")
    max_tile_column_count = MAX_BLOCK_X * vector_length

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def batch_norm(
        x: DeviceAddress,
        out: DeviceAddress,
        row_count: Int64,
        column_count: int,
        columns_per_channel: FastDivmod,
        column_tile_count: FastDivmod,
        params: BatchNormParams,
    ) -> None:
        row_tile, column_tile = fast_divmod(cuda.blockIdx.x, column_tile_count)
        tile_start = column_tile * cuda.blockDim.x * vector_length
        tile_column_count = cuda.blockDim.x * vector_length
        smem = cuda.shared.array((_COEFFICIENT_COUNT, max_tile_column_count), accumulator_type, alignment=16)
        thread_index = cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x
        valid_column_count = min(tile_column_count, column_count - tile_start)
        for i in ptx.loop(thread_index, valid_column_count, cuda.blockDim.x * cuda.blockDim.y):
            channel, _ = fast_divmod(int32(tile_start + i), columns_per_channel)
            weight = accumulator_type(1) if params.weight.tag == ABSENT else load_parameter(params.weight, channel)
            channel_mean = load_parameter(params.mean, channel)
            channel_bias = load_parameter(params.bias, channel)
            smem[_MEAN, i] = channel_mean
            smem[_BIAS, i] = channel_bias
            smem[_SCALE, i] = weight / math.sqrt(load_parameter(params.variance, channel) + params.eps)
        cuda.syncthreads()
        column = tile_start + cuda.threadIdx.x * vector_length
        if column >= column_count:
            return
        coefficients = cuda.local.array((_COEFFICIENT_COUNT, vector_length), accumulator_type)
        for i in ptx.unroll(_COEFFICIENT_COUNT):
            address = ptx.shared_address(smem[i]) + cuda.threadIdx.x * vector_length * smem.itemsize
            load_coefficients(coefficients[i], address)
        mean = coefficients[_MEAN]
        scale = coefficients[_SCALE]
        bias = coefficients[_BIAS]

        values = cuda.local.array((_LOADS_IN_FLIGHT, vector_length), storage_type, alignment=16)
        results = cuda.local.array(vector_length, accumulator_type)
        row = row_tile * cuda.blockDim.y * ROWS_PER_THREAD + cuda.threadIdx.y
        stride_bytes = cuda.blockDim.y * column_count * itemsize
        offset = (row * column_count + column) * itemsize
        for _iteration in ptx.loop(0, ROWS_PER_THREAD, _LOADS_IN_FLIGHT):
            for j in ptx.unroll(_LOADS_IN_FLIGHT):
                if row + j * cuda.blockDim.y < row_count:
                    load_vector(values[j], x + offset + j * stride_bytes)
            for j in ptx.unroll(_LOADS_IN_FLIGHT):
                if row + j * cuda.blockDim.y < row_count:
                    for i in ptx.unroll(vector_length):
                        results[i] = cuda.fma(decode(values[j, i]) - mean[i], scale[i], bias[i])
                    store_vector(out + offset + j * stride_bytes, results)
            row += _LOADS_IN_FLIGHT * cuda.blockDim.y
            offset += _LOADS_IN_FLIGHT * stride_bytes

    return batch_norm
