"""Tiles that are distributed over a block's registers, in the layout of the tensor cores' accumulators.

Warps take 16 rows each, in rotation. Of each 8 × 8 part of those, a lane holds two adjacent columns of one row.
Along an axis of length 1, every thread holds the same element.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorcore import ptx
from tensorcore.dtypes import get_ptx_type
from tensorcore.ptx import tracing
from tensorcore.ptx.tracing import Record, Scalar, Value, call, traced
from tensorcore.tile.block import Block, get_block, get_lane_index, get_warp_index
from tensorcore.tile.layout import FRAGMENT_SIZE, Shape
from tensorcore.tile.validation import (
    BOOL,
    FLOAT16,
    FLOAT32,
    INT32,
    OPERAND_DTYPES,
    REGISTER_DTYPES,
    check_constant,
    check_dtype,
    check_shape,
    describe,
    require,
)

_MAX_UNROLLED_EXPONENT = 4

#: A row and a column, relative to the thread's first element. It identifies a register.
type Position = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class RegisterLayout:
    block: Block
    shape: Shape

    def check(self, operation: str) -> "RegisterLayout":
        """The conditions are those of all targets, so that a kernel that compiles for one compiles for the others."""
        multiples = (FRAGMENT_SIZE * self.block.warp_count, FRAGMENT_SIZE * self.block.options.warp_count_n)
        for name, size, multiple in zip(("rows", "columns"), self.shape, multiples, strict=True):
            message = (
                f"{self.block.thread_count} threads cannot hold a {self.shape[0]}×{self.shape[1]} register tile: "
                f"its {name} must be 1 or a multiple of {multiple}"
            )
            require(size == 1 or size % multiple == 0, operation, message)
        return self

    @property
    def fragment_rows(self) -> range:
        return range(0, self.shape[0], FRAGMENT_SIZE * self.block.warp_count_m)

    @property
    def fragment_columns(self) -> range:
        return range(0, max(self.shape[1] // self.block.warp_count_n, 1), FRAGMENT_SIZE)

    @property
    def rows(self) -> list[int]:
        return [0] if self.shape[0] == 1 else [row + offset for row in self.fragment_rows for offset in (0, 8)]

    @property
    def columns(self) -> list[int]:
        offsets = (0,) if self.shape[1] == 1 else (0, 1, 8, 9)
        return [column + offset for column in self.fragment_columns for offset in offsets]

    @property
    def positions(self) -> list[Position]:
        return list(itertools.product(self.rows, self.columns))

    def get_warp_origin(self) -> tuple[Value, Value]:
        warp = get_warp_index()
        warp_count_n = self.block.warp_count_n
        return warp // warp_count_n * FRAGMENT_SIZE, warp % warp_count_n * (self.shape[1] // warp_count_n)

    def get_thread_origin(self) -> tuple[Value, Value]:
        row, column = self.get_warp_origin()
        lane = get_lane_index()
        return (row + (lane >> 2)) * int(self.shape[0] > 1), (column + (lane & 3) * 2) * int(self.shape[1] > 1)


def list_fragment_pairs(row: int, column: int) -> list[Position]:
    """Return where each pair of a 16 × 16 fragment starts, in the order of `ldmatrix` and of an A operand."""
    return [(row, column), (row + 8, column), (row, column + 8), (row + 8, column + 8)]


def _make_operator(symbol: str, function: Callable[..., Value], is_reflected: bool = False) -> Callable[..., Any]:
    def apply_operator(*operands: Any) -> "RegisterTile":
        return map_elements(symbol, function, *(operands[::-1] if is_reflected else operands))

    return apply_operator


def _make_arithmetic(symbol: str, function: Callable[..., Value], is_reflected: bool = False) -> Callable[..., Any]:
    def compute(*values: Value) -> Value:
        """Booleans count as integers, and `/` gives floats."""
        dtype = FLOAT32 if symbol == "/" else tracing.get_common_dtype(*values, 0)
        return function(*(tracing.convert(value, dtype) for value in values))

    return _make_operator(symbol, compute, is_reflected)


def _make_numba_arithmetic(symbol: str, function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    """Numba gives `function` Python's meaning for negative operands. Its result is narrowed to their type."""

    def compute(*values: Value) -> Value:
        return tracing.convert(call(function, *values), values[0].dtype)

    return _make_arithmetic(symbol, compute, is_reflected)


