"""mbarriers. The 8 bytes in shared memory hold a tag and the index of the `Mbarrier` struct with the state."""

from __future__ import annotations

from tensorcore.simulator.execution import races, state
from tensorcore.simulator.execution.addresses import CLUSTER_SHARED, emit_translation, resolve_address, take_space
from tensorcore.simulator.execution.assembler import Assembler, Instruction, RegisterSlot, register_decoder
from tensorcore.simulator.execution.instructions.memory import (
    charge_polling,
    make_store_handler,
    take_order,
    take_vector,
)
from tensorcore.simulator.execution.intrinsics import (
    as_int64_pointer,
    copy_bytes,
    fill_bytes,
    fill_lanes,
    find_first_set,
    get_address,
    get_element,
    match_lanes,
)
from tensorcore.simulator.execution.native import Handler, Register, inline_function
from tensorcore.simulator.execution.state import Mbarrier, Warp, record_fault
from tensorcore.simulator.execution.syntax import TYPE_BITS, Operand

TAG = 0x4D424152 << 32
MAX_COUNT = 2**20 - 1


@inline_function
def find_mbarrier(warp: Warp, pointer: int) -> int:
    """Return the index of the mbarrier at host address `pointer`, or -1 if none was initialized there."""
    index = as_int64_pointer(pointer)[0] ^ TAG
    exists = 0 <= index < warp.cluster.mbarrier_count
    return index if exists and get_element(warp.cluster.mbarriers, index).pointer == pointer else -1


@inline_function
def update_counts(warp: Warp, barrier: Mbarrier, arrival_count: int, expected_bytes: int) -> None:
    """Apply arrivals and a change of the transaction count. Complete the phase if neither is pending."""
    barrier.pending_count -= arrival_count
    barrier.pending_bytes += expected_bytes
    warp.cluster.write_count += 1
    if barrier.pending_count == 0 and barrier.pending_bytes == 0:
        if warp.cluster.clock_length:
            barrier.arrival_clock[barrier.agent] = barrier.time
            copy_bytes(
                get_address(barrier.published_clock), get_address(barrier.arrival_clock), 8 * warp.cluster.clock_length
            )
        barrier.pending_count = barrier.expected_count
        barrier.phase += 1
        barrier.time += 1


@Handler
def initialize_mbarrier(warp: Warp, mask: int, pointers: Register, counts: Register) -> int:
    cluster = warp.cluster
    while mask:
        lane = find_first_set(mask)
        pointer = pointers[lane]
        count = counts[lane] & state.LOW_32_MASK
        index = 0
        if not 0 < count <= MAX_COUNT:
            return record_fault(warp, mask, state.INVALID_ARRIVAL_COUNT, count, MAX_COUNT, 0)
        while index < cluster.mbarrier_count and get_element(cluster.mbarriers, index).pointer != pointer:
            index += 1
        if index == state.MAX_BLOCK_MBARRIERS * cluster.block_count:
            return record_fault(warp, mask, state.TOO_MANY_MBARRIERS, state.MAX_BLOCK_MBARRIERS, 0, 0)
        barrier = get_element(cluster.mbarriers, index)
        if index == cluster.mbarrier_count:
            barrier.pointer = pointer
            barrier.agent = races.get_acquire_index(warp) + 1 + index
            barrier.time = 0
            cluster.mbarrier_count += 1
            cluster.clock_length += cluster.clock_length > 0
            fill_bytes(get_address(barrier.arrival_clock), 0, 8 * cluster.clock_capacity)
            fill_bytes(get_address(barrier.published_clock), 0, 8 * cluster.clock_capacity)
        barrier.expected_count = count
        barrier.pending_count = count
        barrier.pending_bytes = 0
        barrier.phase = 0
        barrier.time += 1
        as_int64_pointer(pointer)[0] = TAG | index
        mask &= mask - 1
    return 0


