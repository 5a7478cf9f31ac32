"""The consumers' main loop in the sm90 GEMM: `wgmma` on the pipeline's stages, and the ways to accumulate it."""

from typing import NamedTuple

from numba import cuda, float32, int32

from tensorcore import ptx
from tensorcore.dtypes import ELEMENT_TYPES
from tensorcore.kernels.accumulators import clear_accumulator, shift_accumulator
from tensorcore.kernels.limbs import LIMB_BITS, LIMB_COUNT, PASS_COUNT, get_group_stop
from tensorcore.kernels.sm90.loaders import TRANSPOSED_BOX_ROWS, Loader
from tensorcore.kernels.sm90.tiles import WGMMA_K_BYTES, WGMMA_M, TileShape
from tensorcore.kernels.types import Registers
from tensorcore.tile.barriers import PipelineState, advance_state, get_empty_barrier, get_full_barrier
from tensorcore.tile.layout import DescriptorFields, SwizzledLayout
from tensorcore.tile.rasterization import TileScheduler

#: The index of the first K tile, and of the one after the last.
type KTileRange = tuple[int, int]


class MainloopParams(NamedTuple):
    """What a launch chooses without compiling anything."""

    scheduler: TileScheduler
    first_row: int
    k_tile_count: int
    stage_count: int
    cluster_m: int  # 1 or 2
    cluster_n: int  # 1 or 2
    split_k: int  # 1, 2, 4 or 8. Split-K launches a cluster for every tile.
    prefetch_weights: int  # whether B may be loaded while the previous kernel still runs
    cluster_count: int  # in the grid. As a parameter, the tile loops' step occupies no register.
    epilogue_stage_count: int  # 1 or 2 staging buffers
    staging_stride_bytes: int  # from the first to the second


@ptx.device
def get_multicast_cta_count(params: MainloopParams) -> int:
    return int32(params.cluster_m * params.cluster_n)


class StageFunctions(NamedTuple):
    """A consumer warp's device functions for one stage of the pipeline."""

    #: (smem_base, warp, state) -> the descriptors of A and B
    describe_stage: ptx.Op
    #: (accumulator, a, b, accumulate, part_index) starts the products, as one `wgmma` group.
    multiply_stage: ptx.Op
    #: (accumulator) waits for all products.
    wait_for_sums: ptx.Op
    #: (params, smem_base, state)
    release_stage: ptx.Op


def make_mainloop(
    tile: TileShape, ptx_types: tuple[str, str], loader: Loader, stages_offset: int, promotion_interval: int
) -> ptx.Op:
    """Return `run(accumulator, params, smem_base, warp, state, k_tiles)`.

    It sets the accumulator to the sum over those K tiles, and returns the pipeline's next state. Tensor cores truncate,
    so with a `promotion_interval` the sums of that many K tiles move into ordinary fp32 sums.
    """
    part_count = tile.promotion_part_count if promotion_interval == 1 else 1
    has_limbs = ptx_types[0] == "s32"
    stage = _make_stage_functions(tile, ("u8", "u8") if has_limbs else ptx_types, loader, stages_offset, part_count)
    if promotion_interval == 1:
        return _make_promoting_loop(tile, stage)
    if promotion_interval:
        return _make_interval_loop(tile, _make_stage_loop(stage, keeps_sums=False), promotion_interval)
    stage_loop = _make_stage_loop(stage, keeps_sums=has_limbs)
    return _make_limb_loop(tile, stage_loop) if has_limbs else stage_loop


def _make_stage_loop(stage: StageFunctions, keeps_sums: bool) -> ptx.Op:
    """The plain loop, with one `wgmma` group always in flight. It overwrites the accumulator unless `keeps_sums`."""
    describe_stage, multiply_stage, wait_for_sums, release_stage = stage

    @ptx.device
    def run_stage_loop(
        accumulator: Registers,
        params: MainloopParams,
        smem_base: int,
        warp: int,
        state: PipelineState,
        k_tiles: KTileRange,
    ) -> PipelineState:
        previous_state = state
        for k_tile in ptx.loop(0, int32(k_tiles[1] - k_tiles[0]), 1):
            a, b = describe_stage(smem_base, warp, state)
            ptx.mbarrier_wait(get_full_barrier(smem_base, state.stage_index), state.phase)
            multiply_stage(accumulator, a, b, keeps_sums or k_tile > 0, 0)
            ptx.wgmma_wait(1)
            if k_tile > 0:
                release_stage(params, smem_base, previous_state)
            previous_state = state
            state = advance_state(state, params.stage_count)
        wait_for_sums(accumulator)
        release_stage(params, smem_base, previous_state)
        return state

    return run_stage_loop


