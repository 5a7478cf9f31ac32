"""The weight-stationary binary convolution with a fused threshold. `patches` describes the layout.

The tensor cores also compute the corrections from AND-popcount to a dot product (see `popcount_correction`). Extra
all-ones filters give each pixel's `popcount(a)`. Before its first image, a warpgroup multiplies an all-ones patch,
which gives `popcount(w)` and K for its own pixels, including the effect of padding. Those are folded into 16-bit
thresholds that stay in registers, two per register, so the epilogue costs two instructions per sum.
"""

import functools

from numba import cuda, int32, int64

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.binary import layer, patches
from tensorcore.kernels.binary.layer import VECTOR_BYTES, BinaryConvParams
from tensorcore.kernels.binary.patches import (
    FILTERS_OFFSET,
    THREAD_COUNT,
    TILE_N,
    PatchLayout,
    PatchScheduler,
    WarpgroupTile,
)
from tensorcore.kernels.indexing import unsigned_divmod
from tensorcore.kernels.types import DeviceArray, Registers
from tensorcore.runtime.tensor import ceil_div

ONES_FILTER_COUNT = 16  # the smallest increment of N in an integer `wgmma`
ACCUMULATOR_COUNT = (TILE_N + ONES_FILTER_COUNT) // 2  # per thread
PAIR_COUNT = TILE_N // 8  # pairs of sums per thread and pixel
STAGE_COUNT = 4
THRESHOLD_LIMIT = 2**14 - 1  # K must be below it, so that a popcount minus a threshold fits in 16 bits
INPUT_POPCOUNT_REGISTER = TILE_N // 2  # `popcount(a)` of the upper pixel; that of the lower pixel is 2 registers later

store_vector = ptx.store("shared", VECTOR_BYTES)


def make_layout(filter_size: tuple[int, int], word_count: int) -> PatchLayout:
    return PatchLayout(
        filter_size=filter_size, plane_count=word_count // 4, mma_n=TILE_N + ONES_FILTER_COUNT, stage_count=STAGE_COUNT
    )


@ptx.device
def _fill_vector(smem_address: int, bit_value: bool) -> None:
    words = cuda.local.array(4, int32)
    for i in ptx.unroll(4):
        words[i] = -1 if bit_value else 0
    store_vector(smem_address, words)


@ptx.device
def _fold_thresholds(
    params: BinaryConvParams, accumulator: Registers, thresholds: DeviceArray, bits_per_tap: int, biases: Registers
) -> None:
    """Write 16-bit `biases` such that `2 × popcount(a AND w) − popcount(a) + bias >= 2^15` where a sum passes.

    `accumulator` holds the product with the all-ones patch.
    """
    for row in ptx.unroll(2):
        tap_count, _ = unsigned_divmod(accumulator[INPUT_POPCOUNT_REGISTER + 2 * row], bits_per_tap)
        k = tap_count * params.shape.channel_count
        for pair in ptx.unroll(PAIR_COUNT):
            packed_biases = 0
            for element in ptx.unroll(2):
                register = 4 * pair + 2 * row + element
                minimum = int32(thresholds[patches.get_column_index(register)] + 2 * accumulator[register] - k + 1) >> 1
                clamped = max(min(int32(minimum), int32(THRESHOLD_LIMIT)), int32(-THRESHOLD_LIMIT))
                packed_biases += (2**15 - clamped) << (16 * element)
            biases[row, pair] = ptx.opaque(packed_biases)


@ptx.device
def _pack_signs(accumulator: Registers, biases: Registers, row: int) -> int:
    """Each 32-bit addition handles two sums, and `prmt` replicates the sign bits of four sums over its bytes."""
    bits = int32(0)
    row_correction = ptx.opaque(accumulator[INPUT_POPCOUNT_REGISTER + 2 * row] * -0x10001)
    pairs = cuda.local.array(2, int32)
    for bit in ptx.unroll(8):
        for i in ptx.unroll(2):
            low = accumulator[patches.get_register_index(bit + 16 * i, row)]
            high = accumulator[patches.get_register_index(bit + 16 * i + 8, row)]
            pairs[i] = 2 * low + (high << 17) + biases[row, 2 * bit + i] + row_correction
        bits = int32(bits | (ptx.permute_bytes(pairs[0], pairs[1], 0xFDB9) & (0x01010101 << bit)))
    return bits


