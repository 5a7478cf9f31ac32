"""TMA: bulk copies, and copies of a box of the tensor that a tensor map describes."""

from __future__ import annotations

import numpy as np

from tensorcore.simulator.execution import addresses, lanewise, races, state, tensor_maps
from tensorcore.simulator.execution.addresses import (
    count_sectors,
    emit_address,
    is_shared,
    make_generic_address,
    translate_checked,
)
from tensorcore.simulator.execution.assembler import (
    Assembler,
    Instruction,
    RegisterSlot,
    UnsupportedFormError,
    register_decoder,
)
from tensorcore.simulator.execution.global_checks import record_global_range
from tensorcore.simulator.execution.instructions import mbarriers
from tensorcore.simulator.execution.instructions.memory import strip_cache_hints
from tensorcore.simulator.execution.intrinsics import (
    allocate_lanes,
    as_int64_pointer,
    copy_bytes,
    fill_bytes,
    fill_lanes,
    find_first_set,
    get_address,
    get_element,
    load_unsigned,
    store_unsigned,
)
from tensorcore.simulator.execution.lanewise import extend_integer
from tensorcore.simulator.execution.native import Handler, Int64Pointer, Register, inline_function
from tensorcore.simulator.execution.state import Warp, record_fault
from tensorcore.simulator.execution.syntax import Operand

CHUNK_BYTES = 16  # the unit of a swizzle
NO_MULTICAST = -1
_SHARED_SPACES = ("shared::cluster", "shared::cta")


@inline_function
def apply_swizzle(address: int, swizzle_bytes: int) -> int:
    """XOR the index of a 16-byte chunk within `swizzle_bytes` with the index of its 128-byte row."""
    return address ^ ((address >> 3) & (swizzle_bytes - 1) & -CHUNK_BYTES) if swizzle_bytes else address


@inline_function
def _move_chunk(
    warp: Warp, chunk: int, remote: int, size_bytes: int, stamp: int, access: int, is_first_copy: int
) -> int:
    """Copy `size_bytes` between a shared-memory chunk and `remote`. A load zero-fills the remainder of the chunk."""
    if warp.cluster.clock_length:
        if races.record_async_proxy_access(warp, chunk, CHUNK_BYTES, stamp, access):
            return state.FAULT
        values = chunk if access == state.READ else 0
        if (
            is_first_copy
            and size_bytes
            and record_global_range(warp, stamp & 31, remote, size_bytes, stamp, 1 - access, values)
        ):
            return state.FAULT
    if access == state.READ:
        copy_bytes(remote, chunk, size_bytes)
    elif size_bytes == CHUNK_BYTES:
        copy_bytes(chunk, remote, CHUNK_BYTES)
    else:
        fill_bytes(chunk, 0, CHUNK_BYTES)
        copy_bytes(chunk, remote, size_bytes)
    return 0


@inline_function
def _round_chunk_to_tf32(chunk: int) -> int:
    """Round each float32 as a TFLOAT32 tensor map does: to nearest, ties to even. Every NaN becomes 0x7FFFE000."""
    infinity = 0xFF << 23
    ulp = 1 << 13
    for address in range(chunk, chunk + CHUNK_BYTES, 4):
        bits = load_unsigned(address, 4)
        rounded = 0x7FFFFFFF if (bits & 0x7FFFFFFF) > infinity else bits + ulp // 2 - 1 + ((bits >> 13) & 1)
        store_unsigned(address, 4, rounded & -ulp)
    return 0


