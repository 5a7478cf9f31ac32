"""Translates PTX addresses to host pointers, with bounds and alignment checks.

A memory instruction starts with `emit_translation`, which puts each lane's host pointer in a register.
"""

from __future__ import annotations

from tensorcore.simulator.execution import lanewise, state
from tensorcore.simulator.execution.assembler import Assembler, Instruction, RegisterSlot
from tensorcore.simulator.execution.intrinsics import (
    allocate_lanes,
    bit_length,
    copy_lanes,
    get_element,
    reduce_max,
    reduce_min,
    reduce_or,
)
from tensorcore.simulator.execution.native import Handler, Int64Pointer, Register, inline_function
from tensorcore.simulator.execution.state import Warp, record_fault
from tensorcore.simulator.execution.syntax import Address, Operand

GENERIC, CTA_SHARED, CLUSTER_SHARED, LOCAL, GLOBAL = range(5)
SPACES = {"shared": CTA_SHARED, "shared::cta": CTA_SHARED, "shared::cluster": CLUSTER_SHARED, "local": LOCAL}
SPACES |= dict.fromkeys(("global", "const", "param", "param::entry", "param::func"), GLOBAL)
SECTOR_SHIFT = 5


@inline_function
def make_generic_address(warp: Warp, address: int, space: int) -> int:
    if space == CTA_SHARED:
        return state.SHARED_WINDOW | (warp.block.rank << state.RANK_SHIFT) | (address & state.SHARED_OFFSET_MASK)
    if space == CLUSTER_SHARED:
        return state.SHARED_WINDOW | (address & state.LOW_32_MASK)
    return state.LOCAL_WINDOW | (address & state.LOW_32_MASK) if space == LOCAL else address


@inline_function
def find_range(ranges: Int64Pointer, count: int, start: int) -> int:
    low = 0
    high = count
    while high - low > 1:
        middle = (low + high) >> 1
        is_below = ranges[2 * middle] <= start
        low = middle if is_below else low
        high = high if is_below else middle
    return low


@inline_function
def get_sector(warp: Warp, pointer: int) -> int:
    """Return the sector index of `pointer`, counting from the start of its array, which NumPy aligns to 16 bytes."""
    ranges = warp.cluster.launch.global_ranges
    count = warp.cluster.launch.global_range_count
    return (pointer - (ranges[2 * find_range(ranges, count, pointer)] & 16)) >> SECTOR_SHIFT


@inline_function
def count_sectors(warp: Warp, pointer: int, size_bytes: int) -> int:
    return get_sector(warp, pointer + size_bytes - 1) - get_sector(warp, pointer) + 1


@inline_function
def _is_in_ranges(ranges: Int64Pointer, count: int, start: int, size_bytes: int) -> bool:
    low = find_range(ranges, count, start)
    return count > 0 and ranges[2 * low] <= start and 0 <= size_bytes <= ranges[2 * low + 1] - start


@inline_function
def translate_address(warp: Warp, address: int, size_bytes: int) -> int:
    """Return the host pointer for a generic address, or 0 if out of bounds. A local address maps to lane 0."""
    cluster = warp.cluster
    launch = warp.cluster.launch
    if state.SHARED_WINDOW <= address <= state.SHARED_WINDOW + state.LOW_32_MASK:
        rank = (address & state.LOW_32_MASK) >> state.RANK_SHIFT
        offset = address & state.SHARED_OFFSET_MASK
        is_valid = rank < cluster.block_count and get_element(cluster.blocks, rank).live_warp_count > 0
        is_valid = is_valid and _is_in_ranges(launch.shared_ranges, launch.shared_range_count, offset, size_bytes)
        return cluster.shared + rank * cluster.shared_stride_bytes + offset if is_valid else 0
    if state.LOCAL_WINDOW <= address <= state.LOCAL_WINDOW + cluster.local_stride_bytes - size_bytes:
        return warp.local + address - state.LOCAL_WINDOW
    return address if _is_in_ranges(launch.global_ranges, launch.global_range_count, address, size_bytes) else 0


@inline_function
def translate_checked(warp: Warp, lane: int, address: int, size_bytes: int, alignment: int, access: int) -> int:
    """Return the host pointer, or record an out-of-bounds or misaligned access and return FAULT."""
    pointer = translate_address(warp, address, size_bytes)
    if pointer == 0:
        return record_fault(warp, 1 << lane, state.OUT_OF_BOUNDS, address, size_bytes, access)
    if address & (alignment - 1):
        return record_fault(warp, 1 << lane, state.MISALIGNED, address, alignment, access)
    return pointer


@inline_function
def get_shared_bytes(warp: Warp) -> int:
    return warp.cluster.block_count * warp.cluster.shared_stride_bytes


@inline_function
def is_shared(warp: Warp, pointer: int) -> bool:
    return 0 <= pointer - warp.cluster.shared < get_shared_bytes(warp)


@Handler
def translate_lanes(
    warp: Warp,
    mask: int,
    out: Register,
    base: Register,
    offset: int,
    space: int,
    size_bytes: int,
    alignment: int,
    access: int,
) -> int:
    addresses = allocate_lanes()
    lane_count = bit_length(mask)
    window = make_generic_address(warp, 0, space)
    offset_mask = make_generic_address(warp, -1, space) ^ window
    for lane in range(lane_count):
        addresses[lane] = ((base[lane] + offset) & offset_mask) | window
    # Fast path: all lanes access one array.
    low = reduce_min(addresses, mask)
    pointer = translate_address(warp, low, reduce_max(addresses, mask) - low + size_bytes)
    if pointer and (reduce_or(addresses, mask) & (alignment - 1)) == 0 and low < state.LOCAL_WINDOW:
        for lane in range(lane_count):
            addresses[lane] += pointer - low
    else:
        for lane in range(lane_count):
            if (mask >> lane) & 1:
                pointer = translate_checked(warp, lane, addresses[lane], size_bytes, alignment, access)
                if pointer == state.FAULT:
                    return state.FAULT
                is_local = addresses[lane] >= state.LOCAL_WINDOW
                addresses[lane] = pointer + (lane * warp.cluster.local_stride_bytes if is_local else 0)
    copy_lanes(out, addresses, mask)
    return 0


def take_space(instruction: Instruction) -> int:
    return SPACES.get(instruction.take(SPACES), GENERIC)


def resolve_address(asm: Assembler, operand: Operand) -> tuple[RegisterSlot, int]:
    """Resolve an operand in brackets to a base register and a constant offset."""
    if not isinstance(operand, Address):
        raise ValueError("expected an address in brackets")
    return asm.resolve_address(operand.base, operand.offset)


def emit_address(asm: Assembler, operand: Operand) -> RegisterSlot:
    base, offset = resolve_address(asm, operand)
    return asm.compute(lanewise.add, base, offset) if offset else base


def emit_translation(
    asm: Assembler,
    address: tuple[RegisterSlot, int],
    space: int,
    size_bytes: int,
    access: int,
    alignment: int = 0,
    lane_count: int = 32,
) -> RegisterSlot:
    """Emit the bounds and alignment checks for the first `lane_count` lanes. Return their host pointers."""
    pointers = asm.allocate_temporary()
    asm.emit(
        translate_lanes,
        pointers,
        *address,
        space,
        size_bytes,
        alignment or size_bytes,
        access,
        lane_mask=(1 << lane_count) - 1,
    )
    return pointers