@dataclass(frozen=True, kw_only=True, eq=False)
class RegisterTile(Record):
    """An immutable matrix. `registers` is in the order of `layout.positions`, and holds 16-bit elements in pairs."""

    EXPORTS = ("shape", "dtype")
    JOINED_FLAG = "is_pending"

    block: Block
    shape: Shape
    dtype: np.dtype
    is_pending: bool = False  # whether a `wgmma` may still be writing the registers
    registers: tuple[Value, ...]

    def __str__(self) -> str:
        return f"a {self.shape[0]}×{self.shape[1]} {self.dtype} register tile"

    @property
    def layout(self) -> RegisterLayout:
        return RegisterLayout(block=self.block, shape=self.shape)

    def get_elements(self) -> dict[Position, Value]:
        """Return this thread's elements, with 16-bit ones widened. This waits for a pending product."""
        values: Iterable[Value] = wait(self).registers
        if self.dtype in OPERAND_DTYPES:
            values = [widen(word >> shift, self.dtype) for word in values for shift in (0, 16)]
        return dict(zip(self.layout.positions, values, strict=False))

    def get_pairs(self) -> dict[Position, Value]:
        """Return the registers of a 16-bit tile, by the position of their first element."""
        return dict(zip(self.layout.positions[::2], self.registers, strict=True))

    def __pow__(self, exponent: Any) -> "RegisterTile":
        if type(exponent) is int and 2 <= exponent <= _MAX_UNROLLED_EXPONENT:
            return functools.reduce(operator.mul, [self] * exponent)
        return _make_numba_arithmetic("**", operator.pow)(self, exponent)

    __add__ = __radd__ = _make_arithmetic("+", operator.add)
    __mul__ = __rmul__ = _make_arithmetic("*", operator.mul)
    __sub__ = _make_arithmetic("-", operator.sub)
    __rsub__ = _make_arithmetic("-", operator.sub, is_reflected=True)
    __truediv__ = _make_arithmetic("/", operator.truediv)
    __rtruediv__ = _make_arithmetic("/", operator.truediv, is_reflected=True)
    __neg__ = _make_arithmetic("-", lambda value: value * -1)
    __abs__ = _make_numba_arithmetic("abs", abs)
    __floordiv__ = _make_numba_arithmetic("//", operator.floordiv)
    __rfloordiv__ = _make_numba_arithmetic("//", operator.floordiv, is_reflected=True)
    __mod__ = _make_numba_arithmetic("%", operator.mod)
    __rmod__ = _make_numba_arithmetic("%", operator.mod, is_reflected=True)
    __rpow__ = _make_numba_arithmetic("**", operator.pow, is_reflected=True)
    __lshift__ = _make_arithmetic("<<", operator.lshift)
    __rlshift__ = _make_arithmetic("<<", operator.lshift, is_reflected=True)
    __rshift__ = _make_arithmetic(">>", operator.rshift)
    __rrshift__ = _make_arithmetic(">>", operator.rshift, is_reflected=True)
    __and__ = __rand__ = _make_operator("&", operator.and_)
    __or__ = __ror__ = _make_operator("|", operator.or_)
    __xor__ = __rxor__ = _make_operator("^", operator.xor)
    __invert__ = _make_operator("~", operator.invert)
    __lt__ = _make_operator("<", operator.lt)
    __le__ = _make_operator("<=", operator.le)
    __gt__ = _make_operator(">", operator.gt)
    __ge__ = _make_operator(">=", operator.ge)
    __eq__ = _make_operator("==", operator.eq)
    __ne__ = _make_operator("!=", operator.ne)


def widen(bits: Value, dtype: np.dtype) -> Value:
    """Return the float32 value of the low 16 bits."""
    return call(ptx.from_f16, bits) if dtype == FLOAT16 else tracing.bitcast(bits << 16, FLOAT32)


def _pack_pair(block: Block, dtype: np.dtype, low: Value, high: Value) -> Value:
    if not block.is_turing:
        return call(ptx.pack(get_ptx_type(dtype)), low, high)
    narrow = ptx.to_f16 if dtype == FLOAT16 else ptx.to_bf16
    return call(ptx.join_halves, call(narrow, low), call(narrow, high))


def make_tile(layout: RegisterLayout, dtype: np.dtype, elements: Iterable[Scalar]) -> RegisterTile:
    """Return a tile of `elements`, which are in the order of `layout.positions`, converted to `dtype`."""
    values = [tracing.convert(element, FLOAT32 if dtype in OPERAND_DTYPES else dtype) for element in elements]
    if dtype in OPERAND_DTYPES:
        values = [_pack_pair(layout.block, dtype, pair[0], pair[-1]) for pair in itertools.batched(values, 2)]
    return RegisterTile(block=layout.block, shape=layout.shape, dtype=dtype, registers=tuple(values))


def to_element(operation: str, number: Any) -> Value:
    """Convert a number to bool, int32 or float32, the types in which tiles compute."""
    is_number = isinstance(number, int | float) or (isinstance(number, Value) and number.is_number)
    require(is_number, operation, f"expected a register tile or a number, not {describe(number)}")
    if isinstance(number, Value) and number.dtype in OPERAND_DTYPES:
        return call(ptx.widen, number)
    dtype = tracing.get_common_dtype(number)
    return tracing.convert(number, dtype if dtype in (BOOL, FLOAT32) else INT32)


