"""The weight-stationary first layer: real inputs and ±1 filters on tensor cores. `patches` describes the layout.

Rounding the inputs to 16 bits would change the predicted class of one image in 25. So each fp32 value is decomposed
into three bf16 terms, which sum to it exactly, and the weight is repeated for each term. One pixel of a patch holds the
terms of a whole filter row, so the remaining taps are vertical.
"""

import functools

import numpy as np
from numba import cuda, float32, int32

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.binary import layer, patches
from tensorcore.kernels.binary.layer import VECTOR_BYTES, FirstLayerParams
from tensorcore.kernels.binary.patches import (
    FILTERS_OFFSET,
    PATCH_SIZE,
    THREAD_COUNT,
    TILE_N,
    PatchLayout,
    PatchScheduler,
    WarpgroupTile,
)
from tensorcore.kernels.elements import make_element_codec
from tensorcore.kernels.types import DeviceArray, Registers
from tensorcore.runtime.tensor import ceil_div

TERM_COUNT = 3
STAGE_COUNT = 2

store_vector = ptx.store("shared", VECTOR_BYTES)


def make_layout(filter_size: tuple[int, int], channel_count: int) -> PatchLayout:
    plane_count = 2 * ceil_div(TERM_COUNT * filter_size[1] * channel_count, 16)
    return PatchLayout(filter_size=(filter_size[0], 1), plane_count=plane_count, mma_n=TILE_N, stage_count=STAGE_COUNT)


@ptx.device
def _pack_signs(accumulator: Registers, exclusive_thresholds: Registers, row: int) -> int:
    """The sign bit of `exclusive_threshold - sum` is set only if the sum passes. A NaN result has a clear sign bit."""
    bits = int32(0)
    for i in ptx.unroll(32):
        difference = ptx.add(exclusive_thresholds[31 - i], -accumulator[patches.get_register_index(31 - i, row)])
        bits = ptx.funnel_left(ptx.bitcast(difference, int32), bits, 1)
    return bits


