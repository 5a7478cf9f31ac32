"""A weight-stationary 3×3 convolution of at most 64 channels: its filters stay in shared memory.

An implicit GEMM would load every pixel nine times, and use an instruction only 64 columns wide. Here a patch of the
image is loaded once with its halo, and a tap is an offset in the descriptor. The filters are operand A, so that the
instruction's N runs over pixels: 8 for each row of the patch. Two warpgroups ping-pong on the tensor cores, so that
one's loads and epilogue overlap the other's `wgmma`.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, int32

from tensorcore import ptx
from tensorcore.dtypes import get_ptx_type
from tensorcore.jit.numba_compat import Kernel, get_numba_type
from tensorcore.kernels.epilogue.expression import (
    Broadcast,
    EpilogueParams,
    EpilogueSpec,
    FragmentAccess,
    Input,
    make_epilogue,
)
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.sm90.matrix_copy import make_matrix_copy
from tensorcore.kernels.types import Registers, TensorMap
from tensorcore.kernels.vectors import load_float
from tensorcore.runtime.tensor import round_up
from tensorcore.tile.layout import TILE_ALIGNMENT, VECTOR_BYTES, SwizzledLayout, make_offset_function

CHANNEL_COUNT = 64
PATCH_WIDTH = 8
THREAD_COUNT = 256
FILTERS_OFFSET = TILE_ALIGNMENT  # in shared memory, after the mbarriers
# Named barriers, one of each for each warpgroup.
PINGPONG_BARRIER = 1
WARPGROUP_BARRIER = 3
_VECTOR_STRIDE_BYTES = 2048  # of the staged pixels that one `stmatrix` of each warp covers


class ConvParams(NamedTuple):
    image_map: TensorMap
    filter_map: TensorMap
    output_map: TensorMap
    input_map: TensorMap  # of the epilogue's tile input
    has_input: int
    epilogue: EpilogueParams
    padding: tuple[int, int]
    patch_count: int
    patch_count_h: FastDivmod
    patch_count_w: FastDivmod
    is_reversed: int  # whether to start where the previous layer ended, which is still in L2
    prefetch_weights: int


class _LaneContext(NamedTuple):
    address: int  # of the lane's row for `stmatrix`, in the staging buffer
    columns: Registers  # (column inputs, the lane's two filters)


def _get_buffer_sizes(dtype: np.dtype, patch_height: int) -> tuple[int, int, int]:
    """Return the bytes of the filters, and of one warpgroup's input patch and output patch."""
    pixel_bytes = CHANNEL_COUNT * dtype.itemsize
    halo_bytes = round_up((patch_height + 2) * (PATCH_WIDTH + 2) * pixel_bytes, TILE_ALIGNMENT)
    return 9 * CHANNEL_COUNT * pixel_bytes, halo_bytes, patch_height * PATCH_WIDTH * pixel_bytes


def get_shared_bytes(dtype: np.dtype, patch_height: int) -> int:
    filter_bytes, halo_bytes, staging_bytes = _get_buffer_sizes(dtype, patch_height)
    return FILTERS_OFFSET + filter_bytes + 2 * (halo_bytes + staging_bytes)


