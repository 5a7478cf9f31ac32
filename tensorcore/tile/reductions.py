"""Reductions of register tiles: within each thread, then across lanes, then across warps through shared memory."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from tensorcore import ptx
from tensorcore.ptx import tracing
from tensorcore.ptx.tracing import Value, call, traced
from tensorcore.tile.block import allocate_shared, get_lane_index, get_warp_index, sync
from tensorcore.tile.elementwise import get_larger, get_smaller
from tensorcore.tile.register_tile import RegisterLayout, RegisterTile, check_register_tile, make_tile
from tensorcore.tile.validation import FLOAT32, INT32

type Combine = Callable[[Value, Value], Value]

#: By axis, the bits of the lane index that select an element along it.
_LANE_MASKS = ((4, 8, 16), (1, 2))


def _reduce_tile(operation: str, tile: Any, axis: int, combine: Combine) -> RegisterTile:
    layout = check_register_tile(operation, "tile", tile).layout
    result_layout = replace(layout, shape=(layout.shape[0], 1) if axis else (1, layout.shape[1]))
    elements = tile.get_elements()
    dtype = tracing.get_common_dtype(elements[0, 0], 0)
    values = [
        _reduce_pairwise(combine, (tracing.convert(elements[key], dtype) for key in elements if key[1 - axis] == index))
        for index in (layout.rows if axis else layout.columns)
    ]
    if layout.shape[axis] > 1:
        for lane_mask in _LANE_MASKS[axis]:
            values = [combine(value, _shuffle(value, lane_mask)) for value in values]
        values = _reduce_warps(result_layout, axis, combine, values)
    return make_tile(result_layout, dtype, values)


def _reduce_pairwise(combine: Combine, operands: Iterable[Value]) -> Value:
    """A tree has independent instructions to issue, where a chain would wait for each result."""
    values = list(operands)
    while len(values) > 1:
        values = [functools.reduce(combine, pair) for pair in itertools.batched(values, 2)]
    return values[0]


def _shuffle(value: Value, lane_mask: int) -> Value:
    return tracing.bitcast(call(ptx.shuffle_xor, tracing.bitcast(value, INT32), lane_mask), value.dtype)


def _reduce_warps(layout: RegisterLayout, axis: int, combine: Combine, values: list[Value]) -> list[Value]:
    """Combine the results of the warps that lie along `axis`. `layout` is that of the result."""
    block = layout.block
    warp_count = (block.warp_count_m, block.warp_count_n)[axis]
    if warp_count == 1:
        return values
    warp_bytes = layout.shape[1 - axis] * FLOAT32.itemsize
    scratch = allocate_shared(warp_count * warp_bytes, 4, "the partial results of a reduction", is_scratch=True)
    origin = scratch + layout.get_thread_origin()[1 - axis] * FLOAT32.itemsize
    addresses = [origin + position[1 - axis] * FLOAT32.itemsize for position in layout.positions]
    warp_index = get_warp_index() % block.warp_count_n if axis else get_warp_index() // block.warp_count_n
    is_writer = (get_lane_index() & sum(_LANE_MASKS[axis])) == 0
    sync()
    for address, value in zip(addresses, values, strict=True):
        bits = tracing.bitcast(value, INT32)
        call(ptx.store("shared", 4), address + warp_index * warp_bytes, [bits], guard=is_writer)
    sync()

    def load_partial(address: Value) -> Value:
        registers: list[Value] = []
        call(ptx.load("shared", 4), registers, address)
        return tracing.bitcast(registers[0], values[0].dtype)

    return [
        _reduce_pairwise(combine, (load_partial(address + warp * warp_bytes) for warp in range(warp_count)))
        for address in addresses
    ]


@traced
def row_sum(tile: Any) -> RegisterTile:
    """The sum of each row of an M × N register tile, with shape (M, 1)."""
    return _reduce_tile("row_sum", tile, 1, operator.add)


@traced
def row_max(tile: Any) -> RegisterTile:
    """The largest element of each row, with shape (M, 1). NaNs are ignored."""
    return _reduce_tile("row_max", tile, 1, get_larger)


@traced
def row_min(tile: Any) -> RegisterTile:
    """The smallest element of each row, with shape (M, 1). NaNs are ignored."""
    return _reduce_tile("row_min", tile, 1, get_smaller)


@traced
def column_sum(tile: Any) -> RegisterTile:
    """The sum of each column of an M × N register tile, with shape (1, N)."""
    return _reduce_tile("column_sum", tile, 0, operator.add)


@traced
def column_max(tile: Any) -> RegisterTile:
    """The largest element of each column, with shape (1, N). NaNs are ignored."""
    return _reduce_tile("column_max", tile, 0, get_larger)


@traced
def column_min(tile: Any) -> RegisterTile:
    """The smallest element of each column, with shape (1, N). NaNs are ignored."""
    return _reduce_tile("column_min", tile, 0, get_smaller)
