"""The im2col kernel: a matrix row for each output pixel, with columns in (C, R, S) order.

A thread owns a few adjacent columns and iterates over rows, so it computes their filter taps once.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, int32, int64, uint8, uint32

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.elements import make_element_codec, make_vector_storer
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.types import DeviceAddress, Registers
from tensorcore.kernels.windows import ImageStrides, WindowAxis

THREAD_COUNT = 256
_OUT_OF_BOUNDS_TAP = 2**30  # a row offset that is outside every image

_load_shared = ptx.load("shared", 16)
_store_global = ptx.store("global", 16)


class Im2colMatrix(NamedTuple):
    """The output: one row for each pixel in `range(pixel_start, pixel_stop)`, zero-padded to `padded_column_count`."""

    address: DeviceAddress
    pixel_start: int
    pixel_stop: int
    column_count: int
    padded_column_count: int
    rows_per_block: int
    column_tile_count: FastDivmod
    # A window whose origin is in this top-left region of the image needs no bounds checks.
    unchecked_height: int
    unchecked_width: int


class Im2colDivisors(NamedTuple):
    """The divisors that decompose a column index into (c, r, s), and a row index into (n, p, q)."""

    window_width: FastDivmod
    window_height: FastDivmod
    output_width: FastDivmod
    output_height: FastDivmod


def get_rows_in_flight(vector_length: int) -> int:
    """Return how many rows a thread loads before it stores any."""
    return max(4 // vector_length, 1)


@ptx.device
def _copy_shared_to_global(destination: DeviceAddress, size_bytes: int) -> None:
    """Copy from the start of shared memory to an aligned address, with all threads of the block."""
    vector = cuda.local.array(4, int32)
    smem_base = ptx.dynamic_shared()
    thread_index = cuda.threadIdx.z * cuda.blockDim.y + cuda.threadIdx.y
    aligned_bytes = int32(size_bytes & -16)
    cuda.syncthreads()
    for offset in ptx.loop(thread_index * 16, aligned_bytes, cuda.blockDim.z * cuda.blockDim.y * 16):
        _load_shared(vector, smem_base + offset)
        _store_global(destination + offset, vector)
    tail_offset = aligned_bytes + thread_index
    if tail_offset < size_bytes:
        ptx.global_pointer(destination, uint8)[tail_offset] = ptx.shared_pointer(smem_base, uint8)[tail_offset]


@ptx.device
def _store_byte_vector(address: DeviceAddress, values: Registers) -> None:
    """Pack and store 16 bytes, in a third of the instructions that the compiler would emit."""
    words = cuda.local.array(4, int32)
    for i in ptx.unroll(4):
        low = ptx.permute_bytes(values[4 * i], values[4 * i + 1], 0x40)
        high = ptx.permute_bytes(values[4 * i + 2], values[4 * i + 3], 0x40)
        words[i] = ptx.permute_bytes(low, high, 0x5410)
    _store_global(address, words)


@functools.cache
def make_im2col_kernel(storage_dtype: np.dtype, vector_length: int, use_smem_staging: bool) -> Kernel:
    """A thread owns `vector_length` columns. The block's x and z index columns, and its y indexes rows.

    `use_smem_staging` is for rows that are not a multiple of 16 bytes: a block assembles whole rows in shared memory.
    """
    itemsize = storage_dtype.itemsize
    storage_type, _, _ = make_element_codec(storage_dtype)
    register_type = uint32 if itemsize < 4 else storage_type
    rows_in_flight = get_rows_in_flight(vector_length)
    is_byte_vector = itemsize == 1 and vector_length == 16
    store_vector = _store_byte_vector if is_byte_vector else make_vector_storer(storage_dtype, vector_length)

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def im2col(
        x: DeviceAddress,
        strides: ImageStrides,
        window_h: WindowAxis,
        window_w: WindowAxis,
        divisors: Im2colDivisors,
        matrix: Im2colMatrix,
    ) -> None:
        row_tile, column_tile = fast_divmod(cuda.blockIdx.x, matrix.column_tile_count)
        vector_index = (column_tile * cuda.blockDim.z + cuda.threadIdx.z) * cuda.blockDim.x + cuda.threadIdx.x
        first_column = int32(vector_index * vector_length)
        if first_column >= matrix.padded_column_count:
            return
        offsets = cuda.local.array(vector_length, int64)
        taps = cuda.local.array((vector_length, 2), int32)
        for i in ptx.unroll(vector_length):
            quotient, s = fast_divmod(int32(first_column + i), divisors.window_width)
            channel, r = fast_divmod(quotient, divisors.window_height)
            taps[i, 0] = r * window_h.dilation
            taps[i, 1] = s * window_w.dilation
            offsets[i] = channel * strides.channel + taps[i, 0] * strides.row + taps[i, 1] * strides.column
            if int32(first_column + i) >= matrix.column_count:
                taps[i, 0] = _OUT_OF_BOUNDS_TAP

        values = cuda.local.array((rows_in_flight, vector_length), register_type)
        tile_start = int32(matrix.pixel_start + row_tile * matrix.rows_per_block)
        tile_stop = int32(min(tile_start + matrix.rows_per_block, matrix.pixel_stop))
        pixel_stride = cuda.blockDim.y
        tile_address = matrix.address + (tile_start - matrix.pixel_start) * matrix.padded_column_count * itemsize
        destination = ptx.dynamic_shared() if use_smem_staging else tile_address
        destination += (cuda.threadIdx.y * matrix.padded_column_count + first_column) * itemsize
        for first_pixel in ptx.loop(tile_start + cuda.threadIdx.y, tile_stop, rows_in_flight * pixel_stride):
            for j in ptx.unroll(rows_in_flight):
                pixel = int32(min(int32(first_pixel + j * pixel_stride), int32(tile_stop - 1)))
                quotient, q = fast_divmod(pixel, divisors.output_width)
                image, p = fast_divmod(quotient, divisors.output_height)
                top = int32(p * window_h.stride - window_h.padding)
                left = int32(q * window_w.stride - window_w.padding)
                origin = x + image * strides.image + top * strides.row + left * strides.column
                if (uint32(top) < uint32(matrix.unchecked_height)) & (uint32(left) < uint32(matrix.unchecked_width)):
                    for i in ptx.unroll(vector_length):
                        values[j, i] = ptx.global_pointer(origin + offsets[i], storage_type)[0]
                    continue
                for i in ptx.unroll(vector_length):
                    row = uint32(top + taps[i, 0])
                    column = uint32(left + taps[i, 1])
                    values[j, i] = 0
                    if (row < uint32(window_h.length)) & (column < uint32(window_w.length)):
                        values[j, i] = ptx.global_pointer(origin + offsets[i], storage_type)[0]
            for j in ptx.unroll(rows_in_flight):
                if use_smem_staging:
                    for i in ptx.unroll(vector_length):
                        if int32(first_column + i) < matrix.column_count:
                            ptx.shared_pointer(destination, storage_type)[i] = values[j, i]
                elif int32(first_pixel + j * pixel_stride) < tile_stop:
                    store_vector(destination, values[j])
                destination += pixel_stride * matrix.padded_column_count * itemsize
        if use_smem_staging:
            tile_bytes = int32((tile_stop - tile_start) * matrix.padded_column_count * itemsize)
            _copy_shared_to_global(tile_address, tile_bytes)

    return im2col
