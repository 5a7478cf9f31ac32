"""The epilogue of a thread that holds the same few adjacent columns of several evenly spaced rows."""

import functools
from typing import NamedTuple

import numpy as np
from numba import cuda, float32, int32

from tensorcore import ptx
from tensorcore.kernels.epilogue.expression import (
    Broadcast,
    EpilogueParams,
    EpilogueSpec,
    FragmentAccess,
    Input,
    OutputCoord,
    make_epilogue,
)
from tensorcore.kernels.indexing import unsigned_divmod
from tensorcore.kernels.matrices import get_element_address
from tensorcore.kernels.types import Registers
from tensorcore.kernels.vector_codec import make_vector_codec
from tensorcore.kernels.vectors import NATIVE, TaggedVector, load_float


class _Context(NamedTuple):
    first_row: int
    row_stop: int
    column: int
    columns: Registers  # the thread's values of each column input


@functools.cache
def make_vector_epilogue(
    spec: EpilogueSpec, row_count: int, row_step: int, vector_length: int, supports_packed_cvt: bool
) -> ptx.Op:
    """Return `store_rows(accumulator, params, first_row, row_stop, column)`, which skips the rows from `row_stop` on.

    The output is one matrix of fp16, bf16 or fp32, whose vectors are contiguous and aligned.
    """
    store_vector = make_vector_codec(spec.output_dtype, vector_length, supports_packed_cvt).store
    _, load_floats, decode_float, _ = make_vector_codec(np.dtype(np.float32), vector_length)
    column_count = spec.column_count

    @ptx.device
    def get_coord(params: EpilogueParams, context: _Context, value_index: int) -> OutputCoord:
        row_index, element = unsigned_divmod(value_index, vector_length)
        row = int32(context.first_row + row_index * row_step)
        return OutputCoord(int32(0), row, int32(context.column + element), row < context.row_stop)

    @ptx.device
    def store(vector: Registers, params: EpilogueParams, context: _Context, vector_index: int) -> None:
        row = int32(context.first_row + vector_index * row_step)
        if row < context.row_stop:
            store_vector(get_element_address(params.output, 0, row, context.column), vector)

    def make_loader(operand: Input) -> ptx.Op | None:
        index = operand.index

        @ptx.device
        def load_column(vector: Registers, params: EpilogueParams, context: _Context, vector_index: int) -> None:
            for i in ptx.unroll(vector_length):
                vector[i] = context.columns[index, i]

        return load_column if operand.broadcast == Broadcast.COLUMN else None

    access = FragmentAccess(
        vector_count=row_count, vector_size=vector_length, get_coord=get_coord, store=store, make_loader=make_loader
    )
    apply_epilogue = make_epilogue(spec, access)

    @ptx.device
    def load_column_input(values: Registers, source: TaggedVector, column: int) -> None:
        words = cuda.local.array(vector_length, int32)
        if (source.tag == NATIVE) & (source.address & 15 == 0):
            load_floats(words, source.address + column * 4)
            for i in ptx.unroll(vector_length):
                values[i] = decode_float(words, i)
        else:
            for i in ptx.unroll(vector_length):
                values[i] = load_float(source, column + i)

    @ptx.device
    def store_rows(accumulator: Registers, params: EpilogueParams, first_row: int, row_stop: int, column: int) -> None:
        columns = cuda.local.array((column_count, vector_length), float32)
        for index in ptx.unroll(column_count):
            load_column_input(columns[index], params.columns[index], column)
        apply_epilogue(accumulator, params, _Context(first_row, row_stop, column, columns))

    return store_rows
