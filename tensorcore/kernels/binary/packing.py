"""Kernels that pack signs into bits and unpack them."""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32, int64

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.binary.layer import sum_over_lanes
from tensorcore.kernels.elements import make_element_codec, make_vector_loader
from tensorcore.kernels.indexing import FastDivmod, fast_divmod, unsigned_divmod
from tensorcore.kernels.types import DeviceAddress, Int64

THREAD_COUNT = 256


class PackParams(NamedTuple):
    """An (outer, length, inner) array to pack along its middle axis. Each thread reads one segment of that axis."""

    address: DeviceAddress
    byte_strides: tuple[Int64, ...]
    length: int
    segment_count: FastDivmod
    inner_size: FastDivmod
    is_segment_fastest: bool  # whether consecutive threads differ in the segment index, or in the inner index
    thread_count: int


def get_segment_length(dtype: np.dtype, is_vectorized: bool) -> int:
    """Return the number of elements that one thread reads: two 16-byte vectors, or else those of one word."""
    return 32 // dtype.itemsize if is_vectorized else 32


@functools.cache
def make_pack_kernel(dtype: np.dtype, is_vectorized: bool) -> Kernel:
    """With `is_vectorized`, the packed axis is contiguous and aligned, and adjacent lanes combine to form a word."""
    storage_type, decode, _ = make_element_codec(dtype)
    segment_length = get_segment_length(dtype, is_vectorized)
    load_segment = make_vector_loader(dtype, segment_length)
    lanes_per_word = 32 // segment_length

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def pack_bits(params: PackParams, words: DeviceAddress) -> None:
        thread = int32(cuda.blockIdx.x * THREAD_COUNT + cuda.threadIdx.x)
        if params.is_segment_fastest:
            row, segment = fast_divmod(thread, params.segment_count)
            outer, inner = fast_divmod(row, params.inner_size)
        else:
            quotient, inner = fast_divmod(thread, params.inner_size)
            outer, segment = fast_divmod(quotient, params.segment_count)
        strides = params.byte_strides
        address = params.address + outer * strides[0] + segment * segment_length * strides[1] + inner * strides[2]
        remaining_count = int32(params.length - segment * segment_length if thread < params.thread_count else 0)
        bits = int32(0)
        if remaining_count >= segment_length:
            values = cuda.local.array(segment_length, storage_type)
            if is_vectorized:
                load_segment(values, address)
            else:
                for i in ptx.unroll(segment_length):
                    values[i] = ptx.global_pointer(address + i * strides[1], storage_type)[0]
            for i in ptx.unroll(segment_length):
                bits = int32(bits | ((decode(values[i]) >= float32(0)) << i))
        else:
            for i in ptx.loop(0, remaining_count, 1):
                value = decode(ptx.global_pointer(address + i * strides[1], storage_type)[0])
                bits = int32(bits | ((value >= float32(0)) << i))
        bits = sum_over_lanes(int32(bits << ((segment * segment_length) & 31)), thread, lanes_per_word)
        if thread < params.thread_count and (segment & (lanes_per_word - 1)) == 0:
            segment_index = (outer * params.inner_size.value + inner) * params.segment_count.value + segment
            word_index, _ = unsigned_divmod(segment_index, lanes_per_word)
            ptx.global_pointer(words, int32)[word_index] = bits

    return pack_bits


@functools.cache
def make_unpack_kernel(dtype: np.dtype) -> Kernel:
    """Each warp expands the four words of one 16-byte vector."""
    storage_type, _, encode = make_element_codec(dtype)

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def unpack_bits(
        words: DeviceAddress, values: DeviceAddress, length: int, vectors_per_row: FastDivmod, vector_count: int
    ) -> None:
        vector = int32(cuda.blockIdx.x * (THREAD_COUNT // 32) + (cuda.threadIdx.x >> 5))
        lane = cuda.threadIdx.x & 31
        row, vector_in_row = fast_divmod(vector, vectors_per_row)
        for i in ptx.unroll(4):
            index = vector_in_row * 128 + i * 32 + lane
            if vector < vector_count and index < length:
                bit = (ptx.global_pointer(words, int32)[4 * vector + i] >> lane) & 1
                sign = encode(float32(1 if bit else -1))
                ptx.global_pointer(values, storage_type)[int64(row) * length + index] = sign

    return unpack_bits