@inline_function
def _copy_box(
    warp: Warp,
    lane: int,
    tensor_map: Int64Pointer,
    coordinates: Int64Pointer,
    shared_pointer: int,
    stamp: int,
    access: int,
    is_first_copy: int,
) -> int:
    """Copy a box row by row. `coordinates` holds its origin, then the offsets of an im2col load.

    In shared memory, a row occupies the full swizzle width even if it is shorter.
    """
    rank = tensor_map[tensor_maps.RANK]
    row_bytes = tensor_map[tensor_maps.ROW_BYTES]
    is_im2col = tensor_map[tensor_maps.MODE] == tensor_maps.IM2COL
    swizzle_bytes = tensor_map[tensor_maps.SWIZZLE]
    position = allocate_lanes()
    copy_bytes(get_address(position), get_address(coordinates), 8 * rank)
    for row in range(tensor_map[tensor_maps.ROW_COUNT]):
        row_address = tensor_map[tensor_maps.ADDRESS]
        is_in_bounds = True
        for axis in range(1, rank):
            index = position[axis] + (coordinates[rank + axis - 1] if is_im2col and axis < rank - 1 else 0)
            is_in_bounds &= 0 <= index < tensor_maps.get_extent(tensor_map, axis)
            row_address += index * tensor_maps.get_stride_bytes(tensor_map, axis)
        box_start = coordinates[0] * tensor_maps.get_stride_bytes(tensor_map, 0)
        tensor_row_bytes = tensor_maps.get_extent(tensor_map, 0) * tensor_maps.get_stride_bytes(tensor_map, 0)
        if access == state.READ:  # the GPU stores whole chunks, even past the end of a row
            tensor_row_bytes += -tensor_row_bytes % CHUNK_BYTES
        low = max(box_start, 0)
        high = min(box_start + row_bytes, tensor_row_bytes if is_in_bounds else 0)
        if low < high:
            if translate_checked(warp, lane, row_address + low, high - low, 1, 1 - access) == state.FAULT:
                return state.FAULT
            warp.cluster.sectors[1 - access] += is_first_copy * count_sectors(warp, row_address + low, high - low)
        for offset in range(box_start, box_start + row_bytes, CHUNK_BYTES):
            chunk = apply_swizzle(
                shared_pointer + row * max(row_bytes, swizzle_bytes) + offset - box_start, swizzle_bytes
            )
            valid_bytes = max(min(high - offset, CHUNK_BYTES), 0) if offset >= 0 else 0
            if _move_chunk(warp, chunk, row_address + offset, valid_bytes, stamp, access, is_first_copy):
                return state.FAULT
            if access == state.WRITE and tensor_maps.is_tf32(tensor_map):
                _round_chunk_to_tf32(chunk)
        for axis in range(1, rank):  # increment the position, with carry into outer axes
            first = coordinates[axis]
            end = coordinates[axis] + tensor_maps.get_box_extent(tensor_map, axis)
            if is_im2col:
                first = tensor_maps.get_lower_corner(tensor_map, axis)
                end = tensor_maps.get_extent(tensor_map, axis) + tensor_maps.get_upper_corner(tensor_map, axis)
            position[axis] += tensor_maps.get_element_stride(tensor_map, axis)
            if position[axis] < end or axis == rank - 1:
                break
            position[axis] = first
    return 0


@inline_function
def _check_box(
    warp: Warp, lane: int, tensor_map: Int64Pointer, coordinates: Int64Pointer, rank: int, mode: int, access: int
) -> int:
    """Record a fault for a tensor map or coordinates that cause an illegal instruction on the GPU."""
    if tensor_map[tensor_maps.MODE] != mode or tensor_map[tensor_maps.RANK] != rank:
        return record_fault(warp, 1 << lane, state.INVALID_TENSOR_MAP, rank, mode == tensor_maps.IM2COL, 0)
    for axis in range(rank):
        is_valid = coordinates[axis] >= 0 or access == state.WRITE
        if axis == 0:
            is_valid &= coordinates[0] * tensor_maps.get_stride_bytes(tensor_map, 0) % CHUNK_BYTES == 0
        elif mode == tensor_maps.IM2COL and axis < rank - 1:
            is_valid &= (
                tensor_maps.get_lower_corner(tensor_map, axis)
                <= coordinates[axis]
                < tensor_maps.get_extent(tensor_map, axis) + tensor_maps.get_upper_corner(tensor_map, axis)
            )
        if not is_valid:
            return record_fault(warp, 1 << lane, state.INVALID_COORDINATE, axis, coordinates[axis], 0)
    return 0


