"""Index arithmetic. The GPU has no instruction for integer division."""

from numba import int32, uint32

from tensorcore import ptx
from tensorcore.tile.division import FastDivmod, fast_divmod, make_fast_divmod

__all__ = ["FastDivmod", "fast_divmod", "get_serpentine_index", "make_fast_divmod", "unsigned_divmod"]


@ptx.device
def unsigned_divmod(dividend: int, constant: int) -> tuple[int, int]:
    """`divmod` of a non-negative dividend by a constant, without the corrections for Python's signed semantics."""
    quotient = uint32(dividend) // uint32(constant)
    return int32(quotient), int32(dividend - int32(quotient) * constant)


@ptx.device
def get_serpentine_index(row: int, index: int, count: int) -> int:
    """Reverse `index` in odd rows. Consecutive FMAs then share an operand, which avoids register bank conflicts."""
    return count - 1 - index if row & 1 else index
