"""Direct convolution, for few channels: a tile of the images and of the filters is in shared memory.

A thread accumulates a few pixels for a few filters, so that each load feeds several FMAs, and then moves to the next
filters. Its pixels are one block size apart in the tile, so a warp's loads and stores are consecutive for any tile
shape. Channels that do not fit at once are processed in chunks.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, int32, int64, uint32

from tensorcore import ptx
from tensorcore.dtypes import get_accumulator_dtype
from tensorcore.jit.numba_compat import Kernel, get_numba_type
from tensorcore.kernels.elements import (
    get_multiply_add,
    make_element_codec,
    make_tagged_loader,
    make_vector_loader,
    make_vector_storer,
)
from tensorcore.kernels.epilogue.expression import (
    Broadcast,
    EpilogueParams,
    EpilogueSpec,
    FragmentAccess,
    Input,
    OutputCoord,
    make_epilogue,
)
from tensorcore.kernels.indexing import FastDivmod, fast_divmod, get_serpentine_index, unsigned_divmod
from tensorcore.kernels.types import DeviceAddress, Int64, Registers
from tensorcore.kernels.windows import WindowAxis

MAX_THREAD_COUNT = 256
_LOADS_IN_FLIGHT = 4


class ThreadTile(NamedTuple):
    """What one thread accumulates at a time."""

    pixel_count: int = 8
    filter_count: int = 8
    threads_per_pixel: int = 1  # They interleave along the filters, so that together they store whole sectors.
    unrolled_tap_count: int = 1  # Unrolling a filter's row lets the compiler avoid register bank conflicts.
    pool_size: int = 1  # of a max-pool before the epilogue


class BoxAxis(NamedTuple):
    """One axis of a box that is copied to shared memory, from an array that has `length` elements along it."""

    size: FastDivmod
    length: int
    global_stride_bytes: Int64
    shared_stride_bytes: int


class Box(NamedTuple):
    """Its axes are the columns, rows, channels, and images or filters."""

    address: DeviceAddress
    shared_offset: int
    element_count: int
    axes: tuple[BoxAxis, BoxAxis, BoxAxis, BoxAxis]


class OutputTiling(NamedTuple):
    """Each triple is along the output's columns, rows and images."""

    lengths: tuple[int, int, int]
    tile_shape: tuple[FastDivmod, ...]
    tile_counts: tuple[FastDivmod, ...]


class _ThreadContext(NamedTuple):
    """The epilogue's output is (images, pixels, filters)."""

    address: Registers  # one int64: of the next filters at the tile's origin. Each store advances it.
    offsets: Registers  # from there to each of the thread's outputs, or -1 outside the output
    images: Registers
    pixels: Registers
    first_filter: int
    filter_stop: int
    first_column: Registers  # the first column input, for the thread's filters


@functools.cache
def _make_box_copy(dtype: np.dtype) -> ptx.Op:
    """Return `copy(box, origin)`: the block copies a box in the accumulator's type, with zeros outside the array."""
    storage_type, decode, _ = make_element_codec(dtype)
    accumulator_type = get_numba_type(get_accumulator_dtype(dtype))

    @ptx.device
    def copy_box(box: Box, origin: tuple[int, int, int, int]) -> None:
        values = cuda.local.array(_LOADS_IN_FLIGHT, storage_type)
        destinations = cuda.local.array(_LOADS_IN_FLIGHT, int32)
        for first_element in ptx.loop(cuda.threadIdx.x, box.element_count, _LOADS_IN_FLIGHT * cuda.blockDim.x):
            for i in ptx.unroll(_LOADS_IN_FLIGHT):
                quotient = int32(min(first_element + i * cuda.blockDim.x, box.element_count - 1))
                source = box.address
                is_inside = True
                destinations[i] = ptx.dynamic_shared() + box.shared_offset
                values[i] = 0
                for axis_index in ptx.unroll(4):
                    axis = box.axes[axis_index]
                    quotient, index = (int32(0), quotient) if axis_index == 3 else fast_divmod(quotient, axis.size)
                    position = uint32(origin[axis_index] + index)
                    is_inside &= position < uint32(axis.length)
                    source += position * axis.global_stride_bytes
                    destinations[i] += index * axis.shared_stride_bytes
                if is_inside:
                    values[i] = ptx.global_pointer(source, storage_type)[0]
            for i in ptx.unroll(_LOADS_IN_FLIGHT):
                if int32(first_element + i * cuda.blockDim.x) < box.element_count:
                    ptx.shared_pointer(destinations[i], accumulator_type)[0] = decode(values[i])

    return copy_box


