"""The persistent, warp-specialized sm90 GEMM. Convolution and binary layers differ only in loader, type and epilogue.

- Two producer warps, one for each operand, load K tiles into the pipeline's stages by TMA.
- Consumer warpgroups issue `wgmma`, and write each finished tile to a staging buffer.
- The epilogue warp loads the epilogue's inputs into that buffer and stores it, during the next tile's main loop.
  A short main loop cannot hide that. Two such warps then alternate, each with a buffer of its own.

The blocks of a cluster either multicast their loads for adjacent tiles, or split K for one tile.
"""

import functools
from typing import NamedTuple

from numba import cuda, int32

from tensorcore import ptx
from tensorcore.dtypes import ELEMENT_TYPES
from tensorcore.jit.numba_compat import Kernel, get_numba_type
from tensorcore.kernels.sm90 import pipeline
from tensorcore.kernels.sm90.loaders import Loader, Multicast
from tensorcore.kernels.sm90.mainloop import MainloopParams, get_multicast_cta_count, make_mainloop
from tensorcore.kernels.sm90.split_k import get_exchange_bytes, make_cluster_reduce
from tensorcore.kernels.sm90.tiles import TileCoord, TileShape
from tensorcore.kernels.types import Params
from tensorcore.tile.barriers import (
    advance_state,
    get_empty_barrier,
    get_full_barrier,
    make_initial_state,
)
from tensorcore.tile.rasterization import get_tile_indices

# Shared memory holds the barriers, the epilogue's staging buffer, the stages, split-K's partial sums, and then any
# second staging buffer.
EPILOGUE_EMPTY_BARRIER = pipeline.BARRIER_BYTES
EPILOGUE_FULL_BARRIER = pipeline.BARRIER_BYTES + 8
SPLIT_K_BARRIER = pipeline.BARRIER_BYTES + 16
EPILOGUE_BARRIER_STRIDE = 32  # between the barriers of the two staging buffers
STAGING_OFFSET = 1024


class EpilogueFunctions(NamedTuple):
    """Device functions that take a tile from the accumulators to global memory, one column subtile at a time."""

    shared_bytes: int  # of one staging buffer, a multiple of 1024
    subtile_count: int
    #: (params, staging, tile_coord, subtile_index, split_k_rank, barrier): each lane of the epilogue warp arrives.
    load_inputs: ptx.Op
    #: (params, staging, tile_coord, subtile_index, accumulator), in each consumer warp
    apply_epilogue: ptx.Op
    #: (params, staging, tile_coord, subtile_index, split_k_rank): the epilogue warp returns once `staging` is free.
    store_output: ptx.Op


@ptx.device
def get_log2(value: int) -> int:
    """For 1, 2, 4 or 8."""
    return (value >> 1) - (value >> 3)


@ptx.device
def get_multicasts(params: MainloopParams) -> tuple[Multicast, Multicast]:
    """Blocks along N multicast A, and blocks along M multicast B. Ranks in a cluster run along M first."""
    rank_m = cuda.blockIdx.x & (params.cluster_m - 1)
    rank_n = (cuda.blockIdx.x >> (params.cluster_m - 1)) & (params.cluster_n - 1)
    multicast_a = Multicast(params.cluster_n, int32(rank_n), int32((1 | (1 << params.cluster_m)) << rank_m))
    multicast_b = Multicast(params.cluster_m, int32(rank_m), int32(0b11 << (2 * rank_n)))
    return multicast_a, multicast_b


@ptx.device
def get_first_tile(params: MainloopParams) -> int:
    return int32(cuda.blockIdx.x >> get_log2(get_multicast_cta_count(params) * params.split_k))


@ptx.device
def get_staging_index(params: MainloopParams, subtile_counter: int) -> int:
    return int32(subtile_counter & (params.epilogue_stage_count - 1))


@ptx.device
def get_staging_phase(params: MainloopParams, subtile_counter: int) -> int:
    return int32((subtile_counter >> (params.epilogue_stage_count - 1)) & 1)


def get_shared_bytes(tile: TileShape, epilogue: EpilogueFunctions, stage_count: int, split_k: int) -> int:
    """With one staging buffer."""
    return STAGING_OFFSET + epilogue.shared_bytes + stage_count * tile.stage_bytes + get_exchange_bytes(tile, split_k)


