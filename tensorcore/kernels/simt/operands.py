"""How the warptiled GEMM copies an operand to shared memory, and loads its fragments from there.

A tile keeps the order that it has in global memory. A thread reads four elements at a time along the contiguous axis.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, int32, int64

from tensorcore import ptx
from tensorcore.kernels.elements import make_element_codec, make_vector_loader
from tensorcore.kernels.indexing import unsigned_divmod
from tensorcore.kernels.matrices import StridedMatrices
from tensorcore.kernels.types import Registers

VECTOR_SIZE = 4  # the elements of one load from shared memory


class AsyncCopy(NamedTuple):
    copy_16_bytes: ptx.Op
    commit: ptx.Op
    wait: ptx.Op


@functools.cache
def make_async_copy(use_cp_async: bool) -> AsyncCopy:
    """Return `cp.async`, or its synchronous equivalent for Turing."""
    if use_cp_async:
        return AsyncCopy(copy_16_bytes=ptx.cp_async, commit=ptx.cp_async_commit, wait=ptx.cp_async_wait)
    load = ptx.load("global", 16)
    store = ptx.store("shared", 16)

    @ptx.device
    def copy_synchronously(destination: int, source: int, valid_bytes: int) -> None:
        words = cuda.local.array(4, int32)
        if valid_bytes == 16:
            load(words, source)
            store(destination, words)
        else:
            for i in ptx.loop(0, 16, 1):
                byte = ptx.global_pointer(source, np.uint8)[i] if i < valid_bytes else 0
                ptx.shared_pointer(destination, np.uint8)[i] = byte

    @ptx.device
    def do_nothing(pending_count: int = 0) -> None:
        pass

    return AsyncCopy(copy_16_bytes=copy_synchronously, commit=do_nothing, wait=do_nothing)


class OperandAccess(NamedTuple):
    """Device functions for one operand. `mn` is an index along M for A, and along N for B."""

    #: (matrices, batch, mn, k) -> the address of this thread's first 16 bytes, and the bytes to the next K tile
    get_source: ptx.Op
    #: (stage, matrices, source, remaining_mn, remaining_k)
    copy_tile: ptx.Op
    #: (mn, k) -> an element's offset in a stage
    get_offset: ptx.Op
    #: (fragment, thread_address, k) loads VECTOR_SIZE steps of K.
    load_fragment: ptx.Op
    #: (lane, i) -> the `mn` of a thread's i-th element, within its warp
    get_mn_index: ptx.Op


def make_operand_access(
    dtype: np.dtype,
    *,
    tile_mn: int,
    tile_k: int,
    thread_mn: int,
    lane_count: int,
    thread_count: int,
    is_k_major: bool,
    copy_16_bytes: ptx.Op,
) -> OperandAccess:
    itemsize = dtype.itemsize
    storage_type, decode, _ = make_element_codec(dtype)
    row_count = tile_mn if is_k_major else tile_k
    row_bytes = (tile_k if is_k_major else tile_mn) * itemsize
    chunks_per_row = row_bytes // 16
    rows_per_copy = thread_count // chunks_per_row
    copy_count = -(-row_count // rows_per_copy)
    rows_per_128_bytes = max(128 // row_bytes, 1)
    swizzle_unit_bytes = max(16, VECTOR_SIZE * itemsize)
    load_vector = make_vector_loader(dtype, VECTOR_SIZE, "shared")

    @ptx.device
    def get_swizzled_offset(row: int, byte: int) -> int:
        """Lanes read different rows at the same K, so the swizzle moves each row's chunks to other banks."""
        key = unsigned_divmod(row & (lane_count - 1), rows_per_128_bytes)[0] if is_k_major else 0
        return int32(row * row_bytes + (byte ^ ((key * swizzle_unit_bytes) & (row_bytes - 1))))

    @ptx.device
    def get_thread_chunk(matrices: StridedMatrices) -> tuple[int, int, int]:
        """Return the row and the byte of this thread's first chunk, and the stride of rows in global memory."""
        row, chunk = unsigned_divmod(cuda.threadIdx.x, chunks_per_row)
        return row, int32(chunk * 16), matrices.row_stride if is_k_major else matrices.column_stride

    @ptx.device
    def get_source(matrices: StridedMatrices, batch: int, mn: int, k: int) -> tuple[int, int]:
        row, byte, row_stride = get_thread_chunk(matrices)
        offset = (mn + row) * row_stride + k * itemsize if is_k_major else (k + row) * row_stride + mn * itemsize
        address = matrices.address + batch * matrices.batch_stride + offset + byte
        return address, tile_k * (itemsize if is_k_major else row_stride)

    @ptx.device
    def copy_tile(stage: int, matrices: StridedMatrices, source: int, remaining_mn: int, remaining_k: int) -> None:
        """Past the end of K come zeros. Past M or N nothing is copied, since those sums are never stored."""
        first_row, byte, row_stride = get_thread_chunk(matrices)
        remaining_rows = remaining_mn if is_k_major else remaining_k
        remaining_columns = remaining_k if is_k_major else remaining_mn
        valid_bytes = int32(int32(min(remaining_columns, row_bytes // itemsize)) * itemsize - byte)
        if (
            remaining_k >= tile_k
            and (is_k_major or valid_bytes >= 16)
            and (rows_per_copy <= row_count or first_row < row_count)
        ):
            for i in ptx.unroll(copy_count):
                if not is_k_major or int32(first_row + i * rows_per_copy) < remaining_rows:
                    swizzled_offset = ptx.opaque(get_swizzled_offset(first_row + i * rows_per_copy % lane_count, byte))
                    offset = swizzled_offset + i * rows_per_copy // lane_count * lane_count * row_bytes
                    copy_16_bytes(stage + offset, source + i * rows_per_copy * row_stride, 16)
        elif remaining_k > 0 and (is_k_major or valid_bytes > 0):
            for row in ptx.loop(first_row, row_count, rows_per_copy):
                destination = stage + get_swizzled_offset(row, byte)
                copy_16_bytes(destination, source, max(min(valid_bytes, 16), 0) if row < remaining_rows else 0)
                source += rows_per_copy * row_stride

    @ptx.device
    def get_offset(mn: int, k: int) -> int:
        return get_swizzled_offset(mn, k * itemsize) if is_k_major else get_swizzled_offset(k, mn * itemsize)

    @ptx.device
    def get_mn_index(lane: int, i: int) -> int:
        return (
            lane + i * lane_count
            if is_k_major
            else (lane + i // VECTOR_SIZE * lane_count) * VECTOR_SIZE + i % VECTOR_SIZE
        )

    @ptx.device
    def load_fragment(fragment: Registers, thread_address: int, k_start: int) -> None:
        address = (
            ptx.opaque(thread_address ^ (k_start * itemsize))
            if is_k_major
            else int32(thread_address + k_start * row_bytes)
        )
        vector = cuda.local.array(VECTOR_SIZE, storage_type, alignment=16)
        for i in ptx.unroll(thread_mn):
            k, mn = (0, int64(i)) if is_k_major else divmod(i * VECTOR_SIZE, thread_mn)
            load_vector(vector, int32(address + get_offset(get_mn_index(0, mn), k)))
            for j in ptx.unroll(VECTOR_SIZE):
                fragment[k + j * is_k_major, mn + j * (not is_k_major)] = decode(vector[j])

    return OperandAccess(
        get_source=get_source,
        copy_tile=copy_tile,
        get_offset=get_offset,
        load_fragment=load_fragment,
        get_mn_index=get_mn_index,
    )
