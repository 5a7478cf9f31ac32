"""Grouped convolution of channels-last 16-bit images with `mma.sync`, and with no shared memory.

A warp multiplies eight strips of adjacent output pixels by a tile of up to 32 filters, over the channels of the groups
that the tile touches. It loads a strip's input pixels once for all the taps of a filter row.

The packed filters hold zeros for the other groups' channels. A zero times another group's infinity is NaN, so a thread
with a NaN among its sums computes them again, each from its own group alone.

The order of K and of N within an `mma` is arbitrary if both operands agree. Here lane `4 * g + t` takes channels `8t`
to `8t + 7` of strip `g`, and gets filters `8t` to `8t + 7`, so each fragment is one 16-byte access to global memory.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32, uint32

from tensorcore import ptx
from tensorcore.dtypes import get_mma_type
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.elements import make_element_loader
from tensorcore.kernels.epilogue.expression import EpilogueParams, EpilogueSpec
from tensorcore.kernels.epilogue.vectors import make_vector_epilogue
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.types import DeviceAddress, Registers
from tensorcore.kernels.windows import ImageStrides, WindowAxis

THREAD_COUNT = 128
STRIPS_PER_BLOCK = THREAD_COUNT // 4
VECTOR_LENGTH = 8
_TILE_N = 32
_TILE_K = 32
_MMA_N_COUNT = _TILE_N // 8
_FILTER_TILE_BYTES = _TILE_N * _TILE_K * 2

_load_vector = ptx.load("global", 16)


class Strip(NamedTuple):
    """What the kernel is compiled for. Pixel `p` reads its tap `s` from the strip's input pixel `p * stride + s`.

    With a `tap_count` of 1, the kernel loops over the taps of any filter row, and `stride` is 1.
    """

    pixel_count: int
    tap_count: int
    stride: int

    @property
    def input_count(self) -> int:
        return (self.pixel_count - 1) * self.stride + self.tap_count


class FilterTiling(NamedTuple):
    filters_per_tile: int
    first_channels: np.ndarray  # that each tile reads
    k_tile_count: int  # for each tap


class GroupedParams(NamedTuple):
    x: DeviceAddress
    x_strides: ImageStrides
    input_step: int  # the columns between a strip's input pixels
    filters: DeviceAddress  # in the layout of `get_filter_indices`
    filter_tile_count: FastDivmod
    filters_per_tile: int
    filters_per_group: FastDivmod
    channels_per_group: int
    k_tile_count: int
    image_count: int
    output_height: FastDivmod
    strip_count: FastDivmod  # of an output row
    output_width: int
    window_h: WindowAxis
    window_w: WindowAxis


class _Origin(NamedTuple):
    """The start of a thread's input: its image, the first tap of its first pixel, and its tile's first channel."""

    image: DeviceAddress
    row: int
    column: int
    channel: int
    filters: DeviceAddress


def select_filter_tiling(filter_count: int, channels_per_group: int, group_count: int) -> FilterTiling:
    """Return the tiling with the fewest products. Tiles of 24 filters avoid spanning two groups of 24 or 48."""
    filters_per_group = filter_count // group_count

    def make_tiling(filters_per_tile: int) -> FilterTiling:
        first_filters = np.arange(0, filter_count, filters_per_tile)
        first_channels = (first_filters // filters_per_group * channels_per_group) & -VECTOR_LENGTH
        last_groups = (np.minimum(first_filters + filters_per_tile, filter_count) - 1) // filters_per_group
        channel_count = int(((last_groups + 1) * channels_per_group - first_channels).max())
        return FilterTiling(filters_per_tile, first_channels, k_tile_count=-(-channel_count // _TILE_K))

    return min(map(make_tiling, (_TILE_N, 24)), key=lambda tiling: len(tiling.first_channels) * tiling.k_tile_count)


def get_filter_indices(filter_count: int, tap_count: int, channels_per_group: int, group_count: int) -> np.ndarray:
    """Return the index into (K, taps, C) filters of each packed element, or -1 for a zero.

    The axes are filter tile, tap, K tile, `mma` along N, lane, and the lane's 8 channels.
    """
    filters_per_tile, first_channels, k_tile_count = select_filter_tiling(filter_count, channels_per_group, group_count)
    shape = len(first_channels), tap_count, k_tile_count, _MMA_N_COUNT, 32, VECTOR_LENGTH
    tile, tap, k_tile, mma_n, lane, element = np.indices(shape, sparse=True)
    mma_column = lane >> 2
    offsets = (mma_column >> 1) * 8 + mma_n * 2 + (mma_column & 1)
    filters = tile * filters_per_tile + offsets
    channels = first_channels[tile] + k_tile * _TILE_K + (lane & 3) * VECTOR_LENGTH + element
    channels = channels - filters // (filter_count // group_count) * channels_per_group
    is_filter = (offsets < filters_per_tile) & (filters < filter_count)
    is_weight = is_filter & (channels >= 0) & (channels < channels_per_group)
    return np.where(is_weight, (filters * tap_count + tap) * channels_per_group + channels, -1)


@functools.cache
def make_grouped_kernel(dtype: np.dtype, spec: EpilogueSpec, strip: Strip, use_pdl: bool) -> Kernel:
    """An `mma` takes two pixels of each strip. The warps of a block take adjacent rows, and share loads in L1."""
    mma = ptx.mma(get_mma_type(dtype))
    pixel_count, tap_count, stride = strip
    input_count = strip.input_count
    mma_m_count = (pixel_count + 1) // 2
    value_count = pixel_count * VECTOR_LENGTH
    min_blocks_per_sm = 3 if input_count <= 10 else 2  # 168 or 255 registers
    store_rows = make_vector_epilogue(spec, pixel_count, 1, VECTOR_LENGTH, supports_packed_cvt=True)
    load_element = make_element_loader(dtype, np.dtype(np.float32))

    @ptx.device
    def sum_own_group(params: GroupedParams, origin: _Origin, pixel: int, first_filter: int, element: int) -> float:
        """Return one output element, with no tensor cores."""
        window_h = params.window_h
        window_w = params.window_w
        group, _ = fast_divmod(int32(first_filter + element), params.filters_per_group)
        mma_column = 2 * (cuda.threadIdx.x & 3) + (element & 1)
        tap_address = origin.filters + (element >> 1) * 512 + mma_column * 2 * _TILE_K
        total = float32(0)
        for r in ptx.loop(0, window_h.size, 1):
            row = origin.row + r * window_h.dilation
            for s in ptx.loop(0, window_w.size, 1):
                column = origin.column + pixel * window_w.stride + s * window_w.dilation
                if (row >= 0) & (row < window_h.length) & (column >= 0) & (column < window_w.length):
                    pixel_address = origin.image + row * params.x_strides.row + column * params.x_strides.column
                    for index in ptx.loop(0, params.channels_per_group, 1):
                        channel = group * params.channels_per_group + index
                        k = channel - origin.channel
                        factor = load_element(tap_address + k // _TILE_K * _FILTER_TILE_BYTES + 2 * (k % _TILE_K))
                        total += load_element(pixel_address + 2 * channel) * factor
                tap_address += params.k_tile_count * _FILTER_TILE_BYTES
        return total

    @ptx.device
    def recompute_if_nan(values: Registers, params: GroupedParams, origin: _Origin, first_filter: int) -> None:
        has_nan = False
        for i in ptx.unroll(value_count):
            has_nan |= math.isnan(values[i])
        for index in ptx.loop(0, int32(value_count if has_nan else 0), 1):
            value = sum_own_group(params, origin, index // VECTOR_LENGTH, first_filter, index % VECTOR_LENGTH)
            for i in ptx.unroll(value_count - 1):  # Shifting needs no run-time index, which would use local memory.
                values[i] = values[i + 1]
            values[value_count - 1] = value

    @ptx.device
    def load_strip(pixels: Registers, params: GroupedParams, address: int, column: int, width: int) -> None:
        """`address` is that of `column`. Pixels outside the `width` are zeros."""
        for j in ptx.unroll(input_count):
            for i in ptx.unroll(4):
                pixels[j, i] = 0
            if uint32(column + j * params.input_step) < uint32(width):
                _load_vector(pixels[j], address)
            address += params.input_step * params.x_strides.column

    @ptx.device
    def multiply_tap(accumulator: Registers, pixels: Registers, tap: int, filter_address: int) -> None:
        a = cuda.local.array(4, int32)
        b = cuda.local.array((_MMA_N_COUNT, 4), int32)
        for n in ptx.unroll(_MMA_N_COUNT):
            _load_vector(b[n], filter_address + n * 512)
        for k in ptx.unroll(2):
            for m in ptx.unroll(mma_m_count):
                for i in ptx.unroll(4):
                    pixel = min(2 * m + (i & 1), pixel_count - 1)
                    a[i] = pixels[pixel * stride + tap, 2 * k + (i >> 1)]
                for n in ptx.unroll(_MMA_N_COUNT):
                    mma(accumulator[m, n], a, b[n][2 * k :])

    @ptx.device
    def accumulate_taps(accumulator: Registers, params: GroupedParams, origin: _Origin, channel_stop: int) -> None:
        window_h = params.window_h
        window_w = params.window_w
        pixels = cuda.local.array((input_count, 4), int32)
        tap_bytes = int32(params.k_tile_count * _FILTER_TILE_BYTES)
        filter_address = origin.filters + (cuda.threadIdx.x & 31) * 16
        for r in ptx.loop(0, window_h.size, 1):
            row = int32(origin.row + r * window_h.dilation)
            for s in ptx.loop(0, window_w.size if tap_count == 1 else 1, 1):
                column = int32(origin.column + s * window_w.dilation)
                address = origin.image + row * params.x_strides.row + column * params.x_strides.column
                for k_tile in ptx.loop(0, params.k_tile_count, 1):
                    channel = int32(origin.channel + k_tile * _TILE_K + (cuda.threadIdx.x & 3) * VECTOR_LENGTH)
                    is_inside = (uint32(row) < uint32(window_h.length)) & (channel < channel_stop)
                    load_strip(pixels, params, address + 2 * channel, column, window_w.length if is_inside else 0)
                    for tap in ptx.unroll(tap_count):
                        offset = int32(tap * tap_bytes + k_tile * _FILTER_TILE_BYTES)
                        multiply_tap(accumulator, pixels, tap, filter_address + offset)
                filter_address += tap_count * tap_bytes

    @cuda.jit(launch_bounds=(THREAD_COUNT, min_blocks_per_sm))
    def grouped_conv(params: GroupedParams, epilogue: EpilogueParams) -> None:
        window_h = params.window_h
        window_w = params.window_w
        strip_tile, filter_tile = fast_divmod(cuda.blockIdx.x, params.filter_tile_count)
        index, out_row = fast_divmod(
            int32(strip_tile * STRIPS_PER_BLOCK + (cuda.threadIdx.x >> 2)), params.output_height
        )
        image, strip_index = fast_divmod(index, params.strip_count)
        out_column = int32(strip_index * pixel_count)
        tile_filter = int32(filter_tile * params.filters_per_tile)
        filter_stop = min(int32(tile_filter + params.filters_per_tile), epilogue.n)
        first_group, _ = fast_divmod(tile_filter, params.filters_per_group)
        last_group, _ = fast_divmod(int32(filter_stop - 1), params.filters_per_group)
        tile_count = window_h.size * window_w.size * params.k_tile_count
        origin = _Origin(
            params.x + min(image, int32(params.image_count - 1)) * params.x_strides.image,
            int32(out_row * window_h.stride - window_h.padding),
            int32(out_column * window_w.stride - window_w.padding),
            int32((first_group * params.channels_per_group) & -VECTOR_LENGTH),
            params.filters + filter_tile * tile_count * _FILTER_TILE_BYTES,
        )
        accumulator = cuda.local.array((mma_m_count, _MMA_N_COUNT, 4), float32)
        for i in ptx.unroll(mma_m_count * _MMA_N_COUNT * 4):
            accumulator.flat[i] = 0
        if use_pdl:
            ptx.wait_for_previous_kernel()
            ptx.start_next_kernel()
        accumulate_taps(accumulator, params, origin, int32((last_group + 1) * params.channels_per_group))

        values = cuda.local.array(value_count, float32)
        for j in ptx.unroll(pixel_count):
            for i in ptx.unroll(VECTOR_LENGTH):
                values[j * VECTOR_LENGTH + i] = accumulator[j >> 1, i >> 1, 2 * (j & 1) + (i & 1)]
        first_filter = int32(tile_filter + (cuda.threadIdx.x & 3) * VECTOR_LENGTH)
        if (first_filter < filter_stop) & (image < params.image_count):
            recompute_if_nan(values, params, origin, first_filter)
            row_start = int32((image * params.output_height.value + out_row) * params.output_width)
            row_stop = int32(row_start + params.output_width)
            store_rows(values, epilogue, int32(row_start + out_column), row_stop, first_filter)

    return grouped_conv
