"""Bugs in the use of `cp.async`, TMA and `wgmma`."""

from numba import cuda, int32, int64

from tensorcore import ptx

from .bug import ROW_LENGTH, Array, Kernel, register_bug

BOX_LENGTH = 4 * ROW_LENGTH
OPERAND_LENGTH = 512  # 64 rows of 32 bytes

multiply = ptx.wgmma(8, "s8")
pin_accumulator = ptx.pin(4, False)


@ptx.device
def initialize_barrier(barrier: int) -> None:
    if cuda.threadIdx.x == 0:
        ptx.mbarrier_init(barrier, 1)
        ptx.mbarrier_init_fence()
    cuda.syncthreads()


@ptx.device
def start_box_load(tile: Array, tensor_map: Array, barrier: int) -> None:
    if cuda.threadIdx.x == 0:
        ptx.mbarrier_expect(barrier, 4 * BOX_LENGTH)
        ptx.tma_load(ptx.shared_address(tile), tensor_map, (0, 0), barrier)


@ptx.device
def store_box(tile: Array, tensor_map: Array) -> None:
    if cuda.threadIdx.x == 0:
        ptx.tma_store(tensor_map, (0, 0), ptx.shared_address(tile))
        ptx.tma_store_commit()
        ptx.tma_store_wait(0)


@ptx.device
def stage_operand(values: Array, has_proxy_fence: bool) -> int:
    """Copy a `wgmma` operand to shared memory, and return its descriptor."""
    tile = cuda.shared.array(OPERAND_LENGTH, int32, alignment=128)
    for index in range(cuda.threadIdx.x, OPERAND_LENGTH, 128):
        tile[index] = values[index]
    if has_proxy_fence:
        ptx.async_proxy_fence()
    cuda.syncthreads()
    return ptx.descriptor(ptx.shared_address(tile), 0, 128, 256)


@ptx.device
def multiply_and_wait(accumulator: Array, descriptor: int, accumulates: bool) -> None:
    multiply(accumulator, descriptor, descriptor, accumulates)
    ptx.wgmma_commit()
    ptx.wgmma_wait(0)
    pin_accumulator(accumulator)


@register_bug(block_count=1, thread_count=32)
def make_cp_async_without_wait(is_fixed: bool) -> Kernel:
    """No wait for `cp.async`"""

    def cp_async_without_wait(values: Array, scratch: Array) -> None:
        tile = cuda.shared.array(128, int32, alignment=16)
        lane = cuda.threadIdx.x
        ptx.cp_async(ptx.shared_address(tile) + 16 * lane, ptx.address(values) + 16 * lane, 16)
        ptx.cp_async_commit()
        if is_fixed:
            ptx.cp_async_wait(0)
        cuda.syncthreads()
        scratch[lane] = tile[lane]

    return cp_async_without_wait


@register_bug(block_count=1, thread_count=128, uses_tensor_map=True, needs_hopper=True)
def make_tma_load_without_wait(is_fixed: bool) -> Kernel:
    """No wait for a TMA load"""

    def tma_load_without_wait(values: Array, scratch: Array, tensor_map: Array) -> None:
        tile = cuda.shared.array(BOX_LENGTH, int32, alignment=128)
        barrier = ptx.shared_address(cuda.shared.array(1, int64))
        initialize_barrier(barrier)
        start_box_load(tile, tensor_map, barrier)
        if is_fixed:
            ptx.mbarrier_wait(barrier, 0)
        scratch[cuda.threadIdx.x] = tile[cuda.threadIdx.x]
        ptx.mbarrier_wait(barrier, 0)

    return tma_load_without_wait


@register_bug(block_count=1, thread_count=128, uses_tensor_map=True, needs_hopper=True)
def make_tma_store_without_fence(is_fixed: bool) -> Kernel:
    """No `fence.proxy.async` before a TMA store"""

    def tma_store_without_fence(values: Array, scratch: Array, tensor_map: Array) -> None:
        tile = cuda.shared.array(BOX_LENGTH, int32, alignment=128)
        tile[cuda.threadIdx.x] = cuda.threadIdx.x
        if is_fixed:
            ptx.async_proxy_fence()
        cuda.syncthreads()
        store_box(tile, tensor_map)

    return tma_store_without_fence