def _make_thread_access(spec: EpilogueSpec, thread_tile: ThreadTile, store_width: int) -> FragmentAccess:
    """A vector is `store_width` filters of one output pixel. Vectors run over the pixels first."""
    output_count = thread_tile.pixel_count // thread_tile.pool_size**2
    filter_step = thread_tile.threads_per_pixel * store_width
    store_vector = make_vector_storer(spec.output_dtype, store_width)

    @ptx.device
    def get_coord(params: EpilogueParams, context: _ThreadContext, value_index: int) -> OutputCoord:
        j, i = divmod(value_index // store_width, output_count)
        column = int32(context.first_filter + j * filter_step + value_index % store_width)
        is_valid = (context.offsets[i] >= 0) & (column < context.filter_stop)
        return OutputCoord(context.images[i], context.pixels[i], column, is_valid)

    @ptx.device
    def store(vector: Registers, params: EpilogueParams, context: _ThreadContext, vector_index: int) -> None:
        j, i = divmod(vector_index, output_count)
        if int32(context.first_filter + j * filter_step) < context.filter_stop and context.offsets[i] >= 0:
            store_vector(context.address[0] + uint32(context.offsets[i]), vector)
        if i == output_count - 1:
            context.address[0] += filter_step * params.output.column_stride

    @ptx.device
    def load_first_column(
        vector: Registers, params: EpilogueParams, context: _ThreadContext, vector_index: int
    ) -> None:
        for i in ptx.unroll(store_width):
            vector[i] = context.first_column[vector_index // output_count * store_width + i]

    return FragmentAccess(
        vector_count=output_count * thread_tile.filter_count // store_width,
        vector_size=store_width,
        get_coord=get_coord,
        store=store,
        make_loader=lambda operand: load_first_column if operand == Input(Broadcast.COLUMN, 0) else None,
    )


@functools.cache
def make_direct_kernel(dtype: np.dtype, spec: EpilogueSpec, thread_tile: ThreadTile, store_width: int) -> Kernel:
    """A thread stores `store_width` filters at once."""
    pixel_count, filter_count, threads_per_pixel, unrolled_tap_count, pool_size = thread_tile
    accumulator_type = get_numba_type(spec.accumulator_dtype)
    compute_type = get_numba_type(spec.compute_dtype)
    itemsize = spec.accumulator_dtype.itemsize
    multiply_add = get_multiply_add(dtype)
    copy_box = _make_box_copy(dtype)
    load_column = make_tagged_loader(spec.compute_dtype)
    run_length = store_width if threads_per_pixel > 1 else filter_count
    pool_area = pool_size**2
    output_count = pixel_count // pool_area
    value_count = output_count * filter_count
    load_run = make_vector_loader(spec.accumulator_dtype, run_length, "shared")
    load_column_run = make_vector_loader(spec.compute_dtype, run_length, "shared")
    apply_epilogue = make_epilogue(spec, _make_thread_access(spec, thread_tile, store_width))

    @ptx.device
    def accumulate_tap(
        accumulator: Registers, window_offsets: Registers, tap_address: int, filter_address: int
    ) -> None:
        weights = cuda.local.array(filter_count, accumulator_type)
        for i in ptx.unroll(filter_count // run_length):
            load_run(weights[i * run_length :], int32(filter_address + i * threads_per_pixel * run_length * itemsize))
        for i in ptx.unroll(pixel_count):
            value = ptx.shared_pointer(int32(window_offsets[i] + ptx.opaque(tap_address)), accumulator_type)[0]
            for position in ptx.unroll(filter_count):
                j = get_serpentine_index(i, position, filter_count)
                accumulator[i, j] = multiply_add(value, weights[j], accumulator[i, j])

    @ptx.device
    def pool_accumulator(pooled: Registers, accumulator: Registers) -> None:
        """Write the maximum of each pool window in the order of the epilogue's vectors."""
        for i in ptx.unroll(output_count):
            for j in ptx.unroll(filter_count):
                maximum = accumulator[i * pool_area, j]
                for other in ptx.unroll(pool_area - 1):
                    value = accumulator[i * pool_area + other + 1, j]
                    maximum = value if (value > maximum) | (value != value) else maximum
                pooled[(j // store_width * output_count + i) * store_width + j % store_width] = maximum

    @cuda.jit(launch_bounds=(MAX_THREAD_COUNT, 2))
    def direct_conv(
        x: Box, weight: Box, epilogue: EpilogueParams, tiling: OutputTiling, window_h: WindowAxis, window_w: WindowAxis
    ) -> None:
        quotient, tile_q_index = fast_divmod(cuda.blockIdx.x, tiling.tile_counts[0])
        quotient, tile_p_index = fast_divmod(quotient, tiling.tile_counts[1])
        filter_tile_index, tile_n_index = fast_divmod(quotient, tiling.tile_counts[2])
        filters_per_block = weight.axes[3].size.value
        q0 = int32(tile_q_index * tiling.tile_shape[0].value)
        p0 = int32(tile_p_index * tiling.tile_shape[1].value)
        n0 = int32(tile_n_index * tiling.tile_shape[2].value)
        k0 = int32(filter_tile_index * filters_per_block)
        left = int32(q0 * pool_size * window_w.stride - window_w.padding)
        top = int32(p0 * pool_size * window_h.stride - window_h.padding)
        block_filter_count = int32(min(filters_per_block, weight.axes[3].length - k0))
        channel_count = x.axes[2].length
        channels_per_chunk = x.axes[2].size.value
        row_stride_bytes = x.axes[1].shared_stride_bytes
        output = epilogue.output

        window_offsets = cuda.local.array(pixel_count, int32)  # in shared memory
        output_offsets = cuda.local.array(output_count, int32)
        output_images = cuda.local.array(output_count, int32)
        output_pixels = cuda.local.array(output_count, int32)
        first_pixel, filter_lane = unsigned_divmod(cuda.threadIdx.x, threads_per_pixel)
        for i in ptx.unroll(output_count):
            pixel = int32(first_pixel + i * unsigned_divmod(cuda.blockDim.x, threads_per_pixel)[0])
            quotient, q = fast_divmod(pixel, tiling.tile_shape[0])
            n, p = fast_divmod(quotient, tiling.tile_shape[1])
            is_valid = (n < tiling.tile_shape[2].value) & (int32(n0 + n) < tiling.lengths[2])
            is_valid &= (int32(p0 + p) < tiling.lengths[1]) & (int32(q0 + q) < tiling.lengths[0])
            pixel_offset = int32(p * tiling.lengths[0] + q)
            output_offsets[i] = n * output.batch_stride + pixel_offset * output.row_stride if is_valid else -1
            output_images[i] = n0 + n
            output_pixels[i] = p0 * tiling.lengths[0] + q0 + pixel_offset
            for j in ptx.unroll(pool_area):
                row = (p * pool_size + j // pool_size) * window_h.stride
                column = (q * pool_size + j % pool_size) * window_w.stride
                offset = (
                    n * x.axes[3].shared_stride_bytes + row * row_stride_bytes + column * itemsize if is_valid else 0
                )
                window_offsets[i * pool_area + j] = ptx.opaque(offset)
        address = cuda.local.array(1, int64)
        address[0] = output.address + n0 * output.batch_stride + (p0 * tiling.lengths[0] + q0) * output.row_stride
        address[0] += (k0 + filter_lane * store_width) * output.column_stride

        smem_base = ptx.dynamic_shared()  # It starts with the epilogue's first column input.
        tap_stride_bytes = int32(window_w.dilation * itemsize)
        for k in ptx.loop(cuda.threadIdx.x, filters_per_block, cuda.blockDim.x):
            column_value = load_column(epilogue.columns[0], k0 + k) if k < block_filter_count else compute_type(0)
            ptx.shared_pointer(smem_base, compute_type)[k] = column_value

        accumulator = cuda.local.array((pixel_count, filter_count), accumulator_type)
        pooled = cuda.local.array(value_count, accumulator_type)
        first_column = cuda.local.array(filter_count, compute_type)
        for first_filter in ptx.loop(0, block_filter_count, filter_count * threads_per_pixel):
            k = int32(first_filter + filter_lane * store_width)
            for i in ptx.unroll(pixel_count):
                for j in ptx.unroll(filter_count):
                    accumulator[i, j] = 0
            for c0 in ptx.loop(0, channel_count, channels_per_chunk):
                if first_filter == 0 or channels_per_chunk < channel_count:
                    cuda.syncthreads()
                    copy_box(x, (left, top, c0, n0))
                    copy_box(weight, (int32(0), int32(0), c0, k0))
                    cuda.syncthreads()
                filter_address = int32(smem_base + weight.shared_offset + k * itemsize)
                for c in ptx.loop(0, min(channels_per_chunk, channel_count - c0), 1):
                    for r in ptx.loop(0, window_h.size, 1):
                        channel_address = smem_base + x.shared_offset + c * x.axes[2].shared_stride_bytes
                        row_start = int32(channel_address + r * window_h.dilation * row_stride_bytes)
                        row_stop = row_start + window_w.size * tap_stride_bytes
                        for tap_address in ptx.loop(row_start, row_stop, unrolled_tap_count * tap_stride_bytes):
                            for s in ptx.unroll(unrolled_tap_count):
                                accumulate_tap(
                                    accumulator,
                                    window_offsets,
                                    int32(tap_address + s * tap_stride_bytes),
                                    filter_address,
                                )
                                filter_address = int32(filter_address + weight.axes[0].shared_stride_bytes)

            for i in ptx.unroll(filter_count // run_length):
                run_address = int32(smem_base + (k + i * threads_per_pixel * run_length) * itemsize)
                load_column_run(first_column[i * run_length :], run_address)
            pool_accumulator(pooled, accumulator)
            filter_stop = int32(k0 + block_filter_count)
            context = _ThreadContext(
                address, output_offsets, output_images, output_pixels, int32(k0 + k), filter_stop, first_column
            )
            apply_epilogue(pooled, epilogue, context)

    return direct_conv
