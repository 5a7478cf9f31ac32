"""Layer norm and softmax along contiguous rows: two reductions of a row, then an elementwise pass.

A row belongs to a power-of-two number of threads, which keep it in registers. One that is too long for that is loaded
again for each pass, a chunk at a time.
"""

import enum
import functools
import math
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32
from numba.cuda import libdevice

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.epilogue.activations import LOG2_E
from tensorcore.kernels.scalar_functions import maximum
from tensorcore.kernels.types import DeviceAddress, Int64, Registers
from tensorcore.kernels.vector_codec import make_vector_codec

THREAD_COUNT = 256
_WARP_COUNT = THREAD_COUNT // 32


class RowFunction(enum.Enum):
    LAYER_NORM = enum.auto()
    SOFTMAX = enum.auto()
    LOG_SOFTMAX = enum.auto()


class RowParams(NamedTuple):
    x: DeviceAddress
    out: DeviceAddress
    x_row_stride: Int64
    out_row_stride: Int64
    row_count: int
    vector_count: int  # of a row
    lane_bits: int  # A row has 2 ** lane_bits threads.
    # Layer norm. An absent weight or bias has the address 0.
    weight: DeviceAddress
    bias: DeviceAddress
    inverse_length: float
    eps: float
    # Softmax. Whether a row whose values are all -inf gives zeros, as in attention, instead of NaN.
    zero_masked_rows: bool


@ptx.device
def _add(a: float, b: float) -> float:
    return ptx.add(a, b)


@functools.cache
def _make_row_reducer(combine: ptx.Op) -> ptx.Op:
    @ptx.device
    def reduce_row(value: float, lane_bits: int, warp_values: Registers) -> float:
        """Combine the values of a row's threads, and give each of them the result."""
        for bit in ptx.unroll(5):
            if bit < lane_bits:
                value = combine(value, cuda.shfl_xor_sync(-1, value, 1 << bit))
        if lane_bits > 5:
            warp = int32(cuda.threadIdx.x >> 5)
            if cuda.threadIdx.x & 31 == 0:
                warp_values[warp] = value
            cuda.syncthreads()
            warp_count = int32(1 << (lane_bits - 5))
            first_warp = int32(warp & -warp_count)
            value = warp_values[first_warp]
            for other_warp in ptx.loop(first_warp + 1, first_warp + warp_count, 1):
                value = combine(value, warp_values[other_warp])
        return value

    return reduce_row


