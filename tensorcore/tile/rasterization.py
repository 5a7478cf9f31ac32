"""The order in which blocks take the tiles of an output."""

from typing import NamedTuple

from numba import int32

from tensorcore import ptx
from tensorcore.tile.division import FastDivmod, fast_divmod, make_fast_divmod


class TileScheduler(NamedTuple):
    """Rasterizes tiles so that operands stay in L2: along M within a group of `group_m` tiles, then along N."""

    tile_count: int  # The tiles of one multicast cluster count as one.
    tiles_per_batch: FastDivmod
    tiles_per_group: FastDivmod
    group_m: FastDivmod
    last_group_m: FastDivmod
    full_group_count: int


def make_tile_scheduler(batch_count: int, tile_count_m: int, tile_count_n: int, group_m: int) -> TileScheduler:
    return TileScheduler(
        tile_count=batch_count * tile_count_m * tile_count_n,
        tiles_per_batch=make_fast_divmod(tile_count_m * tile_count_n),
        tiles_per_group=make_fast_divmod(group_m * tile_count_n),
        group_m=make_fast_divmod(group_m),
        last_group_m=make_fast_divmod(tile_count_m % group_m or group_m),
        full_group_count=tile_count_m // group_m,
    )


@ptx.device
def get_tile_indices(scheduler: TileScheduler, tile_index: int) -> tuple[int, int, int]:
    """Return the batch of a tile, and its indices along M and N."""
    batch, index_in_batch = fast_divmod(tile_index, scheduler.tiles_per_batch)
    group, index_in_group = fast_divmod(index_in_batch, scheduler.tiles_per_group)
    group_m = scheduler.group_m if group < scheduler.full_group_count else scheduler.last_group_m
    tile_n_index, m_index_in_group = fast_divmod(index_in_group, group_m)
    return batch, int32(group * scheduler.group_m.value + m_index_in_group), tile_n_index
