"""Copies from global to shared memory: `cp.async` from Ampere on, and through registers on Turing."""

from typing import NamedTuple

from numba import cuda, int32

from tensorcore import ptx
from tensorcore.kernels.sm80.loaders import Loader
from tensorcore.kernels.sm80.tiles import VECTOR_BYTES, SharedLayout
from tensorcore.kernels.types import Params, Registers

_load_vector = ptx.load("global", VECTOR_BYTES)
_store_vector = ptx.store("shared", VECTOR_BYTES)


class TileCopy(NamedTuple):
    """A thread's part in copying one operand. `staging_registers` is int32, of shape (layout.copies_per_thread, 4)."""

    #: (state, operand, batch, tile_start), once
    initialize: ptx.Op
    #: (state, staging_registers, operand, stage, k, k_stop, mma_k_index) starts the copies of one main-loop step.
    load_global: ptx.Op
    #: (staging_registers, stage) completes the copies that went through registers.
    store_shared: ptx.Op


def make_tile_copy(layout: SharedLayout, loader: Loader, mma_k_count: int, use_cp_async: bool) -> TileCopy:
    """Asynchronous copies are spread over the steps of a K tile. Synchronous loads all start in the first."""
    initialize_loader, get_source = loader
    get_offset = layout.make_offset_function()
    copy_count = layout.copies_per_thread
    rows_per_copy = layout.rows_per_copy
    row_stride_bytes = layout.row_stride_bytes
    vectors_per_row = layout.row_bytes // VECTOR_BYTES
    row_shift = vectors_per_row.bit_length() - 1

    @ptx.device
    def initialize(state: Registers, operand: Params, batch: int, tile_start: int) -> None:
        thread = cuda.threadIdx.x
        initialize_loader(state, operand, batch, tile_start, thread >> row_shift, thread & (vectors_per_row - 1))

    @ptx.device
    def get_destination(stage: int, copy_index: int) -> int:
        row = int32((cuda.threadIdx.x >> row_shift) + ((copy_index * rows_per_copy) & 7))
        offset = get_offset(row, cuda.threadIdx.x & (vectors_per_row - 1))
        return int32(stage + offset + ((copy_index * rows_per_copy) & ~7) * row_stride_bytes)

    @ptx.device
    def copy_async(
        state: Registers,
        staging_registers: Registers,
        operand: Params,
        stage: int,
        k: int,
        k_stop: int,
        mma_k_index: int,
    ) -> None:
        for i in ptx.unroll(copy_count):
            if i * mma_k_count // copy_count == mma_k_index:
                address, exists = get_source(state, operand, i, k, k_stop)
                ptx.cp_async_or_zeros(get_destination(stage, i), address, not exists)

    @ptx.device
    def store_nothing(staging_registers: Registers, stage: int) -> None:
        pass

    @ptx.device
    def load_registers(
        state: Registers,
        staging_registers: Registers,
        operand: Params,
        stage: int,
        k: int,
        k_stop: int,
        mma_k_index: int,
    ) -> None:
        if mma_k_index == 0:
            for i in ptx.unroll(copy_count):
                address, exists = get_source(state, operand, i, k, k_stop)
                for word in ptx.unroll(4):
                    staging_registers[i, word] = 0
                if exists:
                    _load_vector(staging_registers[i], address)

    @ptx.device
    def store_registers(staging_registers: Registers, stage: int) -> None:
        for i in ptx.unroll(copy_count):
            _store_vector(get_destination(stage, i), staging_registers[i])

    if use_cp_async:
        return TileCopy(initialize=initialize, load_global=copy_async, store_shared=store_nothing)
    return TileCopy(initialize=initialize, load_global=load_registers, store_shared=store_registers)