@functools.cache
def make_gemm_kernel(
    tile: TileShape,
    ptx_types: tuple[str, str],
    loader: Loader,
    epilogue: EpilogueFunctions,
    promotion_interval: int = 0,
) -> Kernel:
    """With a `promotion_interval`, the sums of that many K tiles are added to a separate fp32 accumulator.

    The type "s32" stands for limbs, and needs a loader from `make_limb_loader`.
    """
    tile_m = tile.m
    tile_n = tile.n
    warpgroup_count = tile.consumer_warpgroup_count
    mma_m_count = tile.mma_m_count
    supports_split_k = tile.supports_split_k
    stage_bytes = tile.stage_bytes
    a_stage_bytes = tile.m * tile.k_bytes
    staging_bytes, subtile_count, load_epilogue_inputs, apply_epilogue, store_output = epilogue
    stages_offset = STAGING_OFFSET + staging_bytes
    prefetch_descriptors, load_a, load_b, _, _ = loader
    accumulator_type = get_numba_type(ELEMENT_TYPES[ELEMENT_TYPES[ptx_types[0]].accumulator].dtype)
    register_count = tile_n // 2
    run_mainloop = make_mainloop(tile, ptx_types, loader, stages_offset, promotion_interval)
    reduce_cluster = make_cluster_reduce(tile, accumulator_type)
    sum_count = tile.accumulator_count * (2 if promotion_interval else 1)
    uses_setmaxnreg = sum_count > 96 and warpgroup_count > 1
    producer_registers = 40 if warpgroup_count == 2 else 32
    consumer_registers = 232 if warpgroup_count == 2 else 160
    min_blocks_per_sm = 1 if warpgroup_count > 1 or register_count * (2 if promotion_interval else 1) > 64 else 2

    @ptx.device
    def get_tile_coord(params: MainloopParams, tile_index: int) -> TileCoord:
        batch, cluster_m_index, cluster_n_index = get_tile_indices(params.scheduler, tile_index)
        multicast_a, multicast_b = get_multicasts(params)
        tile_m_index = cluster_m_index * params.cluster_m + multicast_b.rank
        tile_n_index = cluster_n_index * params.cluster_n + multicast_a.rank
        return TileCoord(batch, int32(params.first_row + tile_m_index * tile_m), int32(tile_n_index * tile_n))

    @ptx.device
    def get_split_k_rank(params: MainloopParams) -> int:
        return int32(cuda.blockIdx.x & (params.split_k - 1) if supports_split_k else 0)

    @ptx.device
    def get_k_tile_range(params: MainloopParams) -> tuple[int, int]:
        shift = get_log2(params.split_k) if supports_split_k else 0
        rank = get_split_k_rank(params)
        return int32((params.k_tile_count * rank) >> shift), int32((params.k_tile_count * (rank + 1)) >> shift)

    @ptx.device
    def run_producer(operands: Params, params: MainloopParams, smem_base: int, is_operand_b: bool) -> None:
        first_tile = get_first_tile(params)
        k_tile_start, k_tile_stop = get_k_tile_range(params)
        state = make_initial_state()
        multicast_a, multicast_b = get_multicasts(params)
        needs_pdl_wait = not (is_operand_b and params.prefetch_weights)
        for tile_index in ptx.loop(first_tile, params.scheduler.tile_count, params.cluster_count):
            tile_coord = get_tile_coord(params, tile_index)
            for k_tile in ptx.loop(k_tile_start, k_tile_stop, 1):
                full_barrier = get_full_barrier(smem_base, state.stage_index)
                smem_a = int32(smem_base + stages_offset + state.stage_index * stage_bytes)
                ptx.mbarrier_wait(get_empty_barrier(smem_base, state.stage_index), state.phase ^ 1)
                if needs_pdl_wait:  # Deferred to here so that the index arithmetic overlaps the previous kernel.
                    ptx.wait_for_previous_kernel()
                    needs_pdl_wait = False
                if is_operand_b:
                    load_b(operands, tile_coord, k_tile, int32(smem_a + a_stage_bytes), full_barrier, multicast_b)
                else:
                    load_a(operands, tile_coord, k_tile, smem_a, full_barrier, multicast_a)
                state = advance_state(state, params.stage_count)

    @ptx.device
    def run_consumer(epilogue_params: Params, params: MainloopParams, smem_base: int, warp: int) -> None:
        first_tile = get_first_tile(params)
        k_tile_start, k_tile_stop = get_k_tile_range(params)
        accumulator = cuda.local.array((mma_m_count, register_count), accumulator_type)
        state = make_initial_state()
        subtile_counter = int32(0)
        for tile_index in ptx.loop(first_tile, params.scheduler.tile_count, params.cluster_count):
            state = run_mainloop(accumulator, params, smem_base, warp, state, (k_tile_start, k_tile_stop))
            is_split_k_owner = True
            if supports_split_k and params.split_k > 1:
                exchange = smem_base + stages_offset + params.stage_count * stage_bytes
                is_split_k_owner = reduce_cluster(
                    accumulator[0],
                    exchange,
                    smem_base + SPLIT_K_BARRIER,
                    warp,
                    params.split_k,
                    get_split_k_rank(params),
                )
            tile_coord = get_tile_coord(params, tile_index)
            for subtile_index in ptx.unroll(subtile_count):
                staging_index = get_staging_index(params, subtile_counter)
                barriers = smem_base + staging_index * EPILOGUE_BARRIER_STRIDE
                staging = smem_base + STAGING_OFFSET + staging_index * params.staging_stride_bytes
                ptx.mbarrier_wait(barriers + EPILOGUE_EMPTY_BARRIER, get_staging_phase(params, subtile_counter))
                if is_split_k_owner:
                    apply_epilogue(epilogue_params, staging, tile_coord, subtile_index, accumulator)
                ptx.async_proxy_fence()
                ptx.mbarrier_arrive(barriers + EPILOGUE_FULL_BARRIER)
                subtile_counter = int32(subtile_counter + 1)

    @ptx.device
    def run_epilogue_warp(epilogue_params: Params, params: MainloopParams, smem_base: int, staging_index: int) -> None:
        first_tile = get_first_tile(params)
        barriers = smem_base + staging_index * EPILOGUE_BARRIER_STRIDE
        staging = smem_base + STAGING_OFFSET + staging_index * params.staging_stride_bytes
        subtile_counter = int32(0)
        ptx.wait_for_previous_kernel()
        ptx.start_next_kernel()
        for tile_index in ptx.loop(first_tile, params.scheduler.tile_count, params.cluster_count):
            tile_coord = get_tile_coord(params, tile_index)
            for subtile_index in ptx.loop(0, subtile_count, 1):
                if get_staging_index(params, subtile_counter) == staging_index:
                    rank = get_split_k_rank(params)
                    load_epilogue_inputs(
                        epilogue_params, staging, tile_coord, subtile_index, rank, barriers + EPILOGUE_EMPTY_BARRIER
                    )
                    ptx.mbarrier_wait(barriers + EPILOGUE_FULL_BARRIER, get_staging_phase(params, subtile_counter))
                    store_output(epilogue_params, staging, tile_coord, subtile_index, rank)
                subtile_counter = int32(subtile_counter + 1)

    @cuda.jit(launch_bounds=(tile.thread_count, min_blocks_per_sm))
    def sm90_gemm(operands: Params, epilogue_params: Params, params: MainloopParams) -> None:
        smem_base = ptx.dynamic_shared()
        thread = cuda.threadIdx.x
        warp = ptx.shuffle(thread >> 5, 0)
        if thread < params.stage_count:
            ptx.mbarrier_init(get_full_barrier(smem_base, thread), 2)
            ptx.mbarrier_init(
                get_empty_barrier(smem_base, thread), 4 * warpgroup_count * get_multicast_cta_count(params)
            )
        elif thread == 32:
            for staging_index in ptx.unroll(2):
                barriers = smem_base + staging_index * EPILOGUE_BARRIER_STRIDE
                ptx.mbarrier_init(barriers + EPILOGUE_EMPTY_BARRIER, 32)
                ptx.mbarrier_init(barriers + EPILOGUE_FULL_BARRIER, 128 * warpgroup_count)
            owner_warp_count = max((4 * warpgroup_count) >> get_log2(params.split_k), 1) if supports_split_k else 1
            ptx.mbarrier_init(smem_base + SPLIT_K_BARRIER, owner_warp_count)
        elif thread == 64:
            prefetch_descriptors(operands)
        ptx.mbarrier_init_fence()
        ptx.cluster_arrive_relaxed()
        ptx.cluster_wait()
        if warp < 4 * warpgroup_count:
            if uses_setmaxnreg:
                ptx.claim_registers(consumer_registers)
            run_consumer(epilogue_params, params, smem_base, warp)
        else:
            if uses_setmaxnreg:
                ptx.release_registers(producer_registers)
            if warp == 4 * warpgroup_count or (params.epilogue_stage_count == 2 and warp == 4 * warpgroup_count + 3):
                run_epilogue_warp(epilogue_params, params, smem_base, int32(warp & 1))
            elif warp == 4 * warpgroup_count + 1:
                if ptx.elect():
                    run_producer(operands, params, smem_base, False)
            elif warp == 4 * warpgroup_count + 2 and ptx.elect():
                run_producer(operands, params, smem_base, True)
        if get_multicast_cta_count(params) * params.split_k > 1:  # Other blocks may still access this one's memory.
            ptx.cluster_arrive_relaxed()
            ptx.cluster_wait()

    return sm90_gemm