@inline_function
def _copy_contiguous(
    warp: Warp,
    lane: int,
    remote: int,
    size_bytes: int,
    shared_pointer: int,
    stamp: int,
    access: int,
    is_first_copy: int,
) -> int:
    pointer = translate_checked(warp, lane, remote, size_bytes, CHUNK_BYTES, 1 - access)
    if pointer == state.FAULT:
        return state.FAULT
    if not is_shared(warp, pointer):
        warp.cluster.sectors[1 - access] += is_first_copy * count_sectors(warp, pointer, size_bytes)
    for offset in range(0, size_bytes, CHUNK_BYTES):
        if _move_chunk(warp, shared_pointer + offset, pointer + offset, CHUNK_BYTES, stamp, access, is_first_copy):
            return state.FAULT
    return 0


@Handler
def copy_bulk(
    warp: Warp,
    mask: int,
    shared_addresses: Register,
    remote: Register,
    mbarrier: Register,
    multicast: Register,
    operands: Int64Pointer,
    rank: int,
    mode: int,
    access: int,
) -> int:
    """Copy to (WRITE) or from (READ) `shared_addresses`.

    With a `mode`, `remote` is a tensor map and `operands` lists the registers of the coordinates. With mode 0,
    `remote` is the other address and `operands` lists the register of the size.
    """
    cluster = warp.cluster
    coordinates = allocate_lanes()
    cluster.write_count += 1
    while mask:
        lane = find_first_set(mask)
        mask &= mask - 1
        fill_lanes(coordinates, 0, state.ALL_LANES)
        for i in range(operands[0]):
            value = as_int64_pointer(warp.registers + operands[1 + i])[lane]
            coordinates[i] = extend_integer(value, state.LOW_32_MASK, 2**31) if i < rank else value & 0xFFFF
        tensor_map = coordinates
        size_bytes = coordinates[0]
        shared_bytes = coordinates[0]
        if mode:
            pointer = translate_checked(warp, lane, remote[lane], tensor_maps.MAP_BYTES, 64, state.READ)
            tensor_map = as_int64_pointer(pointer)
            if pointer == state.FAULT or _check_box(warp, lane, tensor_map, coordinates, rank, mode, access):
                return state.FAULT
            size_bytes = tensor_map[tensor_maps.ROW_COUNT] * tensor_map[tensor_maps.ROW_BYTES]
            shared_bytes = max(size_bytes, tensor_map[tensor_maps.ROW_COUNT] * tensor_map[tensor_maps.SWIZZLE])
        elif size_bytes % CHUNK_BYTES or size_bytes < 0:
            return record_fault(warp, 1 << lane, state.INVALID_COPY_SIZE, size_bytes, 0, 0)

        block_mask = 1 if multicast[lane] == NO_MULTICAST else multicast[lane] & 0xFFFF
        is_first_copy = 1
        while block_mask:
            shared_address = shared_addresses[lane]
            mbarrier_address = mbarrier[lane]
            block_rank = 0
            if multicast[lane] != NO_MULTICAST:
                # The issuing block goes first: the race check completes the read of global memory on its mbarrier.
                block_rank = find_first_set(block_mask & (1 << warp.block.rank) or block_mask)
                shared_address = lanewise.insert_bits(shared_address, block_rank, state.RANK_SHIFT, 0xFF)
                mbarrier_address = lanewise.insert_bits(mbarrier_address, block_rank, state.RANK_SHIFT, 0xFF)
            shared_pointer = translate_checked(
                warp, lane, shared_address, shared_bytes, 128 if mode else CHUNK_BYTES, access
            )
            mbarrier_address = (
                translate_checked(warp, lane, mbarrier_address, 8, 8, state.WRITE)
                if access == state.WRITE and shared_pointer > 0
                else 0
            )
            if shared_pointer == state.FAULT or mbarrier_address == state.FAULT:
                return state.FAULT
            mbarrier_index = mbarriers.find_mbarrier(warp, mbarrier_address) if mbarrier_address else 0
            if mbarrier_index < 0:
                return record_fault(warp, 1 << lane, state.INVALID_MBARRIER, mbarrier_address, 0, 0)
            barrier = get_element(cluster.mbarriers, mbarrier_index)
            stamp = races.make_current_stamp(warp, state.BULK_STORE_AGENT) | lane
            if mbarrier_address:
                stamp = races.make_stamp(warp, barrier.agent, barrier.time) | lane
            if mode:
                status = _copy_box(warp, lane, tensor_map, coordinates, shared_pointer, stamp, access, is_first_copy)
            else:
                status = _copy_contiguous(
                    warp, lane, remote[lane], size_bytes, shared_pointer, stamp, access, is_first_copy
                )
            if status:
                return state.FAULT
            if mbarrier_address:
                mbarriers.update_counts(warp, barrier, 0, -size_bytes)
            block_mask &= ~(1 << block_rank)
            is_first_copy = 0  # a multicast reads global memory once
    return 0


