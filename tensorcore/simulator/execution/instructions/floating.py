"""Floating-point arithmetic and comparisons. `.approx` results are computed in float64 and rounded to nearest."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorcore.simulator.execution import lanewise
from tensorcore.simulator.execution.assembler import (
    Assembler,
    Instruction,
    RegisterSlot,
    UnsupportedFormError,
    register_decoder,
)
from tensorcore.simulator.execution.instructions import rounding
from tensorcore.simulator.execution.instructions.integer import (
    RELATIONS,
    UNORDERED,
    emit_comparison_result,
    emit_pack,
    take_typed_operands,
)
from tensorcore.simulator.execution.instructions.rounding import RoundingModifiers, emit_widen, round_from_nearest
from tensorcore.simulator.execution.intrinsics import (
    as_double,
    as_single,
    fma_double,
    fma_single,
    get_double_bits,
    get_single_bits,
)
from tensorcore.simulator.execution.lanewise import SIGN_BIT_64
from tensorcore.simulator.execution.native import inline_function
from tensorcore.simulator.execution.syntax import FLOAT_BITS, TYPE_BITS, DestinationPair

_RELATIONS = RELATIONS | {f"{name}u": outcomes | UNORDERED for name, outcomes in RELATIONS.items()}
_RELATIONS |= {"num": UNORDERED - 1, "nan": UNORDERED}
_APPROXIMATE_FUNCTIONS = ("ex2", "lg2", "sin", "cos", "tanh", "rsqrt")
_CLASSES = {"notanumber": 1, "infinite": 2, "subnormal": 4, "normal": 8, "finite": 12, "number": 14}
_UNDERFLOW_THRESHOLD = 2.0**-900  # below this, a rounding error underflows unless it is scaled
_UNDERFLOW_SCALE = 2.0**600
SINGLE_ONE = 0x3F800000
SINGLE_SIGN = 0x80000000
SINGLE_NAN = 0x7FFFFFFF


@inline_function
def fma_single_bits(a: int, b: int, c: int) -> int:
    result = fma_single(as_single(a), as_single(b), as_single(c))
    return get_single_bits(result) if result == result else SINGLE_NAN


@inline_function
def _compute_fma_error(x: float, y: float, z: float, nearest: float) -> float:
    """Return a value with the sign of x × y + z − nearest."""
    if math.isinf(nearest):
        return -nearest if math.isfinite(x) and math.isfinite(y) and math.isfinite(z) else 0.0
    if abs(x * y) < _UNDERFLOW_THRESHOLD and x and y:
        if abs(z) > _UNDERFLOW_THRESHOLD * 2.0**200:
            return math.copysign(1.0, x) * y
        x = x * _UNDERFLOW_SCALE
        y = y * _UNDERFLOW_SCALE
        z = z * _UNDERFLOW_SCALE * _UNDERFLOW_SCALE
        nearest = nearest * _UNDERFLOW_SCALE * _UNDERFLOW_SCALE
    elif math.isinf(x * y + z):
        x = x / 4
        z = z / 4
        nearest = nearest / 4
    product = x * y
    rounded_sum = product + z
    rounded_z = rounded_sum - product
    sum_error = (product - (rounded_sum - rounded_z)) + (z - rounded_z)
    return (rounded_sum - nearest) + sum_error + fma_double(x, y, -product)


@inline_function
def fma_rounded(a: int, b: int, c: int, mode: int) -> int:
    nearest = fma_double(as_double(a), as_double(b), as_double(c))
    if mode == rounding.NEAREST:
        return get_double_bits(nearest)
    error = _compute_fma_error(as_double(a), as_double(b), as_double(c), nearest)
    if nearest == 0 and error == 0 and (mode & ~rounding.TO_ODD) == rounding.DOWN:
        return ((a ^ b) | c) & SIGN_BIT_64  # a sum that cancels is −0 when rounding down
    return round_from_nearest(nearest, error, mode)


@inline_function
def divide_rounded(a: int, b: int, mode: int) -> int:
    x = as_double(a)
    y = as_double(b)
    scale = _UNDERFLOW_SCALE if abs(x) < _UNDERFLOW_THRESHOLD else 1.0
    remainder = fma_double(-(x / y) * scale, y, x * scale)
    return round_from_nearest(x / y, -remainder if y < 0 else remainder, mode)


@inline_function
def sqrt_rounded(a: int, mode: int) -> int:
    x = as_double(a)
    root = math.sqrt(x)
    scale = _UNDERFLOW_SCALE if x < _UNDERFLOW_THRESHOLD else 1.0
    return round_from_nearest(root, fma_double(-root * scale, root, x * scale), mode)


@inline_function
def evaluate_function(a: int, function_index: int) -> int:
    x = as_double(a)
    if function_index < 2:
        return get_double_bits(math.log2(x) if function_index else 2.0**x)
    if function_index < 4:
        return get_double_bits(math.sin(x) if function_index == 2 else math.cos(x))
    return get_double_bits(math.tanh(x) if function_index == 4 else 1 / math.sqrt(x))


@inline_function
def select_min_or_max(a: int, b: int, is_max: int, propagates_nan: int) -> int:
    a_is_nan = (a & rounding.MAGNITUDE_MASK) > rounding.INFINITY
    b_is_nan = (b & rounding.MAGNITUDE_MASK) > rounding.INFINITY
    if a_is_nan or b_is_nan:
        return rounding.NAN if propagates_nan else b if a_is_nan else a
    # In the order of these keys, −0 is below +0.
    a_key = a ^ ((a >> 63) & rounding.MAGNITUDE_MASK)
    b_key = b ^ ((b >> 63) & rounding.MAGNITUDE_MASK)
    return a if (a_key > b_key) == is_max else b


@inline_function
def compare_floats(a: int, b: int, relation: int) -> int:
    x = as_double(a)
    y = as_double(b)
    return (relation >> (0 if x < y else 1 if x == y else 2 if x > y else 3)) & 1


@inline_function
def is_in_class(a: int, min_normal: int, classes: int) -> int:
    magnitude = a & rounding.MAGNITUDE_MASK
    if magnitude >= rounding.INFINITY:
        class_index = 0 if magnitude > rounding.INFINITY else 1
    else:
        class_index = 2 if 0 < magnitude < min_normal else 3
    return (classes >> class_index) & 1


def _emit_in_float64(asm: Assembler, instruction: Instruction, compute: Callable[..., RegisterSlot]) -> None:
    """Emit `compute(rounding mode, *float64 sources)` and its rounding, for each half of a packed type."""
    ptx_type, out, sources = take_typed_operands(asm, instruction)
    modifiers = RoundingModifiers.from_instruction(instruction)
    scalar_type = ptx_type.removesuffix("x2")
    if scalar_type not in ("f16", "bf16", "f32", "f64"):
        raise UnsupportedFormError(f"there is no arithmetic in {ptx_type}")
    asm.require_sm(80 if scalar_type == "bf16" else 0)

    def emit_scalar(operands: list[RegisterSlot], destination: RegisterSlot | None) -> RegisterSlot:
        wide = [emit_widen(asm, operand, scalar_type, modifiers.flush_to_zero) for operand in operands]
        return modifiers.emit_narrow(
            asm, compute(modifiers.get_intermediate_mode(scalar_type), *wide), scalar_type, destination
        )

    if scalar_type == ptx_type:
        emit_scalar(sources, out)
    else:
        upper = [asm.compute(lanewise.extract_bits, source, 16, 0xFFFF, 0) for source in sources]
        emit_pack(asm, [emit_scalar(sources, None), emit_scalar(upper, None)], 16, out)


def _get_fma_operands(
    name: str, sources: list[RegisterSlot], one: int, sign: int, zero: int
) -> list[RegisterSlot | int]:
    """Return the operands a, b and c that express instruction `name` as a × b + c."""
    if name in ("fma", "mad"):
        return [*sources]
    a, b = sources
    return [a, b, zero] if name == "mul" else [b, one | (sign * (name == "sub")), a]


@register_decoder("add", "sub", "mul", "fma", "mad", is_float=True)
def _decode_add_or_multiply(asm: Assembler, instruction: Instruction) -> None:
    def compute(mode: int, *sources: RegisterSlot) -> RegisterSlot:
        # The signed zero that is the additive identity in this rounding mode.
        zero = 0 if (mode & ~rounding.TO_ODD) == rounding.DOWN else SIGN_BIT_64
        return asm.compute(
            fma_rounded, *_get_fma_operands(instruction.name, [*sources], rounding.ONE, SIGN_BIT_64, zero), mode
        )

    if instruction.modifiers in (["f32"], ["rn", "f32"]):  # fast path: one micro-op
        instruction.ignore("rn")
        _, out, sources = take_typed_operands(asm, instruction)
        asm.compute(
            fma_single_bits,
            *_get_fma_operands(instruction.name, sources, SINGLE_ONE, SINGLE_SIGN, SINGLE_SIGN),
            out=out,
        )
    else:
        _emit_in_float64(asm, instruction, compute)


@register_decoder("div", "rcp", "sqrt", is_float=True)
def _decode_divide_or_sqrt(asm: Assembler, instruction: Instruction) -> None:
    instruction.ignore("approx", "full")
    operations = {"div": (divide_rounded,), "rcp": (divide_rounded, rounding.ONE), "sqrt": (sqrt_rounded,)}
    operation, *constants = operations[instruction.name]
    _emit_in_float64(asm, instruction, lambda mode, *sources: asm.compute(operation, *constants, *sources, mode))


@register_decoder(*_APPROXIMATE_FUNCTIONS, is_float=True)
def _decode_approximation(asm: Assembler, instruction: Instruction) -> None:
    instruction.require(("approx",))
    _emit_in_float64(
        asm, instruction, lambda _, a: asm.compute(evaluate_function, a, _APPROXIMATE_FUNCTIONS.index(instruction.name))
    )


@register_decoder("min", "max", is_float=True)
def _decode_min_or_max(asm: Assembler, instruction: Instruction) -> None:
    flags = int(instruction.name == "max"), int(instruction.take_flag("NaN"))
    asm.require_sm(80 if flags[1] or "f16" in instruction.modifiers or "f16x2" in instruction.modifiers else 0)
    _emit_in_float64(asm, instruction, lambda _, a, b: asm.compute(select_min_or_max, a, b, *flags))


@register_decoder("neg", "abs", "copysign", is_float=True)
def _decode_sign_change(asm: Assembler, instruction: Instruction) -> None:
    if instruction.name == "copysign":
        ptx_type, out, (sign, value) = take_typed_operands(asm, instruction)
        asm.compute(lanewise.insert_bits, sign, value, 0, (1 << (FLOAT_BITS[ptx_type] - 1)) - 1, out=out)
        return
    operation, bits = (
        (lanewise.bitwise_xor, SIGN_BIT_64) if instruction.name == "neg" else (lanewise.bitwise_and, ~SIGN_BIT_64)
    )
    _emit_in_float64(asm, instruction, lambda _, a: asm.compute(operation, a, bits))


@register_decoder("setp", "set", is_float=True)
def _decode_comparison(asm: Assembler, instruction: Instruction) -> None:
    relation = _RELATIONS[instruction.require(_RELATIONS)]
    flush_to_zero = instruction.take_flag("ftz")
    result_type = instruction.require(TYPE_BITS) if instruction.name == "set" else ""
    ptx_type = instruction.require(("f16", "bf16", "f32", "f64", "f16x2", "bf16x2"))
    out, a, b, *predicate_operands = instruction.operands

    def emit_comparison(operands: list[RegisterSlot]) -> RegisterSlot:
        return asm.compute(
            compare_floats,
            *(emit_widen(asm, x, ptx_type.removesuffix("x2"), flush_to_zero) for x in operands),
            relation,
        )

    sources = asm.get_sources([a, b], ptx_type)
    if not ptx_type.endswith("x2"):
        emit_comparison_result(asm, instruction, emit_comparison(sources), result_type)
        return
    halves = [
        emit_comparison(sources),
        emit_comparison([asm.compute(lanewise.extract_bits, x, 16, 0xFFFF, 0) for x in sources]),
    ]
    if predicate_operands or isinstance(out, DestinationPair) == bool(result_type):
        raise UnsupportedFormError("a packed comparison takes two operands")
    if result_type:
        true_bits = {"f16x2": 0x3C00, "bf16x2": 0x3F80}.get(result_type, 0xFFFF)
        emit_pack(
            asm, [asm.compute(lanewise.select, true_bits, 0, half) for half in halves], 16, asm.get_destination(out)
        )
    else:
        for destination, half in zip(out, halves, strict=True):
            asm.compute(lanewise.move, half, out=asm.get_destination(destination))


@register_decoder("testp", is_float=True)
def _decode_class_test(asm: Assembler, instruction: Instruction) -> None:
    ptx_type, out, (a,) = take_typed_operands(asm, instruction)
    min_normal = {"f32": 1023 - 126, "f64": 1}[ptx_type] << 52
    asm.compute(is_in_class, emit_widen(asm, a, ptx_type), min_normal, _CLASSES[instruction.require(_CLASSES)], out=out)
