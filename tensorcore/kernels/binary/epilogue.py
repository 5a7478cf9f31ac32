"""The binary epilogues of the sm80 and sm90 GEMM kernels: apply the popcount correction, then store sums or signs."""

import functools
from typing import NamedTuple

from numba import cuda, int32, int64

from tensorcore import ptx
from tensorcore.kernels.binary import layer
from tensorcore.kernels.binary.layer import OutputMode, OutputParams
from tensorcore.kernels.binary.popcount_correction import PopcountCorrection, make_corrector
from tensorcore.kernels.sm80 import tiles as sm80_tiles
from tensorcore.kernels.sm80.tiles import FRAGMENT_SIZE
from tensorcore.kernels.sm90.gemm import EpilogueFunctions
from tensorcore.kernels.sm90.tiles import WARP_M, WGMMA_M, TileCoord, TileShape
from tensorcore.kernels.types import Registers
from tensorcore.runtime.tensor import round_up

#: The staged epilogue keeps sums as int16.
MAX_STAGED_SUM = 2**15 - 1
_ROW_UNROLL_FACTOR = 8  # rows that the epilogue warp has in flight

store_pair = ptx.store("global", 8)


class BinaryEpilogueParams(NamedTuple):
    correction: PopcountCorrection
    output: OutputParams


