"""The loop of a block over its tiles of an output."""

from dataclasses import dataclass
from typing import Any

from tensorcore.ptx import tracing
from tensorcore.ptx.tracing import Record, Value, Variable, call, traced
from tensorcore.tile.block import get_cluster_rank
from tensorcore.tile.global_tile import GlobalArray
from tensorcore.tile.rasterization import get_tile_indices
from tensorcore.tile.validation import describe, require


@dataclass(frozen=True, kw_only=True, eq=False)
class Schedule(Record):
    array: GlobalArray
    tile_index: Variable

    def advance(self) -> tuple[Value, tuple[Value, ...]]:
        block = self.array.block
        with tracing.on_edge("latch"):
            self.tile_index.add(tracing.read_special_register("nctaid.x") // block.cluster_size)
        tile_index = self.tile_index.get()
        batch, m_index, n_index = call(get_tile_indices, self.array.scheduler, tile_index)
        indices = [m_index * block.cluster_size + get_cluster_rank(block), n_index]
        for size in reversed(self.array.shape[1:-2]):
            divisor = tracing.maximum(size, 1)
            indices.insert(0, batch % divisor)
            batch //= divisor
        has_batch = len(self.array.shape) > 2
        return tile_index < self.array.scheduler.tile_count, (*[batch] * has_batch, *indices)


@traced
def schedule(array: Any) -> Schedule:
    """Iterate over this block's share of the tile indices of `array`, in an order that keeps operands in L2.

    Any one-dimensional grid covers every tile once. The blocks of a cluster get adjacent tiles of one column, the
    last of which may lie past the array's end.
    """
    require(isinstance(array, GlobalArray), "schedule", f"`array` must be a TiledArray, not {describe(array)}")
    first_index = tracing.read_special_register("ctaid.x") // array.block.cluster_size
    return Schedule(array=array, tile_index=Variable.allocate(first_index))
