"""Barriers of warps, blocks, clusters and the grid."""

from __future__ import annotations

from tensorcore.simulator.execution import races, state
from tensorcore.simulator.execution.assembler import Assembler, Instruction, RegisterSlot, register_decoder
from tensorcore.simulator.execution.instructions.integer import EQUAL, GREATER, compare_integers
from tensorcore.simulator.execution.intrinsics import (
    ballot,
    copy_bytes,
    fill_lanes,
    find_first_set,
    get_address,
    get_element,
    match_lanes,
    popcount,
)
from tensorcore.simulator.execution.lanewise import invert
from tensorcore.simulator.execution.native import Handler, Register, inline_function
from tensorcore.simulator.execution.state import Barrier, Warp, record_fault

ALL_LIVE_THREADS = -1  # as a thread count: all threads that have not exited


@Handler
def converge_at_barrier(warp: Warp, mask: int, members: Register) -> int:
    """Block each lane until all its live `members` have reached a barrier, on any control-flow path."""
    remaining_mask = mask & ~warp.released_mask
    warp.waiting_mask |= remaining_mask
    while remaining_mask:
        member_mask = members[find_first_set(remaining_mask)]
        peer_mask = match_lanes(members, member_mask) & remaining_mask
        group_mask = (member_mask & warp.live_mask) | peer_mask
        if (group_mask & ~warp.waiting_mask) == 0:
            warp.waiting_mask &= ~group_mask
            warp.released_mask |= group_mask
            warp.can_arrive = 1
            races.synchronize_warp(warp)
        remaining_mask &= ~peer_mask
    blocked_mask = mask & ~warp.released_mask
    warp.released_mask &= ~mask
    return blocked_mask


@inline_function
def _get_barrier(warp: Warp, index: int) -> Barrier:
    return warp.cluster.barrier if index == state.CLUSTER_BARRIER else get_element(warp.block.barriers, index)


@inline_function
def _complete_if_full(warp: Warp, index: int, thread_count: int) -> None:
    barrier = _get_barrier(warp, index)
    live_warp_count = warp.cluster.live_warp_count if index == state.CLUSTER_BARRIER else warp.block.live_warp_count
    expected_warp_count = live_warp_count if thread_count == state.LOW_32_MASK else thread_count // 32
    if barrier.arrived_warp_count and barrier.arrived_warp_count >= expected_warp_count:
        barrier.arrived_warp_count = 0
        barrier.generation += 1
        barrier.vote_result = barrier.vote_count
        barrier.vote_count = 0
        copy_bytes(
            get_address(barrier.published_clock), get_address(barrier.arrival_clock), 8 * warp.cluster.clock_length
        )


@inline_function
def _get_barrier_index(mask: int, indices: Register, base_index: int) -> int:
    return base_index + (indices[find_first_set(mask)] & state.LOW_32_MASK)


@Handler
def arrive_at_barrier(
    warp: Warp, mask: int, indices: Register, base_index: int, thread_counts: Register, orders_memory: int
) -> int:
    index = _get_barrier_index(mask, indices, base_index)
    thread_count = thread_counts[find_first_set(mask)] & state.LOW_32_MASK
    if (
        index - base_index >= state.NAMED_BARRIER_COUNT
        or thread_count == 0
        or (thread_count % 32 and thread_count != state.LOW_32_MASK)
    ):
        return record_fault(warp, mask, state.INVALID_BARRIER, index, thread_count, 0)
    if warp.can_arrive:
        barrier = _get_barrier(warp, index)
        warp.can_arrive = 0
        warp.generations[index] = barrier.generation
        barrier.arrived_warp_count += 1
        if orders_memory:
            races.release_clock(warp, barrier.arrival_clock)
        elif index == state.CLUSTER_BARRIER:  # a relaxed arrival publishes only what a fence has released
            races.join_clocks(barrier.arrival_clock, warp.cluster.fence_clock, warp.cluster.clock_length)
        _complete_if_full(warp, index, thread_count)
    return 0


@Handler
def wait_at_barrier(
    warp: Warp, mask: int, indices: Register, base_index: int, thread_counts: Register, result: Register
) -> int:
    index = _get_barrier_index(mask, indices, base_index)
    barrier = _get_barrier(warp, index)
    if barrier.generation == warp.generations[index]:
        # A warp may have exited since the last arrival.
        _complete_if_full(warp, index, thread_counts[find_first_set(mask)] & state.LOW_32_MASK)
        if barrier.generation == warp.generations[index]:
            return mask
    races.acquire_clock(warp, barrier.published_clock)
    fill_lanes(result, barrier.vote_result, mask)
    return 0


