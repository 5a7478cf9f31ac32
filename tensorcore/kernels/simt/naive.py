"""The naive GEMM: a thread for each element of the output, reading from global memory."""

import functools

from numba import cuda

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel, get_numba_type
from tensorcore.kernels.elements import get_multiply_add
from tensorcore.kernels.epilogue.expression import EpilogueParams, EpilogueSpec
from tensorcore.kernels.epilogue.simt import make_element_epilogue
from tensorcore.kernels.types import DeviceArray


@functools.cache
def make_naive_kernel(spec: EpilogueSpec) -> Kernel:
    accumulator_type = get_numba_type(spec.accumulator_dtype)
    multiply_add = get_multiply_add(spec.accumulator_dtype)
    store_element = make_element_epilogue(spec)

    @cuda.jit
    def naive_gemm(a: DeviceArray, b: DeviceArray, epilogue: EpilogueParams) -> None:
        column, row, batch = cuda.grid(3)  # Adjacent threads take adjacent columns, so their accesses coalesce.
        if row < a.shape[1] and column < b.shape[2]:
            accumulator = accumulator_type(0)
            for k in range(a.shape[2]):
                accumulator = multiply_add(ptx.widen(a[batch, row, k]), ptx.widen(b[batch, k, column]), accumulator)
            store_element(accumulator, epilogue, batch, row, column)

    return naive_gemm
