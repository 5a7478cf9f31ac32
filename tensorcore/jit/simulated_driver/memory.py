"""Device memory: host memory that is freed with its last reference, and a registry that validates raw pointers."""

import threading
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np
from cuda.bindings.driver import CUdeviceptr
from numba.cuda.cext import mviewbuf
from numba.cuda.cudadrv.driver import MemoryPointer

_ALIGNMENT = 256  # as cuMemAlloc guarantees

_allocations: weakref.WeakValueDictionary[int, "Allocation"] = weakref.WeakValueDictionary()  # by `id`
_allocations_by_address: weakref.WeakValueDictionary[int, "Allocation"] = weakref.WeakValueDictionary()
_registry_lock = threading.RLock()


class Allocation(MemoryPointer, mviewbuf.MemAlloc):
    """The bytes of `owner` at `address`, as device memory and as a buffer. It is also pinned and managed memory."""

    def __init__(self, context: Any, address: int, size_bytes: int, owner: object) -> None:
        super().__init__(context, CUdeviceptr(address), size_bytes)
        self.address = address
        self.host_pointer = address
        self._bufptr_ = address
        self._buflen_ = size_bytes
        self._storage = owner
        with _registry_lock:
            _allocations[id(self)] = self
            _allocations_by_address[address] = self

    def own(self) -> "Allocation":
        return self

    def contains(self, address: int, size_bytes: int) -> bool:
        return self.address <= address and address + size_bytes <= self.address + self.size


def allocate(context: Any, size_bytes: int) -> Allocation:
    """Set every bit, which is NaN in a float, as in the simulator's other uninitialized memory."""
    storage = np.full(size_bytes + _ALIGNMENT, 255, np.uint8)
    return Allocation(context, storage.ctypes.data + -storage.ctypes.data % _ALIGNMENT, size_bytes, storage)


def list_allocations() -> list[Allocation]:
    with _registry_lock:
        return list(_allocations.values())


def find_allocation(address: int, size_bytes: int = 1) -> Allocation | None:
    """Return a live allocation that contains the range, or None."""
    allocation = _allocations_by_address.get(address)
    if allocation is not None and allocation.contains(address, size_bytes):
        return allocation
    return next((allocation for allocation in list_allocations() if allocation.contains(address, size_bytes)), None)


def view_memory(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype, owner: object
) -> np.ndarray:
    """Return an array at `address` that keeps `owner` alive."""
    if 0 in shape:  # Its address may be null, which NumPy's interface does not accept.
        return np.empty(shape, dtype)
    start, size_bytes = get_span(address, shape, strides, dtype.itemsize)
    interface = {"version": 3, "data": (start, False), "typestr": "u1", "shape": (size_bytes,)}
    span = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    return np.ndarray(shape, dtype, span, address - start, strides)


def view_device_memory(array: Any) -> np.ndarray | None:
    """Return a view of one of Numba's device arrays or records, or None if it is not in simulated memory."""
    address = array.device_ctypes_pointer.value or 0
    allocation = find_allocation(*get_span(address, array.shape, array.strides, array.dtype.itemsize))
    if array.size and allocation is None:
        return None
    return view_memory(address, array.shape, array.strides, array.dtype, (allocation, array.gpu_data))


def get_span(address: int, shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> tuple[int, int]:
    """Return the lowest address of an array, and the bytes from there to its end."""
    if 0 in shape:
        return address, 0
    extents = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return address + sum(extent for extent in extents if extent < 0), sum(map(abs, extents)) + item_bytes


def get_array_span(array: np.ndarray) -> tuple[int, int]:
    return get_span(array.ctypes.data, array.shape, array.strides, array.itemsize)