@Handler
def cast_votes(warp: Warp, mask: int, indices: Register, predicates: Register) -> int:
    index = _get_barrier_index(mask, indices, 0) % state.NAMED_BARRIER_COUNT
    get_element(warp.block.barriers, index).vote_count += popcount(ballot(predicates) & mask)
    return 0


@Handler
def exit_lanes(warp: Warp, mask: int) -> int:
    """Execute `exit`. Barriers stop counting a warp when its last lane exits."""
    cluster = warp.cluster
    warp.live_mask &= ~mask
    if warp.live_mask == 0:
        races.release_clock(warp, warp.block.barriers.arrival_clock)
        races.release_clock(warp, cluster.barrier.arrival_clock)
        warp.block.live_warp_count -= 1
        cluster.live_warp_count -= 1
        cluster.barrier.arrived_warp_count -= warp.generations[state.CLUSTER_BARRIER] == cluster.barrier.generation
        cluster.write_count += 1
    return state.REDIRECTED


@Handler
def read_grid_generation(warp: Warp, mask: int, out: Register) -> int:
    fill_lanes(out, warp.cluster.launch.grid_generation, mask)
    return 0


@Handler
def wait_for_grid(warp: Warp, mask: int, generations: Register) -> int:
    if generations[find_first_set(mask)] != warp.cluster.launch.grid_generation:
        return 0
    warp.cluster.at_grid_barrier = 1
    return mask


def emit_arrive(
    asm: Assembler,
    index: RegisterSlot | int,
    base_index: int,
    thread_count: RegisterSlot | int,
    orders_memory: bool = True,
) -> None:
    """Emit an arrival at barrier `base_index + index`."""
    asm.emit(converge_at_barrier, state.ALL_LANES)
    asm.emit(arrive_at_barrier, index, base_index, thread_count, int(orders_memory))


def emit_warpgroup_barrier(asm: Assembler) -> None:
    """Emit a barrier for the four warps of a warpgroup, which does not order memory."""
    emit_arrive(asm, asm.get_special_register("warpgroup"), state.NAMED_BARRIER_COUNT, 128, orders_memory=False)
    asm.emit(
        wait_at_barrier, asm.get_special_register("warpgroup"), state.NAMED_BARRIER_COUNT, 128, asm.allocate_temporary()
    )


def emit_grid_barrier(asm: Assembler) -> None:
    asm.features.add("grid barrier")
    generation = asm.allocate_temporary()
    emit_arrive(asm, 0, state.CLUSTER_BARRIER, ALL_LIVE_THREADS)
    asm.emit(wait_at_barrier, 0, state.CLUSTER_BARRIER, ALL_LIVE_THREADS, generation)
    asm.emit(read_grid_generation, generation)
    asm.emit(wait_for_grid, generation)


@register_decoder("bar.warp.sync")
def _decode_warp_barrier(asm: Assembler, instruction: Instruction) -> None:
    asm.emit(converge_at_barrier, *asm.get_sources(instruction.operands))


@register_decoder("bar", "barrier")
def _decode_block_barrier(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("cta", "aligned")
    mode = instruction.require(("sync", "arrive", "red"))
    operands = instruction.operands
    index, *count_operands = asm.get_sources(operands[1:-1] if mode == "red" else operands)
    (thread_count,) = count_operands or [asm.get_constant(ALL_LIVE_THREADS)]
    result = asm.allocate_temporary()
    if mode == "red":
        instruction.require(("u32", "pred"))
        reduction = instruction.require(("popc", "and", "or"))
        votes = asm.get_source(operands[-1])
        asm.emit(cast_votes, index, asm.compute(invert, votes) if reduction == "and" else votes)
        result = asm.get_destination(operands[0])
    emit_arrive(asm, index, 0, thread_count)
    if mode != "arrive":
        asm.emit(wait_at_barrier, index, 0, thread_count, result)
    if mode == "red" and reduction != "popc":
        asm.compute(compare_integers, result, 0, -1, 0, EQUAL if reduction == "and" else GREATER, out=result)


@register_decoder("barrier.cluster", min_sm=90)
def _decode_cluster_barrier(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("aligned", "release", "acquire")
    if instruction.require(("arrive", "wait")) == "arrive":
        emit_arrive(asm, 0, state.CLUSTER_BARRIER, ALL_LIVE_THREADS, orders_memory=not instruction.take_flag("relaxed"))
    else:
        asm.emit(wait_at_barrier, 0, state.CLUSTER_BARRIER, ALL_LIVE_THREADS, asm.allocate_temporary())
