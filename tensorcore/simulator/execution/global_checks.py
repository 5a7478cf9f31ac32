"""The micro-ops that pass a warp's loads, stores and atomics to the race check of global memory."""

from __future__ import annotations

from tensorcore.simulator.execution import races, state
from tensorcore.simulator.execution.intrinsics import (
    allocate_lanes,
    allocate_vectors,
    as_int64_pointer,
    call_function,
    get_address,
    store_unsigned,
)
from tensorcore.simulator.execution.native import Handler, Int64Pointer, Register, inline_function
from tensorcore.simulator.execution.state import Warp


@inline_function
def record_global_accesses(
    warp: Warp, mask: int, pointers: Register, sizes: Register, stamp: int, access: int, values: int, value_stride: int
) -> int:
    """Call `global_races.record_accesses`, which is too large to compile into each caller."""
    address = warp.cluster.launch.global_shadow.record_accesses
    return call_function(address, (warp, mask, pointers, sizes, stamp, access, values, value_stride))


@inline_function
def record_global_range(
    warp: Warp, lane: int, pointer: int, size_bytes: int, stamp: int, access: int, values: int
) -> int:
    """Check one lane's access. A write is about to store the bytes at `values`."""
    pointers = allocate_lanes()
    sizes = allocate_lanes()
    pointers[lane] = pointer
    sizes[lane] = size_bytes
    return record_global_accesses(warp, 1 << lane, pointers, sizes, stamp, access, values, 0)


@Handler
def check_global_accesses(
    warp: Warp, mask: int, pointers: Register, sizes: Register, access: int, agent_type: int, flags: int
) -> int:
    stamp = races.make_current_stamp(warp, agent_type) | flags
    return record_global_accesses(warp, mask, pointers, sizes, stamp, access, 0, 0)


@Handler
def check_global_stores(
    warp: Warp, mask: int, pointers: Register, sizes: Register, flags: int, registers: Int64Pointer, element_count: int
) -> int:
    """Check a store of the `element_count` registers whose offsets are in `registers`."""
    values = warp.registers + registers[0]
    value_stride = 8
    if element_count > 1:
        values = get_address(allocate_vectors())
        value_stride = sizes[0]
        element_bytes = value_stride // element_count
        for index in range(element_count):
            register = as_int64_pointer(warp.registers + registers[index])
            for lane in range(32):
                store_unsigned(values + lane * value_stride + index * element_bytes, element_bytes, register[lane])
    stamp = races.make_current_stamp(warp, state.THREAD_AGENT) | flags
    return record_global_accesses(warp, mask, pointers, sizes, stamp, state.WRITE, values, value_stride)
