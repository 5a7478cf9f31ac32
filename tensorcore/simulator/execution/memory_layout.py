"""The memory layout of a module's variables and a kernel's parameters."""

import math
import struct
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tensorcore.simulator.errors import PtxError
from tensorcore.simulator.execution.syntax import FloatLiteral, Function, Module, Name, Operand, SymbolOffset, Variable

SHARED_START = 1024  # the GPU reserves the first KiB
GAP_BYTES = 1024  # padding that exposes overruns between variables, and preserves banks and swizzles
MAX_SHARED_GAPS = 16  # more would exceed the address range of a wgmma descriptor


def round_up(size_bytes: int, multiple: int) -> int:
    return -(-size_bytes // multiple) * multiple


def allocate_aligned(size_bytes: int, alignment: int = 1024) -> np.ndarray:
    """Return `size_bytes` zeroed bytes whose address is a multiple of `alignment`."""
    padded = np.zeros(size_bytes + alignment, np.uint8)
    return padded[-padded.ctypes.data % alignment :][:size_bytes]


class Allocator:
    """Keeps alive the arrays whose addresses compiled code holds."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []

    def allocate(self, *shape: int, dtype: DTypeLike = np.int64) -> np.ndarray:
        self._arrays.append(allocate_aligned(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape))
        return self._arrays[-1]

    def store_integers(self, values: ArrayLike) -> int:
        """Copy `values` to a retained int64 array, and return its address."""
        self._arrays.append(np.array(values, np.int64))
        return self._arrays[-1].ctypes.data


def set_fields(records: np.ndarray, /, **fields: ArrayLike) -> None:
    for name, value in fields.items():
        records[name] = value


def assign_offsets(
    variables: Iterable[Variable], start: int = 0, gap_bytes: int = 0
) -> tuple[dict[Variable, int], int]:
    """Lay out `variables` in order from `start`. Return their offsets and the end offset."""
    offsets = {}
    for variable in variables:
        offsets[variable] = round_up(start, variable.alignment)
        start = offsets[variable] + variable.size_bytes + gap_bytes
    return offsets, start


def encode_literal(value: int | FloatLiteral, width: int) -> int:
    """Return the bit pattern of a literal as an operand of `width` bits."""
    if not isinstance(value, FloatLiteral):
        return value
    if width == value.width or width not in (32, 64):
        return value.bits
    (number,) = struct.unpack("<f" if value.width == 32 else "<d", value.bits.to_bytes(value.width // 8, "little"))
    with np.errstate(over="ignore"):
        return int(np.array(number, f"f{width // 8}").view(f"u{width // 8}"))


class MemoryLayout:
    """`offsets` maps global and constant variables to host addresses, and others to offsets in their state space."""

    def __init__(self, module: Module, entry: Function) -> None:
        self.offsets, self.parameter_bytes = assign_offsets(entry.parameters)
        shared = [variable for variable in module.variables if variable.space == "shared"]
        self.static_shared = [variable for variable in shared if variable.size_bytes]
        self.static_shared_bytes = assign_offsets(self.static_shared)[1]
        offsets, end = assign_offsets(
            self.static_shared, SHARED_START, GAP_BYTES if len(shared) <= MAX_SHARED_GAPS else 0
        )
        dynamic = [variable for variable in shared if not variable.size_bytes]
        self.dynamic_shared_start = round_up(end, max([16, *(variable.alignment for variable in dynamic)]))
        self.offsets |= offsets | dict.fromkeys(dynamic, self.dynamic_shared_start)

        self.data = {
            variable: allocate_aligned(variable.size_bytes, max(variable.alignment, 16))
            for variable in module.variables
            if variable.space != "shared"
        }
        self.offsets |= {variable: data.ctypes.data for variable, data in self.data.items()}
        for variable, data in self.data.items():
            values = [self._encode_initializer(value, variable) % (1 << 64) for value in variable.initializer]
            items = np.array(values, np.uint64).astype(f"<u{variable.item_bytes}").view(np.uint8)
            data[: len(items)] = items

    def _encode_initializer(self, value: Operand, variable: Variable) -> int:
        name, offset = value if isinstance(value, SymbolOffset) else (value, 0)
        if not isinstance(name, Name):
            return encode_literal(value, 8 * variable.item_bytes)
        if name.resolve() not in self.data:
            raise PtxError(
                f"{variable.name} is initialized to the address of {name.text}, which is not a global variable"
            )
        return self.offsets[name.resolve()] + offset

    def list_shared_ranges(self, dynamic_bytes: int) -> list[tuple[int, int]]:
        """Return the offset and the size in bytes of each shared array."""
        static = [(self.offsets[variable], variable.size_bytes) for variable in self.static_shared]
        return [*static, (self.dynamic_shared_start, dynamic_bytes)]
