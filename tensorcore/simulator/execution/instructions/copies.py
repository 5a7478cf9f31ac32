"""`cp.async`, and the commit and wait instructions of all asynchronous operations.

A copy executes when it is issued. The race detector reports a use of its result before the wait.
"""

from __future__ import annotations

from tensorcore.simulator.execution import addresses, lanewise, races, state, wgmma_fences
from tensorcore.simulator.execution.addresses import (
    emit_address,
    emit_translation,
    resolve_address,
    translate_checked,
)
from tensorcore.simulator.execution.assembler import Assembler, Instruction, register_decoder
from tensorcore.simulator.execution.global_checks import check_global_accesses
from tensorcore.simulator.execution.instructions.integer import GREATER, compare_integers
from tensorcore.simulator.execution.instructions.memory import strip_cache_hints
from tensorcore.simulator.execution.instrumentation import emit_counters, emit_instrumentation
from tensorcore.simulator.execution.intrinsics import copy_bytes, fill_bytes, find_first_set
from tensorcore.simulator.execution.native import Handler, Register
from tensorcore.simulator.execution.state import Warp, record_fault
from tensorcore.simulator.execution.syntax import Name, NegatedPredicate

_AGENT_TYPES = {"cp.async": state.CP_ASYNC_AGENT, "cp.async.bulk": state.BULK_STORE_AGENT, "wgmma": state.WGMMA_AGENT}


@Handler
def copy_async(
    warp: Warp, mask: int, pointers: Register, sources: Register, size_bytes: int, source_sizes: Register
) -> int:
    while mask:
        lane = find_first_set(mask)
        source_bytes = source_sizes[lane] & state.LOW_32_MASK
        if source_bytes > size_bytes:
            return record_fault(warp, mask, state.INVALID_COPY_SIZE, source_bytes, size_bytes, 0)
        if source_bytes < size_bytes:
            fill_bytes(pointers[lane], 0, size_bytes)
        if source_bytes:
            source = translate_checked(warp, lane, sources[lane], source_bytes, size_bytes, state.READ)
            if source == state.FAULT:
                return state.FAULT
            copy_bytes(pointers[lane], source, source_bytes)
        mask &= mask - 1
    warp.cluster.write_count += 1
    return 0


@Handler
def commit_group(warp: Warp, mask: int, agent_type: int) -> int:
    warp.times[agent_type] += 1
    return 0


@Handler
def wait_group(warp: Warp, mask: int, agent_type: int, max_pending: int) -> int:
    completed_group = warp.times[agent_type] - 1 - max_pending
    if agent_type == state.WGMMA_AGENT:
        warp.completed_wgmma_group = max(warp.completed_wgmma_group, completed_group)
    if warp.cluster.clock_length:
        agent = races.get_agent(warp, agent_type)
        warp.clock[agent] = max(warp.clock[agent], completed_group)
    return 0


@register_decoder("cp.async.ca", "cp.async.cg", min_sm=80)
def _decode_copy(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("shared", "shared::cta", "global")
    destination, source, size_bytes, *optional_operands = strip_cache_hints(instruction)
    if size_bytes not in ((16,) if instruction.name.endswith("cg") else (4, 8, 16)):
        raise ValueError("the copy size must be 16 bytes, or with .ca also 4 or 8")
    (size_operand,) = optional_operands or [size_bytes]
    source_bytes = asm.get_source(size_operand)
    is_predicate = isinstance(size_operand, Name) and size_operand.resolve().item_bytes == 1
    if is_predicate or isinstance(size_operand, NegatedPredicate):  # the ignore-src form
        source_bytes = asm.compute(lanewise.select, 0, size_bytes, source_bytes)
    pointers = emit_translation(asm, resolve_address(asm, destination), addresses.CTA_SHARED, size_bytes, state.WRITE)
    sources = emit_address(asm, source)
    emit_instrumentation(asm, pointers, addresses.CTA_SHARED, size_bytes, state.WRITE, agent_type=state.CP_ASYNC_AGENT)
    asm.emit(copy_async, pointers, sources, size_bytes, source_bytes)
    with asm.guard_with(asm.compute(compare_integers, source_bytes, 0, state.LOW_32_MASK, 0, GREATER)):
        arguments = sources, source_bytes, state.READ, state.CP_ASYNC_AGENT, 0
        asm.emit(check_global_accesses, *arguments, instrumentation="races")
        emit_counters(asm, sources, addresses.GLOBAL, size_bytes, state.READ)


@register_decoder("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all", min_sm=80)
@register_decoder(
    *(f"{family}.{action}_group" for family in ("cp.async.bulk", "wgmma") for action in ("commit", "wait")), min_sm=90
)
def _decode_group(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("read", "sync", "aligned")
    family, action = instruction.name.rsplit(".", 1)
    if action != "wait_group":
        asm.emit(commit_group, _AGENT_TYPES[family])
    if action != "commit_group":
        (max_pending,) = instruction.operands if action == "wait_group" else [0]
        if not isinstance(max_pending, int):
            raise ValueError("the number of groups must be a constant")
        asm.emit(wait_group, _AGENT_TYPES[family], max_pending)
        if family == "wgmma":
            asm.emit(wgmma_fences.record_wait, instrumentation="races")
