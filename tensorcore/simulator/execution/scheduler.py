"""The interpreter loop: clusters in sequence, and their warps round-robin.

A warp runs until it blocks. The lanes with the lowest program counter run first, which reconverges divergent lanes.
"""

from __future__ import annotations

from tensorcore.simulator.execution import state
from tensorcore.simulator.execution.intrinsics import (
    as_int64_pointer,
    ballot,
    call_handler,
    fetch_add,
    fill_bytes,
    fill_lanes,
    get_element,
    match_lanes,
    reduce_min,
)
from tensorcore.simulator.execution.native import Handler, inline_function
from tensorcore.simulator.execution.state import Cluster, Warp

TIME_SLICE = 1024  # backward branches before a warp yields, so that a spin loop cannot starve other warps
MAX_IDLE_ROUNDS = 64  # without a memory write, before the host checks for an infinite loop
MAX_TIMEOUTS = 24  # of try_wait without a memory write, before a deadlock is reported


@inline_function
def _run_warp(warp: Warp) -> int:
    """Run until every lane is blocked or has exited. Return whether a micro-op executed, or FAULT."""
    micro_ops = warp.cluster.launch.micro_ops
    execution_counts = warp.cluster.execution_counts
    registers = warp.registers
    pcs = warp.pcs
    blocked_mask = 0
    made_progress = 0
    warp.time_slice = TIME_SLICE
    while warp.live_mask & ~blocked_mask:
        pc = reduce_min(pcs, warp.live_mask & ~blocked_mask)
        active_mask = match_lanes(pcs, pc) & warp.live_mask
        blocked_mask &= ~active_mask
        reconvergence_pc = reduce_min(pcs, warp.live_mask & ~blocked_mask & ~active_mask)
        while pc < reconvergence_pc:
            micro_op = get_element(micro_ops, pc)
            mask = active_mask & micro_op.lane_mask
            if micro_op.guard >= 0:
                mask &= ballot(as_int64_pointer(registers + micro_op.guard)) ^ micro_op.guard_negation_mask
            next_pc = pc + 1
            diverged_mask = 0
            if mask and micro_op.handler == state.BRANCH:
                warp.time_slice -= micro_op.argument0 <= pc
                if mask == active_mask and warp.time_slice > 0:
                    next_pc = micro_op.argument0
                else:
                    diverged_mask = mask
                    fill_lanes(pcs, micro_op.argument0, mask)
                    blocked_mask |= mask if warp.time_slice <= 0 else 0
            elif mask:
                warp.pc = pc
                status = call_handler(micro_op, warp, mask, registers)
                if status == state.FAULT:
                    return state.FAULT
                if status > 0:
                    fill_lanes(pcs, pc, status)
                    blocked_mask |= status
                    if status == active_mask:
                        active_mask = 0
                        break
                diverged_mask = mask if status == state.REDIRECTED else status
            else:
                next_pc = micro_op.next_pc
            execution_counts[pc] += 1
            pc = next_pc
            made_progress = 1
            if diverged_mask:
                active_mask &= ~diverged_mask
                break
        fill_lanes(pcs, pc, active_mask)
    return made_progress


@inline_function
def _reset_cluster(cluster: Cluster) -> None:
    """Reset registers, barriers and shared memory for the grid's cluster `cluster.index`."""
    launch = cluster.launch
    fill_bytes(cluster.shared, 0xFF, cluster.block_count * cluster.shared_stride_bytes)  # NaN in every format
    fill_bytes(cluster.zeroed, 0, cluster.zeroed_bytes)
    cluster.live_warp_count = cluster.warp_count
    cluster.mbarrier_count = 0
    cluster.clock_length = min(cluster.clock_capacity, state.CLOCK_ENTRIES_PER_WARP * cluster.warp_count + 1)
    for index in range(cluster.block_count * state.BLOCK_BARRIER_COUNT + 1):
        barrier = get_element(cluster.blocks.barriers, index)
        barrier.arrived_warp_count = 0
        barrier.vote_count = 0
    for index in range(cluster.warp_count):
        warp = get_element(cluster.warps, index)
        warp.live_mask = warp.lane_mask
        warp.waiting_mask = 0
        warp.released_mask = 0
        warp.completed_wgmma_group = 0
        warp.initial_wgmma_fence_count = warp.wgmma_fence_count
        warp.waited_wgmma_fence_count = warp.wgmma_fence_count
        warp.generations[state.CLUSTER_BARRIER] = -1
        warp.block.live_warp_count += 1
        fill_lanes(warp.pcs, 0, state.ALL_LANES)
        for agent_type in range(state.AGENT_TYPE_COUNT):
            warp.times[agent_type] = 1
        cluster_index = cluster.index
        rank = warp.block.rank
        for axis in range(3):
            cluster_count = launch.cluster_grid[axis]
            block_count = launch.cluster_shape[axis]
            block_id = as_int64_pointer(warp.registers + axis * state.REGISTER_BYTES)
            fill_lanes(block_id, cluster_index % cluster_count * block_count + rank % block_count, state.ALL_LANES)
            cluster_id = as_int64_pointer(warp.registers + (3 + axis) * state.REGISTER_BYTES)
            fill_lanes(cluster_id, cluster_index % cluster_count, state.ALL_LANES)
            cluster_index //= cluster_count
            rank //= block_count


@Handler
def run_clusters(cluster: Cluster) -> int:
    """Run clusters until none remains or the host must intervene, and return the status. Resumable."""
    idle_round_count = 0
    timeout_count = 0
    while True:
        is_new_cluster = cluster.index < 0
        if is_new_cluster:
            cluster.index = fetch_add(cluster.launch.next_cluster, 1)
        if cluster.index > cluster.launch.last_cluster:
            return state.FINISHED
        if is_new_cluster:
            _reset_cluster(cluster)
        write_count = cluster.write_count
        made_progress = 0
        cluster.at_grid_barrier = 0
        for index in range(cluster.warp_count):
            made_progress |= _run_warp(get_element(cluster.warps, index))
            if made_progress == state.FAULT:
                return state.FAULTED
        cluster.try_wait_timed_out = 0
        idle_round_count += 1
        if cluster.write_count != write_count:
            idle_round_count = 0
            timeout_count = 0
        if cluster.live_warp_count == 0:
            cluster.index = -1
        elif made_progress:
            if idle_round_count >= MAX_IDLE_ROUNDS:
                return state.IDLE
        elif cluster.at_grid_barrier:
            return state.AT_GRID_BARRIER
        elif timeout_count == MAX_TIMEOUTS:
            return state.DEADLOCKED
        else:
            cluster.try_wait_timed_out = 1
            timeout_count += 1
            idle_round_count = 0
