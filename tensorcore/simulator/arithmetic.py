"""The scalar reference implementation of a tensor core's floating-point dot product.

Python floats represent every value here exactly: a product has at most 22 significant bits, and a sum 32. `tiles.py`
is the compiled implementation, and the tests check that the two are equal.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorcore.dtypes import ELEMENT_TYPES
from tensorcore.simulator.rules import FP8_INSTRUCTION_K, Rule


@dataclass(frozen=True)
class Block:
    """One fused addition of C and a block of products, with a single rounding."""

    ks: Sequence[int]  # the K indices of its products
    terms: list[float]  # C, then the exact products
    kept: list[float]  # each term after alignment truncates it
    unit: float  # the weight of the lowest bit that alignment keeps
    result: float


def add_block(a: Sequence[float], b: Sequence[float], k_indices: Sequence[int], c: float, rule: Rule) -> Block:
    """Compute c + Σ a[k] × b[k] over `k_indices` as the hardware does."""
    a_min_exponent, b_min_exponent, c_min_exponent = rule.min_exponents
    terms = [c] + [a[k] * b[k] for k in k_indices]
    if not all(map(math.isfinite, terms)):
        return Block(ks=k_indices, terms=terms, kept=terms, unit=math.nan, result=sum(terms))

    # A product is not normalized: its exponent is the sum of the operands', even if its significand reaches 2.
    exponents = [get_exponent(c, c_min_exponent)]
    exponents += [get_exponent(a[k], a_min_exponent) + get_exponent(b[k], b_min_exponent) for k in k_indices]
    max_exponent = max(
        [rule.exponent_floor] + [exponent for exponent, term in zip(exponents, terms, strict=True) if term != 0]
    )

    # Each term is aligned to the largest exponent and truncated.
    unit = 2.0 ** (max_exponent - rule.alignment_bits)
    kept = [math.trunc(term / unit) * unit for term in terms]
    return Block(
        ks=k_indices,
        terms=terms,
        kept=kept,
        unit=unit,
        result=round_to_accumulator(sum(kept), rule, to_nearest=rule.accumulator == "f16"),
    )


def get_exponent(value: float, min_exponent: int) -> int:
    """Return the stored exponent of `value`, which is `min_exponent` for a subnormal."""
    return max(math.frexp(value)[1] - 1, min_exponent)


def round_to_accumulator(value: float, rule: Rule, *, to_nearest: bool) -> float:
    """Round `value` to the accumulator type, to nearest even or toward zero. A zero result is +0."""
    if not math.isfinite(value):
        return value
    min_exponent = ELEMENT_TYPES[rule.accumulator].min_exponent
    unit = 2.0 ** (get_exponent(value, min_exponent) - rule.result_bits)
    result = (round if to_nearest else math.trunc)(value / unit) * unit
    return result if abs(result) < 2.0 ** (2 - min_exponent) else math.copysign(math.inf, result)


def compute_dot_blocks(a: Sequence[float], b: Sequence[float], c: float, rule: Rule) -> list[Block]:
    """Return the blocks of c + a · b. Each block's result is the next block's C, and the last is the dot product."""
    blocks = []
    k_step = FP8_INSTRUCTION_K if rule.is_lowered else rule.block_size
    for start in range(0, len(a), k_step):
        k_indices = range(start, min(start + k_step, len(a)))
        blocks += (
            _add_lowered_blocks(a, b, k_indices, c, rule) if rule.is_lowered else [add_block(a, b, k_indices, c, rule)]
        )
        c = blocks[-1].result
    return blocks


def _add_lowered_blocks(a: Sequence[float], b: Sequence[float], k_indices: range, c: float, rule: Rule) -> list[Block]:
    """fp8 lowered to fp16: the low half of each register, then the high half, then an IEEE addition of C."""
    low = add_block(a, b, [k for k in k_indices if k % 4 < 2], 0.0, rule)
    high = add_block(a, b, [k for k in k_indices if k % 4 >= 2], low.result, rule)
    terms = [c, high.result]
    result = round_to_accumulator(sum(terms), rule, to_nearest=True)
    return [low, high, Block(ks=[], terms=terms, kept=terms, unit=0.0, result=result)]
