"""The epilogue's loads and stores for one element at a time, with any strides."""

import functools
from typing import NamedTuple

from numba import cuda

from tensorcore import ptx
from tensorcore.jit.numba_compat import get_numba_type
from tensorcore.kernels.elements import make_element_codec
from tensorcore.kernels.epilogue.expression import (
    Broadcast,
    EpilogueParams,
    EpilogueSpec,
    FragmentAccess,
    Input,
    OutputCoord,
    make_epilogue,
)
from tensorcore.kernels.matrices import get_element_address
from tensorcore.kernels.types import Registers, Scalar


class ElementContext(NamedTuple):
    batch: int
    row: int
    column: int
    address: int  # of the output element
    columns: Registers | None = None  # the value of each column input, if the kernel has loaded them


@ptx.device
def _get_coord(params: EpilogueParams, context: ElementContext, value_index: int) -> OutputCoord:
    return OutputCoord(context.batch, context.row, context.column, True)


def _make_column_loader(operand: Input) -> ptx.Op | None:
    index = operand.index

    @ptx.device
    def load_column(vector: Registers, params: EpilogueParams, context: ElementContext, vector_index: int) -> None:
        vector[0] = context.columns[index]  # type: ignore[index]

    return load_column if operand.broadcast == Broadcast.COLUMN else None


@functools.cache
def make_context_epilogue(spec: EpilogueSpec, has_columns: bool) -> ptx.Op:
    """Return `apply(accumulator, params, context)` for an array of one value and an `ElementContext`."""
    storage_type, _, encode = make_element_codec(spec.output_dtype)

    @ptx.device
    def store(vector: Registers, params: EpilogueParams, context: ElementContext, vector_index: int) -> None:
        ptx.global_pointer(context.address, storage_type)[0] = encode(vector[0])

    make_loader = _make_column_loader if has_columns else lambda operand: None
    access = FragmentAccess(vector_count=1, vector_size=1, get_coord=_get_coord, store=store, make_loader=make_loader)
    return make_epilogue(spec, access)


@functools.cache
def make_element_epilogue(spec: EpilogueSpec) -> ptx.Op:
    """Return `store_element(value, params, batch, row, column)`, which applies the epilogue to one sum."""
    accumulator_type = get_numba_type(spec.accumulator_dtype)
    apply_epilogue = make_context_epilogue(spec, has_columns=False)

    @ptx.device
    def store_element(value: Scalar, params: EpilogueParams, batch: int, row: int, column: int) -> None:
        accumulator = cuda.local.array(1, accumulator_type)
        accumulator[0] = value
        address = get_element_address(params.output, batch, row, column)
        apply_epilogue(accumulator, params, ElementContext(batch, row, column, address, None))

    return store_element
