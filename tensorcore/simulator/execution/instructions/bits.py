"""Logic, shifts and bit fields."""

from __future__ import annotations

from tensorcore.simulator.execution import lanewise
from tensorcore.simulator.execution.assembler import Assembler, Instruction, register_decoder
from tensorcore.simulator.execution.instructions.integer import EQUAL, compare_integers, take_typed_operands
from tensorcore.simulator.execution.intrinsics import bit_length, popcount, reverse_bits, shift_right_logical
from tensorcore.simulator.execution.lanewise import extend_integer, get_mask_and_sign
from tensorcore.simulator.execution.native import inline_function
from tensorcore.simulator.execution.state import LOW_32_MASK
from tensorcore.simulator.execution.syntax import TYPE_BITS


@inline_function
def shift_left(a: int, shift: int) -> int:
    return a << (shift & 63) if (shift & LOW_32_MASK) < 64 else 0


@inline_function
def shift_right(a: int, shift: int, mask: int, sign: int) -> int:
    if sign:
        return extend_integer(a, mask, sign) >> min(shift & LOW_32_MASK, 63)
    return shift_right_logical(a & mask, shift & 63) if (shift & LOW_32_MASK) < 64 else 0


@inline_function
def limit_shift(shift: int, is_wrapping: int) -> int:
    return shift & 31 if is_wrapping else min(shift & LOW_32_MASK, 32)


@inline_function
def funnel_shift(low: int, high: int, shift: int, is_left: int, is_wrapping: int) -> int:
    shift = limit_shift(shift, is_wrapping)
    return ((high << 32) | (low & LOW_32_MASK)) >> (32 - shift if is_left else shift)


@inline_function
def apply_truth_table(a: int, b: int, c: int, table: int) -> int:
    def select_bits(selector: int, if_set: int, if_clear: int) -> int:
        return (selector & if_set) | (~selector & if_clear)

    def select_by_b_and_c(entries: int) -> int:
        high = select_bits(c, -((entries >> 3) & 1), -((entries >> 2) & 1))
        return select_bits(b, high, select_bits(c, -((entries >> 1) & 1), -(entries & 1)))

    return select_bits(a, select_by_b_and_c(table >> 4), select_by_b_and_c(table))


@inline_function
def permute_bytes(low: int, high: int, selectors: int) -> int:
    source = (high << 32) | (low & LOW_32_MASK)
    result = 0
    for index in range(4):
        selector = selectors >> (4 * index)
        byte = (source >> (8 * (selector & 7))) & 0xFF
        result |= (0xFF * (byte >> 7) if selector & 8 else byte) << (8 * index)
    return result


@inline_function
def extract_field(a: int, start: int, length: int, mask: int, sign: int) -> int:
    length &= 0xFF
    field = shift_left(1, length) - 1
    return extend_integer(
        shift_right(a, start & 0xFF, mask, sign), field, field - shift_right_logical(field, 1) if sign else 0
    )


@inline_function
def insert_field(field: int, a: int, start: int, length: int) -> int:
    mask = shift_left(shift_left(1, length & 0xFF) - 1, start & 0xFF)
    return (a & ~mask) | (shift_left(field, start & 0xFF) & mask)


@inline_function
def make_bit_mask(start: int, length: int, is_wrapping: int) -> int:
    return insert_field(-1, 0, limit_shift(start, is_wrapping), limit_shift(length, is_wrapping))


@inline_function
def extend_low_bits(a: int, length: int, is_wrapping: int, sign: int) -> int:
    return extract_field(a, 0, limit_shift(length, is_wrapping), LOW_32_MASK, sign)


@inline_function
def count_ones(a: int, mask: int) -> int:
    return popcount(a & mask)


@inline_function
def find_top_bit(a: int, mask: int, sign: int, top_index: int, from_top: int, not_found: int) -> int:
    """Return the index of the highest bit that differs from the sign, or `not_found`."""
    index = bit_length((~a if a & sign else a) & mask) - 1
    return not_found if index < 0 else top_index - index if from_top else index


@inline_function
def reverse_low_bits(a: int, bits: int) -> int:
    return shift_right_logical(reverse_bits(a), 64 - bits)


@inline_function
def find_nth_one(a: int, base: int, offset: int) -> int:
    index = base & 31
    remaining = extend_integer(offset, LOW_32_MASK, 2**31)
    if remaining == 0:
        return index if (a >> index) & 1 else -1
    direction = 1 if remaining > 0 else -1
    while 0 <= index < 32:
        remaining -= direction * ((a >> index) & 1)
        if remaining == 0:
            return index
        index += direction
    return -1


_UNTYPED_OPERATIONS = lanewise.BITWISE_OPERATIONS | {
    "not": lanewise.invert,
    "shl": shift_left,
    "lop3": apply_truth_table,
    "prmt": permute_bytes,
}
_UNTYPED_OPERATIONS |= {"bfi": insert_field, "fns": find_nth_one}


@register_decoder(*_UNTYPED_OPERATIONS, is_float=False)
def _decode_untyped(asm: Assembler, instruction: Instruction) -> None:
    _, out, sources = take_typed_operands(asm, instruction)
    asm.compute(_UNTYPED_OPERATIONS[instruction.name], *sources, out=out)


@register_decoder("shr", "bfe", "popc", "brev", "clz", "bfind", "cnot", is_float=False)
def _decode_typed(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, sources = take_typed_operands(asm, instruction)
    mask, sign = get_mask_and_sign(ptx_type)
    bits = TYPE_BITS[ptx_type]
    operation, *constants = {
        "shr": (shift_right, mask, sign),
        "bfe": (extract_field, mask, sign),
        "popc": (count_ones, mask),
        "brev": (reverse_low_bits, bits),
        "clz": (find_top_bit, mask, 0, bits - 1, 1, bits),
        "bfind": (find_top_bit, mask, sign, bits - 1, int(instruction.take_flag("shiftamt")), -1),
        "cnot": (compare_integers, 0, mask, 0, EQUAL),
    }[instruction.name]
    asm.compute(operation, *sources, *constants, out=out)


@register_decoder("shf", is_float=False)
def _decode_funnel_shift(asm: Assembler, instruction: Instruction) -> None:
    _, out, sources = take_typed_operands(asm, instruction)
    is_left = instruction.require(("l", "r")) == "l"
    is_wrapping = instruction.require(("clamp", "wrap")) == "wrap"
    asm.compute(funnel_shift, *sources, int(is_left), int(is_wrapping), out=out)


@register_decoder("bmsk", "szext", is_float=False)
def _decode_bit_count(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, sources = take_typed_operands(asm, instruction)
    is_wrapping = int(instruction.require(("clamp", "wrap")) == "wrap")
    if instruction.name == "bmsk":
        asm.compute(make_bit_mask, *sources, is_wrapping, out=out)
    else:
        asm.compute(extend_low_bits, *sources, is_wrapping, get_mask_and_sign(ptx_type)[1], out=out)
