"""Integer arithmetic, comparisons and moves."""

from __future__ import annotations

from tensorcore.simulator.execution import lanewise
from tensorcore.simulator.execution.assembler import (
    Assembler,
    Instruction,
    RegisterSlot,
    UnsupportedFormError,
    register_decoder,
)
from tensorcore.simulator.execution.intrinsics import divide_unsigned, shift_right_logical
from tensorcore.simulator.execution.lanewise import extend_integer, get_mask_and_sign, get_sort_key
from tensorcore.simulator.execution.native import inline_function
from tensorcore.simulator.execution.state import LOW_32_MASK
from tensorcore.simulator.execution.syntax import INTEGER_BITS, TYPE_BITS, DestinationPair

# A relation is a mask of the comparison outcomes for which it is true.
LESS = 1
EQUAL = 2
GREATER = 4
UNORDERED = 8
RELATIONS = {"lt": LESS, "le": LESS | EQUAL, "eq": EQUAL, "ne": LESS | GREATER, "ge": GREATER | EQUAL, "gt": GREATER}
_UNSIGNED_RELATIONS = {"lo": LESS, "ls": LESS | EQUAL, "hs": GREATER | EQUAL, "hi": GREATER}


@inline_function
def subtract(a: int, b: int) -> int:
    return a - b


@inline_function
def multiply_add(a: int, b: int, c: int, mask: int, sign: int, shift: int) -> int:
    return ((extend_integer(a, mask, sign) * extend_integer(b, mask, sign)) >> shift) + c


@inline_function
def multiply_high(a: int, b: int, is_signed: int) -> int:
    """Return the upper half of a 128-bit product."""
    a_low = a & LOW_32_MASK
    a_high = shift_right_logical(a, 32)
    b_low = b & LOW_32_MASK
    b_high = shift_right_logical(b, 32)
    middle = a_high * b_low + shift_right_logical(a_low * b_low, 32)
    high = (
        a_high * b_high
        + shift_right_logical(middle, 32)
        + shift_right_logical((middle & LOW_32_MASK) + a_low * b_high, 32)
    )
    return high - ((a >> 63) & b) - ((b >> 63) & a) if is_signed else high


@inline_function
def divide_integers(a: int, b: int, mask: int, sign: int, returns_remainder: int) -> int:
    x = extend_integer(a, mask, sign)
    y = extend_integer(b, mask, sign)
    if y == 0:
        return -1
    if sign:
        magnitude = divide_unsigned(-x if x < 0 else x, -y if y < 0 else y)
        quotient = -magnitude if (x ^ y) < 0 else magnitude
    else:
        quotient = divide_unsigned(x, y)
    return x - quotient * y if returns_remainder else quotient


@inline_function
def get_absolute(a: int, sign: int) -> int:
    return -a if a & sign else a


@inline_function
def get_carry_out(a: int, b: int, result: int, top_bit: int) -> int:
    return (((a & b) | ((a | b) & ~result)) >> top_bit) & 1


@inline_function
def compare_integers(a: int, b: int, mask: int, sign: int, relation: int) -> int:
    x = get_sort_key(a, mask, sign)
    y = get_sort_key(b, mask, sign)
    return (relation >> ((x >= y) + (x > y))) & 1