@Handler
def make_generic_addresses(warp: Warp, mask: int, out: Register, values: Register, space: int) -> int:
    for lane in range(32):
        if (mask >> lane) & 1:
            out[lane] = make_generic_address(warp, values[lane], space)
    return 0


@register_decoder("cp.async.bulk", "cp.async.bulk.tensor", min_sm=90)
def _decode_bulk_copy(asm: Assembler, instruction: Instruction) -> None:
    destination_space, source_space = (instruction.require((*_SHARED_SPACES, "global")) for _ in range(2))
    is_load = destination_space != "global"
    instruction.require(("mbarrier::complete_tx::bytes" if is_load else "bulk_group",))
    destination, source, *optional_operands = strip_cache_hints(instruction)
    shared_operand, remote = (destination, source) if is_load else (source, destination)
    shared_space, remote_space = (destination_space, source_space) if is_load else (source_space, destination_space)

    def emit_generic_address(address: Operand, space: str) -> RegisterSlot:
        out = asm.allocate_temporary()
        asm.emit(make_generic_addresses, out, emit_address(asm, address), addresses.SPACES[space])
        return out

    multicast = NO_MULTICAST
    if instruction.take_flag("multicast::cluster"):
        multicast = asm.compute(lanewise.bitwise_and, asm.get_source(optional_operands.pop()), 0xFFFF)  # type: ignore[assignment]
    if instruction.name.endswith("tensor"):
        rank = int(instruction.require(("1d", "2d", "3d", "4d", "5d"))[0])
        mode = tensor_maps.IM2COL if instruction.take(("tile", "im2col")) == "im2col" else tensor_maps.TILED
        if mode == tensor_maps.IM2COL and not is_load:
            raise UnsupportedFormError("im2col is for loads only")
        offsets = optional_operands.pop() if mode == tensor_maps.IM2COL else []
        operands = [*remote.coordinates, *offsets]
        if len(remote.coordinates) != rank or len(offsets) != (rank - 2) * (mode == tensor_maps.IM2COL):
            raise ValueError("wrong coordinate count")
    else:
        rank = 1
        mode = 0
        operands = [optional_operands.pop(0)]
    if len(optional_operands) != is_load:
        raise ValueError("wrong operand count")
    mbarrier = emit_generic_address(optional_operands[0], shared_space) if is_load else 0
    table = np.array([len(operands), *(slot.offset for slot in asm.get_sources(operands))])
    arguments = (
        emit_generic_address(shared_operand, shared_space),
        emit_generic_address(remote, remote_space),
        mbarrier,
        multicast,
        table,
        rank,
        mode,
    )
    asm.emit(copy_bulk, *arguments, state.WRITE if is_load else state.READ)
