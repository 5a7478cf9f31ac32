"""Grouped convolution of any dtype and layout. A thread computes one output element."""

import functools

import numpy as np
from numba import cuda, int32, int64

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel, get_numba_type
from tensorcore.kernels.elements import get_multiply_add, make_element_loader
from tensorcore.kernels.epilogue.expression import EpilogueParams, EpilogueSpec
from tensorcore.kernels.epilogue.simt import make_element_epilogue
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.types import DeviceAddress
from tensorcore.kernels.windows import ImageStrides, WindowAxis

THREAD_COUNT = 256


@functools.cache
def make_naive_grouped_kernel(dtype: np.dtype, spec: EpilogueSpec) -> Kernel:
    """The output is (N, P × Q, K). The "images" of `weight_strides` are the filters."""
    load_element = make_element_loader(dtype, spec.accumulator_dtype)
    accumulator_type = get_numba_type(spec.accumulator_dtype)
    multiply_add = get_multiply_add(dtype)
    store_element = make_element_epilogue(spec)

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def naive_grouped_conv(
        x: DeviceAddress,
        weight: DeviceAddress,
        x_strides: ImageStrides,
        weight_strides: ImageStrides,
        window_h: WindowAxis,
        window_w: WindowAxis,
        blocks_per_image: FastDivmod,
        output_width: FastDivmod,
        filter_count: FastDivmod,
        filters_per_group: FastDivmod,
        channels_per_group: int,
        epilogue: EpilogueParams,
    ) -> None:
        image, block = fast_divmod(cuda.blockIdx.x, blocks_per_image)
        pixel, filter_index = fast_divmod(int32(block * THREAD_COUNT + cuda.threadIdx.x), filter_count)
        if pixel >= epilogue.m:
            return
        out_row, out_column = fast_divmod(pixel, output_width)
        group, _ = fast_divmod(filter_index, filters_per_group)
        x += image * x_strides.image + int64(group * channels_per_group) * x_strides.channel
        weight += filter_index * weight_strides.image
        accumulator = accumulator_type(0)
        for r in ptx.loop(0, window_h.size, 1):
            row = out_row * window_h.stride - window_h.padding + r * window_h.dilation
            for s in ptx.loop(0, window_w.size, 1):
                column = out_column * window_w.stride - window_w.padding + s * window_w.dilation
                if (row >= 0) & (row < window_h.length) & (column >= 0) & (column < window_w.length):
                    pixel_address = x + row * x_strides.row + column * x_strides.column
                    tap_address = weight + r * weight_strides.row + s * weight_strides.column
                    for channel in ptx.loop(0, channels_per_group, 1):
                        value = load_element(pixel_address + channel * x_strides.channel)
                        factor = load_element(tap_address + channel * weight_strides.channel)
                        accumulator = multiply_add(value, factor, accumulator)
        store_element(accumulator, epilogue, image, pixel, filter_index)

    return naive_grouped_conv
