"""Binary layers on CUDA cores. Two rows of C signs have the dot product `C − 2 × popcount(a XOR w)`.

A layer is a device function with a grid-stride loop over tasks. So it can run as its own kernel, or as one phase of a
cooperative kernel that runs a whole network.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32, int64

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.binary import layer
from tensorcore.kernels.binary.layer import VECTOR_BYTES, BinaryConvParams, FirstLayerParams, LayerParams, OutputMode
from tensorcore.kernels.elements import make_element_codec, make_vector_loader
from tensorcore.kernels.indexing import FastDivmod, fast_divmod, unsigned_divmod
from tensorcore.kernels.types import NumbaType, Registers

THREAD_COUNT = 256
SMALL_GEMM_THREAD_COUNT = 1024
MIN_BLOCKS_PER_SM = 2
TILE_M = 8  # output positions in one warp's task: two pooled pixels

#: The arguments of a layer's device function: its parameters, the divisor that decodes a task, and the task count.
type LayerArguments = tuple[LayerParams, FastDivmod, int]


class _XorPopcount(NamedTuple):
    word_type: NumbaType
    words_per_vector: int
    load_vector: ptx.Op  # (words, address)
    count_mismatches: ptx.Op  # (words, address)


@functools.cache
def _make_xor_popcount(word_bits: int) -> _XorPopcount:
    dtype = np.dtype(f"uint{word_bits}")
    word_type, _, _ = make_element_codec(dtype)
    words_per_vector = VECTOR_BYTES // dtype.itemsize
    load_vector = make_vector_loader(dtype, words_per_vector)

    @ptx.device
    def count_mismatches(words: Registers, address: int) -> int:
        """Return the number of bits in which `words` differs from the vector at `address`."""
        loaded_words = cuda.local.array(words_per_vector, word_type)
        mismatch_count = int32(0)
        load_vector(loaded_words, address)
        for i in ptx.unroll(words_per_vector):
            mismatch_count = int32(mismatch_count + int32(cuda.popc(word_type(words[i] ^ loaded_words[i]))))
        return mismatch_count

    return _XorPopcount(
        word_type=word_type,
        words_per_vector=words_per_vector,
        load_vector=load_vector,
        count_mismatches=count_mismatches,
    )


@ptx.device
def _store_output(params: BinaryConvParams, pixel: int, column: int, dot_product: int) -> None:
    """The lanes of a warp hold 32 consecutive columns, so their ballot is one output word."""
    output = params.output
    if output.mode == OutputMode.BITS:
        bits = cuda.ballot_sync(0xFFFFFFFF, dot_product >= layer.load_integer_threshold(params, column))
        if (column & 31) == 0:
            layer.store_word(output, pixel, column >> 5, int32(bits))
    elif column < params.shape.filter_count:
        address = layer.get_output_address(output, pixel, column)
        if output.mode == OutputMode.SUMS:
            ptx.global_pointer(address, int32)[0] = dot_product
        else:
            scale = ptx.global_pointer(output.scale, float32)
            bias = ptx.global_pointer(output.bias, float32)
            ptx.global_pointer(address, float32)[0] = ptx.fma(float32(dot_product), scale[column], bias[column])


@functools.cache
def make_binary_layer(word_bits: int) -> ptx.Op:
    """A warp's task is `TILE_M` output positions of 32 filters, one filter per lane."""
    word_type, words_per_vector, load_vector, count_mismatches = _make_xor_popcount(word_bits)

    @ptx.device
    def accumulate_tile(params: BinaryConvParams, first_row: int, column: int, accumulator: Registers) -> None:
        """With pooling, four consecutive rows are the 2×2 window of one output pixel."""
        shape = params.shape
        pool_shift = shape.pool_size >> 1
        origin_y = cuda.local.array(TILE_M, int32)
        origin_x = cuda.local.array(TILE_M, int32)
        input_addresses = cuda.local.array(TILE_M, int64)
        weights = cuda.local.array(words_per_vector, word_type)
        for i in ptx.unroll(TILE_M):
            pixel = min((first_row + i) >> (2 * pool_shift), shape.pixel_count - 1)
            image, pooled_y, pooled_x = layer.get_pixel_coord(shape, pixel)
            y = pooled_y * shape.pool_size + ((i >> 1) & pool_shift)
            x = pooled_x * shape.pool_size + (i & pool_shift)
            origin_y[i], origin_x[i] = layer.get_window_origin(shape, y, x)
            input_addresses[i] = layer.get_input_address(params, image, origin_y[i], origin_x[i])
        filter_index = int64(min(column, shape.filter_count - 1))
        tap_address = params.filters + filter_index * shape.filter_size[0] * shape.filter_size[1] * params.pixel_bytes
        in_bounds = cuda.local.array(TILE_M, np.bool_)
        for r in ptx.loop(0, shape.filter_size[0], 1):
            for s in ptx.loop(0, shape.filter_size[1], 1):
                for i in ptx.unroll(TILE_M):
                    in_bounds[i] = layer.is_in_bounds(shape, int32(origin_y[i] + r), int32(origin_x[i] + s))
                    accumulator[i] += shape.channel_count if in_bounds[i] else 0
                tap_offset = (int64(r) * shape.input_size[1] + s) * params.pixel_bytes
                for offset in ptx.loop(0, params.pixel_bytes, VECTOR_BYTES):
                    load_vector(weights, tap_address + offset)
                    for i in ptx.unroll(TILE_M):
                        if in_bounds[i]:
                            accumulator[i] -= 2 * count_mismatches(weights, input_addresses[i] + (tap_offset + offset))
                tap_address += params.pixel_bytes

    @ptx.device
    def run_layer(params: BinaryConvParams, tile_count_n: FastDivmod, task_count: int) -> None:
        accumulator = cuda.local.array(TILE_M, int32)
        warp = ptx.shuffle((cuda.threadIdx.x >> 5) * cuda.gridDim.x + cuda.blockIdx.x, 0)
        for task in ptx.loop(warp, task_count, cuda.gridDim.x * (THREAD_COUNT // 32)):
            tile_m_index, tile_n_index = fast_divmod(task, tile_count_n)
            column = int32(32 * tile_n_index + (cuda.threadIdx.x & 31))
            for i in ptx.unroll(TILE_M):
                accumulator[i] = 0
            if 32 * tile_n_index < params.shape.filter_count:
                accumulate_tile(params, int32(TILE_M * tile_m_index), column, accumulator)
            pixels_per_tile = TILE_M
            if params.shape.pool_size == 2:
                pixels_per_tile = TILE_M // 4
                for i in ptx.unroll(TILE_M // 4):
                    accumulator[i] = max(
                        accumulator[4 * i], accumulator[4 * i + 1], accumulator[4 * i + 2], accumulator[4 * i + 3]
                    )
            pixel_start = tile_m_index * pixels_per_tile
            pixel_stop = min((tile_m_index + 1) * pixels_per_tile, params.shape.pixel_count)
            for pixel in ptx.loop(pixel_start, pixel_stop, 1):
                _store_output(params, pixel, column, accumulator[0])
                for i in ptx.unroll(TILE_M - 1):  # Registers cannot be indexed at run time, so shift them.
                    accumulator[i] = accumulator[i + 1]

    return run_layer


@functools.cache
def make_first_layer(dtype: np.dtype) -> ptx.Op:
    """A thread's task is one output word of one pixel. The filters are packed along K, as (words, R, S, C)."""
    storage_type, _, _ = make_element_codec(dtype)
    uses_lookup_table = dtype == np.uint8
    load_thresholds = make_vector_loader(np.dtype(np.float32), 32)

    @ptx.device
    def compute_word(params: FirstLayerParams, image: int, top: int, left: int, word_index: int) -> int:
        shape = params.shape
        strides = params.strides
        accumulator = cuda.local.array(32, float32)
        thresholds = cuda.local.array(32, float32)
        for i in ptx.unroll(32):
            accumulator[i] = 0
        for r in ptx.loop(max(0, -top), min(shape.filter_size[0], shape.input_size[0] - top), 1):
            for s in ptx.loop(max(0, -left), min(shape.filter_size[1], shape.input_size[1] - left), 1):
                pixel_offset = image * strides[0] + (top + r) * strides[1] + (left + s) * strides[2]
                tap_offset = ((word_index * shape.filter_size[0] + r) * shape.filter_size[1] + s) * shape.channel_count
                for channel in ptx.loop(0, shape.channel_count, 1):
                    element = ptx.global_pointer(params.x, storage_type)[pixel_offset + channel * strides[3]]
                    lookup_table = ptx.global_pointer(params.lookup_table, float32)
                    value = lookup_table[256 * channel + int32(element)] if uses_lookup_table else element
                    weights = ptx.global_pointer(params.filters, int32)[tap_offset + channel]
                    for i in ptx.unroll(32):
                        accumulator[i] = ptx.add(accumulator[i], value if (weights >> i) & 1 else -value)
        load_thresholds(thresholds, params.output.threshold + word_index * 128)
        bits = int32(0)
        for i in ptx.unroll(32):
            bits = int32(bits | ((accumulator[i] >= thresholds[i]) << i))
        return bits

    @ptx.device
    def run_layer(params: FirstLayerParams, pixel_count: FastDivmod, task_count: int) -> None:
        shape = params.shape
        thread = cuda.blockIdx.x * THREAD_COUNT + cuda.threadIdx.x
        for task in ptx.loop(thread, task_count, cuda.gridDim.x * THREAD_COUNT):
            word_index, pixel = fast_divmod(task, pixel_count)
            image, pooled_y, pooled_x = layer.get_pixel_coord(shape, pixel)
            bits = int32(0)
            pool_tap_count = shape.pool_size * shape.pool_size if 32 * word_index < shape.filter_count else 0
            for pool_tap in ptx.loop(0, pool_tap_count, 1):
                y = pooled_y * shape.pool_size + (pool_tap >> 1)
                x = pooled_x * shape.pool_size + (pool_tap & 1)
                top, left = layer.get_window_origin(shape, y, x)
                bits = int32(bits | compute_word(params, image, top, left, word_index))
            layer.store_word(params.output, pixel, word_index, bits)

    return run_layer


@functools.cache
def make_layer_kernel(run_layer: ptx.Op, use_pdl: bool) -> Kernel:
    """`run_layer` comes from `make_binary_layer` or `make_first_layer`."""
    run_pdl_prologue = layer.make_pdl_prologue(use_pdl)

    @cuda.jit(launch_bounds=(THREAD_COUNT, MIN_BLOCKS_PER_SM))
    def popcount_layer(params: LayerParams, task_divisor: FastDivmod, task_count: int) -> None:
        run_pdl_prologue()
        run_layer(params, task_divisor, task_count)

    return popcount_layer


@functools.cache
def make_network_kernel(run_first_layer: ptx.Op, run_binary_layer: ptx.Op) -> Kernel:
    """A cooperative kernel for a whole network, with a grid barrier between layers."""

    @cuda.jit(launch_bounds=(THREAD_COUNT, MIN_BLOCKS_PER_SM))
    def popcount_network(first_layer: LayerArguments, binary_layers: tuple[LayerArguments, ...]) -> None:
        grid = cuda.cg.this_grid()
        run_first_layer(first_layer[0], first_layer[1], first_layer[2])
        for index in ptx.loop(0, len(binary_layers), 1):
            grid.sync()
            params, tile_count_n, task_count = binary_layers[index]
            run_binary_layer(params, tile_count_n, task_count)

    return popcount_network


@functools.cache
def make_small_gemm_kernel(word_bits: int, use_pdl: bool) -> Kernel:
    """A latency-bound GEMM: one CTA per row and 32 columns, and one warp per dot product."""
    word_type, words_per_vector, load_vector, count_mismatches = _make_xor_popcount(word_bits)
    run_pdl_prologue = layer.make_pdl_prologue(use_pdl)

    @cuda.jit(launch_bounds=SMALL_GEMM_THREAD_COUNT)
    def popcount_small_gemm(params: BinaryConvParams) -> None:
        dot_products = cuda.shared.array(32, int32)
        weights = cuda.local.array(words_per_vector, word_type)
        warp, lane = unsigned_divmod(cuda.threadIdx.x, 32)
        row = cuda.blockIdx.y
        first_column = int32(32 * cuda.blockIdx.x)
        filter_index = int64(min(first_column + warp, params.shape.filter_count - 1))
        filter_address = params.filters + filter_index * params.pixel_bytes
        run_pdl_prologue()
        mismatch_count = int32(0)
        for offset in ptx.loop(lane * VECTOR_BYTES, params.pixel_bytes, 32 * VECTOR_BYTES):
            load_vector(weights, filter_address + offset)
            input_address = params.x + int64(row) * params.pixel_bytes + offset
            mismatch_count = int32(mismatch_count + count_mismatches(weights, input_address))
        mismatch_count = layer.sum_over_lanes(mismatch_count, lane, 32)
        if lane == 0:
            dot_products[warp] = params.shape.channel_count - 2 * mismatch_count
        cuda.syncthreads()
        if warp == 0:
            _store_output(params, row, int32(first_column + lane), dot_products[lane])

    return popcount_small_gemm
