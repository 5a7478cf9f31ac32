"""The optional micro-ops of a memory access: the race check, and the sector and bank-conflict counters."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorcore.simulator.execution import races, state
from tensorcore.simulator.execution.addresses import (
    CLUSTER_SHARED,
    CTA_SHARED,
    GENERIC,
    GLOBAL,
    LOCAL,
    count_sectors,
    get_sector,
    get_shared_bytes,
    is_shared,
)
from tensorcore.simulator.execution.assembler import Assembler, RegisterSlot
from tensorcore.simulator.execution.global_checks import check_global_accesses, check_global_stores
from tensorcore.simulator.execution.intrinsics import (
    allocate_lanes,
    as_int64_pointer,
    copy_lanes,
    fill_lanes,
    find_first_set,
    load_unsigned,
    match_lanes,
    popcount,
    reduce_max,
)
from tensorcore.simulator.execution.native import Handler, Int64Pointer, Register, inline_function
from tensorcore.simulator.execution.state import Warp

BANK_COUNT = 32
SHARED_SPACES = (GENERIC, CTA_SHARED, CLUSTER_SHARED)


@Handler
def check_reads(warp: Warp, mask: int, pointers: Register, size_bytes: int, flags: int) -> int:
    cluster = warp.cluster
    clock = warp.clock
    warp_index = warp.index
    stamp = races.make_current_stamp(warp, state.THREAD_AGENT) | flags
    shadow = cluster.shadow
    shift = cluster.granule_shift
    shared_base = cluster.shared
    shared_bytes = get_shared_bytes(warp)
    local_pointers = allocate_lanes()  # an unaliased copy can stay in vector registers
    copy_lanes(local_pointers, pointers, state.ALL_LANES)
    while mask:
        lane = find_first_set(mask)
        peer_mask = match_lanes(local_pointers, pointers[lane]) & mask
        offset = pointers[lane] - shared_base
        mask &= ~peer_mask
        lane_stamp = stamp | lane | (races.MULTIPLE_LANES if peer_mask & (peer_mask - 1) else 0)
        if 0 <= offset < shared_bytes:
            shadow_index = races.STAMPS_PER_GRANULE * (offset >> shift)
            is_one_granule = size_bytes == (1 << shift)  # the fast path
            is_recorded = is_one_granule and races.record_read(shadow, shadow_index, clock, warp_index, lane_stamp)
            if not is_recorded and races.record_access(warp, pointers[lane], size_bytes, lane_stamp, state.READ):
                # The writer may be one of the readers.
                other_readers = peer_mask & ~(1 << (cluster.fault_argument0 & 31))
                cluster.fault_lane = find_first_set(other_readers or peer_mask)
                return state.FAULT
    return 0


@Handler
def check_writes(
    warp: Warp,
    mask: int,
    pointers: Register,
    size_bytes: int,
    agent_type: int,
    flags: int,
    value_offsets: Int64Pointer,
    value_count: int,
) -> int:
    """Check a write for races. Threads that store equal values, from the registers at `value_offsets`, do not race."""
    stamp = races.make_current_stamp(warp, agent_type) | flags
    while mask:
        lane = find_first_set(mask)
        pointer = pointers[lane]
        mask &= mask - 1
        if is_shared(warp, pointer) and races.record_access(warp, pointer, size_bytes, stamp | lane, state.WRITE):
            previous_stamp = warp.cluster.fault_argument0
            previous_lane = previous_stamp & 31
            is_same_instruction = (previous_stamp & ~races.LANE_MASK) == stamp
            is_thread_write = races.get_stamp_agent(previous_stamp) < warp.cluster.warp_count
            if not (value_count and is_thread_write and warp.cluster.fault_argument2 & 1):
                return state.FAULT
            if is_same_instruction and pointers[previous_lane] != pointer:
                return state.FAULT
            element_bytes = size_bytes // value_count
            for index in range(value_count):
                values = as_int64_pointer(warp.registers + value_offsets[index])
                stored = load_unsigned(pointer + index * element_bytes, element_bytes)
                previous = values[previous_lane] if is_same_instruction else stored
                if (previous ^ values[lane]) << (64 - 8 * element_bytes):
                    return state.FAULT
    return 0


@inline_function
def count_bank_transactions(pointers: Int64Pointer, mask: int, size_bytes: int) -> int:
    """Return the maximum number of distinct words that the lanes of `mask` request from one bank."""
    starts = allocate_lanes()
    bank_requests = allocate_lanes()
    fill_lanes(bank_requests, 0, state.ALL_LANES)
    for lane in range(32):
        starts[lane] = pointers[lane] >> 2
    while mask:
        start = starts[find_first_set(mask)]
        mask &= ~match_lanes(starts, start)
        for word in range(start, start + ((size_bytes + 3) >> 2)):
            bank_requests[word & (BANK_COUNT - 1)] += 1
    return reduce_max(bank_requests, state.ALL_LANES)


@Handler
def count_traffic(warp: Warp, mask: int, pointers: Register, size_bytes: int, access: int) -> int:
    cluster = warp.cluster
    sectors = allocate_lanes()
    shared_mask = 0
    global_mask = 0
    for lane in range(32):
        if (mask >> lane) & 1:
            sectors[lane] = get_sector(warp, pointers[lane])
            if is_shared(warp, pointers[lane]):
                shared_mask |= 1 << lane
            elif not 0 <= pointers[lane] - warp.local < 32 * cluster.local_stride_bytes:
                global_mask |= 1 << lane
    while global_mask:
        lane = find_first_set(global_mask)
        global_mask &= ~match_lanes(sectors, sectors[lane])
        cluster.sectors[access] += count_sectors(warp, pointers[lane], size_bytes)
    # One transaction serves 128 bytes: 32 lanes of 4 bytes, 16 of 8 or 8 of 16. Wider accesses split into 16-byte
    # columns.
    width_bytes = min(size_bytes, 16)
    group_lane_count = 128 // max(width_bytes, 4)
    for first_lane in range(0, 32, group_lane_count):
        group_mask = shared_mask & (((1 << group_lane_count) - 1) << first_lane)
        if popcount(group_mask):
            transaction_count = count_bank_transactions(pointers, group_mask, width_bytes)
            cluster.shared_transactions += transaction_count * (size_bytes // width_bytes)
            cluster.bank_conflicts += (transaction_count - 1) * (size_bytes // width_bytes)
    return 0


def emit_counters(
    asm: Assembler, pointers: RegisterSlot, space: int, size_bytes: int, access: int, lane_count: int = 32
) -> None:
    if space != LOCAL:
        asm.emit(count_traffic, pointers, size_bytes, access, lane_mask=(1 << lane_count) - 1, instrumentation="counts")


def emit_instrumentation(
    asm: Assembler,
    pointers: RegisterSlot,
    space: int,
    size_bytes: int,
    access: int,
    *,
    agent_type: int = state.THREAD_AGENT,
    flags: int = 0,
    values: Sequence[RegisterSlot] = (),
) -> None:
    """Emit the race check and the traffic counters for an access at the host `pointers`. A store gives its `values`."""
    registers = np.array([value.offset for value in values], np.int64)
    if space in SHARED_SPACES:
        asm.granule_bytes = min(asm.granule_bytes, size_bytes)
        if access == state.READ:
            asm.emit(check_reads, pointers, size_bytes, flags, instrumentation="races")
        else:
            arguments = pointers, size_bytes, agent_type, flags, registers, len(values)
            asm.emit(check_writes, *arguments, instrumentation="races")
    if space in (GENERIC, GLOBAL) and values:
        asm.emit(check_global_stores, pointers, size_bytes, flags, registers, len(values), instrumentation="races")
    elif space in (GENERIC, GLOBAL):
        asm.emit(check_global_accesses, pointers, size_bytes, access, agent_type, flags, instrumentation="races")
    emit_counters(asm, pointers, space, size_bytes, access)