def map_elements(operation: str, function: Callable[..., Value], *operands: Any) -> RegisterTile:
    """Apply `function` to the elements of register tiles and numbers, which broadcast as in NumPy."""
    tiles = [operand for operand in operands if isinstance(operand, RegisterTile)]
    require(tiles, operation, f"expected a register tile among {describe(operands)}")
    shape = (max(tile.shape[0] for tile in tiles), max(tile.shape[1] for tile in tiles))
    can_broadcast = all(tile.shape[axis] in (1, shape[axis]) for tile in tiles for axis in (0, 1))
    require(can_broadcast, operation, f"cannot broadcast {' with '.join(map(str, tiles))}")
    layout = RegisterLayout(block=tiles[0].block, shape=shape)

    def broadcast(operand: Any) -> list[Value]:
        if not isinstance(operand, RegisterTile):
            return [to_element(operation, operand)] * len(layout.positions)
        elements = operand.get_elements()
        has_rows, has_columns = (size > 1 for size in operand.shape)
        return [elements[row * has_rows, column * has_columns] for row, column in layout.positions]

    results = list(map(function, *map(broadcast, operands)))
    return make_tile(layout, results[0].dtype, results)


def check_register_tile(operation: str, name: str, operand: Any) -> RegisterTile:
    require(isinstance(operand, RegisterTile), operation, f"`{name}` must be a register tile, not {describe(operand)}")
    return operand


def _fill_tile(operation: str, shape: Any, value: Any, dtype: Any) -> RegisterTile:
    check_dtype(operation, dtype, REGISTER_DTYPES)
    layout = RegisterLayout(block=get_block(), shape=check_shape(operation, shape)).check(operation)
    return make_tile(layout, dtype, [to_element(operation, value)] * len(layout.positions))


@traced
def full(shape: Any, value: Any, dtype: Any = FLOAT32) -> RegisterTile:
    """A register tile in which every element is `value`."""
    return _fill_tile("full", shape, value, dtype)


@traced
def zeros(shape: Any, dtype: Any = FLOAT32) -> RegisterTile:
    """A register tile of zeros."""
    return _fill_tile("zeros", shape, 0, dtype)


@traced
def cast(tile: Any, dtype: Any) -> RegisterTile:
    """Convert a register tile. Floats round to nearest, and to integers towards zero."""
    check_dtype("cast", dtype, REGISTER_DTYPES)
    if check_register_tile("cast", "tile", tile).dtype == dtype:
        return wait(tile)
    return make_tile(tile.layout, dtype, tile.get_elements().values())


def _make_indices(operation: str, tile: Any, axis: int) -> RegisterTile:
    row_count, column_count = check_register_tile(operation, "tile", tile).shape
    layout = replace(tile.layout, shape=(1, column_count) if axis else (row_count, 1))
    origin = layout.get_thread_origin()[axis]
    return make_tile(layout, INT32, [origin + position[axis] for position in layout.positions])


@traced
def row_indices(tile: Any) -> RegisterTile:
    """The int32 index of each row of an M × N register tile, with shape (M, 1)."""
    return _make_indices("row_indices", tile, 0)


@traced
def column_indices(tile: Any) -> RegisterTile:
    """The int32 index of each column of an M × N register tile, with shape (1, N)."""
    return _make_indices("column_indices", tile, 1)


def pin_registers(registers: Iterable[Value]) -> list[Value]:
    """Return the same values, which the compiler can neither compute after this point nor read before it."""
    pinned = list(registers)
    call(ptx.pin(len(pinned), pinned[0].dtype == FLOAT32), pinned)
    return pinned


@traced
def wait(tile: Any, pending: Any = 0) -> RegisterTile:
    """Return the result of a product once it is complete. The `pending` products that were started last may go on.

    Any other use of a product's result waits for all products.
    """
    check_constant("wait", "pending", pending, range(8))
    if not check_register_tile("wait", "tile", tile).is_pending:
        return tile
    call(ptx.wgmma_wait, pending)
    return replace(tile, is_pending=False, registers=tuple(pin_registers(tile.registers)))


@traced
def pin(tile: Any) -> RegisterTile:
    """Return `tile`, computed before any later operation starts. Use it on work that should overlap a product.

    Otherwise the assembler may move a later `wait` ahead of that work.
    """
    tile = wait(check_register_tile("pin", "tile", tile))
    if not tile.block.is_hopper or tile.dtype == BOOL:
        return tile
    registers = pin_registers(tile.registers)
    # The assembler schedules within basic blocks, and this loop, which never runs, ends one. A branch to a trap would
    # too, but it limits consumer warpgroups to the registers that they have before `setmaxnreg`.
    with tracing.loop_while(lambda: call(ptx.opaque, tracing.read_special_register("nctaid.x")) == 0):
        call(ptx.warp_sync)
    return replace(tile, registers=tuple(registers))
