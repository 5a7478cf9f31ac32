"""PTX special registers, each a function of the launch geometry and the thread's position in it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorcore.simulator.execution.state import RANK_SHIFT

type LaneValues = Any  # an integer, or an integer array that broadcasts to [block, warp, lane]


class ThreadGeometry(NamedTuple):
    """All threads of a cluster. `rank` and `thread` broadcast to [block, warp, lane]."""

    rank: np.ndarray
    thread: np.ndarray
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...]
    dynamic_shared_bytes: int
    total_shared_bytes: int
    multiprocessor_count: int
    parameter_address: int

    @property
    def lane(self) -> np.ndarray:
        return self.thread % 32


def unravel_index(index: LaneValues, shape: tuple[int, ...]) -> tuple[LaneValues, LaneValues, LaneValues]:
    """Split a linear index into x, y and z, where x varies fastest."""
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


def _make_xyz_registers(
    name: str, get_vector: Callable[[ThreadGeometry], LaneValues]
) -> dict[str, Callable[[ThreadGeometry], LaneValues]]:
    def make_component(axis: int) -> Callable[[ThreadGeometry], LaneValues]:
        return lambda threads: get_vector(threads)[axis]

    return {f"%{name}.{letter}": make_component(axis) for axis, letter in enumerate("xyz")}


SPECIAL_REGISTERS: dict[str, Callable[[ThreadGeometry], LaneValues]] = {
    **_make_xyz_registers("tid", lambda threads: unravel_index(threads.thread, threads.block)),
    **_make_xyz_registers("ntid", lambda threads: threads.block),
    **_make_xyz_registers("nctaid", lambda threads: threads.grid),
    **_make_xyz_registers("cluster_ctaid", lambda threads: unravel_index(threads.rank, threads.cluster)),
    **_make_xyz_registers("cluster_nctaid", lambda threads: threads.cluster),
    **_make_xyz_registers("nclusterid", lambda threads: np.floor_divide(threads.grid, threads.cluster)),
    "%cluster_ctarank": lambda threads: threads.rank,
    "%cluster_nctarank": lambda threads: threads.rank.size,
    "%is_explicit_cluster": lambda threads: threads.rank.size > 1,
    "%laneid": lambda threads: threads.lane,
    "%warpid": lambda threads: threads.thread // 32,
    "%nwarpid": lambda threads: 64,
    "%smid": lambda threads: threads.rank,
    "%nsmid": lambda threads: threads.multiprocessor_count,
    "%gridid": lambda threads: 0,
    "%lanemask_eq": lambda threads: 1 << threads.lane,
    "%lanemask_lt": lambda threads: (1 << threads.lane) - 1,
    "%lanemask_le": lambda threads: (2 << threads.lane) - 1,
    "%lanemask_gt": lambda threads: -2 << threads.lane,
    "%lanemask_ge": lambda threads: -1 << threads.lane,
    "%dynamic_smem_size": lambda threads: threads.dynamic_shared_bytes,
    "%total_smem_size": lambda threads: threads.total_shared_bytes,
    # Pseudo-registers for decoders, which PTX cannot name.
    "shared base": lambda threads: threads.rank << RANK_SHIFT,
    "param base": lambda threads: threads.parameter_address,
    "warpgroup": lambda threads: threads.thread // 128,
    "is first warp": lambda threads: threads.thread % 128 < 32,
}