@Handler
def arrive_at_mbarrier(
    warp: Warp,
    mask: int,
    phases: Register,
    pointers: Register,
    counts: Register,
    sizes: Register,
    size_sign: int,
    is_drop: int,
    agent_type: int,
) -> int:
    """Arrive for the warp's threads or `cp.async` copies. `size_sign` is 1 to expect bytes, -1 to complete them."""
    released_index = -1
    while mask:
        lane = find_first_set(mask)
        index = find_mbarrier(warp, pointers[lane])
        count = counts[lane] & state.LOW_32_MASK
        if index < 0:
            return record_fault(warp, mask, state.INVALID_MBARRIER, pointers[lane], 0, 0)
        barrier = get_element(warp.cluster.mbarriers, index)
        if count > barrier.pending_count:
            return record_fault(warp, mask, state.INVALID_ARRIVAL_COUNT, count, barrier.pending_count, 0)
        if index != released_index and warp.cluster.clock_length:
            races.release_clock(warp, barrier.arrival_clock)
            if agent_type == state.CP_ASYNC_AGENT:
                barrier.arrival_clock[races.get_agent(warp, state.CP_ASYNC_AGENT)] = warp.times[state.CP_ASYNC_AGENT]
        released_index = index
        phases[lane] = barrier.phase
        barrier.expected_count -= count * is_drop
        update_counts(warp, barrier, count, size_sign * (sizes[lane] & state.LOW_32_MASK))
        mask &= mask - 1
    warp.times[state.CP_ASYNC_AGENT] += agent_type == state.CP_ASYNC_AGENT
    return 0


@Handler
def test_phase(warp: Warp, mask: int, out: Register, pointers: Register, phases: Register, is_blocking: int) -> int:
    """Test whether the phase of this parity is complete. `try_wait` blocks until it is, or until it times out."""
    blocked_mask = 0
    while mask:
        lane = find_first_set(mask)
        peer_mask = match_lanes(pointers, pointers[lane]) & match_lanes(phases, phases[lane]) & mask
        index = find_mbarrier(warp, pointers[lane])
        if index < 0:
            return record_fault(warp, mask, state.INVALID_MBARRIER, pointers[lane], 0, 0)
        barrier = get_element(warp.cluster.mbarriers, index)
        is_complete = (barrier.phase ^ phases[lane]) & 1
        if is_complete:
            races.acquire_clock(warp, barrier.published_clock)
        if is_complete or warp.cluster.try_wait_timed_out or not is_blocking:
            fill_lanes(out, is_complete, peer_mask)
        else:
            blocked_mask |= peer_mask
        mask &= ~peer_mask
    return blocked_mask


@Handler
def complete_stores(warp: Warp, mask: int, pointers: Register, size_bytes: int, mbarrier_pointers: Register) -> int:
    """Complete each lane's store on an mbarrier. The store is visible only after a wait on that mbarrier."""
    while mask:
        lane = find_first_set(mask)
        index = find_mbarrier(warp, mbarrier_pointers[lane])
        if index < 0:
            return record_fault(warp, mask, state.INVALID_MBARRIER, mbarrier_pointers[lane], 0, 0)
        barrier = get_element(warp.cluster.mbarriers, index)
        stamp = races.make_stamp(warp, barrier.agent, barrier.time) | lane
        if warp.cluster.clock_length and races.record_access(warp, pointers[lane], size_bytes, stamp, state.WRITE):
            return state.FAULT
        update_counts(warp, barrier, 0, -size_bytes)
        mask &= mask - 1
    return 0


@Handler
def invalidate_mbarrier(warp: Warp, mask: int, pointers: Register) -> int:
    while mask:
        as_int64_pointer(pointers[find_first_set(mask)])[0] = -1
        mask &= mask - 1
    return 0


def _emit_mbarrier_pointer(asm: Assembler, instruction: Instruction, address: Operand) -> RegisterSlot:
    asm.features.add("mbarriers")
    take_order(instruction)
    instruction.require(("b64",))
    return emit_translation(asm, resolve_address(asm, address), take_space(instruction), 8, state.WRITE)