@functools.cache
def _make_fragment_storer(column_count: int, mode: OutputMode) -> ptx.Op:
    """`store_fragment` corrects a warp's 16 rows of `column_count` columns, and stores them from registers."""
    apply_correction = make_corrector(column_count)

    @ptx.device
    def store_signs(
        accumulator: Registers, h: int, output: OutputParams, row: int, first_column: int, is_valid: bool
    ) -> None:
        lane = cuda.threadIdx.x
        for word_index in ptx.unroll(column_count // 32):
            bits = int32(0)
            for i in ptx.unroll(8):
                is_positive = accumulator.flat[16 * word_index + 4 * (i >> 1) + 2 * h + (i & 1)] >= 0
                bits = int32(bits | (is_positive << (8 * (i >> 1) + (i & 1))))
            bits = layer.sum_over_lanes(int32(bits << (2 * (lane & 3))), lane, 4)
            if is_valid & ((lane & 3) == (word_index & 3)) & ((first_column >> 5) + word_index < output.row_length):
                ptx.global_pointer(layer.get_output_address(output, row, first_column >> 5), int32)[word_index] = bits

    @ptx.device
    def store_sums(
        accumulator: Registers, h: int, output: OutputParams, row: int, first_column: int, is_valid: bool
    ) -> None:
        column = int32(first_column + 2 * (cuda.threadIdx.x & 3))
        address = layer.get_output_address(output, row, column)
        remaining_columns = int32(output.row_length - column if is_valid else 0)
        pair = cuda.local.array(2, int32)
        for j in ptx.unroll(column_count // 8):
            pair[0] = accumulator.flat[4 * j + 2 * h]
            pair[1] = accumulator.flat[4 * j + 2 * h + 1]
            if (8 * j < remaining_columns) & ((output.row_length & 1) == 0):
                store_pair(address + 32 * j, pair)
            for e in ptx.unroll(2):
                if (8 * j + e < remaining_columns) & ((output.row_length & 1) == 1):
                    ptx.global_pointer(address, int32)[8 * j + e] = pair[e]

    store_row = store_signs if mode == OutputMode.BITS else store_sums

    @ptx.device
    def store_fragment(accumulator: Registers, params: BinaryEpilogueParams, first_row: int, first_column: int) -> None:
        apply_correction(accumulator, params.correction, first_row, first_column)
        for h in ptx.unroll(2):
            row = int32(first_row + 8 * h + ((cuda.threadIdx.x >> 2) & 7))
            store_row(accumulator, h, params.output, row, first_column, row < params.correction.row_count)

    return store_fragment


@functools.cache
def make_sm80_epilogue(tile: sm80_tiles.TileShape, mode: OutputMode) -> ptx.Op:
    store_fragment = _make_fragment_storer(tile.warp_n, mode)
    mma_m_count = tile.warp_m // FRAGMENT_SIZE

    @ptx.device
    def apply_epilogue(accumulator: Registers, params: BinaryEpilogueParams, batch: int, row: int, column: int) -> None:
        for mma_m_index in ptx.unroll(mma_m_count):
            store_fragment(accumulator[mma_m_index], params, int32(row + mma_m_index * FRAGMENT_SIZE), column)

    return apply_epilogue


@ptx.device
def _get_fragment_row(mma_m_count: int, mma_m_index: int) -> int:
    """Return the first row, within the tile, of the calling warp's part of one `wgmma`."""
    warp = cuda.threadIdx.x >> 5
    return int32(((warp >> 2) * mma_m_count + mma_m_index) * WGMMA_M + (warp & 3) * WARP_M)


@functools.cache
def _make_correction_prefetcher(tile: TileShape) -> ptx.Op:
    """The epilogue warp prefetches the tile's correction terms into L1 during the main loop."""
    tile_m = tile.m
    tile_n = tile.n

    @ptx.device
    def load_inputs(
        params: BinaryEpilogueParams,
        smem_staging: int,
        tile_coord: TileCoord,
        subtile_index: int,
        split_k_rank: int,
        barrier: int,
    ) -> None:
        correction = params.correction
        lane_offset = 8 * (cuda.threadIdx.x & 31)
        row = min(tile_coord.row + min(lane_offset, tile_m - 1), correction.row_count - 1)
        ptx.prefetch_l1(correction.row_terms + 8 * row)
        ptx.prefetch_l1(correction.column_terms + 4 * (tile_coord.column + min(lane_offset, tile_n - 1)))
        ptx.mbarrier_arrive(barrier)

    return load_inputs


@functools.cache
def make_sm90_direct_epilogue(tile: TileShape, mode: OutputMode) -> EpilogueFunctions:
    """The consumer warps store from registers. This is faster for bits, and for a CTA with only one tile."""
    store_fragment = _make_fragment_storer(tile.n, mode)
    mma_m_count = tile.mma_m_count

    @ptx.device
    def apply_epilogue(
        params: BinaryEpilogueParams,
        smem_staging: int,
        tile_coord: TileCoord,
        subtile_index: int,
        accumulator: Registers,
    ) -> None:
        for mma_m_index in ptx.unroll(mma_m_count):
            fragment = accumulator[mma_m_index]
            row = int32(tile_coord.row + _get_fragment_row(mma_m_count, mma_m_index))
            store_fragment(fragment, params, row, tile_coord.column)

    @ptx.device
    def store_output(
        params: BinaryEpilogueParams, smem_staging: int, tile_coord: TileCoord, subtile_index: int, split_k_rank: int
    ) -> None:
        pass

    return EpilogueFunctions(
        shared_bytes=0,
        subtile_count=1,
        load_inputs=_make_correction_prefetcher(tile),
        apply_epilogue=apply_epilogue,
        store_output=store_output,
    )


def _make_widening_copy(row_count: int, smem_stride_bytes: int) -> ptx.Op:
    """`copy_rows` sign-extends four int16 of each row to int32, and returns the next row's global address."""
    load_shared = ptx.load("shared", 8)
    store_global = ptx.store("global.cs", 16)  # Streaming stores leave the operands in L2.

    @ptx.device
    def copy_rows(smem_address: int, global_address: int, global_stride_bytes: int) -> int:
        packed_16bit = cuda.local.array((row_count, 2), int32)
        sums = cuda.local.array(4, int32)
        for row in ptx.unroll(row_count):
            load_shared(packed_16bit[row], smem_address + row * smem_stride_bytes)
        for row in ptx.unroll(row_count):
            for i in ptx.unroll(4):
                sums[i] = ptx.permute_bytes(packed_16bit[row, i >> 1], 0, 0xBB32 if i & 1 else 0x9910)
            store_global(global_address, sums)
            global_address += global_stride_bytes
        return global_address

    return copy_rows


@functools.cache
def make_sm90_staged_epilogue(tile: TileShape) -> EpilogueFunctions:
    """For int32 outputs with N a multiple of 4, which can take as long to store as to compute.

    An int32 tile does not fit in shared memory with the pipeline stages, but an int16 tile does. The epilogue warp
    widens it during the next tile's main loop. Storing by TMA, or with two warps, makes the whole GEMM slower.
    """
    tile_m = tile.m
    tile_n = tile.n
    mma_m_count = tile.mma_m_count
    smem_stride_bytes = 2 * tile_n + 16
    apply_correction = make_corrector(tile_n)
    stmatrix = ptx.stmatrix()
    copy_unrolled_rows = _make_widening_copy(_ROW_UNROLL_FACTOR, smem_stride_bytes)
    copy_row = _make_widening_copy(1, smem_stride_bytes)

    @ptx.device
    def apply_epilogue(
        params: BinaryEpilogueParams,
        smem_staging: int,
        tile_coord: TileCoord,
        subtile_index: int,
        accumulator: Registers,
    ) -> None:
        lane = cuda.threadIdx.x & 31
        words = cuda.local.array(4, int32)
        for mma_m_index in ptx.unroll(mma_m_count):
            row = _get_fragment_row(mma_m_count, mma_m_index)
            apply_correction(
                accumulator[mma_m_index], params.correction, int32(tile_coord.row + row), tile_coord.column
            )
            for j in ptx.unroll(tile_n // 16):
                for i in ptx.unroll(4):
                    register = 8 * j + 2 * i
                    low = accumulator[mma_m_index, register]
                    high = accumulator[mma_m_index, register + 1]
                    words[i] = ptx.permute_bytes(low, high, 0x5410)
                stmatrix(smem_staging + (row + (lane & 15)) * smem_stride_bytes + (lane & 16) + 32 * j, words)

    @ptx.device
    def store_output(
        params: BinaryEpilogueParams, smem_staging: int, tile_coord: TileCoord, subtile_index: int, split_k_rank: int
    ) -> None:
        output = params.output
        row_count = int32(max(0, min(tile_m, params.correction.row_count - tile_coord.row)))
        stride_bytes = 4 * int64(output.row_length)
        unrolled_row_count = int32(row_count & -_ROW_UNROLL_FACTOR)
        for column in ptx.loop(4 * (cuda.threadIdx.x & 31), min(tile_n, output.row_length - tile_coord.column), 128):
            smem_address = int32(smem_staging + 2 * column)
            address = layer.get_output_address(output, tile_coord.row, tile_coord.column + column)
            for row in ptx.loop(0, unrolled_row_count, _ROW_UNROLL_FACTOR):
                address = copy_unrolled_rows(smem_address + row * smem_stride_bytes, address, stride_bytes)
            for row in ptx.loop(unrolled_row_count, row_count, 1):
                address = copy_row(smem_address + row * smem_stride_bytes, address, stride_bytes)

    return EpilogueFunctions(
        shared_bytes=round_up(tile_m * smem_stride_bytes, 1024),
        subtile_count=1,
        load_inputs=_make_correction_prefetcher(tile),
        apply_epilogue=apply_epilogue,
        store_output=store_output,
    )
