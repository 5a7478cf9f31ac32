"""Bugs in the use of shared memory, by scalar and matrix instructions."""

from numba import cuda, float32, int32
from numba.cuda.types import float16

from tensorcore import ptx

from .bug import Array, Kernel, register_bug

load_matrix = ptx.ldmatrix(1)
store_matrix = ptx.stmatrix(1)
load_fragment = ptx.wmma_load("a", (16, 16, 16), "f16", "row", "shared", binding="inline")
store_fragment = ptx.wmma_store((16, 16, 16), "f32", "row", "shared", binding="inline")


@register_bug(block_count=1, thread_count=64)
def make_shared_exchange(is_fixed: bool) -> Kernel:
    """Warps exchange shared data with no `syncthreads`"""

    def shared_exchange(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array(64, int32)
        thread = cuda.threadIdx.x
        tile[thread] = values[thread]
        if is_fixed:
            cuda.syncthreads()
        scratch[thread] = tile[thread ^ 32]

    return shared_exchange


@register_bug(block_count=1, thread_count=64)
def make_fence_as_barrier(is_fixed: bool) -> Kernel:
    """`threadfence_block` in place of `syncthreads`"""

    def fence_as_barrier(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array(64, int32)
        thread = cuda.threadIdx.x
        tile[thread] = values[thread]
        if is_fixed:
            cuda.syncthreads()
        else:
            cuda.threadfence_block()
        if thread >= 32:
            scratch[thread] = tile[thread - 32]

    return fence_as_barrier


@register_bug(block_count=1, thread_count=64)
def make_tile_reuse(is_fixed: bool) -> Kernel:
    """A loop overwrites a tile that other warps still read"""

    def tile_reuse(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array(64, int32)
        thread = cuda.threadIdx.x
        for start in range(0, 256, 64):
            tile[thread] = values[start + thread]
            cuda.syncthreads()
            scratch[start + thread] = tile[thread ^ 32]
            if is_fixed:
                cuda.syncthreads()

    return tile_reuse


@register_bug(block_count=1, thread_count=32)
def make_lane_exchange(is_fixed: bool) -> Kernel:
    """Lanes exchange shared data with no `syncwarp`"""

    def lane_exchange(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array(32, int32)
        lane = cuda.threadIdx.x
        tile[lane] = values[lane]
        if is_fixed:
            cuda.syncwarp()
        scratch[lane] = tile[lane ^ 1]

    return lane_exchange


@register_bug(block_count=1, thread_count=32)
def make_ldmatrix_after_store(is_fixed: bool) -> Kernel:
    """No `syncwarp` before `ldmatrix`"""

    def ldmatrix_after_store(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array(32, int32, alignment=16)
        fragment = cuda.local.array(1, int32)
        lane = cuda.threadIdx.x
        tile[lane ^ 4] = values[lane]
        if is_fixed:
            cuda.syncwarp()
        load_matrix(fragment, ptx.shared_address(tile) + lane % 8 * 16)
        scratch[lane] = fragment[0]

    return ldmatrix_after_store


@register_bug(block_count=1, thread_count=32, needs_hopper=True)
def make_load_after_stmatrix(is_fixed: bool) -> Kernel:
    """No `syncwarp` after `stmatrix`"""

    def load_after_stmatrix(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array(32, int32, alignment=16)
        fragment = cuda.local.array(1, int32)
        lane = cuda.threadIdx.x
        fragment[0] = values[lane]
        store_matrix(ptx.shared_address(tile) + lane % 8 * 16, fragment)
        if is_fixed:
            cuda.syncwarp()
        scratch[lane] = tile[lane ^ 4]

    return load_after_stmatrix


@register_bug(block_count=1, thread_count=32)
def make_wmma_load_after_store(is_fixed: bool) -> Kernel:
    """No `syncwarp` before a WMMA load"""

    def wmma_load_after_store(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array((16, 16), float16, alignment=32)
        fragment = cuda.local.array(8, int32)
        lane = cuda.threadIdx.x
        for index in range(lane, 256, 32):
            tile[index // 16, index % 16] = values[index]
        if is_fixed:
            cuda.syncwarp()
        load_fragment(fragment, ptx.shared_address(tile), 16)
        scratch[lane] = fragment[0]

    return wmma_load_after_store


@register_bug(block_count=1, thread_count=32)
def make_load_after_wmma_store(is_fixed: bool) -> Kernel:
    """No `syncwarp` after a WMMA store"""

    def load_after_wmma_store(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array((16, 16), float32, alignment=32)
        fragment = cuda.local.array(8, float32)
        lane = cuda.threadIdx.x
        for index in ptx.unroll(8):
            fragment[index] = values[lane]
        store_fragment(ptx.shared_address(tile), fragment, 16)
        if is_fixed:
            cuda.syncwarp()
        scratch[lane] = tile[lane // 2, lane % 2]

    return load_after_wmma_store


@register_bug(block_count=1, thread_count=64)
def make_shared_overrun(is_fixed: bool) -> Kernel:
    """A write past the end of a shared array"""

    def shared_overrun(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array(32, int32)
        thread = cuda.threadIdx.x
        if thread < 32 or not is_fixed:
            tile[thread] = values[thread]
        cuda.syncthreads()
        scratch[thread] = tile[thread % 32]

    return shared_overrun
