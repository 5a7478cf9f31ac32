"""A `TiledArray` as a kernel sees it, and references to its tiles."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorcore.ptx import tracing
from tensorcore.ptx.tracing import Integer, Record, Value
from tensorcore.tile.block import Block
from tensorcore.tile.layout import Shape, SwizzledLayout
from tensorcore.tile.rasterization import TileScheduler
from tensorcore.tile.validation import describe, require


@dataclass(frozen=True, kw_only=True)
class ArrayLayout:
    """What a kernel is compiled for. Sizes and strides are run-time values."""

    dtype: np.dtype
    tile_shape: Shape
    is_transposed: bool  # whether columns are contiguous. A row in memory is then a column of the array.
    is_aligned: bool  # whether rows in memory are contiguous and start on 16-byte boundaries
    has_whole_vectors: bool  # whether they also end on them
    multicast_count: int

    @property
    def shared_layout(self) -> SwizzledLayout:
        return SwizzledLayout(shape=self.to_memory_order(self.tile_shape), itemsize=self.dtype.itemsize)

    @property
    def can_store_vectors(self) -> bool:
        """TMA clips a row to whole vectors, so it cannot store others."""
        return self.has_whole_vectors and not self.is_transposed

    def to_memory_order[Axes: tuple[Any, ...]](self, axes: Axes) -> Axes:
        """Swap the last two items if the array is transposed."""
        swapped: Any = (*axes[:-2], axes[-1], axes[-2])
        return swapped if self.is_transposed else axes


@dataclass(frozen=True, kw_only=True, eq=False)
class GlobalArray(Record):
    EXPORTS = ("shape", "dtype", "tile_shape", "tile_counts")

    block: Block
    layout: ArrayLayout
    load_map: Value | None
    store_map: Value | None
    address: Value
    shape: tuple[Value, ...]
    byte_strides: tuple[Value, ...]
    scheduler: TileScheduler

    def __str__(self) -> str:
        return f"a {len(self.shape)}-D {self.dtype} array with {self.tile_shape[0]}×{self.tile_shape[1]} tiles"

    @property
    def dtype(self) -> np.dtype:
        return self.layout.dtype

    @property
    def tile_shape(self) -> Shape:
        return self.layout.tile_shape

    @property
    def steps(self) -> tuple[int, ...]:
        """The elements from one tile to the next along each axis."""
        return (*[1] * (len(self.shape) - 2), *self.tile_shape)

    @property
    def tile_counts(self) -> tuple[Value, ...]:
        return tuple((size + (step - 1)) // step for size, step in zip(self.shape, self.steps, strict=True))

    def __getitem__(self, key: Any) -> "GlobalTile":
        """Integers select one tile. With one slice among them, the result is a sequence of tiles for a pipeline."""
        indices = list(key) if isinstance(key, tuple) else [key]
        rank = len(self.shape)
        require(len(indices) == rank, "TiledArray", f"{self} takes {rank} indices, not {len(indices)}")
        slices = {axis: index for axis, index in enumerate(indices) if isinstance(index, slice)}
        require(len(slices) <= 1, "TiledArray", f"at most one index of {self} can be a slice")
        count: Integer = 1
        for axis, index in slices.items():
            require(index.step is None, "TiledArray", f"a slice of {self} cannot have a step")
            indices[axis] = tracing.to_int32(index.start)
            stop = tracing.to_int32(tracing.minimum(index.stop, self.tile_counts[axis]))
            count = tracing.maximum(stop - indices[axis], 0)
        return GlobalTile(
            block=self.block,
            array=self,
            origin=tuple(tracing.to_int32(index) * step for index, step in zip(indices, self.steps, strict=True)),
            sequence_axis=next(iter(slices), None),
            count=tracing.to_int32(count),
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class GlobalTile(Record):
    """One tile, or `count` consecutive ones along `sequence_axis`. It may lie partly or wholly past the array's end."""

    EXPORTS = ("shape", "dtype", "origin", "count")

    block: Block
    array: GlobalArray
    origin: tuple[Value, ...]  # the index of the first element
    sequence_axis: int | None
    count: Value

    def __str__(self) -> str:
        return f"{'a tile' if self.sequence_axis is None else 'a sequence of tiles'} of {describe(self.array)}"

    @property
    def shape(self) -> Shape:
        return self.array.tile_shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def address(self) -> Value:
        offsets = (index * stride for index, stride in zip(self.origin, self.array.byte_strides, strict=True))
        return sum(offsets, self.array.address)

    @property
    def remaining_shape(self) -> tuple[Value, Value]:
        """The rows and columns from the origin to the array's end. No rows remain if any index is out of range."""
        remaining = [size - index for size, index in zip(self.array.shape, self.origin, strict=True)]
        row_count = remaining[-2]
        for index, remaining_count in zip(self.origin, remaining, strict=True):
            row_count = tracing.select((index >= 0) & (remaining_count > 0), row_count, 0)
        return row_count, remaining[-1]