def _make_promoting_loop(tile: TileShape, stage: StageFunctions) -> ptx.Op:
    """Promote every K tile, as fp8 needs.

    While one warpgroup adds, the tensor cores run the other's products. That hides only a short delay, so the wait for
    the next stage comes before the wait for the sums.
    """
    describe_stage, multiply_stage, wait_for_sums, release_stage = stage
    accumulator_count = tile.accumulator_count
    part_count = tile.promotion_part_count
    part_size = accumulator_count // part_count
    part_m_count = max(tile.mma_m_count // part_count, 1)
    register_count = part_size // part_m_count

    @ptx.device
    def run_promoting_loop(
        accumulator: Registers,
        params: MainloopParams,
        smem_base: int,
        warp: int,
        state: PipelineState,
        k_tiles: KTileRange,
    ) -> PipelineState:
        partial_sums = cuda.local.array((part_m_count, register_count), float32)
        clear_accumulator(accumulator, accumulator_count)
        a, b = describe_stage(smem_base, warp, state)
        ptx.mbarrier_wait(get_full_barrier(smem_base, state.stage_index), state.phase)
        for next_k_tile in ptx.loop(k_tiles[0] + 1, k_tiles[1] + 1, 1):
            previous_state = state
            state = advance_state(state, params.stage_count)
            for part_index in ptx.unroll(part_count):
                multiply_stage(partial_sums, a, b, False, part_index)
                if part_index == part_count - 1:
                    a, b = describe_stage(smem_base, warp, state)
                    a = _pin_descriptor(a)
                    b = _pin_descriptor(b)
                    if next_k_tile < k_tiles[1]:
                        ptx.mbarrier_wait(get_full_barrier(smem_base, state.stage_index), state.phase)
                wait_for_sums(partial_sums)
                if part_index == part_count - 1:
                    release_stage(params, smem_base, previous_state)
                _add_sums(accumulator, part_index * part_size, partial_sums, part_size)
        return state

    return run_promoting_loop


def _make_interval_loop(tile: TileShape, run_stage_loop: ptx.Op, promotion_interval: int) -> ptx.Op:
    """Promote after every run of `promotion_interval` K tiles."""
    accumulator_count = tile.accumulator_count
    mma_m_count = tile.mma_m_count
    register_count = tile.n // 2

    @ptx.device
    def run_interval_loop(
        accumulator: Registers,
        params: MainloopParams,
        smem_base: int,
        warp: int,
        state: PipelineState,
        k_tiles: KTileRange,
    ) -> PipelineState:
        partial_sums = cuda.local.array((mma_m_count, register_count), float32)
        clear_accumulator(accumulator, accumulator_count)
        for k_tile in ptx.loop(k_tiles[0], k_tiles[1], promotion_interval):
            k_tile_count = int32(min(promotion_interval, k_tiles[1] - k_tile))
            state = run_stage_loop(partial_sums, params, smem_base, warp, state, (int32(0), k_tile_count))
            _add_sums(accumulator, 0, partial_sums, accumulator_count)
        return state

    return run_interval_loop


def _make_limb_loop(tile: TileShape, run_stage_loop: ptx.Op) -> ptx.Op:
    """Horner's rule over the groups of limb products. Under split-K, a block may have no K tile of some groups."""
    accumulator_count = tile.accumulator_count

    @ptx.device
    def run_limb_loop(
        accumulator: Registers,
        params: MainloopParams,
        smem_base: int,
        warp: int,
        state: PipelineState,
        k_tiles: KTileRange,
    ) -> PipelineState:
        clear_accumulator(accumulator, accumulator_count)
        k_tile = k_tiles[0]
        for group_index in ptx.loop(0, LIMB_COUNT, 1):
            group_stop = int32(min(get_group_stop(group_index) * (params.k_tile_count // PASS_COUNT), k_tiles[1]))
            shift_accumulator(accumulator, accumulator_count, LIMB_BITS)
            if group_stop > k_tile:
                state = run_stage_loop(accumulator, params, smem_base, warp, state, (k_tile, group_stop))
                k_tile = group_stop
        return state

    return run_limb_loop


@ptx.instruction("mov.b64 $result, $descriptor;")
def _pin_descriptor(descriptor: ptx.B64) -> ptx.B64:
    """`descriptor`, whose arithmetic the optimizer would otherwise move to the next iteration."""


@ptx.device
def _add_sums(accumulator: Registers, start: int, partial_sums: Registers, count: int) -> None:
    for i in ptx.unroll(count):
        accumulator.flat[start + i] = ptx.add(accumulator.flat[start + i], partial_sums.flat[i])


def _get_operand_layout(k_bytes: int, is_transposed: bool) -> DescriptorFields:
    """Describe one `wgmma` tile of an operand. Only 16-bit operands are transposed."""
    shape = (k_bytes // 2, TRANSPOSED_BOX_ROWS) if is_transposed else (WGMMA_M, k_bytes // 2)
    return SwizzledLayout(shape=shape, itemsize=2).get_descriptor_fields(is_k_major=not is_transposed)


def _make_stage_functions(
    tile: TileShape, ptx_types: tuple[str, str], loader: Loader, stages_offset: int, part_count: int
) -> StageFunctions:
    """Each of `part_count` parts has its share of the warpgroup's rows, or of its columns if it has only 64 rows."""
    warpgroup_m = tile.mma_m_count * WGMMA_M
    mma_m_count = max(tile.mma_m_count // part_count, 1)
    splits_rows = tile.mma_m_count > 1
    part_n = tile.n if splits_rows else tile.n // part_count
    k_bytes = tile.k_bytes
    a_part_bytes = mma_m_count * WGMMA_M * k_bytes if splits_rows else 0
    b_part_bytes = 0 if splits_rows else part_n * k_bytes
    stage_bytes = tile.stage_bytes
    a_stage_bytes = tile.m * tile.k_bytes
    wgmma = ptx.wgmma(part_n, *ptx_types, transpose_a=loader.is_a_transposed, transpose_b=loader.is_b_transposed)
    pin_accumulator = ptx.pin(mma_m_count * part_n // 2, ELEMENT_TYPES[ptx_types[0]].is_float)
    a_layout = _get_operand_layout(k_bytes, loader.is_a_transposed)
    b_layout = _get_operand_layout(k_bytes, loader.is_b_transposed)

    @ptx.device
    def describe_stage(smem_base: int, warp: int, state: PipelineState) -> tuple[int, int]:
        stage = smem_base + stages_offset + state.stage_index * stage_bytes
        smem_a = stage + (warp >> 2) * warpgroup_m * k_bytes
        a = ptx.descriptor(smem_a, a_layout.swizzle_bytes, a_layout.leading_bytes, a_layout.stride_bytes)
        b = ptx.descriptor(stage + a_stage_bytes, b_layout.swizzle_bytes, b_layout.leading_bytes, b_layout.stride_bytes)
        return a, b

    @ptx.device
    def multiply_stage(accumulator: Registers, a: int, b: int, accumulate: bool, part_index: int) -> None:
        ptx.wgmma_fence()
        for mma_k_index in ptx.unroll(k_bytes // WGMMA_K_BYTES):
            for mma_m_index in ptx.unroll(mma_m_count):
                a_offset = mma_m_index * WGMMA_M * k_bytes + mma_k_index * a_layout.k_step_bytes
                a_descriptor = a + (part_index * a_part_bytes + a_offset) // 16
                b_descriptor = b + (part_index * b_part_bytes + mma_k_index * b_layout.k_step_bytes) // 16
                wgmma(accumulator[mma_m_index], a_descriptor, b_descriptor, mma_k_index > 0 or accumulate)
        ptx.wgmma_commit()

    @ptx.device
    def wait_for_sums(accumulator: Registers) -> None:
        ptx.wgmma_wait(0)
        pin_accumulator(accumulator)

    @ptx.device
    def release_stage(params: MainloopParams, smem_base: int, state: PipelineState) -> None:
        lane = cuda.threadIdx.x & 31
        if lane < get_multicast_cta_count(params):
            rank = lane if get_multicast_cta_count(params) > 1 else ptx.cluster_rank()
            ptx.mbarrier_arrive_cluster(ptx.cluster_address(get_empty_barrier(smem_base, state.stage_index), rank))

    return StageFunctions(
        describe_stage=describe_stage,
        multiply_stage=multiply_stage,
        wait_for_sums=wait_for_sums,
        release_stage=release_stage,
    )
