"""A kernel's arguments: the copies of host arrays, the parameter block, and the memory that the kernel may access."""

import ctypes
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.cuda import api, args, config, types
from numba.cuda.core.errors import NumbaPerformanceWarning
from numba.cuda.cudadrv.driver import is_device_memory
from numba.cuda.typing.typeof import typeof

from tensorcore.jit.simulated_driver import memory
from tensorcore.jit.simulated_launch import MemoryRange

type WriteBacks = list[Callable[[], object]]


class ArrayPointer(int):
    """The data pointer of an array argument. It keeps the array, since a kernel may access only that array's span."""

    array: np.ndarray


@dataclass(frozen=True)
class ArrayArgument:
    """The counterpart of Numba's `In`, `Out` and `InOut`."""

    hint: args.ArgHint

    def to_device(self, write_backs: WriteBacks, stream: object = 0) -> SimpleNamespace:
        """Return the fields of a `StridedMemoryView` that Numba reads."""
        value = self.hint.value
        is_host_value = isinstance(value, np.ndarray | np.void) and not is_device_memory(value)
        array = self._copy_to_device(write_backs) if is_host_value else view_device_array(value)
        pointer = ArrayPointer(array.ctypes.data)
        pointer.array = array
        layout = SimpleNamespace(strides_in_bytes=array.strides, is_contiguous_c=True, is_contiguous_f=True)
        return SimpleNamespace(ptr=pointer, shape=array.shape, dtype=array.dtype, size=array.size, _layout=layout)

    def _copy_to_device(self, write_backs: WriteBacks) -> np.ndarray:
        host_array = _view_host_value(self.hint.value)
        start, size_bytes = memory.get_array_span(host_array)
        allocation = memory.allocate(None, size_bytes)
        address = allocation.address + host_array.ctypes.data - start
        array = memory.view_memory(address, host_array.shape, host_array.strides, host_array.dtype, allocation)
        if getattr(self.hint, "copy_input", True):
            if config.CUDA_WARN_ON_IMPLICIT_COPY and not config.DISABLE_PERFORMANCE_WARNINGS:
                message = "Host array used in CUDA kernel will incur copy overhead to/from device."
                warnings.warn(NumbaPerformanceWarning(message), stacklevel=1)
            ctypes.memmove(allocation.address, start, size_bytes)
        if isinstance(self.hint, args.Out):
            write_backs.append(functools.partial(_copy_to_host, array, host_array))
        return array


def wrap_argument(value: object) -> ArrayArgument:
    return ArrayArgument(args.wrap_arg(value))


def view_device_array(value: Any) -> np.ndarray:
    """Return a NumPy view of anything in the simulated GPU's memory. Raise TypeError for an array on a real GPU."""
    if isinstance(value, np.ndarray):
        return value
    if not is_device_memory(value) and hasattr(value, "__cuda_array_interface__"):
        return view_device_array(api.as_cuda_array(value))
    if is_device_memory(value) and (array := memory.view_device_memory(value)) is not None:
        return array
    raise TypeError(
        f"inside `tc.simulate()` a kernel cannot use a {type(value).__name__} that is not in the simulated GPU's "
        "memory, such as one on a GPU: pass a NumPy array, or call `cuda.to_device` inside the block"
    )


def check_array_types(overload: Any, values: Sequence[object], kernel_name: str) -> None:
    """Numba does not check the arrays of a kernel with one signature, and a GPU would misread their memory."""
    if len(values) < len(overload.argument_types):
        raise TypeError(f"the arguments fit no signature of {kernel_name}: it takes {len(overload.argument_types)}")
    for index, (declared_type, value) in enumerate(zip(overload.argument_types, values, strict=False)):
        if isinstance(declared_type, types.Array) and isinstance(value, np.ndarray):
            is_in_order = {"C": value.flags.c_contiguous, "F": value.flags.f_contiguous}.get(declared_type.layout, True)
            is_number = isinstance(declared_type.dtype, types.Number)
            has_item_size = not is_number or declared_type.dtype.bitwidth == 8 * value.itemsize
            if not (is_in_order and has_item_size and value.ndim == declared_type.ndim):
                raise TypeError(
                    f"the arguments fit no signature of {kernel_name}: "
                    f"argument {index} is {typeof(value)}, not {declared_type}"
                )


def list_array_ranges(arrays: Sequence[object]) -> list[MemoryRange]:
    return [memory.get_array_span(view_device_array(array)) for array in arrays]


def list_accessible_ranges(values: Sequence[object]) -> list[MemoryRange]:
    """Return the span of each array, and each whole allocation that another argument points into."""
    ranges = []
    for value in values:
        if isinstance(value, ArrayPointer):
            ranges.append(memory.get_array_span(value.array))
        elif len(data := _encode_parameter(value)) == 8 and (address := int.from_bytes(data, "little")) >> 20:
            allocations = [allocation for allocation in memory.list_allocations() if allocation.contains(address, 1)]
            ranges += [(allocation.address, allocation.size) for allocation in allocations]
    return ranges


def pack_parameters(values: Sequence[object]) -> bytes:
    """Lay out the values that Numba passes to the driver, each aligned to its size."""
    block = bytearray()
    for data in map(_encode_parameter, values):
        block += bytes(-len(block) % len(data)) + data
    return bytes(block)


def _encode_parameter(value: Any) -> bytes:
    if isinstance(value, int) and not isinstance(value, bool):
        return (value % (1 << 64)).to_bytes(8, "little")
    return np.asarray(value).tobytes() if isinstance(value, bool | np.generic) else bytes(value)


def _view_host_value(value: np.ndarray | np.void) -> np.ndarray:
    """View an array, or one element of a structured array, which Numba passes by reference."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    view = memory.view_memory(np.frombuffer(value.data, np.uint8).ctypes.data, (), (), value.dtype, value)
    view.flags.writeable = value.flags.writeable
    return view


def _copy_to_host(array: np.ndarray, host_array: np.ndarray) -> None:
    if host_array.flags.writeable:
        np.copyto(host_array, array)
    elif array.tobytes() != host_array.tobytes():
        raise ValueError(f"a kernel wrote to a read-only array of {host_array.nbytes:,} bytes")