@inline_function
def accumulate_dot_product(a: int, b: int, c: int, a_bits: int, a_sign: int, b_sign: int) -> int:
    for i in range(32 // a_bits):
        c += extend_integer(a >> (i * a_bits), (1 << a_bits) - 1, a_sign) * extend_integer(b >> (8 * i), 0xFF, b_sign)
    return c


def take_typed_operands(asm: Assembler, instruction: Instruction) -> tuple[str, RegisterSlot, list[RegisterSlot]]:
    """Consume the type modifier, and return it with the destination register and the source registers."""
    ptx_type = instruction.require(TYPE_BITS)
    out, *sources = instruction.operands
    return ptx_type, asm.get_destination(out), asm.get_sources(sources, ptx_type)


def _emit_add(
    asm: Assembler, instruction: Instruction, ptx_type: str, out: RegisterSlot, a: RegisterSlot, b: RegisterSlot
) -> None:
    """Emit a + b or a − b, with the instruction's carry-in, carry-out and saturation."""
    is_subtraction = instruction.name.startswith("sub")
    carry = asm.get_slot("carry")
    operation = subtract if is_subtraction else lanewise.add
    if ptx_type == "s32" and instruction.take_flag("sat"):
        exact = asm.compute(operation, *(asm.compute(extend_integer, x, *get_mask_and_sign(ptx_type)) for x in (a, b)))
        emit_clamp(asm, exact, ptx_type, out)
    elif instruction.take_flag("cc"):
        result = asm.compute(operation, a, b)
        result = asm.compute(operation, result, carry) if instruction.name.endswith("c") else result
        asm.compute(
            get_carry_out, *((result, b, a) if is_subtraction else (a, b, result)), TYPE_BITS[ptx_type] - 1, out=carry
        )
        asm.compute(lanewise.move, result, out=out)
    elif instruction.name.endswith("c"):
        asm.compute(operation, asm.compute(operation, a, b), carry, out=out)
    else:
        asm.compute(operation, a, b, out=out)


def emit_clamp(asm: Assembler, value: RegisterSlot, ptx_type: str, out: RegisterSlot | None = None) -> RegisterSlot:
    """Emit the saturation of an s64 to a type such as "u8" or "s4"."""
    bits = int(ptx_type[1:])
    low = -(1 << (bits - 1)) if ptx_type[0] == "s" else 0
    lower_bounded = asm.compute(lanewise.maximum, value, low, *get_mask_and_sign("s64"))
    return asm.compute(
        lanewise.minimum, lower_bounded, min(low + (1 << bits), 2**63) - 1, *get_mask_and_sign("s64"), out=out
    )


@register_decoder("add", "addc", "sub", "subc", is_float=False)
def _decode_add_or_subtract(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, (a, b) = take_typed_operands(asm, instruction)
    _emit_add(asm, instruction, ptx_type, out, a, b)


@register_decoder("mul", "mad", "madc", is_float=False)
def _decode_multiply(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, sources = take_typed_operands(asm, instruction)
    a, b, c = [*sources, asm.get_constant(0)] if instruction.name == "mul" else sources
    is_high = instruction.require(("lo", "hi", "wide")) == "hi"
    mask, sign = get_mask_and_sign(ptx_type)
    if is_high and TYPE_BITS[ptx_type] == 64:
        product = asm.compute(multiply_high, a, b, sign)
    elif instruction.name == "madc" or "cc" in instruction.modifiers:
        product = asm.compute(multiply_add, a, b, 0, mask, sign, is_high * TYPE_BITS[ptx_type])
    else:
        asm.compute(multiply_add, a, b, c, mask, sign, is_high * TYPE_BITS[ptx_type], out=out)
        return
    _emit_add(asm, instruction, ptx_type, out, product, c)


@register_decoder("mul24", "mad24", is_float=False)
def _decode_multiply_24(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, sources = take_typed_operands(asm, instruction)
    a, b, c = [*sources, asm.get_constant(0)] if instruction.name == "mul24" else sources
    shift = 16 * (instruction.require(("lo", "hi")) == "hi")
    asm.compute(multiply_add, a, b, c, 2**24 - 1, (ptx_type == "s32") << 23, shift, out=out)


@register_decoder("div", "rem", is_float=False)
def _decode_divide(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, sources = take_typed_operands(asm, instruction)
    asm.compute(divide_integers, *sources, *get_mask_and_sign(ptx_type), int(instruction.name == "rem"), out=out)


@register_decoder("min", "max", is_float=False)
def _decode_min_or_max(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, sources = take_typed_operands(asm, instruction)
    asm.compute(lanewise.MIN_MAX_OPERATIONS[instruction.name], *sources, *get_mask_and_sign(ptx_type), out=out)
    if instruction.take_flag("relu"):
        asm.compute(lanewise.maximum, out, 0, *get_mask_and_sign(ptx_type), out=out)


@register_decoder("neg", "abs", is_float=False)
def _decode_sign_change(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, (a,) = take_typed_operands(asm, instruction)
    if instruction.name == "neg":
        asm.compute(subtract, 0, a, out=out)
    else:
        asm.compute(get_absolute, a, get_mask_and_sign(ptx_type)[1], out=out)


@register_decoder("sad", is_float=False)
def _decode_absolute_difference(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, (a, b, c) = take_typed_operands(asm, instruction)
    low, high = (
        asm.compute(operation, a, b, *get_mask_and_sign(ptx_type)) for operation in (lanewise.minimum, lanewise.maximum)
    )
    asm.compute(lanewise.add, asm.compute(subtract, high, low), c, out=out)


@register_decoder("dp4a", "dp2a", is_float=False)
def _decode_dot_product(asm: Assembler, instruction: Instruction) -> None:
    a_type, out, (a, b, c) = take_typed_operands(asm, instruction)
    b_type = instruction.require(("s32", "u32"))
    bits = 8 if instruction.name == "dp4a" else 16
    if bits == 16 and instruction.require(("lo", "hi")) == "hi":
        b = asm.compute(lanewise.extract_bits, b, 16, 0xFFFF, 0)
    asm.compute(accumulate_dot_product, a, b, c, bits, (a_type == "s32") << (bits - 1), (b_type == "s32") << 7, out=out)


def emit_comparison_result(asm: Assembler, instruction: Instruction, condition: RegisterSlot, result_type: str) -> None:
    """Emit the result of `setp` or `set`, combined with a third predicate if there is one."""
    out, _, _, *predicate_operands = instruction.operands
    boolean_operation = instruction.take(lanewise.BITWISE_OPERATIONS)
    if len(predicate_operands) != bool(boolean_operation):
        raise ValueError("wrong operand count")
    results = [(out, condition)]
    if isinstance(out, DestinationPair):
        results = [(out.first, condition), (out.second, asm.compute(lanewise.invert, condition))]
    if boolean_operation:
        combine = lanewise.BITWISE_OPERATIONS[boolean_operation]
        results = [
            (destination, asm.compute(combine, value, asm.get_source(*predicate_operands)))
            for destination, value in results
        ]
    true_bits = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(result_type, -1)
    for destination, value in results:
        if result_type:
            asm.compute(lanewise.select, true_bits, 0, value, out=asm.get_destination(destination))
        else:
            asm.compute(lanewise.move, value, out=asm.get_destination(destination))


@register_decoder("setp", "set", is_float=False)
def _decode_comparison(asm: Assembler, instruction: Instruction) -> None:
    relations = RELATIONS | _UNSIGNED_RELATIONS
    relation = relations[instruction.require(relations)]
    result_type = instruction.require(TYPE_BITS) if instruction.name == "set" else ""
    out, a, b, *predicate_operands = instruction.operands
    arguments = (
        compare_integers,
        *asm.get_sources([a, b]),
        *get_mask_and_sign(instruction.require(INTEGER_BITS)),
        relation,
    )
    if result_type or predicate_operands or isinstance(out, DestinationPair):
        emit_comparison_result(asm, instruction, asm.compute(*arguments), result_type)
    else:
        asm.compute(*arguments, out=asm.get_destination(out))


@register_decoder("selp")
def _decode_select(asm: Assembler, instruction: Instruction) -> None:
    ptx_type = instruction.require(TYPE_BITS)
    out, a, b, predicate = instruction.operands
    asm.compute(
        lanewise.select, *asm.get_sources([a, b], ptx_type), asm.get_source(predicate), out=asm.get_destination(out)
    )


def emit_pack(asm: Assembler, parts: list[RegisterSlot], bits: int, out: RegisterSlot) -> None:
    """Emit the concatenation of `parts`, of `bits` bits each, with the first in the low bits."""
    packed = parts[0]
    for index, part in enumerate(parts[1:], 1):
        is_last = index == len(parts) - 1
        packed = asm.compute(
            lanewise.insert_bits, packed, part, index * bits, (1 << bits) - 1, out=out if is_last else None
        )


@register_decoder("mov")
def _decode_move(asm: Assembler, instruction: Instruction) -> None:
    ptx_type = instruction.require(TYPE_BITS)
    out, source = instruction.operands
    out, source = (x[0] if isinstance(x, list) and len(x) == 1 else x for x in (out, source))
    if isinstance(out, list):
        packed = asm.get_source(source)
        bits = TYPE_BITS[ptx_type] // len(out)
        for index, part in enumerate(out):
            asm.compute(lanewise.extract_bits, packed, index * bits, (1 << bits) - 1, 0, out=asm.get_destination(part))
    elif isinstance(source, list):
        bits = TYPE_BITS[ptx_type] // len(source)
        if f"b{bits}" not in TYPE_BITS:
            raise UnsupportedFormError(f"it packs fields of {bits} bits")
        emit_pack(asm, asm.get_sources(source, f"b{bits}"), bits, asm.get_destination(out))
    elif getattr(source, "text", "") in ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"):
        asm.compute(lanewise.add, asm.get_slot("clock"), 1000, out=asm.get_slot("clock"))  # each read advances it
        asm.compute(lanewise.move, asm.get_slot("clock"), out=asm.get_destination(out))
    else:
        asm.compute(lanewise.move, asm.get_source(source, ptx_type), out=asm.get_destination(out))