@functools.cache
def make_kernel(layout: PatchLayout) -> Kernel:
    plane_count = layout.plane_count
    pixel_count = layout.input_pixel_count
    input_width = layout.input_width
    k_vector_count = layout.k_vector_count
    padded_vector_count = 2 * layout.mma_k_count
    mma_n = layout.mma_n
    stage_bytes = layout.stage_bytes
    stages_offset = layout.stages_offset
    copies_per_thread = ceil_div(plane_count * pixel_count, 128)
    load_filters = patches.make_filter_loader(layout)
    issue_mma = patches.make_patch_mma(layout, "b1")
    pin_accumulator = ptx.pin(ACCUMULATOR_COUNT, False)

    @ptx.device
    def get_copy_coord(copy_index: int) -> tuple[int, int, int]:
        """Return the pixel and plane of one of this thread's copies, and its byte offset in a stage."""
        pixel, plane = unsigned_divmod((cuda.threadIdx.x & 127) + 128 * copy_index, plane_count)
        return pixel, plane, int32((plane * pixel_count + pixel) * VECTOR_BYTES)

    @ptx.device
    def compute_load_offsets(
        params: BinaryConvParams, tile: WarpgroupTile, smem_ones: int, load_offsets: Registers
    ) -> None:
        """Write each copy's byte offset in an image, or −1 in the padding. Also fill the all-ones patch."""
        top, left = layer.get_window_origin(params.shape, tile.y, tile.x)
        for i in ptx.unroll(copies_per_thread):
            pixel, plane, stage_offset = get_copy_coord(i)
            y, x = unsigned_divmod(pixel, input_width)
            in_bounds = layer.is_in_bounds(params.shape, top + y, left + x)
            load_offsets[i] = (
                (((top + y) * params.shape.input_size[1] + left + x) * plane_count + plane) * VECTOR_BYTES
                if in_bounds
                else -1
            )
            if pixel < pixel_count:
                _fill_vector(smem_ones + stage_offset, in_bounds)

    @ptx.device
    def load_patch(params: BinaryConvParams, load_offsets: Registers, image: int, smem_patch: int) -> None:
        input_size = params.shape.input_size
        address = params.x + image * (int64(input_size[0]) * input_size[1] * (plane_count * VECTOR_BYTES))
        for i in ptx.unroll(copies_per_thread):
            pixel, _, stage_offset = get_copy_coord(i)
            if (pixel < pixel_count) & (image < params.shape.batch_size):
                destination = smem_patch + stage_offset
                ptx.cp_async_or_zeros(destination, address + max(load_offsets[i], int32(0)), load_offsets[i] < 0)
        ptx.cp_async_commit()

    @cuda.jit(launch_bounds=(THREAD_COUNT, 1))
    def binary_conv_weight_stationary(params: BinaryConvParams, scheduler: PatchScheduler) -> None:
        ptx.start_next_kernel()
        smem_base = ptx.dynamic_shared()
        thread = cuda.threadIdx.x
        warpgroup_index = ptx.shuffle(cuda.threadIdx.x >> 7, 0)
        smem_filters = int32(smem_base + FILTERS_OFFSET)
        first_stage = int32(smem_base + stages_offset + warpgroup_index * (STAGE_COUNT * stage_bytes))
        thresholds = ptx.shared_pointer(smem_base, int32)
        last_stage = int32(first_stage + (STAGE_COUNT - 1) * stage_bytes)
        if not scheduler.prefetch_weights:
            ptx.wait_for_previous_kernel()
        load_filters(params, smem_filters)
        if thread < TILE_N:
            thresholds[thread] = layer.load_integer_threshold(params, patches.get_filter_index(thread))
        for index in ptx.loop(thread, padded_vector_count * ONES_FILTER_COUNT, THREAD_COUNT):
            k_index, column = unsigned_divmod(index, ONES_FILTER_COUNT)
            _fill_vector(smem_filters + (k_index * mma_n + TILE_N + column) * VECTOR_BYTES, k_index < k_vector_count)
        tile = patches.get_warpgroup_tile(params, scheduler, warpgroup_index)
        load_offsets = cuda.local.array(copies_per_thread, int32)
        compute_load_offsets(params, tile, last_stage, load_offsets)
        ptx.cp_async_wait(0)
        ptx.async_proxy_fence()
        cuda.syncthreads()
        if tile.first_image >= params.shape.batch_size:
            return

        accumulator = cuda.local.array(ACCUMULATOR_COUNT, int32)
        biases = cuda.local.array((2, PAIR_COUNT), int32)
        issue_mma(accumulator, last_stage, smem_filters)
        ptx.wait_for_previous_kernel()
        for stage_index in ptx.unroll(STAGE_COUNT - 1):
            prefetch_image = int32(tile.first_image + stage_index * scheduler.batch_stride)
            load_patch(params, load_offsets, prefetch_image, int32(first_stage + stage_index * stage_bytes))
        ptx.wgmma_wait(0)
        pin_accumulator(accumulator)
        _fold_thresholds(params, accumulator, thresholds, 128 * plane_count, biases)

        ptx.cp_async_wait(STAGE_COUNT - 2)
        ptx.async_proxy_fence()
        read_stage = first_stage
        write_stage = last_stage
        for image in ptx.loop(tile.first_image, params.shape.batch_size, scheduler.batch_stride):
            # After this barrier, `read_stage` is full and all four warps have finished reading `write_stage`.
            ptx.barrier_sync(1 + warpgroup_index, 128)
            issue_mma(accumulator, read_stage, smem_filters)
            ptx.cp_async_wait(STAGE_COUNT - 3)
            ptx.async_proxy_fence()
            load_patch(params, load_offsets, int32(image + (STAGE_COUNT - 1) * scheduler.batch_stride), write_stage)
            write_stage = read_stage
            read_stage = first_stage if read_stage == last_stage else int32(read_stage + stage_bytes)
            ptx.wgmma_wait(0)
            pin_accumulator(accumulator)
            upper_word = _pack_signs(accumulator, biases, 0)
            lower_word = _pack_signs(accumulator, biases, 1)
            patches.store_words(params, tile, image, upper_word, lower_word)

    return binary_conv_weight_stationary
