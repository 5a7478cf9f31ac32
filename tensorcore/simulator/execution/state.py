"""The state of the simulated GPU, as structs that compiled code accesses.

A handler is `handler(warp, mask, *arguments)`, where `mask` holds the active lanes. It returns 0, the mask of blocked
lanes that must retry, FAULT, or REDIRECTED if it has set the program counters of its lanes.

Each lane of a register has 64 bits. Bits above the instruction's type are undefined, so readers mask them.
"""

from __future__ import annotations

from tensorcore.simulator.execution.intrinsics import find_first_set
from tensorcore.simulator.execution.native import Int64Pointer, Struct, inline_function

ALL_LANES = 0xFFFFFFFF
LOW_32_MASK = 0xFFFFFFFF
REGISTER_BYTES = 32 * 8
MAX_ARGUMENTS = 8
FAULT = -1
REDIRECTED = -2
BRANCH = 0  # a handler address that marks a branch, which the scheduler executes inline

# Return statuses of `scheduler.run_clusters`.
FINISHED, FAULTED, DEADLOCKED, IDLE, AT_GRID_BARRIER = range(5)

# A generic address is a host address, or a window base plus an offset. As on the GPU, a shared address has the block's
# cluster rank above the offset.
WINDOW_SHIFT = 56
SHARED_WINDOW = 1 << WINDOW_SHIFT
LOCAL_WINDOW = 2 << WINDOW_SHIFT
RANK_SHIFT = 24
SHARED_OFFSET_MASK = (1 << RANK_SHIFT) - 1

# The first registers of a warp, which the scheduler rewrites for each cluster.
CLUSTER_REGISTERS = tuple(f"%{name}.{axis}" for name in ("ctaid", "clusterid") for axis in "xyz")

# A block has 16 named barriers, then one per warpgroup. The cluster barrier follows those of all blocks.
NAMED_BARRIER_COUNT = 16
BLOCK_BARRIER_COUNT = NAMED_BARRIER_COUNT + 8
CLUSTER_BARRIER = BLOCK_BARRIER_COUNT
MAX_BLOCK_MBARRIERS = 128

# Agent types of the race detector. The first two use the generic proxy.
THREAD_AGENT, CP_ASYNC_AGENT, BULK_STORE_AGENT, WGMMA_AGENT, AGENT_TYPE_COUNT = range(5)
GENERIC_AGENT_TYPE_COUNT = 2
# A vector clock has an entry per agent type and warp, then each generic agent's time at the last proxy fence, then the
# grid's time at the last strong read, then an entry per mbarrier.
CLOCK_ENTRIES_PER_WARP = AGENT_TYPE_COUNT + GENERIC_AGENT_TYPE_COUNT

READ = 0
WRITE = 1
(
    OUT_OF_BOUNDS,
    MISALIGNED,
    SHARED_RACE,
    GLOBAL_RACE,
    UNTRACKED_ACCESS,
    MISSING_PROXY_FENCE,
    MISSING_WGMMA_FENCE,
    PENDING_ACCUMULATOR,
    PARTIAL_WARP,
    INVALID_BARRIER,
    INVALID_MBARRIER,
    INVALID_ARRIVAL_COUNT,
    TOO_MANY_MBARRIERS,
    INVALID_TENSOR_MAP,
    INVALID_COORDINATE,
    INVALID_COPY_SIZE,
    NONZERO_BASE_OFFSET,
    TRAP,
    CALL_DEPTH_EXCEEDED,
    ASSERTION,
) = range(1, 21)


class MicroOp(Struct):
    """One entry of a program's table. A PTX instruction decodes to one or more."""

    handler: int
    next_pc: int  # if no lane executes it: skips the micro-ops of disabled instrumentation
    lane_mask: int  # the mask of lanes that may execute it
    guard: int  # the byte offset of a predicate register, or -1
    guard_negation_mask: int  # ALL_LANES if the guard is negated
    register_flags: int  # a bit for each argument that is a register's byte offset
    argument0: int
    argument1: int
    argument2: int
    argument3: int
    argument4: int
    argument5: int
    argument6: int
    argument7: int


class ArrayShadow(Struct):
    """The race check's state for one range of global memory."""

    start: int
    end: int
    granule_shift: int  # negative while the array is not tracked
    pages: int  # the address of its page table
    backup: int  # the address of a buffer for the original contents


