"""Floating-point formats and rounding.

An operation in any format widens its operands to float64, computes in float64 and narrows the result. The float64
result is rounded to odd (its lowest bit is set if it is inexact), so the second rounding equals a single one.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorcore.dtypes import ELEMENT_TYPES, ElementType
from tensorcore.simulator.execution.assembler import Assembler, Instruction, RegisterSlot
from tensorcore.simulator.execution.intrinsics import as_double, as_single, get_double_bits
from tensorcore.simulator.execution.lanewise import SIGN_BIT_64, move
from tensorcore.simulator.execution.native import inline_function

NEAREST, TOWARD_ZERO, DOWN, UP = range(4)
TO_ODD = 8  # flag on a mode: a rounding to a narrower format follows
SATURATE_FINITE = 1  # narrowing flag: clamp an overflow to the largest finite value
KEEP_NAN_PAYLOAD = 2  # narrowing flag: preserve the payload of a NaN
MODES = {"rn": NEAREST, "rz": TOWARD_ZERO, "rm": DOWN, "rp": UP}
MAGNITUDE_MASK = 2**63 - 1
INFINITY = 0x7FF << 52
ONE = 0x3FF << 52
NAN = INFINITY | (1 << 51)


class FloatFormat(NamedTuple):
    fraction_bits: int
    exponent_bits: int
    max_finite_pattern: int


def _make_format(element_type: ElementType) -> FloatFormat:
    fraction_bits = element_type.fraction_bits
    all_ones = (1 << (element_type.exponent_bits + fraction_bits)) - 1
    # ∞ and NaN take the whole top exponent. A format without ∞ reserves only the last pattern, for NaN.
    reserved_count = 1 << fraction_bits if element_type.has_infinity else 1
    return FloatFormat(
        fraction_bits=fraction_bits,
        exponent_bits=element_type.exponent_bits,
        max_finite_pattern=all_ones - reserved_count,
    )


FORMATS = {name: _make_format(element_type) for name, element_type in ELEMENT_TYPES.items() if element_type.is_float}


@inline_function
def widen_single(a: int) -> int:
    return get_double_bits(as_single(a))


@inline_function
def widen_float(a: int, fraction_bits: int, exponent_bits: int, max_finite_pattern: int) -> int:
    sign = 1 << (fraction_bits + exponent_bits)
    min_normal = 1 << fraction_bits
    magnitude = a & (sign - 1)
    bias = (1 << (exponent_bits - 1)) - 1
    if magnitude > max_finite_pattern:
        bits = NAN if magnitude & (min_normal - 1) else INFINITY
    elif magnitude >= min_normal:
        bits = (magnitude << (52 - fraction_bits)) + ((1023 - bias) << 52)
    else:
        bits = get_double_bits(magnitude * as_double((1024 - bias - fraction_bits) << 52))
    return bits | SIGN_BIT_64 if a & sign else bits


@inline_function
def narrow_float(a: int, fraction_bits: int, exponent_bits: int, max_finite_pattern: int, mode: int, flags: int) -> int:
    sign = 1 << (fraction_bits + exponent_bits)
    magnitude = a & MAGNITUDE_MASK
    exponent = (magnitude >> 52) - (1025 - (1 << (exponent_bits - 1)))  # 0 at the smallest normal number
    significand = (magnitude & (2**52 - 1)) | (2**52 if magnitude >> 52 else 0)
    shift = min(52 - fraction_bits - min(exponent, 0), 60)
    half_ulp = 1 << (shift - 1)
    rounds_away = mode == (DOWN if a < 0 else UP)
    rounds_toward_zero = mode != NEAREST and not rounds_away
    increment = (
        0 if rounds_toward_zero else 2 * half_ulp - 1 if rounds_away else half_ulp - 1 + ((significand >> shift) & 1)
    )
    bits = (max(exponent, 0) << fraction_bits) + ((significand + increment) >> shift)
    saturates = flags & SATURATE_FINITE or (rounds_toward_zero and magnitude != INFINITY)
    bits = min(bits, max_finite_pattern if saturates else max_finite_pattern + 1)
    if magnitude > INFINITY:
        if not flags & KEEP_NAN_PAYLOAD:
            return sign - 1
        bits = ((magnitude | NAN) >> (52 - fraction_bits)) & (sign - 1)
    return bits | sign if a < 0 else bits


@inline_function
def flush_subnormal(a: int, exponent_mask: int, sign: int) -> int:
    return a if a & exponent_mask else a & sign


@inline_function
def round_from_nearest(nearest: float, error: float, mode: int) -> int:
    """Round by `mode`, from the nearest float64 and a value `error` with the sign of exact − nearest."""
    bits = get_double_bits(nearest)
    if mode == NEAREST or not abs(error) > 0:
        return bits
    truncated = bits - ((error < 0) != (bits < 0))
    return truncated | 1 if mode & TO_ODD else truncated + (mode == (DOWN if bits < 0 else UP))


@inline_function
def clamp_nonnegative(a: int, high: int, keeps_nan: int) -> int:
    """Clamp a float64 to [+0, `high`]."""
    if (a & MAGNITUDE_MASK) > INFINITY:
        return a if keeps_nan else 0
    return min(max(a, 0), high)


def _emit_flush(asm: Assembler, value: RegisterSlot, ptx_type: str, out: RegisterSlot | None = None) -> RegisterSlot:
    fraction_bits, exponent_bits = FORMATS[ptx_type][:2]
    sign = 1 << (fraction_bits + exponent_bits)
    return asm.compute(flush_subnormal, value, sign - (1 << fraction_bits), sign, out=out)


def emit_widen(asm: Assembler, value: RegisterSlot, ptx_type: str, flush_to_zero: bool = False) -> RegisterSlot:
    """Emit the exact conversion of `value` to float64."""
    value = _emit_flush(asm, value, ptx_type) if flush_to_zero else value
    if ptx_type == "f64":
        return value
    return (
        asm.compute(widen_single, value) if ptx_type == "f32" else asm.compute(widen_float, value, *FORMATS[ptx_type])
    )


class RoundingModifiers(NamedTuple):
    """The modifiers that control the rounding and clamping of an instruction's result."""

    mode: int
    flush_to_zero: bool
    saturate: bool
    relu: bool
    saturate_finite: bool
    keep_nan_payload: bool = False

    @classmethod
    def from_instruction(cls, instruction: Instruction) -> RoundingModifiers:
        return cls(
            mode=MODES[instruction.take(MODES, "rn")],
            flush_to_zero=instruction.take_flag("ftz"),
            saturate=instruction.take_flag("sat"),
            relu=instruction.take_flag("relu"),
            saturate_finite=instruction.take_flag("satfinite"),
        )

    def get_intermediate_mode(self, ptx_type: str) -> int:
        """Return the rounding mode of the float64 intermediate for a result of `ptx_type`."""
        return self.mode if ptx_type == "f64" else self.mode | TO_ODD

    def emit_narrow(
        self, asm: Assembler, wide: RegisterSlot, ptx_type: str, out: RegisterSlot | None = None
    ) -> RegisterSlot:
        if self.saturate or self.relu:
            wide = asm.compute(clamp_nonnegative, wide, ONE if self.saturate else INFINITY, int(self.relu))
        if ptx_type == "f64":
            result = asm.compute(move, wide, out=out)
        else:
            flags = (SATURATE_FINITE * self.saturate_finite) | (KEEP_NAN_PAYLOAD * self.keep_nan_payload)
            result = asm.compute(narrow_float, wide, *FORMATS[ptx_type], self.mode, flags, out=out)
        return _emit_flush(asm, result, ptx_type, result) if self.flush_to_zero else result
