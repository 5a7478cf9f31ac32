"""Bugs in the use of global memory."""

from numba import cuda, int32

from .bug import Array, Kernel, register_bug


@register_bug(block_count=1, thread_count=32)
def make_lane_increment(is_fixed: bool) -> Kernel:
    """`out[0] += 1` by the lanes of a warp"""

    def lane_increment(values: Array, scratch: Array) -> None:
        if is_fixed:
            cuda.atomic.add(scratch, 0, 1)
        else:
            scratch[0] += 1

    return lane_increment


@register_bug(block_count=8, thread_count=32)
def make_block_increment(is_fixed: bool) -> Kernel:
    """`out[0] += 1` by one thread of each block"""

    def block_increment(values: Array, scratch: Array) -> None:
        if cuda.threadIdx.x == 0:
            if is_fixed:
                cuda.atomic.add(scratch, 0, 1)
            else:
                scratch[0] += 1

    return block_increment


@register_bug(block_count=8, thread_count=64)
def make_overlapping_tiles(is_fixed: bool) -> Kernel:
    """Adjacent blocks' output tiles overlap"""

    def overlapping_tiles(values: Array, scratch: Array) -> None:
        tile_stride = 64 if is_fixed else 63
        scratch[cuda.blockIdx.x * tile_stride + cuda.threadIdx.x] = values[cuda.grid(1)]

    return overlapping_tiles


@register_bug(block_count=8, thread_count=64)
def make_in_place_stencil(is_fixed: bool) -> Kernel:
    """A stencil updates its input in place"""

    def in_place_stencil(values: Array, scratch: Array) -> None:
        index = cuda.grid(1)
        out = scratch if is_fixed else values
        out[index] = values[index] + values[index + 1]

    return in_place_stencil


@register_bug(block_count=1, thread_count=64)
def make_global_exchange(is_fixed: bool) -> Kernel:
    """Warps exchange global data with no `syncthreads`"""

    def global_exchange(values: Array, scratch: Array) -> None:
        thread = cuda.threadIdx.x
        scratch[thread] = thread
        if is_fixed:
            cuda.syncthreads()
        values[thread] = scratch[thread ^ 32]

    return global_exchange


@register_bug(block_count=4, thread_count=32)
def make_grid_exchange(is_fixed: bool) -> Kernel:
    """`syncthreads` in place of a grid barrier"""

    def grid_exchange(values: Array, scratch: Array) -> None:
        index = cuda.grid(1)
        scratch[index] = index
        if is_fixed:
            cuda.cg.this_grid().sync()
        else:
            cuda.syncthreads()
        values[index] = scratch[index ^ 32]

    return grid_exchange


@register_bug(block_count=4, thread_count=32)
def make_late_initialization(is_fixed: bool) -> Kernel:
    """One block zeroes the total that all blocks add to"""

    def late_initialization(values: Array, scratch: Array) -> None:
        if cuda.grid(1) == 0 and not is_fixed:
            scratch[0] = 0
        cuda.syncthreads()
        cuda.atomic.add(scratch, 0, values[cuda.grid(1)])

    return late_initialization


@register_bug(block_count=8, thread_count=32)
def make_last_block_reduction(is_fixed: bool) -> Kernel:
    """A last-block reduction with no `threadfence`"""

    def last_block_reduction(values: Array, scratch: Array) -> None:
        is_last_block = cuda.shared.array(1, int32)
        if cuda.threadIdx.x == 0:
            scratch[1 + cuda.blockIdx.x] = values[cuda.blockIdx.x]
            if is_fixed:
                cuda.threadfence()
            is_last_block[0] = cuda.atomic.add(scratch, 0, 1) == cuda.gridDim.x - 1
        cuda.syncthreads()
        if is_last_block[0] and cuda.threadIdx.x < cuda.gridDim.x:
            cuda.atomic.add(scratch, 100, scratch[1 + cuda.threadIdx.x])

    return last_block_reduction


@register_bug(block_count=2, thread_count=1)
def make_block_scope_fence(is_fixed: bool) -> Kernel:
    """A flag for another block after only `threadfence_block`"""

    def block_scope_fence(values: Array, scratch: Array) -> None:
        if cuda.blockIdx.x == 0:
            scratch[1] = 7
            if is_fixed:
                cuda.threadfence()
            else:
                cuda.threadfence_block()
            cuda.atomic.exch(scratch, 0, 1)
        else:
            while cuda.atomic.add(scratch, 0, 0) == 0:
                pass
            cuda.threadfence()
            values[0] = scratch[1]

    return block_scope_fence


@register_bug(block_count=4, thread_count=1)
def make_unfenced_lock(is_fixed: bool) -> Kernel:
    """A spin lock with no `threadfence`"""

    def unfenced_lock(values: Array, scratch: Array) -> None:
        while cuda.atomic.cas(scratch, 0, 0, 1) != 0:
            pass
        if is_fixed:
            cuda.threadfence()
        values[0] += 1
        if is_fixed:
            cuda.threadfence()
        cuda.atomic.exch(scratch, 0, 0)

    return unfenced_lock


@register_bug(block_count=4, thread_count=1)
def make_different_locks(is_fixed: bool) -> Kernel:
    """Blocks take different locks for the same data"""

    def different_locks(values: Array, scratch: Array) -> None:
        lock_index = 0 if is_fixed else cuda.blockIdx.x
        while cuda.atomic.cas(scratch, lock_index, 0, 1) != 0:
            pass
        cuda.threadfence()
        values[0] += 1
        cuda.threadfence()
        cuda.atomic.exch(scratch, lock_index, 0)

    return different_locks


@register_bug(block_count=33, thread_count=128)
def make_global_overrun(is_fixed: bool) -> Kernel:
    """A write past the end of a global array"""

    def global_overrun(values: Array, scratch: Array) -> None:
        index = cuda.grid(1)
        if index < scratch.size or not is_fixed:
            scratch[index] = index

    return global_overrun


@register_bug(block_count=1, thread_count=32, is_scratch_zeroed=False)
def make_uninitialized_read(is_fixed: bool) -> Kernel:
    """A read of uninitialized global memory"""

    def uninitialized_read(values: Array, scratch: Array) -> None:
        thread = cuda.threadIdx.x
        if is_fixed:
            scratch[thread] = 0
        values[thread] += scratch[thread]

    return uninitialized_read