@register_bug(block_count=1, thread_count=32, uses_tensor_map=True, needs_hopper=True)
def make_one_lane_proxy_fence(is_fixed: bool) -> Kernel:
    """Only one lane of the writing warp executes `fence.proxy.async`"""

    def one_lane_proxy_fence(values: Array, scratch: Array, tensor_map: Array) -> None:
        tile = cuda.shared.array(BOX_LENGTH, int32, alignment=128)
        for index in range(cuda.threadIdx.x, BOX_LENGTH, 32):
            tile[index] = index
        if is_fixed or cuda.threadIdx.x == 0:
            ptx.async_proxy_fence()
        cuda.syncthreads()
        store_box(tile, tensor_map)

    return one_lane_proxy_fence


@register_bug(block_count=2, thread_count=128, uses_tensor_map=True, needs_hopper=True)
def make_overlapping_tma_stores(is_fixed: bool) -> Kernel:
    """Two blocks store the same box with TMA"""

    def overlapping_tma_stores(values: Array, scratch: Array, tensor_map: Array) -> None:
        tile = cuda.shared.array(BOX_LENGTH, int32, alignment=128)
        tile[cuda.threadIdx.x] = cuda.grid(1)
        ptx.async_proxy_fence()
        cuda.syncthreads()
        if cuda.blockIdx.x == 0 or not is_fixed:
            store_box(tile, tensor_map)

    return overlapping_tma_stores


@register_bug(block_count=1, thread_count=128, needs_hopper=True)
def make_wgmma_without_proxy_fence(is_fixed: bool) -> Kernel:
    """No `fence.proxy.async` before `wgmma`"""

    def wgmma_without_proxy_fence(values: Array, scratch: Array) -> None:
        accumulator = cuda.local.array(4, int32)
        descriptor = stage_operand(values, is_fixed)
        ptx.wgmma_fence()
        multiply_and_wait(accumulator, descriptor, False)
        scratch[cuda.threadIdx.x] = accumulator[0]

    return wgmma_without_proxy_fence


@register_bug(block_count=1, thread_count=128, needs_hopper=True)
def make_first_wgmma_without_fence(is_fixed: bool) -> Kernel:
    """No `wgmma.fence` before the first `wgmma`"""

    def first_wgmma_without_fence(values: Array, scratch: Array) -> None:
        accumulator = cuda.local.array(4, int32)
        descriptor = stage_operand(values, True)
        for index in ptx.unroll(4):
            accumulator[index] = 0
        if is_fixed:
            ptx.wgmma_fence()
        multiply_and_wait(accumulator, descriptor, True)
        scratch[cuda.threadIdx.x] = accumulator[0]

    return first_wgmma_without_fence


@register_bug(block_count=1, thread_count=128, needs_hopper=True)
def make_rescale_without_fence(is_fixed: bool) -> Kernel:
    """No `wgmma.fence` after scaling the accumulator"""

    def rescale_without_fence(values: Array, scratch: Array) -> None:
        accumulator = cuda.local.array(4, int32)
        descriptor = stage_operand(values, True)
        ptx.wgmma_fence()
        multiply_and_wait(accumulator, descriptor, False)
        for index in ptx.unroll(4):
            accumulator[index] *= 3
        if is_fixed:
            ptx.wgmma_fence()
        multiply_and_wait(accumulator, descriptor, True)
        scratch[cuda.threadIdx.x] = accumulator[0]

    return rescale_without_fence


@register_bug(block_count=1, thread_count=128, needs_hopper=True)
def make_wgmma_without_wait(is_fixed: bool) -> Kernel:
    """The accumulator is read before `wgmma.wait_group`"""

    def wgmma_without_wait(values: Array, scratch: Array) -> None:
        accumulator = cuda.local.array(4, int32)
        descriptor = stage_operand(values, True)
        ptx.wgmma_fence()
        multiply(accumulator, descriptor, descriptor, False)
        ptx.wgmma_commit()
        if is_fixed:
            ptx.wgmma_wait(0)
        pin_accumulator(accumulator)
        scratch[cuda.threadIdx.x] = accumulator[0]
        ptx.wgmma_wait(0)

    return wgmma_without_wait
