"""Instructions in which a warp's lanes exchange values."""

from __future__ import annotations

from functools import cache

from tensorcore.simulator.execution import lanewise, state
from tensorcore.simulator.execution.assembler import Assembler, Instruction, RegisterSlot, register_decoder
from tensorcore.simulator.execution.instructions.integer import EQUAL, GREATER, compare_integers
from tensorcore.simulator.execution.intrinsics import (
    allocate_lanes,
    ballot,
    bit_length,
    copy_lanes,
    fill_lanes,
    find_first_set,
    match_lanes,
    reduce_or,
)
from tensorcore.simulator.execution.native import CompiledFunction, Handler, Register, inline_function
from tensorcore.simulator.execution.state import Warp, record_fault
from tensorcore.simulator.execution.syntax import DestinationPair, Operand

UP, DOWN, BUTTERFLY, INDEX = range(4)
_SHUFFLE_MODES = {"up": UP, "down": DOWN, "bfly": BUTTERFLY, "idx": INDEX}


@Handler
def converge_members(warp: Warp, mask: int, members: Register) -> int:
    """Block each lane until all its live `members` are at this micro-op."""
    missing_mask = warp.live_mask & ~mask
    blocked_mask = 0
    if reduce_or(members, mask) & missing_mask:
        for lane in range(32):
            blocked_mask |= ((members[lane] & missing_mask) != 0) << lane
    return blocked_mask & mask


@Handler
def converge_warp(warp: Warp, mask: int) -> int:
    """Block the lanes until all 32 are at this micro-op."""
    if warp.live_mask != state.ALL_LANES:
        return record_fault(warp, mask, state.PARTIAL_WARP, warp.live_mask, 0, 0)
    return 0 if mask == state.ALL_LANES else mask


@Handler
def shuffle_lanes(
    warp: Warp,
    mask: int,
    out: Register,
    out_predicates: Register,
    values: Register,
    lane_operands: Register,
    bounds: Register,
    mode: int,
) -> int:
    results = allocate_lanes()
    in_range = allocate_lanes()
    for lane in range(bit_length(mask)):
        b = lane_operands[lane] & 31
        segment_mask = (bounds[lane] >> 8) & 31
        boundary_lane = (lane & segment_mask) | (bounds[lane] & 31 & ~segment_mask)
        if mode < BUTTERFLY:
            source_lane = lane - b if mode == UP else lane + b
        else:
            source_lane = lane ^ b if mode == BUTTERFLY else (lane & segment_mask) | (b & ~segment_mask)
        in_range[lane] = source_lane >= boundary_lane if mode == UP else source_lane <= boundary_lane
        results[lane] = values[source_lane if in_range[lane] else lane]
    copy_lanes(out, results, mask)
    copy_lanes(out_predicates, in_range, mask)
    return 0


@Handler
def collect_votes(warp: Warp, mask: int, out: Register, predicates: Register) -> int:
    fill_lanes(out, ballot(predicates) & mask, mask)
    return 0


@Handler
def match_values(warp: Warp, mask: int, out: Register, values: Register) -> int:
    for lane in range(bit_length(mask)):
        if (mask >> lane) & 1:
            out[lane] = match_lanes(values, values[lane]) & mask
    return 0


@cache
def _make_reduction_handler(operation: CompiledFunction) -> Handler:
    source_count = lanewise.get_arity(operation)

    def reduce_lanes(
        warp: Warp, mask: int, out: Register, values: Register, members: Register, bits: int, sign: int
    ) -> int:
        while mask:
            first_lane = find_first_set(mask)
            group_mask = (members[first_lane] & mask) | (1 << first_lane)
            accumulator = values[first_lane]
            for lane in range(first_lane + 1, 32):
                if (group_mask >> lane) & 1:
                    accumulator = operation(*(accumulator, values[lane], bits, sign)[:source_count])
            fill_lanes(out, accumulator, group_mask)
            mask &= ~group_mask
        return 0

    return Handler(reduce_lanes, operation)


@inline_function
def get_first_member(members: int) -> int:
    return find_first_set(members)


def _emit_converge(asm: Assembler, instruction: Instruction) -> RegisterSlot:
    """Emit a wait for the member mask, which is the last operand, and return its register."""
    instruction.require(("sync",))
    members = asm.get_source(instruction.operands[-1])
    asm.emit(converge_members, members)
    return members