@register_decoder("mbarrier.init", "mbarrier.inval", min_sm=80)
def _decode_init(asm: Assembler, instruction: Instruction) -> None:
    address, *count = instruction.operands
    handler = initialize_mbarrier if instruction.name == "mbarrier.init" else invalidate_mbarrier
    asm.emit(handler, _emit_mbarrier_pointer(asm, instruction, address), *asm.get_sources(count))


@register_decoder("mbarrier.arrive", "mbarrier.arrive_drop", min_sm=80)
def _decode_arrive(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("noComplete")
    out, address, *optional_operands = instruction.operands
    (amount,) = asm.get_sources(optional_operands or [1])
    count, size_bytes = (1, amount) if instruction.take_flag("expect_tx") else (amount, 0)
    is_drop = int(instruction.name.endswith("drop"))
    asm.emit(
        arrive_at_mbarrier,
        asm.get_destination(out),
        _emit_mbarrier_pointer(asm, instruction, address),
        count,
        size_bytes,
        1,
        is_drop,
        state.THREAD_AGENT,
    )


@register_decoder("mbarrier.expect_tx", "mbarrier.complete_tx", min_sm=90)
def _decode_transaction_count(asm: Assembler, instruction: Instruction) -> None:
    address, size_bytes = instruction.operands
    sign = 1 if "expect" in instruction.name else -1
    asm.emit(
        arrive_at_mbarrier,
        asm.allocate_temporary(),
        _emit_mbarrier_pointer(asm, instruction, address),
        0,
        asm.get_source(size_bytes),
        sign,
        0,
        state.THREAD_AGENT,
    )


@register_decoder("cp.async.mbarrier.arrive", min_sm=80)
def _decode_cp_async_arrive(asm: Assembler, instruction: Instruction) -> None:
    count = int(instruction.take_flag("noinc"))
    asm.emit(
        arrive_at_mbarrier,
        asm.allocate_temporary(),
        _emit_mbarrier_pointer(asm, instruction, *instruction.operands),
        count,
        0,
        0,
        0,
        state.CP_ASYNC_AGENT,
    )


@register_decoder("st.async", min_sm=90)
def _decode_async_store(asm: Assembler, instruction: Instruction) -> None:
    take_order(instruction)
    instruction.require(("mbarrier::complete_tx::bytes",))
    instruction.ignore("shared::cluster")
    ptx_type = instruction.require(TYPE_BITS)
    address, data, mbarrier_address = instruction.operands
    values = asm.get_sources(take_vector(instruction, data), ptx_type)
    size_bytes = TYPE_BITS[ptx_type] // 8
    asm.granule_bytes = min(asm.granule_bytes, size_bytes * len(values))
    pointers = emit_translation(
        asm, resolve_address(asm, address), CLUSTER_SHARED, size_bytes * len(values), state.WRITE
    )
    for element_index, value in enumerate(values):
        asm.emit(make_store_handler(size_bytes), value, pointers, element_index * size_bytes)
    asm.emit(
        complete_stores,
        pointers,
        size_bytes * len(values),
        emit_translation(asm, resolve_address(asm, mbarrier_address), CLUSTER_SHARED, 8, state.WRITE),
    )


@register_decoder("mbarrier.try_wait", min_sm=90)
@register_decoder("mbarrier.test_wait", min_sm=80)
def _decode_wait(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("parity")  # a state is the phase index, so both forms compare its lowest bit
    out, address, phase, *_ = instruction.operands
    is_blocking = "try" in instruction.name
    asm.emit(
        test_phase,
        asm.get_destination(out),
        _emit_mbarrier_pointer(asm, instruction, address),
        asm.get_source(phase),
        int(is_blocking),
    )
    if not is_blocking:
        asm.emit(charge_polling)
