"""`cvt`, between any two integer or floating-point types."""

from __future__ import annotations

import numpy as np

from tensorcore.simulator.execution import lanewise
from tensorcore.simulator.execution.assembler import Assembler, Instruction, RegisterSlot, register_decoder
from tensorcore.simulator.execution.instructions import rounding
from tensorcore.simulator.execution.instructions.integer import emit_clamp, emit_pack
from tensorcore.simulator.execution.instructions.rounding import RoundingModifiers, emit_widen, round_from_nearest
from tensorcore.simulator.execution.intrinsics import as_double, get_double_bits, shift_right_logical
from tensorcore.simulator.execution.lanewise import SIGN_BIT_64, extend_integer, get_mask_and_sign
from tensorcore.simulator.execution.native import inline_function
from tensorcore.simulator.execution.state import LOW_32_MASK
from tensorcore.simulator.execution.syntax import FLOAT_BITS, TYPE_BITS

_INTEGER_ROUNDING_MODES = {f"{name}i": mode for name, mode in rounding.MODES.items()}
_MIN_SM = {"bf16": 80, "bf16x2": 80, "f16x2": 80, "tf32": 80, "e4m3x2": 89, "e5m2x2": 89}


@inline_function
def integer_to_double(a: int, mask: int, sign: int, mode: int) -> int:
    value = extend_integer(a, mask, sign)
    high = (value >> 32 if sign else shift_right_logical(value, 32)) * 2.0**32
    low = float(value & LOW_32_MASK)
    return round_from_nearest(high + low, low - (high + low - high), mode)


@inline_function
def round_to_integral(a: int, mode: int) -> int:
    x = as_double(a)
    if mode < rounding.DOWN:
        return get_double_bits(np.rint(x) if mode == rounding.NEAREST else np.trunc(x))
    return get_double_bits(np.floor(x) if mode == rounding.DOWN else np.ceil(x))


@inline_function
def double_to_integer(a: int, mask: int, sign: int, nan_result: int) -> int:
    x = as_double(a)
    max_value = shift_right_logical(mask, 1) if sign else mask
    overflow_threshold = 2.0**64 if max_value < 0 else max_value + 1.0
    if x != x or x >= overflow_threshold:
        return max_value if x == x else nan_result
    if x <= (-overflow_threshold if sign else 0.0):
        return ~max_value if sign else 0
    return int(x) if x < 2.0**63 else int(x - 2.0**63) | SIGN_BIT_64


@inline_function
def round_tf32_ties_away(a: int, saturate_finite: int) -> int:
    """`cvt.rna`, which the GPU computes on the bit pattern, so that a NaN keeps its payload."""
    exponent_mask = 0xFF << 23
    ulp = 1 << 13
    rounded = (a if (a & exponent_mask) == exponent_mask else a + ulp // 2) & -ulp
    return rounded - ulp if saturate_finite and (rounded & exponent_mask) == exponent_mask else rounded


def _emit_integer_conversion(
    asm: Assembler, instruction: Instruction, result_type: str, source_type: str, out: RegisterSlot, value: RegisterSlot
) -> None:
    if instruction.take_flag("sat"):
        value = asm.compute(extend_integer, value, *get_mask_and_sign(source_type))
        if source_type == "u64" and result_type != source_type:
            value = asm.compute(lanewise.minimum, value, 2**63 - 1, *get_mask_and_sign(source_type))
        if result_type == source_type:
            asm.compute(lanewise.move, value, out=out)
        else:
            emit_clamp(asm, value, result_type, out)
    else:
        narrower_type = source_type if TYPE_BITS[result_type] > TYPE_BITS[source_type] else result_type
        asm.compute(extend_integer, value, *get_mask_and_sign(narrower_type), out=out)


@register_decoder("cvt")
def _decode_convert(asm: Assembler, instruction: Instruction) -> None:
    result_type = instruction.require(TYPE_BITS)
    source_type = instruction.require(TYPE_BITS)
    out = asm.get_destination(instruction.operands[0])
    sources = asm.get_sources(instruction.operands[1:], source_type)
    if result_type not in FLOAT_BITS and source_type not in FLOAT_BITS:
        _emit_integer_conversion(asm, instruction, result_type, source_type, out, *sources)
        return
    asm.require_sm(
        max(_MIN_SM.get(result_type, 0), _MIN_SM.get(source_type, 0), 80 * ("relu" in instruction.modifiers))
    )
    if result_type == "tf32" and instruction.take_flag("rna"):
        asm.compute(round_tf32_ties_away, *sources, int(instruction.take_flag("satfinite")), out=out)
        return
    if (result_type, source_type) == ("f32", "bf16") and not instruction.modifiers:
        asm.compute(lanewise.insert_bits, 0, *sources, 16, 0xFFFF, out=out)
        return
    integer_mode = instruction.take(_INTEGER_ROUNDING_MODES)
    modifiers = RoundingModifiers.from_instruction(instruction)
    source_scalar = source_type.removesuffix("x2")
    result_scalar = result_type.removesuffix("x2")

    def emit_to_double(value: RegisterSlot) -> RegisterSlot:
        if source_type not in FLOAT_BITS:
            return asm.compute(
                integer_to_double, value, *get_mask_and_sign(source_type), modifiers.get_intermediate_mode(result_type)
            )
        wide = emit_widen(asm, value, source_scalar, modifiers.flush_to_zero and source_type == "f32")
        return asm.compute(round_to_integral, wide, _INTEGER_ROUNDING_MODES[integer_mode]) if integer_mode else wide

    result_rounding = modifiers._replace(
        flush_to_zero=modifiers.flush_to_zero and result_type == "f32", keep_nan_payload=source_type == "f64"
    )
    if result_scalar != result_type:
        if source_scalar != source_type:
            (packed,) = sources
            sources = [asm.compute(lanewise.extract_bits, packed, FLOAT_BITS[source_scalar], -1, 0), packed]
        upper, lower = (result_rounding.emit_narrow(asm, emit_to_double(source), result_scalar) for source in sources)
        emit_pack(asm, [lower, upper], FLOAT_BITS[result_scalar], out)
    elif result_type == "tf32":
        narrowed = result_rounding.emit_narrow(asm, emit_to_double(*sources), result_type)
        asm.compute(lanewise.insert_bits, 0, narrowed, 13, -1, out=out)
    elif result_type in FLOAT_BITS:
        result_rounding.emit_narrow(asm, emit_to_double(*sources), result_type, out)
    else:
        nan_result = 1 << (TYPE_BITS[result_type] - 1) if source_type == "f64" or TYPE_BITS[result_type] == 64 else 0
        asm.compute(double_to_integer, emit_to_double(*sources), *get_mask_and_sign(result_type), nan_result, out=out)


@register_decoder("cvt.pack")
def _decode_convert_pack(asm: Assembler, instruction: Instruction) -> None:
    result_type = instruction.require([f"{sign}{bits}" for sign in "su" for bits in (2, 4, 8, 16)])
    instruction.ignore("sat", "s32", "b32")
    out, a, b, *upper_operands = instruction.operands
    upper, lower = (
        emit_clamp(asm, asm.compute(extend_integer, x, *get_mask_and_sign("s32")), result_type)
        for x in asm.get_sources([a, b])
    )
    bits = int(result_type[1:])
    pair = asm.allocate_temporary()
    emit_pack(asm, [lower, upper], bits, pair)
    asm.compute(
        lanewise.insert_bits, pair, asm.get_source(*upper_operands or [0]), 2 * bits, -1, out=asm.get_destination(out)
    )