def _emit_ballot(
    asm: Assembler, predicates: RegisterSlot | int, members: RegisterSlot, out: RegisterSlot | None = None
) -> RegisterSlot:
    votes = asm.allocate_temporary()
    asm.emit(collect_votes, votes, predicates)
    return asm.compute(lanewise.bitwise_and, votes, members, out=out)


def _get_destinations(asm: Assembler, operand: Operand) -> tuple[RegisterSlot, RegisterSlot]:
    if isinstance(operand, DestinationPair):
        return asm.get_destination(operand.first), asm.get_destination(operand.second)
    return asm.get_destination(operand), asm.allocate_temporary()


@register_decoder("shfl")
def _decode_shuffle(asm: Assembler, instruction: Instruction) -> None:
    _emit_converge(asm, instruction)
    instruction.require(("b32",))
    out, *sources, _ = instruction.operands
    asm.emit(
        shuffle_lanes,
        *_get_destinations(asm, out),
        *asm.get_sources(sources),
        _SHUFFLE_MODES[instruction.require(_SHUFFLE_MODES)],
    )


@register_decoder("activemask")
def _decode_active_mask(asm: Assembler, instruction: Instruction) -> None:
    instruction.require(("b32",))
    asm.emit(collect_votes, asm.get_destination(*instruction.operands), 1)


@register_decoder("vote")
def _decode_vote(asm: Assembler, instruction: Instruction) -> None:
    members = _emit_converge(asm, instruction)
    mode = instruction.require(("ballot", "all", "any", "uni"))
    instruction.require(("pred", "b32"))
    out, predicate, _ = instruction.operands
    true_mask = _emit_ballot(
        asm, asm.get_source(predicate), members, asm.get_destination(out) if mode == "ballot" else None
    )
    if mode == "any":
        asm.compute(compare_integers, true_mask, 0, -1, 0, GREATER, out=asm.get_destination(out))
    elif mode != "ballot":
        all_true = asm.compute(
            compare_integers, true_mask, _emit_ballot(asm, 1, members), -1, 0, EQUAL, out=asm.get_destination(out)
        )
        if mode == "uni":
            asm.compute(
                lanewise.bitwise_or, all_true, asm.compute(compare_integers, true_mask, 0, -1, 0, EQUAL), out=all_true
            )


@register_decoder("match")
def _decode_match(asm: Assembler, instruction: Instruction) -> None:
    members = _emit_converge(asm, instruction)
    out, value, _ = instruction.operands
    values = asm.compute(
        lanewise.extend_integer, asm.get_source(value), *lanewise.get_mask_and_sign(instruction.require(("b32", "b64")))
    )
    lanes, all_same = _get_destinations(asm, out)
    peers = asm.allocate_temporary()
    asm.emit(match_values, peers, values)
    if instruction.require(("any", "all")) == "any":
        asm.compute(lanewise.bitwise_and, peers, members, out=lanes)
    else:
        active_mask = _emit_ballot(asm, 1, members)
        asm.compute(
            compare_integers, asm.compute(lanewise.bitwise_and, peers, members), active_mask, -1, 0, EQUAL, out=all_same
        )
        asm.compute(lanewise.select, active_mask, 0, all_same, out=lanes)


@register_decoder("redux", min_sm=80)
def _decode_reduce(asm: Assembler, instruction: Instruction) -> None:
    members = _emit_converge(asm, instruction)
    out, value, _ = instruction.operands
    operations = lanewise.BITWISE_OPERATIONS | lanewise.MIN_MAX_OPERATIONS | {"add": lanewise.add}
    handler = _make_reduction_handler(operations[instruction.require(operations)])
    ptx_type = instruction.require(("b32", "u32", "s32"))
    asm.emit(handler, asm.get_destination(out), asm.get_source(value), members, *lanewise.get_mask_and_sign(ptx_type))


@register_decoder("elect", min_sm=90)
def _decode_elect(asm: Assembler, instruction: Instruction) -> None:
    members = _emit_converge(asm, instruction)
    out, _ = instruction.operands
    leader, is_leader = _get_destinations(asm, out)
    asm.compute(get_first_member, _emit_ballot(asm, 1, members), out=leader)
    asm.compute(compare_integers, leader, asm.get_special_register("%laneid"), -1, 0, EQUAL, out=is_leader)