@functools.cache
def make_row_kernel(
    *,
    function: RowFunction,
    dtype: np.dtype,
    output_dtype: np.dtype,
    affine_dtype: np.dtype,
    vector_length: int,
    vectors_per_thread: int,
    supports_packed_cvt: bool,
    use_pdl: bool,
) -> Kernel:
    """The center is the mean or the maximum. The spread is the sum of squares or of exponentials around it.

    With one vector for each thread, a row must fit its threads, and the weight and bias are loaded along with it.
    """
    is_layer_norm = function is RowFunction.LAYER_NORM
    is_softmax = function is RowFunction.SOFTMAX
    preloads_affine = is_layer_norm and vectors_per_thread == 1
    word_count, load_vector, decode, _ = make_vector_codec(dtype, vector_length)
    affine_word_count, load_affine_vector, decode_affine, _ = make_vector_codec(affine_dtype, vector_length)
    store_vector = make_vector_codec(output_dtype, vector_length, supports_packed_cvt).store
    input_bytes, output_bytes, affine_bytes = (
        vector_length * item.itemsize for item in (dtype, output_dtype, affine_dtype)
    )
    combine = _add if is_layer_norm else maximum
    identity = 0.0 if is_layer_norm else -math.inf
    reduce_center = _make_row_reducer(combine)
    reduce_spread = _make_row_reducer(_add)

    @ptx.device
    def load_chunk(words: Registers, address: int, first_vector: int, params: RowParams) -> None:
        for j in ptx.unroll(vectors_per_thread):
            vector = min(int32(first_vector + (j << params.lane_bits)), int32(params.vector_count - 1))
            load_vector(words[j], address + vector * input_bytes)

    @ptx.device
    def load_affine(words: Registers, vector: int, params: RowParams) -> None:
        if params.weight != 0:
            load_affine_vector(words[0], params.weight + vector * affine_bytes)
        if params.bias != 0:
            load_affine_vector(words[1], params.bias + vector * affine_bytes)

    @ptx.device
    def apply_affine(values: Registers, words: Registers, params: RowParams) -> None:
        if params.weight != 0:
            for i in ptx.unroll(vector_length):
                values[i] = ptx.multiply(values[i], decode_affine(words[0], i))
        if params.bias != 0:
            for i in ptx.unroll(vector_length):
                values[i] = ptx.add(values[i], decode_affine(words[1], i))

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def normalize_rows(params: RowParams) -> None:
        lane_bits = params.lane_bits
        lane = int32(cuda.threadIdx.x & ((1 << lane_bits) - 1))
        row = int32(cuda.blockIdx.x * (THREAD_COUNT >> lane_bits) + (cuda.threadIdx.x >> lane_bits))
        x = params.x + min(row, int32(params.row_count - 1)) * params.x_row_stride
        chunk_size = int32(vectors_per_thread << lane_bits)
        needs_reload = vectors_per_thread > 1 and params.vector_count > chunk_size
        words = cuda.local.array((vectors_per_thread, word_count), int32)
        affine_words = cuda.local.array((2, affine_word_count), int32)
        warp_values = cuda.shared.array((2, _WARP_COUNT), float32)
        if use_pdl:
            ptx.wait_for_previous_kernel()
            ptx.start_next_kernel()
        if preloads_affine:
            load_affine(affine_words, min(lane, int32(params.vector_count - 1)), params)

        center = float32(identity)
        for first_vector in ptx.loop(lane, params.vector_count, chunk_size):
            load_chunk(words, x, first_vector, params)
            for j in ptx.unroll(vectors_per_thread):
                if int32(first_vector + (j << lane_bits)) < params.vector_count:
                    for i in ptx.unroll(vector_length):
                        center = combine(center, decode(words[j], i))
        center = reduce_center(center, lane_bits, warp_values[0])
        if is_layer_norm:
            center = ptx.multiply(center, params.inverse_length)
        is_masked = params.zero_masked_rows & (center == float32(-math.inf))
        if is_masked:
            center = float32(0)

        spread = float32(0)
        for first_vector in ptx.loop(lane, params.vector_count, chunk_size):
            if needs_reload:
                load_chunk(words, x, first_vector, params)
            for j in ptx.unroll(vectors_per_thread):
                if int32(first_vector + (j << lane_bits)) < params.vector_count:
                    for i in ptx.unroll(vector_length):
                        difference = ptx.add(decode(words[j], i), -center)
                        if is_layer_norm:
                            spread = ptx.fma(difference, difference, spread)
                        else:
                            spread = ptx.add(spread, ptx.exp2(ptx.multiply(difference, LOG2_E)))
        spread = reduce_spread(spread, lane_bits, warp_values[1])
        if is_layer_norm:
            factor = libdevice.rsqrtf(ptx.fma(spread, params.inverse_length, params.eps))
        elif is_softmax:
            factor = float32(0) if is_masked else ptx.reciprocal(spread)
        else:
            factor = libdevice.logf(spread)

        if row >= params.row_count:
            return
        out = params.out + row * params.out_row_stride
        values = cuda.local.array(vector_length, float32)
        for first_vector in ptx.loop(lane, params.vector_count, chunk_size):
            if needs_reload:
                load_chunk(words, x, first_vector, params)
            for j in ptx.unroll(vectors_per_thread):
                vector = int32(first_vector + (j << lane_bits))
                if vector < params.vector_count:
                    for i in ptx.unroll(vector_length):
                        difference = ptx.add(decode(words[j], i), -center)
                        if is_layer_norm:
                            values[i] = ptx.multiply(difference, factor)
                        elif is_softmax:
                            values[i] = ptx.multiply(ptx.exp2(ptx.multiply(difference, LOG2_E)), factor)
                        else:
                            values[i] = ptx.add(difference, -factor)
                    if is_layer_norm:
                        if not preloads_affine:
                            load_affine(affine_words, vector, params)
                        apply_affine(values, affine_words, params)
                    store_vector(out + vector * output_bytes, values)

    return normalize_rows
