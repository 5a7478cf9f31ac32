"""Division by a run-time constant. The GPU has no instruction for integer division."""

from typing import NamedTuple

import numpy as np
from numba import int32, uint32

from tensorcore import ptx


class FastDivmod(NamedTuple):
    """A positive divisor, with the reciprocal that turns division by it into a multiplication and a shift."""

    value: int
    multiplier: np.uint32
    shift: int


def make_fast_divmod(divisor: int) -> FastDivmod:
    shift = (divisor - 1).bit_length()
    return FastDivmod(value=divisor, multiplier=np.uint32(2**32 * (2**shift - divisor) // divisor + 1), shift=shift)


@ptx.device
def fast_divmod(dividend: int, divisor: FastDivmod) -> tuple[int, int]:
    """`divmod` for a dividend from 0 to 2^31 - 1."""
    product = uint32(ptx.multiply_high(dividend, divisor.multiplier) + uint32(dividend))
    quotient = int32(product >> uint32(divisor.shift))
    return quotient, int32(dividend - quotient * divisor.value)
