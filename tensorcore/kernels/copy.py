"""The copy kernel: it changes strides and dtype, and pads with zeros.

A thread gathers 16 bytes of one destination row. A block covers a tile of rows and columns, which the planner shapes so
that both loads and stores use whole memory sectors: a transpose then needs no shared memory.
"""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, int32, int64

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel
from tensorcore.kernels.elements import make_element_codec, make_vector_loader
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.types import DeviceAddress, Int64

THREAD_COUNT = 256
VECTOR_BYTES = 16
MAX_OUTER_RANK = 4


class CopyAxis(NamedTuple):
    """One axis of a copy. Destination elements from index `source_size` on are zeros."""

    destination_size: Int64
    source_size: Int64
    source_stride_bytes: Int64
    destination_stride_bytes: Int64


class CopyParams(NamedTuple):
    """Blocks cover tiles of `row_axis` and `column_axis`, in each plane that the outer axes index."""

    column_axis: CopyAxis
    row_axis: CopyAxis
    outer_axes: tuple[CopyAxis, ...]
    outer_sizes: tuple[FastDivmod, ...]
    outer_rank: int
    plane_count: int
    column_tile_count: FastDivmod
    row_tile_count: FastDivmod
    use_vector_loads: bool
    use_vector_stores: bool
    source_element_stride_bytes: Int64  # between consecutive elements of one thread
    destination_element_stride_bytes: Int64


@functools.cache
def make_copy_kernel(source_dtype: np.dtype, destination_dtype: np.dtype, use_pdl: bool) -> Kernel:
    """With `use_pdl`, the kernel starts while the previous one runs, and lets the next one start early too."""
    source_type, decode, _ = make_element_codec(source_dtype)
    destination_type, _, encode = make_element_codec(destination_dtype)
    vector_length = VECTOR_BYTES // destination_dtype.itemsize
    load_vector = make_vector_loader(source_dtype, vector_length)
    store_vector = ptx.store("global", VECTOR_BYTES)

    @cuda.jit(launch_bounds=THREAD_COUNT)
    def copy(source: DeviceAddress, destination: DeviceAddress, params: CopyParams) -> None:
        column_axis = params.column_axis
        row_axis = params.row_axis
        quotient, column_tile = fast_divmod(cuda.blockIdx.x, params.column_tile_count)
        plane_tile, row_tile = fast_divmod(quotient, params.row_tile_count)
        plane = plane_tile * cuda.blockDim.z + cuda.threadIdx.z
        row = int64(row_tile) * cuda.blockDim.y + cuda.threadIdx.y
        # Without vector stores the lanes' elements interleave, so that each scalar store is coalesced.
        element_stride = int32(1) if params.use_vector_stores else cuda.blockDim.x
        column = int64(column_tile) * cuda.blockDim.x * vector_length
        column += cuda.threadIdx.x * (vector_length if params.use_vector_stores else 1)
        if use_pdl:
            ptx.start_next_kernel()
            ptx.wait_for_previous_kernel()
        if plane >= params.plane_count or row >= row_axis.destination_size or column >= column_axis.destination_size:
            return

        source += row * row_axis.source_stride_bytes + column * column_axis.source_stride_bytes
        destination += row * row_axis.destination_stride_bytes + column * column_axis.destination_stride_bytes
        remaining_columns = column_axis.source_size - column if row < row_axis.source_size else 0
        for i in ptx.unroll(MAX_OUTER_RANK):
            if i < params.outer_rank:
                axis = params.outer_axes[i]
                plane, index = fast_divmod(plane, params.outer_sizes[i])
                source += index * axis.source_stride_bytes
                destination += index * axis.destination_stride_bytes
                remaining_columns = remaining_columns if index < axis.source_size else 0

        values = cuda.local.array(vector_length, source_type, alignment=16)
        load_limit = int32(max(min(remaining_columns, THREAD_COUNT * vector_length), 0))
        if params.use_vector_loads and load_limit >= vector_length:
            load_vector(values, source)
        else:
            for i in ptx.unroll(vector_length):
                values[i] = 0
                if int32(i * element_stride) < load_limit:
                    values[i] = ptx.global_pointer(source, source_type)[0]
                source += params.source_element_stride_bytes

        results = cuda.local.array(vector_length, destination_type, alignment=16)
        for i in ptx.unroll(vector_length):
            results[i] = encode(decode(values[i]))
        store_limit = int32(min(column_axis.destination_size - column, THREAD_COUNT * vector_length))
        if params.use_vector_stores and store_limit >= vector_length:
            store_vector(destination, results)
        else:
            for i in ptx.unroll(vector_length):
                if int32(i * element_stride) < store_limit:
                    ptx.global_pointer(destination, destination_type)[0] = results[i]
                destination += params.destination_element_stride_bytes

    return copy
