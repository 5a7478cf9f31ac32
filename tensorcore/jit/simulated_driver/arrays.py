"""Device arrays of the simulated GPU."""

import contextlib
import functools
from typing import Any

import numpy as np
from numba.cuda.cudadrv import dummyarray
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.cudadrv.driver import MemoryPointer

from tensorcore.jit.simulated_driver import memory
from tensorcore.jit.simulation_state import Simulation, current_simulation
from tensorcore.target import GPUS


class SimulatedArray(np.ndarray, DeviceNDArray):
    """Numba's device array, and a NumPy array of the same memory. Outside a simulation it counts as a host array."""

    stream: Any = 0

    def __new__(cls, *args: object, **options: object) -> Any:
        """Take the parameters of `DeviceNDArray`, whose methods construct `type(self)`."""
        return make_device_array(DeviceNDArray, *args, **options)

    def __init__(self, *args: object, **options: object) -> None:
        """`make_device_array` has initialized it."""

    def __array_finalize__(self, original: object) -> None:
        self.stream = getattr(original, "stream", 0)

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Any:
        """The result of NumPy's arithmetic is in host memory."""
        return array[()] if return_scalar else array

    @property
    def __cuda_memory__(self) -> bool:
        return current_simulation.get() is not None

    __cuda_ndarray__ = __cuda_memory__

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if current_simulation.get() is None:  # A GPU must not get a host address.
            raise AttributeError("__cuda_array_interface__")
        return dict(super().__cuda_array_interface__)

    @functools.cached_property
    def gpu_data(self) -> MemoryPointer:
        """Register the memory of an array that NumPy made, such as a slice or a copy."""
        start, size_bytes = memory.get_array_span(self)
        if isinstance(self.base, SimulatedArray) and memory.get_array_span(self.base) == (self.ctypes.data, size_bytes):
            return self.base.gpu_data
        if not size_bytes:
            return memory.Allocation(None, 0, 0, None)
        allocation = memory.Allocation(None, start, size_bytes, self if self.base is None else self.base)
        return allocation.view(self.ctypes.data - start)

    @property
    def alloc_size(self) -> int:
        return memory.get_array_span(self)[1]

    @property
    def _dummy(self) -> dummyarray.Array:
        return dummyarray.Array.from_desc(0, self.shape, self.strides, self.itemsize)

    def __bool__(self) -> bool:
        return self.ndim == 0 or len(self) > 0

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any, **options: Any) -> Any:
        """Numba's transpose of a matrix is a copy, so a kernel that writes to it leaves the matrix unchanged."""
        if self.ndim == 2 and len(axes) < 2 and current_simulation.get():
            return DeviceNDArray.transpose(self, *axes, **options)
        return super().transpose(*axes, **options)

    def bind(self, stream: Any = 0) -> "SimulatedArray":
        return _make_view(self, stream)

    def ravel(self, order: Any = "C", stream: Any = 0) -> Any:
        return _make_view(super().ravel(order), stream or self.stream)

    def squeeze(self, axis: Any = None, stream: Any = 0) -> Any:
        return _make_view(super().squeeze(axis), stream or self.stream)

    def copy_to_host(self, ary: np.ndarray | None = None, stream: Any = 0) -> np.ndarray:
        with _ensure_simulation():
            return super().copy_to_host(ary, stream)

    def copy_to_device(self, ary: np.ndarray, stream: Any = 0) -> None:
        with _ensure_simulation():
            super().copy_to_device(ary, stream)


def make_device_array(array_type: type, *args: Any, **options: Any) -> Any:
    """`DeviceNDArray.__new__` in a simulation. A view of a real GPU's memory remains a plain `DeviceNDArray`."""
    array: Any = object.__new__(array_type)
    if array_type is not DeviceNDArray or not (args or options):
        return array
    array.__init__(*args, **options)
    view = memory.view_device_memory(array)
    if view is None:
        return object.__new__(array_type)
    simulated = _make_view(view, array.stream)
    simulated.gpu_data = array.gpu_data
    return simulated


def _make_view(array: np.ndarray, stream: Any) -> SimulatedArray:
    view: Any = array.view(SimulatedArray)
    view.stream = stream
    return view


def _ensure_simulation() -> contextlib.AbstractContextManager[None]:
    """Copies work after the `with` block too. They do not depend on the GPU."""
    return current_simulation.use_in_thread(current_simulation.get() or Simulation(gpu=GPUS["h100"]))
