"""The epilogue's loads and stores for the sm90 GEMM, through a staging buffer in shared memory.

The buffer holds one subtile as swizzled TMA boxes, followed by the column inputs. The epilogue warp loads an input
that is shaped and typed like the output into it by TMA. The consumers replace that with the result, which TMA stores.
"""

import enum
import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32

from tensorcore import ptx
from tensorcore.jit.numba_compat import get_numba_type
from tensorcore.kernels.epilogue.expression import (
    Broadcast,
    EpilogueParams,
    EpilogueSpec,
    FragmentAccess,
    Input,
    OutputCoord,
    make_epilogue,
    make_input_loader,
)
from tensorcore.kernels.sm90.gemm import EpilogueFunctions
from tensorcore.kernels.sm90.matrix_copy import make_matrix_copy
from tensorcore.kernels.sm90.planar_store import PlanarOutput, make_planar_store
from tensorcore.kernels.sm90.tiles import BOX_BYTES, WARP_M, WGMMA_M, TileCoord, TileShape
from tensorcore.kernels.sm90.unaligned_store import make_unaligned_store
from tensorcore.kernels.types import Registers, TensorMap
from tensorcore.kernels.vectors import ABSENT, TAG_COUNT, TaggedVector, load_float
from tensorcore.tile.layout import make_swizzle

COLUMN_INPUT_BYTES = 1024
_SEGMENT_BYTES = 32  # of each of 16 rows, in what a warp moves at once


class StoreMethod(enum.Enum):
    TMA = enum.auto()
    UNALIGNED_ROWS = enum.auto()  # The consumers store these, so that time does not overlap the next tile.
    PLANES = enum.auto()  # The epilogue warp transposes.


class Sm90EpilogueParams(NamedTuple):
    expression: EpilogueParams
    output: TensorMap | PlanarOutput  # of (batch, M, N). Unaligned rows have no tensor map.
    input_map: TensorMap
    has_input: int
    box_m: int


class _WarpContext(NamedTuple):
    """A warp's 16 rows of a subtile."""

    staging: int
    staging_row: int
    origin: TileCoord  # in the output


