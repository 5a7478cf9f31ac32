"""The check for a missing `wgmma.fence`.

Each register that can reach a wgmma's accumulator or A operand has a record of its last access, in a second register.
The access is fenced if the warp has since executed a `wgmma.fence`, which changes its count of them.

The compiler sinks arithmetic below a fence, even though the source has them in the right order. Any access but a load
therefore counts as if it came directly after the last `wgmma.wait_group`.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from tensorcore.simulator.execution import state
from tensorcore.simulator.execution.assembler import Assembler, RegisterSlot
from tensorcore.simulator.execution.dataflow import is_copy
from tensorcore.simulator.execution.intrinsics import as_int64_pointer
from tensorcore.simulator.execution.native import Handler, Int64Pointer, Register
from tensorcore.simulator.execution.state import Warp, record_fault
from tensorcore.simulator.execution.syntax import Statement

# The fields of a record. SHAPE is that of the wgmma that made the access, or WRITTEN or RESULT_ACCESSED.
FENCE_COUNT, PC, SHAPE, RECORD_LENGTH = range(4)
WRITTEN = 0
RESULT_ACCESSED = 1
NO_PREVIOUS_ACCESS = -1
_MOVABLE_LOAD_MODIFIERS = {"nc", "const", "param", "local"}


@Handler
def count_fence(warp: Warp, mask: int) -> int:
    warp.wgmma_fence_count += 1
    return 0


@Handler
def record_wait(warp: Warp, mask: int) -> int:
    warp.waited_wgmma_fence_count = warp.wgmma_fence_count
    return 0


@Handler
def record_write(warp: Warp, mask: int, record: Register, is_load: int) -> int:
    record[FENCE_COUNT] = warp.wgmma_fence_count if is_load else warp.waited_wgmma_fence_count
    record[PC] = warp.pc
    record[SHAPE] = WRITTEN
    return 0


@Handler
def record_result_access(warp: Warp, mask: int, record: Register) -> int:
    """Record a read or a constant's assignment, if the register holds a wgmma's result.

    Others do not count: the compiler materializes constants anywhere, and uses any register as an undefined value.
    """
    if WRITTEN < record[SHAPE] <= state.LOW_32_MASK:  # an uninitialized record is above this range
        record[FENCE_COUNT] = warp.waited_wgmma_fence_count
        record[PC] = warp.pc
        record[SHAPE] = RESULT_ACCESSED
    return 0


@Handler
def copy_record(warp: Warp, mask: int, destination: Register, source: Register) -> int:
    for field in range(RECORD_LENGTH):
        destination[field] = source[field]
    return 0


@Handler
def check_registers(
    warp: Warp, mask: int, records: Int64Pointer, accumulator_count: int, record_count: int, shape: int
) -> int:
    """Check a wgmma's registers. `records` has the offsets of the accumulator's records, then those of A."""
    fence_count = warp.wgmma_fence_count
    if fence_count == warp.initial_wgmma_fence_count:
        return record_fault(warp, mask, state.MISSING_WGMMA_FENCE, NO_PREVIOUS_ACCESS, 0, 0)
    for index in range(record_count):
        record = as_int64_pointer(warp.registers + records[index])
        is_accumulator = index < accumulator_count
        if record[FENCE_COUNT] == fence_count and not (is_accumulator and record[SHAPE] == shape):
            return record_fault(warp, mask, state.MISSING_WGMMA_FENCE, record[PC], is_accumulator, 0)
        if is_accumulator:
            record[FENCE_COUNT] = fence_count
            record[PC] = warp.pc
            record[SHAPE] = shape
    return 0


def _get_record_slot(asm: Assembler, register_key: Hashable) -> RegisterSlot:
    return asm.get_slot(("last access", register_key))


def emit_register_check(
    asm: Assembler, accumulator_keys: list[Hashable], a_keys: list[Hashable], shape: tuple[int, int, int]
) -> None:
    records = np.array([_get_record_slot(asm, key).offset for key in (*accumulator_keys, *a_keys)], np.int64)
    _, n, k = shape
    asm.emit(check_registers, records, len(accumulator_keys), len(records), (n << 16) | k, instrumentation="races")


def emit_access_records(asm: Assembler, statement: Statement) -> None:
    """Emit the records of the register accesses of a statement other than a wgmma."""
    dataflow = asm.dataflow
    modifiers = statement.opcode.split(".")
    destinations = [key for key in dataflow.list_keys(statement.operands[:1]) if key in dataflow.wgmma_inputs]
    sources = dataflow.list_keys(statement.operands[1:])
    if is_copy(statement):
        for key in destinations:
            asm.emit(copy_record, _get_record_slot(asm, key), _get_record_slot(asm, *sources), instrumentation="races")
        return
    for key in sources:
        if key in dataflow.accumulators:
            asm.emit(record_result_access, _get_record_slot(asm, key), instrumentation="races")
    is_load = modifiers[0] in ("ld", "ldmatrix") and _MOVABLE_LOAD_MODIFIERS.isdisjoint(modifiers)
    for key in destinations:
        if modifiers[0] == "mov" and not sources:
            asm.emit(record_result_access, _get_record_slot(asm, key), instrumentation="races")
        else:
            asm.emit(record_write, _get_record_slot(asm, key), int(is_load), instrumentation="races")
