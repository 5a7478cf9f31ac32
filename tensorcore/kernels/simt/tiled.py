"""The tiled GEMM: a block copies tiles of both operands to shared memory, where each element is used TILE times."""

import functools

from numba import cuda

from tensorcore import ptx
from tensorcore.jit.numba_compat import Kernel, get_numba_type
from tensorcore.kernels.elements import get_multiply_add
from tensorcore.kernels.epilogue.expression import EpilogueParams, EpilogueSpec
from tensorcore.kernels.epilogue.simt import make_element_epilogue
from tensorcore.kernels.types import DeviceArray

TILE = 32


@functools.cache
def make_tiled_kernel(spec: EpilogueSpec) -> Kernel:
    accumulator_type = get_numba_type(spec.accumulator_dtype)
    multiply_add = get_multiply_add(spec.accumulator_dtype)
    store_element = make_element_epilogue(spec)

    @cuda.jit(launch_bounds=TILE * TILE)
    def tiled_gemm(a: DeviceArray, b: DeviceArray, epilogue: EpilogueParams) -> None:
        a_tile = cuda.shared.array((TILE, TILE), accumulator_type, alignment=16)
        b_tile = cuda.shared.array((TILE, TILE), accumulator_type, alignment=16)
        column, row, batch = cuda.grid(3)
        x = cuda.threadIdx.x
        y = cuda.threadIdx.y
        _, m, k = a.shape
        n = b.shape[2]
        zero = accumulator_type(0)

        accumulator = zero
        for k_start in range(0, k, TILE):
            a_tile[y, x] = ptx.widen(a[batch, row, k_start + x]) if row < m and k_start + x < k else zero
            b_tile[y, x] = ptx.widen(b[batch, k_start + y, column]) if column < n and k_start + y < k else zero
            cuda.syncthreads()  # Both tiles are complete.
            for i in ptx.unroll(TILE):
                accumulator = multiply_add(a_tile[y, i], b_tile[i, x], accumulator)
            cuda.syncthreads()  # No thread still reads them.

        if row < m and column < n:
            store_element(accumulator, epilogue, batch, row, column)

    return tiled_gemm
