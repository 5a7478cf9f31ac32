"""How Volta splits a 16×16×16 WMMA multiply into HMMA machine instructions.

After Raihan, Goli and Aamodt, "Modeling Deep Learning Accelerator Enabled GPUs" (2019). Four consecutive lanes are a
threadgroup, and threadgroups g and g + 4 are an octet, which shares its operands and owns an 8×8 quadrant of the
result. Each of four sets consumes four values of K, in four steps with an fp32 accumulator and two with fp16.
"""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from tensorcore.simulator.matrices import mma


class ThreadgroupTile(NamedTuple):
    """The tile of the result that one threadgroup updates in one step."""

    threadgroup: int
    rows: slice
    columns: slice

    @property
    def octet(self) -> int:
        return self.threadgroup % 4

    @property
    def lanes(self) -> range:
        return range(4 * self.threadgroup, 4 * self.threadgroup + 4)


class HmmaStep(NamedTuple):
    """One HMMA instruction, and the accumulator after it."""

    set: int
    step: int
    ks: slice
    shares: list[ThreadgroupTile]
    accumulator: np.ndarray


def hmma_steps(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> Iterator[HmmaStep]:
    """Run a @ b + c on 16×16 matrices, one HMMA at a time. The last step's accumulator is a V100's result."""
    if not a.shape == b.shape == c.shape == (16, 16):
        raise ValueError(f"Volta's multiply takes 16×16 matrices, not {a.shape}, {b.shape} and {c.shape}")
    row_count = 4 if c.dtype == np.float16 else 2
    for set_index in range(4):
        k_slice = slice(4 * set_index, 4 * set_index + 4)
        for step, (column_offset, row_offset) in enumerate(product((0, 4), range(0, 4, row_count))):
            c = c.copy()
            tiles = []
            for threadgroup in range(8):
                half, octet = divmod(threadgroup, 4)
                first_row = octet % 2 * 8 + half * 4 + row_offset
                first_column = octet // 2 * 8 + column_offset
                rows = slice(first_row, first_row + row_count)
                columns = slice(first_column, first_column + 4)
                c[rows, columns] = mma(a[rows, k_slice], b[k_slice, columns], c[rows, columns], gpu="v100")
                tiles.append(ThreadgroupTile(threadgroup=threadgroup, rows=rows, columns=columns))
            yield HmmaStep(set=set_index, step=step, ks=k_slice, shares=tiles, accumulator=c)
