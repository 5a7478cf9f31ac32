"""Branches, calls, returns and traps."""

from __future__ import annotations

from tensorcore.simulator.execution import lanewise, printing, state
from tensorcore.simulator.execution.assembler import (
    Assembler,
    BranchTarget,
    Frame,
    Instruction,
    RegisterSlot,
    UnsupportedFormError,
    register_decoder,
)
from tensorcore.simulator.execution.instructions.barriers import emit_grid_barrier, exit_lanes
from tensorcore.simulator.execution.instructions.integer import EQUAL, compare_integers
from tensorcore.simulator.execution.intrinsics import copy_lanes, find_first_set
from tensorcore.simulator.execution.native import Handler, Register
from tensorcore.simulator.execution.state import Warp, record_fault
from tensorcore.simulator.execution.syntax import Function, Name, Operand, Variable

MAX_CALL_DEPTH = 64


@Handler
def jump_indirect(warp: Warp, mask: int, target_pcs: Register) -> int:
    copy_lanes(warp.pcs, target_pcs, mask)
    return state.REDIRECTED


@Handler
def raise_fault(warp: Warp, mask: int, fault: int, arguments: Register) -> int:
    return record_fault(warp, mask, fault, arguments[find_first_set(mask)], 0, 0)


@register_decoder("bra")
def _decode_branch(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("uni")
    asm.emit(None, asm.get_label(*instruction.operands))


@register_decoder("brx.idx")
def _decode_indexed_branch(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("uni")
    index, table = instruction.operands
    for target_index, name in enumerate(asm.get_label(table).label.targets):
        with asm.guard_with(
            asm.compute(compare_integers, asm.get_source(index), target_index, state.LOW_32_MASK, 0, EQUAL)
        ):
            asm.emit(None, asm.get_label(name))
    asm.emit(raise_fault, state.TRAP, 0)


@register_decoder("ret", "exit")
def _decode_return(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("uni")
    if instruction.name == "exit" or asm.frame.function.is_entry:
        asm.emit(exit_lanes)
    else:
        asm.emit(jump_indirect, asm.get_slot((asm.frame, "return address")))


@register_decoder("trap", "brkpt")
def _decode_trap(asm: Assembler, instruction: Instruction) -> None:
    asm.emit(raise_fault, state.TRAP, 0)


def _get_variable_slots(asm: Assembler, frame: Frame, variable: Variable) -> list[RegisterSlot]:
    """Return the registers that hold a parameter or a result of the function of `frame`."""
    if variable.space == "reg":
        return [asm.get_slot((frame, variable, variable.name))]
    if variable.size_bytes > (1 << 12):
        raise UnsupportedFormError(f"{variable.name} exceeds the limit of 4 KiB for a parameter")
    return [asm.get_slot((variable, word, frame)) for word in range(-(-variable.size_bytes // 8))]


def _get_argument_slots(asm: Assembler, operand: Operand) -> list[RegisterSlot]:
    variable = operand.resolve() if isinstance(operand, Name) else None
    if isinstance(variable, Variable) and variable.space == "param":
        return _get_variable_slots(asm, asm.frame, variable)
    return [asm.get_source(operand)]


def _emit_copies(asm: Assembler, destinations: list[list[RegisterSlot]], sources: list[list[RegisterSlot]]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        for slot, word in zip(destination, source, strict=True):
            asm.compute(lanewise.move, word, out=slot)


def _emit_external_call(asm: Assembler, name: str, arguments: list[list[RegisterSlot]]) -> None:
    if name == "vprintf":
        asm.emit(printing.vprintf_handler, *(word for (word,) in arguments))
    elif name == "__assertfail":
        asm.emit(raise_fault, state.ASSERTION, arguments[0][0])
    elif name == "cudaCGSynchronize":
        emit_grid_barrier(asm)
    elif name != "cudaCGGetIntrinsicHandle":
        raise UnsupportedFormError(f"it calls {name}, which is not in this PTX")


@register_decoder("call")
def _decode_call(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("uni")
    operands = instruction.operands
    outputs, name, *input_lists = operands if isinstance(operands[0], list) else [[], *operands]
    function = name.resolve() if isinstance(name, Name) else None
    if not isinstance(function, Function) or function.is_entry:
        raise UnsupportedFormError("only a device function can be called, and only by its name")
    (inputs,) = input_lists or [[]]
    arguments, results = ([_get_argument_slots(asm, operand) for operand in group] for group in (inputs, outputs))
    depth = asm.frame.depth + 1
    if function.body is None:
        _emit_external_call(asm, function.name, arguments)
        _emit_copies(asm, results, [[asm.get_constant(0)]] * len(results))
    elif depth > MAX_CALL_DEPTH:
        asm.emit(raise_fault, state.CALL_DEPTH_EXCEEDED, MAX_CALL_DEPTH)
    else:
        callee = next((frame for frame in asm.frames if frame.function is function and frame.depth == depth), None)
        if callee is None:
            asm.frames.append(callee := Frame(function=function, depth=depth))
        _emit_copies(asm, [_get_variable_slots(asm, callee, variable) for variable in function.parameters], arguments)
        asm.compute(lanewise.move, len(asm.ops) + 2, out=asm.get_slot((callee, "return address")))
        asm.emit(None, BranchTarget(frame=callee, label=callee.start))
        _emit_copies(
            asm, results, [_get_variable_slots(asm, callee, variable) for variable in function.results[: len(results)]]
        )
