"""The kernel that adds the partial sums of split-K and applies the epilogue."""

import functools
from typing import NamedTuple

from numba import cuda, int32

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel, get_numba_type
from tensorcore.kernels.epilogue.expression import EpilogueParams, EpilogueSpec
from tensorcore.kernels.epilogue.simt import make_element_epilogue
from tensorcore.kernels.epilogue.steps import get_add
from tensorcore.kernels.indexing import FastDivmod, fast_divmod
from tensorcore.kernels.matrices import StridedMatrices, get_element_address
from tensorcore.kernels.types import Int64

THREAD_COUNT = 128
_LOADS_IN_FLIGHT = 8


class ReduceParams(NamedTuple):
    partial_sums: StridedMatrices  # of the first partition of K
    partition_stride_bytes: Int64
    split_k: int
    element_count: int
    m: FastDivmod
    n: FastDivmod


@functools.cache
def make_reduce_kernel(spec: EpilogueSpec, use_pdl: bool) -> Kernel:
    """A thread adds one element's partial sums in a fixed order, so that results are deterministic."""
    accumulator_type = get_numba_type(spec.accumulator_dtype)
    add = get_add(spec.accumulator_dtype)
    store_element = make_element_epilogue(spec)

    @cuda.jit
    def reduce_split_k(params: ReduceParams, epilogue: EpilogueParams) -> None:
        index = int32(cuda.blockIdx.x * THREAD_COUNT + cuda.threadIdx.x)
        if index >= params.element_count:
            return
        batch_row, column = fast_divmod(index, params.n)
        batch, row = fast_divmod(batch_row, params.m)
        address = get_element_address(params.partial_sums, batch, row, column)
        accumulator = accumulator_type(0)
        if use_pdl:
            ptx.wait_for_previous_kernel()
            ptx.start_next_kernel()
        for first_partition in ptx.loop(0, params.split_k, _LOADS_IN_FLIGHT):
            for i in ptx.unroll(_LOADS_IN_FLIGHT):
                exists = int32(first_partition + i) < params.split_k
                partial_sum = ptx.global_pointer(address, accumulator_type)[0] if exists else accumulator_type(0)
                accumulator = add(accumulator, partial_sum)
                address += params.partition_stride_bytes
        store_element(accumulator, epilogue, batch, row, column)

    return reduce_split_k