def get_box_m(tile: TileShape, split_k: int) -> int:
    """Under split-K each block stores the rows of some warps only, or of none if there are more blocks than warps."""
    return max(tile.m // split_k, WARP_M)


def can_store(tile: TileShape, dtype: np.dtype, subtile_count: int) -> bool:
    """Return whether each subtile is a whole number of boxes."""
    return dtype.itemsize <= 4 and tile.n * dtype.itemsize % (subtile_count * BOX_BYTES) == 0


@functools.cache
def make_tma_epilogue(
    tile: TileShape, spec: EpilogueSpec, subtile_count: int, method: StoreMethod
) -> EpilogueFunctions:
    is_unaligned = method is StoreMethod.UNALIGNED_ROWS
    itemsize = spec.output_dtype.itemsize
    tile_m = tile.m
    mma_m_count = tile.mma_m_count
    subtile_n = tile.n // subtile_count
    box_count = subtile_n * itemsize // BOX_BYTES
    register_count = subtile_n // 2
    columns_offset = tile_m * subtile_n * itemsize
    column_count = spec.column_count
    stage_column = _make_column_stager(subtile_n)
    store_unaligned = make_unaligned_store(tile_m, subtile_n, itemsize)
    store_planes = make_planar_store(tile_m, subtile_n, itemsize)
    apply_expression = make_epilogue(spec, _make_staged_access(spec, tile_m, subtile_n))

    @ptx.device
    def get_box_coord(tile_coord: TileCoord, subtile_index: int, row: int, box_index: int) -> tuple[int, int, int]:
        column = tile_coord.column + subtile_index * subtile_n + box_index * (BOX_BYTES // itemsize)
        return tile_coord.batch, int32(tile_coord.row + row), int32(column)

    @ptx.device
    def load_inputs(
        params: Sm90EpilogueParams, staging: int, tile_coord: TileCoord, subtile_index: int, rank: int, barrier: int
    ) -> None:
        row = int32(rank * params.box_m)
        column = int32(tile_coord.column + subtile_index * subtile_n)
        issues_load = ptx.elect() and params.has_input != 0 and row < tile_m
        if issues_load:
            for box_index in ptx.unroll(box_count):
                box_coord = get_box_coord(tile_coord, subtile_index, row, box_index)
                ptx.tma_load(staging + (box_index * tile_m + row) * BOX_BYTES, params.input_map, box_coord, barrier)
        for index in ptx.unroll(column_count):
            destination = staging + columns_offset + index * COLUMN_INPUT_BYTES
            stage_column(params.expression.columns[index], destination, column, params.expression.n)
        if issues_load:
            ptx.mbarrier_expect(barrier, box_count * params.box_m * BOX_BYTES)
        else:
            ptx.mbarrier_arrive(barrier)

    @ptx.device
    def apply_epilogue(
        params: Sm90EpilogueParams, staging: int, tile_coord: TileCoord, subtile_index: int, accumulator: Registers
    ) -> None:
        warp = cuda.threadIdx.x >> 5
        for mma_m_index in ptx.unroll(mma_m_count):
            staging_row = ((warp >> 2) * mma_m_count + mma_m_index) * WGMMA_M + (warp & 3) * WARP_M
            batch, row, column = get_box_coord(tile_coord, subtile_index, staging_row, 0)
            context = _WarpContext(staging, staging_row, TileCoord(batch, row, column))
            apply_expression(accumulator[mma_m_index, subtile_index * register_count :], params.expression, context)
            if is_unaligned:
                remaining_m = int32(params.expression.m - row)
                remaining_n = int32(params.expression.n - column)
                store_unaligned(
                    params.expression.output, staging, staging_row, context.origin, remaining_m, remaining_n
                )

    @ptx.device
    def store_boxes(
        params: Sm90EpilogueParams, staging: int, tile_coord: TileCoord, subtile_index: int, rank: int
    ) -> None:
        row = int32(rank * params.box_m)
        if is_unaligned:
            return
        if ptx.elect() and row < tile_m:
            for box_index in ptx.unroll(box_count):
                box_coord = get_box_coord(tile_coord, subtile_index, row, box_index)
                ptx.tma_store(params.output, box_coord, staging + (box_index * tile_m + row) * BOX_BYTES)
            ptx.tma_store_commit()
            ptx.tma_store_wait(0)
        cuda.syncwarp()

    @ptx.device
    def store_transposed(
        params: Sm90EpilogueParams, staging: int, tile_coord: TileCoord, subtile_index: int, rank: int
    ) -> None:
        batch, row, column = get_box_coord(tile_coord, subtile_index, 0, 0)
        start = int32(rank * params.box_m)
        rows = start, min(int32(start + params.box_m), int32(tile_m))
        origin = TileCoord(batch, row, column)
        store_planes(params.output, staging, origin, rows, params.expression.m, params.expression.n)
        cuda.syncwarp()

    return EpilogueFunctions(
        shared_bytes=columns_offset + column_count * COLUMN_INPUT_BYTES,
        subtile_count=subtile_count,
        load_inputs=load_inputs,
        apply_epilogue=apply_epilogue,
        store_output=store_transposed if method is StoreMethod.PLANES else store_boxes,
    )


def _make_staged_access(spec: EpilogueSpec, tile_m: int, subtile_n: int) -> FragmentAccess:
    """A vector is a lane's part of one segment.

    A lane holds `run_n` adjacent columns of every `4 * run_n`, in two rows 8 apart: bit 1 of a register's index selects
    the row. `wgmma` gives runs of 2. For uint8, `get_uint8_filter_order` makes them 4.
    """
    itemsize = spec.output_dtype.itemsize
    compute_type = get_numba_type(spec.compute_dtype)
    vector_size = 16 // itemsize
    run_n = 4 if itemsize == 1 else 2
    runs_per_vector = vector_size // (2 * run_n)
    columns_offset = tile_m * subtile_n * itemsize
    load_run = ptx.load("shared", 4 * run_n)
    copy = make_matrix_copy(spec.output_dtype, transpose=False)
    load_matrix = copy.load
    swizzle = make_swizzle(BOX_BYTES)

    @ptx.device
    def get_segment_address(context: _WarpContext, segment: int) -> int:
        lane = cuda.threadIdx.x & 31
        row = lane & 15 if itemsize < 4 else lane >> 2
        byte = (lane >> 4) << 4 if itemsize < 4 else (lane & 3) << 3
        row_offset = swizzle(row, (segment & 3) * _SEGMENT_BYTES + byte)
        return int32(context.staging + ((segment >> 2) * tile_m + context.staging_row + row) * BOX_BYTES + row_offset)

    @ptx.device
    def get_column_in_run(value_index: int) -> int:
        return ((value_index >> 1) & (run_n - 2)) | (value_index & 1)

    @ptx.device
    def get_coord(params: EpilogueParams, context: _WarpContext, value_index: int) -> OutputCoord:
        lane = cuda.threadIdx.x & 31
        run_index = value_index // (2 * run_n) * 4 + (lane & 3)
        row = int32(context.origin.row + (lane >> 2) + (value_index & 2) * 4)
        column = int32(context.origin.column + run_index * run_n + get_column_in_run(value_index))
        return OutputCoord(context.origin.batch, row, column, (row < params.m) & (column < params.n))

    def make_store(store_matrix: ptx.Op) -> ptx.Op:
        @ptx.device
        def store(vector: Registers, params: EpilogueParams, context: _WarpContext, vector_index: int) -> None:
            store_matrix(get_segment_address(context, vector_index), vector)

        return store

    def make_loader(operand: Input) -> ptx.Op | None:
        offset = columns_offset + operand.index * COLUMN_INPUT_BYTES
        load_input = make_input_loader(spec.compute_dtype, operand)

        @ptx.device
        def load_column(vector: Registers, params: EpilogueParams, context: _WarpContext, vector_index: int) -> None:
            run = cuda.local.array(run_n, compute_type)
            lane_address = ptx.opaque(context.staging + offset + (cuda.threadIdx.x & 3) * run_n * 4)
            for j in ptx.unroll(runs_per_vector):
                load_run(run, lane_address + (vector_index * runs_per_vector + j) * run_n * 16)
                for i in ptx.unroll(2 * run_n):
                    vector[j * 2 * run_n + i] = run[get_column_in_run(i)]

        @ptx.device
        def load_tile(vector: Registers, params: EpilogueParams, context: _WarpContext, vector_index: int) -> None:
            load_matrix(vector, get_segment_address(context, vector_index))

        @ptx.device
        def load_row(vector: Registers, params: EpilogueParams, context: _WarpContext, vector_index: int) -> None:
            """With the row clamped and no branch, the compiler merges all of a lane's loads into two."""
            for i in ptx.unroll(vector_size):
                row = min(get_coord(params, context, i).row, int32(params.m - 1))
                vector[i] = load_input(params, OutputCoord(context.origin.batch, row, int32(0), True))

        if operand.broadcast == Broadcast.ROW:
            return load_row
        if operand.broadcast == Broadcast.COLUMN:
            return load_column
        return load_tile if operand == spec.output_like_input else None

    return FragmentAccess(
        vector_count=subtile_n * itemsize // _SEGMENT_BYTES,
        vector_size=vector_size,
        get_coord=get_coord,
        store=make_store(copy.store),
        store_relu=copy.store_relu and make_store(copy.store_relu),
        store_saturates=True,
        make_loader=make_loader,
    )


def _make_column_stager(subtile_n: int) -> ptx.Op:
    """Return `stage(vector, destination, first_column, n)`: a warp copies `subtile_n` values as 32 bits each."""
    values_per_lane = subtile_n // 32

    @ptx.device
    def stage_column(vector: TaggedVector, destination: int, first_column: int, n: int) -> None:
        lane = cuda.threadIdx.x & 31
        values = cuda.local.array(values_per_lane, float32)
        for tag in ptx.unroll(TAG_COUNT):  # With no branch between them, the loads are all in flight at once.
            if tag != ABSENT and vector.tag == tag:
                for i in ptx.unroll(values_per_lane):
                    column = min(int32(first_column + lane + 32 * i), int32(n - 1))
                    values[i] = load_float(TaggedVector(vector.address, tag), column)
                for i in ptx.unroll(values_per_lane):
                    ptx.shared_pointer(destination, float32)[lane + 32 * i] = values[i]

    return stage_column