@functools.cache
def make_kernel(filter_size: tuple[int, int], channel_count: int, dtype: np.dtype) -> Kernel:
    """The kernel's thresholds are exclusive: each is the largest fp32 value that gives −1."""
    layout = make_layout(filter_size, channel_count)
    filter_width = filter_size[1]
    value_count = filter_width * channel_count  # per thread
    plane_count = layout.plane_count
    padded_term_count = 8 * plane_count
    pixel_count = layout.input_pixel_count
    stage_bytes = layout.stage_bytes
    stages_offset = layout.stages_offset
    lookup_table_offset = layout.smem_bytes
    load_filters = patches.make_filter_loader(layout)
    issue_mma = patches.make_patch_mma(layout, "bf16")
    pin_accumulator = ptx.pin(64)
    storage_type, _, _ = make_element_codec(dtype)
    uses_lookup_table = dtype == np.uint8
    register_type = int32 if uses_lookup_table else float32
    element_bytes = dtype.itemsize

    @ptx.device
    def compute_load_address(params: FirstLayerParams, tile: WarpgroupTile, in_bounds: Registers) -> int:
        """Return the address in image 0 of this thread's filter row, and write its predicates to `in_bounds`."""
        pixel = cuda.threadIdx.x & 127
        y, x = layer.get_window_origin(params.shape, tile.y + pixel // PATCH_SIZE, tile.x + pixel % PATCH_SIZE)
        for s in ptx.unroll(filter_width):
            in_bounds[s] = layer.is_in_bounds(params.shape, y, x + s) & (pixel < pixel_count)
        return params.x + (y * params.strides[1] + x * params.strides[2]) * element_bytes

    @ptx.device
    def load_global(
        params: FirstLayerParams, address: int, in_bounds: Registers, image: int, staging_registers: Registers
    ) -> None:
        image_offset = min(image, params.shape.batch_size - 1) * params.strides[0] * element_bytes
        values = ptx.global_pointer(address + image_offset, storage_type)
        for i in ptx.unroll(value_count):
            index = i // channel_count * params.strides[2] + i % channel_count * params.strides[3]
            staging_registers[i] = register_type(values[index]) if in_bounds[i // channel_count] else register_type(0)

    @ptx.device
    def store_shared(
        staging_registers: Registers, in_bounds: Registers, lookup_table: DeviceArray, smem_patch: int
    ) -> None:
        """Each bf16 term is the upper 16 bits of the remainder that the previous terms leave."""
        terms = cuda.local.array(padded_term_count, int32)
        words = cuda.local.array(4, int32)
        for i in ptx.unroll(padded_term_count):
            terms[i] = 0
        for i in ptx.unroll(value_count):
            value = float32(staging_registers[i])
            if uses_lookup_table:
                value = (
                    lookup_table[256 * (i % channel_count) + int32(staging_registers[i])]
                    if in_bounds[i // channel_count]
                    else float32(0)
                )
            for term in ptx.unroll(TERM_COUNT):
                terms[term * value_count + i] = ptx.bitcast(value, int32)
                value = ptx.add(value, -ptx.bitcast(int32(terms[term * value_count + i] & -0x10000), float32))
        pixel = cuda.threadIdx.x & 127
        for plane in ptx.unroll(plane_count):
            for i in ptx.unroll(4):
                words[i] = ptx.permute_bytes(terms[8 * plane + 2 * i], terms[8 * plane + 2 * i + 1], 0x7632)
            if pixel < pixel_count:
                store_vector(smem_patch + (plane * pixel_count + pixel) * VECTOR_BYTES, words)
        ptx.async_proxy_fence()

    @cuda.jit(launch_bounds=(THREAD_COUNT, 1))
    def first_layer_weight_stationary(params: FirstLayerParams, scheduler: PatchScheduler) -> None:
        ptx.start_next_kernel()
        smem_base = ptx.dynamic_shared()
        thread = cuda.threadIdx.x
        warpgroup_index = ptx.shuffle(cuda.threadIdx.x >> 7, 0)
        smem_filters = int32(smem_base + FILTERS_OFFSET)
        read_stage = int32(smem_base + stages_offset + warpgroup_index * (STAGE_COUNT * stage_bytes))
        write_stage = int32(read_stage + stage_bytes)
        lookup_table = ptx.shared_pointer(smem_base + lookup_table_offset, float32)
        load_filters(params, smem_filters)
        if uses_lookup_table:
            for index in ptx.loop(thread, 256 * channel_count, THREAD_COUNT):
                lookup_table[index] = ptx.global_pointer(params.lookup_table, float32)[index]
        thresholds = cuda.local.array(32, float32)
        in_bounds = cuda.local.array(filter_width, np.bool_)
        for bit in ptx.unroll(32):
            word_index = 4 * cuda.blockIdx.y + (thread & 3)
            thresholds[bit] = ptx.global_pointer(params.output.threshold, float32)[32 * word_index + bit]
        tile = patches.get_warpgroup_tile(params, scheduler, warpgroup_index)
        address = compute_load_address(params, tile, in_bounds)
        staging_registers = cuda.local.array(value_count, register_type)
        ptx.wait_for_previous_kernel()
        load_global(params, address, in_bounds, tile.first_image, staging_registers)
        ptx.cp_async_wait(0)
        ptx.async_proxy_fence()
        cuda.syncthreads()

        accumulator = cuda.local.array(64, float32)
        store_shared(staging_registers, in_bounds, lookup_table, read_stage)
        load_global(params, address, in_bounds, int32(tile.first_image + scheduler.batch_stride), staging_registers)
        for image in ptx.loop(tile.first_image, params.shape.batch_size, scheduler.batch_stride):
            # After this barrier, `read_stage` is full and all four warps have finished reading `write_stage`.
            ptx.barrier_sync(1 + warpgroup_index, 128)
            issue_mma(accumulator, read_stage, smem_filters)
            store_shared(staging_registers, in_bounds, lookup_table, write_stage)
            load_global(params, address, in_bounds, int32(image + 2 * scheduler.batch_stride), staging_registers)
            read_stage, write_stage = write_stage, read_stage
            ptx.wgmma_wait(0)
            pin_accumulator(accumulator)
            upper_word = _pack_signs(accumulator, thresholds, 0)
            lower_word = _pack_signs(accumulator, thresholds, 1)
            patches.store_words(params, tile, image, upper_word, lower_word)

    return first_layer_weight_stationary