class GlobalShadow(Struct):
    """The race check's state for global memory. `shadow_pages` describes the layouts."""

    record_accesses: int  # the address of that handler
    arrays: ArrayShadow  # one for each of the launch's global ranges
    lock: Int64Pointer
    slot_count: int
    recycled_slot_count: int
    allocation_count: Int64Pointer
    headers: int
    records: int
    plane_bytes: int
    time: Int64Pointer  # the grid's logical time, which strong reads and grid barriers advance
    grid_barrier_time: int
    fence_rows: int
    fence_row_count: int  # 0 if the kernel has no fence


class Launch(Struct):
    """The state that all clusters and CPU threads share."""

    micro_ops: MicroOp
    next_cluster: Int64Pointer
    last_cluster: int  # lowered to stop the launch
    atomic_lock: Int64Pointer
    grid_generation: int
    cluster_grid: Int64Pointer  # in x, y and z
    cluster_shape: Int64Pointer
    global_ranges: Int64Pointer  # sorted pairs of start and end
    global_range_count: int
    shared_ranges: Int64Pointer
    shared_range_count: int
    global_shadow: GlobalShadow


class Barrier(Struct):
    arrived_warp_count: int
    generation: int
    vote_count: int
    vote_result: int  # `vote_count` of the previous generation
    arrival_clock: Int64Pointer  # the join of the arrived warps' vector clocks
    published_clock: Int64Pointer  # the same for the previous generation


class Mbarrier(Struct):
    pointer: int
    agent: int
    expected_count: int
    pending_count: int
    pending_bytes: int
    phase: int
    time: int  # logical time: advances with `phase`, but is not reset by another init
    arrival_clock: Int64Pointer
    published_clock: Int64Pointer


class Block(Struct):
    rank: int
    live_warp_count: int
    barriers: Barrier


class Warp(Struct):
    cluster: Cluster
    block: Block
    index: int  # in the cluster
    registers: int
    local: int
    lane_mask: int  # the mask of lanes that have a thread
    live_mask: int
    pc: int  # of the current micro-op
    pcs: Int64Pointer  # of each lane, while it is not running
    time_slice: int  # backward branches remaining before the warp yields
    waiting_mask: int  # lanes that wait for the other lanes of the warp at a barrier
    released_mask: int  # lanes that may proceed
    can_arrive: int  # the warp has converged, and has not yet arrived at the barrier
    generations: Int64Pointer  # of each barrier, when the warp last arrived
    times: Int64Pointer  # the logical time of each agent type
    clock: Int64Pointer  # the vector clock: the latest time of each agent that happens before this warp
    completed_wgmma_group: int
    wgmma_fence_count: int  # not reset between clusters, so that stale records in registers do not match it
    initial_wgmma_fence_count: int  # at the start of the cluster
    waited_wgmma_fence_count: int  # at the last wgmma.wait_group


class Cluster(Struct):
    """The state of one resident cluster, reused for successive clusters of the grid."""

    launch: Launch
    index: int  # in the grid, or -1 between clusters
    warps: Warp
    warp_count: int
    live_warp_count: int
    blocks: Block
    block_count: int
    barrier: Barrier
    mbarriers: Mbarrier
    mbarrier_count: int
    shared: int
    shared_stride_bytes: int
    local_stride_bytes: int
    zeroed: int  # the memory to clear for each new cluster
    zeroed_bytes: int

    write_count: int  # incremented whenever memory may have changed
    try_wait_timed_out: int  # if set, try_wait returns false instead of blocking
    at_grid_barrier: int

    clock_length: int  # 0 when races are not checked
    clock_capacity: int
    fence_clock: Int64Pointer
    shadow: Int64Pointer
    granule_shift: int

    tiles: Int64Pointer  # the addresses of A, B, C and `multiply_tile`'s scratch
    execution_counts: Int64Pointer  # per micro-op
    tensor_instructions: int
    tensor_operations: int
    sectors: Int64Pointer  # by READ and WRITE
    shared_transactions: int
    bank_conflicts: int

    fault: int
    fault_warp: int
    fault_lane: int
    fault_argument0: int
    fault_argument1: int
    fault_argument2: int
    fault_origin: int  # of the previous access in a GLOBAL_RACE


@inline_function
def record_fault(warp: Warp, mask: int, fault: int, argument0: int, argument1: int, argument2: int) -> int:
    """Record a fault on the first lane of `mask`, and return FAULT. `reports` interprets the arguments."""
    cluster = warp.cluster
    cluster.fault = fault
    cluster.fault_warp = warp.index
    cluster.fault_lane = find_first_set(mask)
    cluster.fault_argument0 = argument0
    cluster.fault_argument1 = argument1
    cluster.fault_argument2 = argument2
    return FAULT
