"""The race detector: vector clocks, and shadow memory with the last accesses to each granule of shared memory.

An agent is a warp or a stream of asynchronous operations: a warp's `cp.async` copies, its bulk stores, its
warpgroup's `wgmma`s, or the copies that complete on one mbarrier. Each agent has a logical time. A warp's vector
clock holds the latest time of each agent that happens before it; barriers and waits join clocks. An access races with
a previous one whose time exceeds the clock's entry. An asynchronous operation therefore executes when it is issued,
with a time that only the matching wait adds to the clock.
"""

from __future__ import annotations

from tensorcore.simulator.execution import state
from tensorcore.simulator.execution.native import Int64Pointer, inline_function
from tensorcore.simulator.execution.state import Warp, record_fault

# The fields of an access stamp, from bit 0: lane, agent, STRONG (atomic or volatile), program counter, time.
MULTIPLE_LANES = 64  # flag in the lane field: other lanes read the same bytes
LANE_MASK = 127
AGENT_SHIFT = 7
AGENT_MASK = 4095
STRONG = 1 << 19
PC_SHIFT = 20
PC_MASK = 2**19 - 1
TIME_SHIFT = 39
MAX_TIME = 2**24 - 1  # time saturates here, and later accesses are unchecked
STAMPS_PER_GRANULE = 3  # the last write and two reads


@inline_function
def join_clocks(destination: Int64Pointer, source: Int64Pointer, length: int) -> None:
    for agent in range(length):
        destination[agent] = max(destination[agent], source[agent])


@inline_function
def synchronize_warp(warp: Warp) -> None:
    """Order the previous accesses of all lanes before the warp's later accesses."""
    if warp.cluster.clock_length:
        warp.clock[warp.index] = warp.times[state.THREAD_AGENT]
        warp.times[state.THREAD_AGENT] += 1


@inline_function
def release_clock(warp: Warp, clock: Int64Pointer) -> None:
    synchronize_warp(warp)
    join_clocks(clock, warp.clock, warp.cluster.clock_length)


@inline_function
def acquire_clock(warp: Warp, clock: Int64Pointer) -> None:
    join_clocks(warp.clock, clock, warp.cluster.clock_length)


@inline_function
def get_agent(warp: Warp, agent_type: int) -> int:
    return agent_type * warp.cluster.warp_count + (warp.index & ~3 if agent_type == state.WGMMA_AGENT else warp.index)


@inline_function
def get_acquire_index(warp: Warp) -> int:
    """Return the index of the clock entry that holds the grid's time at the last strong read."""
    return state.CLOCK_ENTRIES_PER_WARP * warp.cluster.warp_count


@inline_function
def get_proxy_index(warp: Warp, agent: int) -> int:
    """Return the index of the clock entry that holds a generic agent's time at the last proxy fence."""
    return state.AGENT_TYPE_COUNT * warp.cluster.warp_count + agent


@inline_function
def get_stamp_agent(stamp: int) -> int:
    return (stamp >> AGENT_SHIFT) & AGENT_MASK


@inline_function
def make_stamp(warp: Warp, agent: int, time: int) -> int:
    """Return a stamp whose lane field is 0."""
    return (min(time, MAX_TIME) << TIME_SHIFT) | ((warp.pc & PC_MASK) << PC_SHIFT) | (agent << AGENT_SHIFT)


@inline_function
def make_current_stamp(warp: Warp, agent_type: int) -> int:
    return make_stamp(warp, get_agent(warp, agent_type), warp.times[agent_type])


@inline_function
def is_unordered(clock: Int64Pointer, warp_index: int, old_stamp: int, new_stamp: int) -> bool:
    agent = get_stamp_agent(old_stamp)
    if (old_stamp >> TIME_SHIFT) <= clock[agent] or old_stamp & new_stamp & STRONG:
        return False
    if agent == warp_index:
        return ((old_stamp ^ new_stamp) & LANE_MASK) != 0
    return agent != get_stamp_agent(new_stamp)


@inline_function
def record_read(shadow: Int64Pointer, shadow_index: int, clock: Int64Pointer, warp_index: int, stamp: int) -> bool:
    """Record a read in the granule at `shadow_index`. Return False if it races with the last write."""
    if is_unordered(clock, warp_index, shadow[shadow_index], stamp):
        return False
    # Keep the latest read and one more unordered read, preferably by another agent.
    latest = shadow[shadow_index + 1]
    if is_unordered(clock, warp_index, latest, stamp & ~STRONG) and (
        get_stamp_agent(latest ^ stamp) or not is_unordered(clock, warp_index, shadow[shadow_index + 2], stamp)
    ):
        shadow[shadow_index + 2] = latest
    shadow[shadow_index + 1] = stamp
    return True


@inline_function
def _record_conflict(warp: Warp, fault: int, stamp: int, access: int, shadow_index: int) -> int:
    """Record a fault between `stamp` and the previous access at `shadow_index`."""
    cluster = warp.cluster
    block_offset = ((shadow_index // STAMPS_PER_GRANULE) << cluster.granule_shift) % cluster.shared_stride_bytes
    accesses = 2 * access + (shadow_index % STAMPS_PER_GRANULE == 0)  # bit 1: this access, bit 0: the previous one
    return record_fault(warp, 1 << (stamp & 31), fault, cluster.shadow[shadow_index], block_offset, accesses)


@inline_function
def record_access(warp: Warp, pointer: int, size_bytes: int, stamp: int, access: int) -> int:
    """Record an access to shared memory at a host address. Return 0 or FAULT."""
    cluster = warp.cluster
    clock = warp.clock
    warp_index = warp.index
    shadow = cluster.shadow
    shift = cluster.granule_shift
    offset = pointer - cluster.shared
    shadow_index = STAMPS_PER_GRANULE * (offset >> shift)
    last_index = STAMPS_PER_GRANULE * ((offset + size_bytes - 1) >> shift)
    while shadow_index <= last_index:
        if access == state.WRITE or not record_read(shadow, shadow_index, clock, warp_index, stamp):
            for entry in range(STAMPS_PER_GRANULE):
                if is_unordered(clock, warp_index, shadow[shadow_index + entry], stamp):
                    return _record_conflict(warp, state.SHARED_RACE, stamp, access, shadow_index + entry)
            shadow[shadow_index] = stamp
        shadow_index += STAMPS_PER_GRANULE
    return 0


@inline_function
def record_async_proxy_access(warp: Warp, pointer: int, size_bytes: int, stamp: int, access: int) -> int:
    """Record an access by TMA or a wgmma, which also needs a proxy fence after the last write by a generic agent."""
    cluster = warp.cluster
    offset = pointer - cluster.shared
    for granule in range(offset >> cluster.granule_shift, ((offset + size_bytes - 1) >> cluster.granule_shift) + 1):
        write = cluster.shadow[STAMPS_PER_GRANULE * granule]
        agent = get_stamp_agent(write)
        if (
            agent < state.GENERIC_AGENT_TYPE_COUNT * cluster.warp_count
            and (write >> TIME_SHIFT) > warp.clock[get_proxy_index(warp, agent)]
            and not is_unordered(warp.clock, warp.index, write, stamp)
        ):
            return _record_conflict(warp, state.MISSING_PROXY_FENCE, stamp, access, STAMPS_PER_GRANULE * granule)
    return record_access(warp, pointer, size_bytes, stamp, access)
