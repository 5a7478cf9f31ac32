"""The happens-before order of accesses to global memory.

Within a cluster, the vector clocks of `races` order two accesses. Between clusters, a grid barrier orders them, or a
fence of GPU scope after the first together with a strong read (atomic, volatile or acquiring) before the second.
"""

from __future__ import annotations

from tensorcore.simulator.execution import races, state
from tensorcore.simulator.execution.intrinsics import (
    as_int64_pointer,
    fetch_add,
    fill_bytes,
    get_address,
)
from tensorcore.simulator.execution.native import Handler, Int64Pointer, inline_function
from tensorcore.simulator.execution.state import Warp

# An access's origin is the grid's logical time above its cluster's index.
ORIGIN_TIME_SHIFT = 32
MAX_ORIGIN_TIME = 2**31 - 1

# How far apart the threads of two accesses are, if no synchronization orders them.
ORDERED, OTHER_LANE, OTHER_AGENT, OTHER_CLUSTER = range(4)


@inline_function
def make_origin(warp: Warp) -> int:
    time = min(warp.cluster.launch.global_shadow.time[0], MAX_ORIGIN_TIME)
    return (time << ORIGIN_TIME_SHIFT) | (warp.cluster.index & state.LOW_32_MASK)


@inline_function
def _get_fence_row(warp: Warp, cluster_index: int) -> Int64Pointer:
    """Return the index plus 1 of the row's owner, followed by the join of the clocks at that cluster's fences."""
    shadow = warp.cluster.launch.global_shadow
    row_bytes = 8 * (1 + warp.cluster.clock_capacity)
    return as_int64_pointer(shadow.fence_rows + cluster_index % shadow.fence_row_count * row_bytes)


@Handler
def release_accesses(warp: Warp, mask: int, is_gpu_scope: int) -> int:
    """Execute a fence: the accesses that happen before it also happen before those after a later strong read."""
    cluster = warp.cluster
    races.release_clock(warp, cluster.fence_clock)
    if is_gpu_scope:
        cluster_index = cluster.index & state.LOW_32_MASK
        row = _get_fence_row(warp, cluster_index)
        if row[0] <= cluster_index:
            row[0] = cluster_index + 1
            fill_bytes(get_address(row) + 8, 0, 8 * cluster.clock_capacity)
        if row[0] == cluster_index + 1:
            races.join_clocks(as_int64_pointer(get_address(row) + 8), warp.clock, cluster.clock_length)
    return 0


@Handler
def acquire_accesses(warp: Warp, mask: int) -> int:
    """Follow a strong read, which may have observed any earlier release."""
    shadow = warp.cluster.launch.global_shadow
    if shadow.fence_row_count:
        races.acquire_clock(warp, warp.cluster.fence_clock)
        warp.clock[races.get_acquire_index(warp)] = fetch_add(shadow.time, 1) + 1
    return 0


@inline_function
def get_distance(warp: Warp, record: Int64Pointer, stamp: int) -> int:
    """Compare the access in `record` with the warp's current one, whether or not they are strong."""
    time = record[1] >> ORIGIN_TIME_SHIFT
    cluster_index = record[1] & state.LOW_32_MASK
    agent = races.get_stamp_agent(record[0])
    if time < warp.cluster.launch.global_shadow.grid_barrier_time:
        return ORDERED
    if cluster_index == warp.cluster.index & state.LOW_32_MASK:
        if not races.is_unordered(warp.clock, warp.index, record[0], stamp & ~races.STRONG):
            return ORDERED
        return OTHER_LANE if agent == warp.index else OTHER_AGENT
    if time < warp.clock[races.get_acquire_index(warp)]:
        row = _get_fence_row(warp, cluster_index)
        is_recycled = row[0] > cluster_index + 1
        if is_recycled or (row[0] == cluster_index + 1 and (record[0] >> races.TIME_SHIFT) <= row[1 + agent]):
            return ORDERED
    return OTHER_CLUSTER