@functools.cache
def make_conv_kernel(spec: EpilogueSpec, weight_dtype: np.dtype, patch_height: int) -> Kernel:
    """The images have the output's dtype. `patch_height` is a multiple of 4. Each block along y takes 64 filters."""
    dtype = spec.output_dtype
    is_uint8 = bool(dtype == np.uint8)
    pixel_bytes = CHANNEL_COUNT * dtype.itemsize
    halo_row_bytes = (PATCH_WIDTH + 2) * pixel_bytes
    register_count = patch_height * PATCH_WIDTH // 2
    accumulator_type = get_numba_type(spec.accumulator_dtype)
    compute_type = get_numba_type(spec.compute_dtype)
    column_count = spec.column_count
    filter_bytes, halo_bytes, staging_bytes = _get_buffer_sizes(dtype, patch_height)
    wgmma = ptx.wgmma(patch_height * PATCH_WIDTH, get_ptx_type(weight_dtype), get_ptx_type(dtype))
    pin_accumulator = ptx.pin(register_count, not is_uint8)
    layout = SwizzledLayout(shape=(CHANNEL_COUNT, CHANNEL_COUNT), itemsize=dtype.itemsize)  # of one tap's filters
    swizzle_bytes, leading_bytes, stride_bytes, k_step_bytes = layout.get_descriptor_fields(is_k_major=True)
    tap_bytes = layout.size_bytes
    get_staging_offset = make_offset_function(pixel_bytes, swizzle_bytes)
    apply_epilogue = make_epilogue(spec, _make_transposed_access(spec, register_count))

    @ptx.device
    def get_output_coord(params: ConvParams, index: int) -> tuple[int, int, int, int]:
        patch = params.patch_count - 1 - index if params.is_reversed else index
        patch_row, patch_w_index = fast_divmod(patch, params.patch_count_w)
        image, patch_h_index = fast_divmod(patch_row, params.patch_count_h)
        first_filter = int32(cuda.blockIdx.y * CHANNEL_COUNT)
        return image, int32(patch_h_index * patch_height), int32(patch_w_index * PATCH_WIDTH), first_filter

    @ptx.device
    def get_input_coord(params: ConvParams, index: int) -> tuple[int, int, int, int]:
        image, y, x, _ = get_output_coord(params, index)
        return image, int32(y - params.padding[0]), int32(x - params.padding[1]), int32(0)

    @ptx.device
    def load_patch(params: ConvParams, index: int, smem_patch: int, barrier: int) -> None:
        if index < params.patch_count:
            ptx.mbarrier_expect(barrier, (patch_height + 2) * halo_row_bytes)
            ptx.tma_load(smem_patch, params.image_map, get_input_coord(params, index), barrier)

    @ptx.device
    def load_epilogue_input(params: ConvParams, index: int, staging: int, barrier: int) -> None:
        if index < params.patch_count:
            ptx.mbarrier_expect(barrier, staging_bytes * params.has_input)
            if params.has_input:
                ptx.tma_load(staging, params.input_map, get_output_coord(params, index), barrier)

    @ptx.device
    def issue_mma(accumulator: Registers, smem_filters: int, smem_patch: int) -> None:
        a = ptx.descriptor(smem_filters, swizzle_bytes, leading_bytes, stride_bytes)
        b = ptx.descriptor(smem_patch, swizzle_bytes, leading_bytes, halo_row_bytes)
        ptx.wgmma_fence()
        for tap in ptx.unroll(9):
            for mma_k_index in ptx.unroll(pixel_bytes // k_step_bytes):
                a_offset = tap * tap_bytes + k_step_bytes * mma_k_index
                b_offset = tap // 3 * halo_row_bytes + tap % 3 * pixel_bytes + k_step_bytes * mma_k_index
                wgmma(accumulator, a + a_offset // VECTOR_BYTES, b + b_offset // VECTOR_BYTES, tap + mma_k_index > 0)
        ptx.wgmma_commit()

    @ptx.device
    def get_lane_address(staging: int) -> int:
        """`stmatrix` transposes 16 pixels of 16-bit values at a time, or 32 of uint8."""
        lane = cuda.threadIdx.x & 31
        warp = (cuda.threadIdx.x >> 5) & 3
        if is_uint8:
            return int32(staging + get_staging_offset(lane, warp))
        pixel = (lane & 7) + (lane >> 4) * 8
        return int32(staging + get_staging_offset(pixel, 2 * warp + ((lane >> 3) & 1)))

    @cuda.jit(launch_bounds=(THREAD_COUNT, 1))
    def weight_stationary_conv(params: ConvParams) -> None:
        smem_base = ptx.dynamic_shared()
        thread = cuda.threadIdx.x
        warpgroup = ptx.shuffle(thread >> 7, 0)
        is_leader = (thread & 127) == 0
        filters_barrier = smem_base
        patch_barrier = smem_base + 8 + 16 * warpgroup
        staging_barrier = smem_base + 16 + 16 * warpgroup
        smem_patch = int32(smem_base + FILTERS_OFFSET + filter_bytes + warpgroup * (halo_bytes + staging_bytes))
        staging = int32(smem_patch + halo_bytes)
        if thread < 5:
            ptx.mbarrier_init(smem_base + 8 * thread, 1)
            ptx.mbarrier_init_fence()
            ptx.tma_prefetch_map(params.image_map)
            ptx.tma_prefetch_map(params.output_map)
        cuda.syncthreads()
        if not params.prefetch_weights:
            ptx.wait_for_previous_kernel()
        if thread == 0:
            ptx.mbarrier_expect(filters_barrier, filter_bytes)
            filter_coord = 0, cuda.blockIdx.y * CHANNEL_COUNT, 0
            ptx.tma_load(smem_base + FILTERS_OFFSET, params.filter_map, filter_coord, filters_barrier)
        columns = cuda.local.array((column_count, 2), compute_type)
        for i in ptx.unroll(2):
            filter_in_warp = ((thread >> 2) & 7) * 2 + i if is_uint8 else ((thread >> 2) & 7) + 8 * i
            filter_index = cuda.blockIdx.y * CHANNEL_COUNT + ((thread >> 5) & 3) * 16 + filter_in_warp
            for j in ptx.unroll(column_count):
                columns[j, i] = load_float(params.epilogue.columns[j], min(filter_index, params.epilogue.n - 1))
        ptx.wait_for_previous_kernel()
        ptx.start_next_kernel()

        block_count = cuda.gridDim.x
        phase = int32(0)
        first_index = int32(cuda.blockIdx.x + warpgroup * block_count)
        index_stride = int32(2 * block_count)
        if is_leader:
            load_patch(params, first_index, smem_patch, patch_barrier)
            load_epilogue_input(params, first_index, staging, staging_barrier)
        ptx.mbarrier_wait(filters_barrier, 0)
        accumulator = cuda.local.array(register_count, accumulator_type)
        for index in ptx.loop(first_index, params.patch_count, index_stride):
            next_index = int32(index + index_stride)
            if is_leader and next_index < params.patch_count:
                ptx.tma_prefetch(params.image_map, get_input_coord(params, next_index))
            ptx.mbarrier_wait(patch_barrier, phase)
            if index >= block_count:
                ptx.barrier_sync(PINGPONG_BARRIER + warpgroup, THREAD_COUNT)
            issue_mma(accumulator, smem_base + FILTERS_OFFSET, smem_patch)
            if index + block_count < params.patch_count:
                ptx.barrier_arrive(PINGPONG_BARRIER + (warpgroup ^ 1), THREAD_COUNT)
            ptx.wgmma_wait(0)
            pin_accumulator(accumulator)
            ptx.barrier_sync(WARPGROUP_BARRIER + warpgroup, 128)
            if is_leader:
                load_patch(params, next_index, smem_patch, patch_barrier)
            ptx.mbarrier_wait(staging_barrier, phase)
            apply_epilogue(accumulator, params.epilogue, _LaneContext(get_lane_address(staging), columns))
            ptx.async_proxy_fence()
            ptx.barrier_sync(WARPGROUP_BARRIER + warpgroup, 128)
            if is_leader:
                ptx.tma_store(params.output_map, get_output_coord(params, index), staging)
                ptx.tma_store_commit()
                ptx.tma_store_wait(0)
                load_epilogue_input(params, next_index, staging, staging_barrier)
            phase = int32(phase ^ 1)

    return weight_stationary_conv


def _make_transposed_access(spec: EpilogueSpec, register_count: int) -> FragmentAccess:
    """The accumulator is (filter, pixel) and memory is (pixel, filter). Bit 1 of a value's index is its filter."""
    vector_size = 16 // spec.output_dtype.itemsize
    copy = make_matrix_copy(spec.output_dtype, transpose=True)
    load_matrix = copy.load

    def make_store(store_matrix: ptx.Op) -> ptx.Op:
        @ptx.device
        def store(vector: Registers, params: EpilogueParams, context: _LaneContext, vector_index: int) -> None:
            store_matrix(context.address + vector_index * _VECTOR_STRIDE_BYTES, vector)

        return store

    def make_loader(operand: Input) -> ptx.Op | None:
        index = operand.index

        @ptx.device
        def load_column(vector: Registers, params: EpilogueParams, context: _LaneContext, vector_index: int) -> None:
            for i in ptx.unroll(vector_size):
                vector[i] = context.columns[index, (i >> 1) & 1]

        @ptx.device
        def load_tile(vector: Registers, params: EpilogueParams, context: _LaneContext, vector_index: int) -> None:
            load_matrix(vector, context.address + vector_index * _VECTOR_STRIDE_BYTES)

        if operand.broadcast == Broadcast.COLUMN:
            return load_column
        return load_tile if operand == spec.output_like_input else None

    return FragmentAccess(
        vector_count=register_count // vector_size,
        vector_size=vector_size,
        get_coord=None,
        store=make_store(copy.store),
        store_relu=copy.store_relu and make_store(copy.store_relu),
        store_saturates=True,
        make_loader=make_loader,
    )
